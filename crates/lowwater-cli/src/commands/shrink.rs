//! `lowwater shrink`.

use std::path::PathBuf;
use std::slice;

use lowwater::Options;
use lowwater_tflite::{Kernels, Shrunk, Verdict, shrink};
use serde_json::json;

use crate::answer::{Answer, BadInput, bytes, percent};
use crate::flags::Threads;
use crate::input::read_tflite;
use crate::models::KernelsName;
use crate::output_file::OutputFile;
use crate::progress::with_bar;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model to shrink.
    #[arg(value_name = "MODEL.tflite")]
    model: PathBuf,
    /// Write the new model here.
    #[arg(short, long, value_name = "OUT.tflite")]
    output: PathBuf,
    /// The kernels that will run it.
    #[arg(long, value_enum, default_value = "any", ignore_case = true)]
    kernels: KernelsName,
    #[command(flatten)]
    threads: Threads,
}

pub fn run(arguments: &Arguments) -> Result<Answer, BadInput> {
    let path = &arguments.model;
    let output = OutputFile::reserve(&arguments.output, slice::from_ref(path))?;
    let file = read_tflite(path)?;
    let kernels = arguments.kernels.into();
    let shrunk = with_bar("planning", arguments.threads.limits(None), |limits| {
        shrink(&file, kernels, &Options::default().with_limits(limits))
    });
    let shrunk = shrunk.map_err(|error| BadInput::in_file(path, error))?;
    output.write(&shrunk.file)?;

    let mut answer = Answer::default();
    answer.lines.push(format!("{}: the head of the arena", path.display()));
    describe(&mut answer, &shrunk, kernels);
    answer.field("model", path.display().to_string());
    Ok(answer)
}

fn describe(answer: &mut Answer, shrunk: &Shrunk, kernels: Kernels) {
    let Shrunk { before_bytes, after_bytes, .. } = *shrunk;
    let saving = (after_bytes < before_bytes)
        .then(|| format!(", {} less", percent(1.0 - after_bytes as f64 / before_bytes as f64)));
    answer.row("before", bytes(before_bytes));
    answer.row("after", bytes(after_bytes) + &saving.unwrap_or_default());
    if let Some(bound) = shrunk.bound_bytes.filter(|&bound| bound < after_bytes) {
        answer.row("bound", format!("every order needs {}", bytes(bound)));
    }
    let (is_changed, outcome) = match &shrunk.verdict {
        Verdict::Planned => (true, "the operators in order, and an offline plan".into()),
        Verdict::Replaced(fault) => (true, format!("a new plan, since in the old one {fault}")),
        Verdict::NoGain => (false, "an unchanged copy, since no plan found takes less".into()),
        Verdict::Immovable(reason) => (false, format!("an unchanged copy, since {reason}")),
    };
    answer.row("wrote", &outcome);
    if is_changed && kernels == Kernels::Reference {
        answer.row("warning", "optimised kernels, such as CMSIS-NN, may compute wrong results");
    }
    answer.row("counted", "tensors, and the reference kernels' scratch buffers");
    answer.row("left out", "the arena's tail: the interpreter's records, kernel state, variables");
    answer.row("", "the scratch buffers of optimised kernels");
    if !shrunk.unknown_operators.is_empty() {
        let names = Vec::from_iter(shrunk.unknown_operators.iter().map(String::as_str));
        answer.row("", format!("the scratch buffers of {}", names.join(", ")));
    }
    answer.field("before_bytes", before_bytes);
    answer.field("after_bytes", after_bytes);
    answer.field("bound_bytes", shrunk.bound_bytes);
    answer.field("variable_bytes", shrunk.variable_bytes);
    answer.field("unknown_operators", json!(shrunk.unknown_operators));
    answer.field("changed", is_changed);
    answer.field("wrote", outcome);
}
