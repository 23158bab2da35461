//! `lowwater run`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use lowwater::deploy::DeployError;
use lowwater::{Goal, Options};
use lowwater_onnx::ModelFile;
use lowwater_runtime::{Executor, RuntimeError, Session, Settings};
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
    /// Recompute, if that is needed to keep the arena within this.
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
    let (path, folder) = (&arguments.model, &arguments.output);
    require_folder(folder)?;
    let mut answer = Answer::default();
    answer.field("model", path.display().to_string());
    let Some((mut session, read)) = load(arguments, &mut answer)? else { return Ok(answer) };

    let started = Instant::now();
    let outputs: Vec<_> = session.run().map_err(|error| BadInput::in_file(path, error))?.collect();
    let elapsed = started.elapsed();

    let paths = file_names(outputs.iter().map(|output| output.name), folder);
    let headers = outputs.iter().zip(&paths).map(|(output, path)| {
        npy::header(output.ty).map_err(|error| BadInput::in_file(path, error))
    });
    let headers = headers.collect::<Result<Vec<_>, _>>()?;
    std::fs::create_dir_all(folder).map_err(|error| BadInput::in_file(folder, error))?;
    let files = paths.iter().map(|path| OutputFile::reserve(path, &read));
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
    describe(&mut answer, &session);
    if arguments.profile {
        profile(&mut answer, &session);
    }
    Ok(answer)
}

/// A session with its inputs set, and the files that it has read, or nothing if the budget is refused.
fn load(
    arguments: &Arguments,
    answer: &mut Answer,
) -> Result<Option<(Session, Vec<PathBuf>)>, BadInput> {
    let path = &arguments.model;
    let refuse = |error| onnx_fault(path, error);
    let file = ModelFile::open(path).map_err(refuse)?;
    let signature = file.signature().map_err(refuse)?;
    let inputs = arguments.inputs.iter().map(|(name, file)| Ok((name.as_str(), npy::read(file)?)));
    let inputs = inputs.collect::<Result<Vec<_>, BadInput>>()?;
    let shapes: Vec<_> = inputs.iter().map(|(name, (ty, _))| (*name, &ty.shape[..])).collect();
    let dims = signature.bind(&shapes, arguments.dims.sizes()?);
    let model =
        file.model(&dims.map_err(|error| BadInput::in_file(path, error))?).map_err(refuse)?;

    let given = arguments.inputs.iter().map(|input| &input.1).chain([path]);
    let read = given.cloned().chain(model.weight_files()).collect();

    let progress = Progress::new("planning");
    let report = |share| progress.report(share);
    let limits = lowwater::Limits { progress: Some(&report), ..arguments.threads.limits(None) };
    let planning = Options::new(arguments.budget.unwrap_or_default()).with_limits(limits);
    let (executor, threads) = (arguments.executor, arguments.threads.most);
    let settings = Settings { executor, threads, planning, onnxruntime: None };
    let mut session = match Session::new(model, &settings) {
        Ok(session) => session,
        Err(RuntimeError::Plan(DeployError::OverBudget(over))) => {
            answer.field("least_bytes", over.least.arena_bytes);
            answer.field("proved", over.is_proved());
            answer.refusals.push(format!("{}: {}", path.display(), DeployError::OverBudget(over)));
            return Ok(None);
        }
        Err(error) => return Err(BadInput::in_file(path, error)),
    };
    for (name, (ty, bytes)) in inputs {
        session.set_input(name, &ty, &bytes).map_err(|error| BadInput::in_file(path, error))?;
    }
    Ok(Some((session, read)))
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

fn describe(answer: &mut Answer, session: &Session) {
    let footprint = session.footprint();
    let steps = session.profile().count();
    let segments = session.profile().filter(|step| step.backend != "native").count();
    answer.row("weights", bytes(footprint.weight_bytes));
    answer.row("arena", bytes(footprint.arena_bytes));
    answer.row("steps", format!("{steps}, of which {} are repeats", session.repeats()));
    if segments > 0 {
        let held = footprint.onnxruntime_bytes.map_or("an unknown amount".into(), bytes);
        answer
            .row("fallback", format!("{segments} in ONNX Runtime, whose own tensors took {held}"));
    }
    answer.field("weight_bytes", footprint.weight_bytes);
    answer.field("arena_bytes", footprint.arena_bytes);
    answer.field("steps", steps);
    answer.field("repeats", session.repeats());
    answer.field("onnxruntime_segments", segments);
    answer.field("onnxruntime_bytes", footprint.onnxruntime_bytes);
}

fn profile(answer: &mut Answer, session: &Session) {
    let mut steps = Vec::<Value>::new();
    for step in session.profile() {
        let (name, kind, backend, time) = (step.name, step.kind, step.backend, step.time);
        answer.lines.push(format!("{:>13}  {backend:<12}{kind:<20}{name}", milliseconds(time)));
        let seconds = time.as_secs_f64();
        steps.push(json!({"name": name, "kind": kind, "backend": backend, "seconds": seconds}));
    }
    answer.field("profile", steps);
}
