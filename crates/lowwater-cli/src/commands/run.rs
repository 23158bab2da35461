//! `lowwater run`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lowwater::deploy::DeployError;
use lowwater::{Goal, Options};
use lowwater_onnx::{Dims, ModelFile, TensorType};
use lowwater_runtime::{
    Executor, Footprint, Input, Output, Resizable, RuntimeError, Session, Settings, StepTime,
};
use serde_json::{Value, json};

use crate::answer::{Answer, BadInput, bytes};
use crate::flags::Threads;
use crate::models::{DimOptions, onnx_fault};
use crate::npy;
use crate::output_file::{OutputFile, require_folder};
use crate::progress::Progress;

/// Leaves room for a number and an extension within any file system's limit.
const MAX_STEM: usize = 200;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model to run.
    #[arg(value_name = "MODEL.onnx")]
    model: PathBuf,
    /// An input and its file. Give one for each. Their shapes set the model's open dimensions.
    #[arg(long = "input", value_name = "NAME=FILE.npy", value_parser = parse_input)]
    inputs: Vec<(String, PathBuf)>,
    /// Write each output to NAME.npy in this folder, which is made if need be.
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The order in which operators run. The results are the same.
    #[arg(long, value_name = "linear|dataflow|parallel", default_value = "linear")]
    executor: Executor,
    #[command(flatten)]
    threads: Threads,
    /// Keep the tensors within this, by recomputing or tiling if that is needed.
    #[arg(long, value_name = "SIZE|N%|min", allow_hyphen_values = true)]
    budget: Option<Goal>,
    /// List the time of each operator.
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    dims: DimOptions,
}

fn parse_input(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, path) = text.split_once('=').ok_or("write a name and a file, as in x=image.npy")?;
    Ok((name.into(), path.into()))
}

pub fn run(arguments: &Arguments) -> Result<Answer, BadInput> {
    let path = &arguments.model;
    require_folder(&arguments.output)?;
    let mut answer = Answer::default();
    answer.field("model", path.display().to_string());
    let file = ModelFile::open(path).map_err(|error| onnx_fault(path, error))?;
    let arrays = arguments.inputs.iter().map(|(_, file)| npy::read(file));
    let arrays = arrays.collect::<Result<Vec<_>, _>>()?;
    let given = arguments.inputs.iter().map(|input| &input.1).chain([path]).cloned();
    let weight_files = file.weight_files().map_err(|error| onnx_fault(path, error))?;
    let read: Vec<_> = given.chain(weight_files).collect();

    let dims = arguments.dims.sizes()?;
    let mut written = Ok(());
    let mut deliver = |outputs: &[Output], elapsed| {
        written = write(arguments, outputs, &read, elapsed, &mut answer);
    };
    let (error, least_bytes, is_proved) = match execute(arguments, file, dims, arrays, &mut deliver)
    {
        Ok(report) => {
            written?;
            report.add_to(&mut answer, arguments.profile);
            return Ok(answer);
        }
        Err(RuntimeError::Plan(DeployError::OverBudget(over))) => {
            let (least_bytes, is_proved) = (over.least.arena_bytes, over.is_proved());
            (DeployError::OverBudget(over).into(), least_bytes, is_proved)
        }
        Err(error @ RuntimeError::OverBudget { least_bytes, .. }) => (error, least_bytes, false),
        Err(error) => return Err(BadInput::in_file(path, error)),
    };
    answer.field("least_bytes", least_bytes);
    answer.field("proved", is_proved);
    answer.refusals.push(format!("{}: {error}", path.display()));
    Ok(answer)
}

/// A model of one stage has its inputs and outputs in the arena, where they can share bytes.
fn execute(
    arguments: &Arguments,
    file: Arc<ModelFile>,
    dims: Dims,
    arrays: Vec<(TensorType, Vec<u8>)>,
    deliver: &mut dyn FnMut(&[Output], Duration),
) -> Result<Report, RuntimeError> {
    let progress = Progress::new("planning");
    let report = |share| progress.report(share);
    let limits = lowwater::Limits { progress: Some(&report), ..arguments.threads.limits(None) };
    let planning = Options::new(arguments.budget.unwrap_or_default()).with_limits(limits);
    let (executor, threads) = (arguments.executor, arguments.threads.most);
    let mut settings = Settings { executor, threads, planning, onnxruntime: None };

    let names = || arguments.inputs.iter().map(|input| input.0.as_str());
    let mut staged = Resizable::new(file, dims, &settings)?;
    if let Some(model) =
        staged.fixed_model(&Vec::from_iter(names().zip(arrays.iter().map(|it| &it.0))))?
    {
        drop(staged);
        let mut session = Session::new(model, &settings)?;
        drop(progress);
        for (name, (ty, bytes)) in names().zip(arrays) {
            session.set_input(name, &ty, &bytes)?;
        }
        let started = Instant::now();
        let outputs: Vec<_> = session.run()?.collect();
        deliver(&outputs, started.elapsed());
        return Ok(Report::new(session.footprint(), session.repeats(), session.profile()));
    }
    // Each stage would start the display again.
    settings.planning.limits.progress = None;
    if arguments.budget.is_none() {
        settings.planning.limits = settings.planning.limits.scaled(Resizable::HURRIED_EFFORT);
    }
    let inputs = names().zip(&arrays).map(|(name, (ty, bytes))| Input { name, ty, bytes });
    let started = Instant::now();
    let results = staged.run(&Vec::from_iter(inputs), &settings)?;
    let outputs = staged.signature().outputs.iter().zip(&results);
    let outputs =
        outputs.map(|(port, it)| Output { name: &port.name, ty: &it.ty, bytes: &it.bytes });
    deliver(&Vec::from_iter(outputs), started.elapsed());
    let footprint = staged.footprint().expect("it has run");
    Ok(Report::new(footprint, staged.repeats(), staged.profile()))
}

fn write(
    arguments: &Arguments,
    outputs: &[Output],
    read: &[PathBuf],
    elapsed: Duration,
    answer: &mut Answer,
) -> Result<(), BadInput> {
    let (path, folder) = (&arguments.model, &arguments.output);
    let paths = file_names(outputs.iter().map(|output| output.name), folder);
    let headers = outputs.iter().zip(&paths).map(|(output, path)| {
        npy::header(output.ty).map_err(|error| BadInput::in_file(path, error))
    });
    let headers = headers.collect::<Result<Vec<_>, _>>()?;
    std::fs::create_dir_all(folder).map_err(|error| BadInput::in_file(folder, error))?;
    let files = paths.iter().map(|path| OutputFile::reserve(path, read));
    OutputFile::write_all(&files.collect::<Result<Vec<_>, _>>()?, |index, file| {
        file.write_all(&headers[index]).and_then(|()| file.write_all(outputs[index].bytes))
    })?;
    answer.lines.push(format!("{}: ran in {}", path.display(), milliseconds(elapsed)));
    let mut listed = Vec::new();
    for (output, path) in outputs.iter().zip(&paths) {
        let path = path.display().to_string();
        answer.row("wrote", format!("{path}: {}", output.ty));
        let (element, shape) = (output.ty.element.to_string(), &output.ty.shape);
        listed.push(json!({"name": output.name, "file": path, "type": element, "shape": shape}));
    }
    answer.field("outputs", listed);
    answer.field("seconds", elapsed.as_secs_f64());
    Ok(())
}

/// A name from the model must not lead out of the folder, or share a file with another.
fn file_names<'a>(names: impl Iterator<Item = &'a str>, folder: &Path) -> Vec<PathBuf> {
    let mut taken = HashSet::new();
    let file = |name: &str| {
        let safe = |c: char| if c.is_ascii_alphanumeric() || "-.".contains(c) { c } else { '_' };
        let stem: String = name.chars().take(MAX_STEM).map(safe).collect();
        let mut candidate = stem.clone();
        let mut number = 1;
        while !taken.insert(candidate.to_lowercase()) {
            number += 1;
            candidate = format!("{stem}_{number}");
        }
        folder.join(candidate + ".npy")
    };
    names.map(file).collect()
}

fn milliseconds(time: Duration) -> String {
    format!("{:.3} ms", time.as_secs_f64() * 1e3)
}

/// What a run took.
struct Report {
    footprint: Footprint,
    repeats: usize,
    segments: usize,
    /// A line and a record for each.
    steps: Vec<(String, Value)>,
}

impl Report {
    fn new<'a>(
        footprint: Footprint,
        repeats: usize,
        profile: impl Iterator<Item = StepTime<'a>>,
    ) -> Self {
        let mut report = Self { footprint, repeats, segments: 0, steps: Vec::new() };
        for StepTime { name, kind, backend, time } in profile {
            let line = format!("{:>13}  {backend:<12}{kind:<20}{name}", milliseconds(time));
            let seconds = time.as_secs_f64();
            let record =
                json!({"name": name, "kind": kind, "backend": backend, "seconds": seconds});
            report.steps.push((line, record));
            report.segments += usize::from(backend != "native");
        }
        report
    }

    fn add_to(self, answer: &mut Answer, lists_steps: bool) {
        let Self { footprint, repeats, segments, steps } = self;
        answer.row("weights", bytes(footprint.weight_bytes));
        answer.row("arena", bytes(footprint.arena_bytes));
        answer.row("steps", format!("{}, of which {repeats} are repeats", steps.len()));
        if let Some(held) = footprint.onnxruntime_bytes.map(bytes) {
            answer.row(
                "fallback",
                format!("{segments} in ONNX Runtime, whose own tensors took {held}"),
            );
        }
        answer.field("weight_bytes", footprint.weight_bytes);
        answer.field("arena_bytes", footprint.arena_bytes);
        answer.field("steps", steps.len());
        answer.field("repeats", repeats);
        answer.field("onnxruntime_segments", segments);
        answer.field("onnxruntime_bytes", footprint.onnxruntime_bytes);
        if lists_steps {
            let (lines, records): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
            answer.lines.extend(lines);
            answer.field("profile", records);
        }
    }
}
