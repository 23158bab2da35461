//! `lowwater explain`.

use std::path::PathBuf;
use std::time::Duration;

use lowwater_flight::explain;

use crate::answer::{Answer, BadInput, fields_of, first_few};
use crate::flags::parse_seconds;
use crate::input::read_dump;

#[derive(clap::Args)]
pub struct Arguments {
    /// Flight Recorder dumps, as pickles or JSON, one for each rank, with the rank in the name: trace_3.
    #[arg(required = true, value_name = "DUMP")]
    dumps: Vec<PathBuf>,
    /// The most that the hosts' clocks differ. Dumps further apart are from different jobs.
    #[arg(long, value_name = "SECONDS", default_value = "0.25")]
    #[arg(value_parser = parse_seconds, allow_negative_numbers = true)]
    clock_skew: Duration,
}

pub fn run(arguments: &Arguments) -> Result<Answer, BadInput> {
    let dumps = arguments.dumps.iter().map(|path| Ok((path.clone(), read_dump(path)?)));
    let dumps = dumps.collect::<Result<Vec<_>, BadInput>>()?;
    let finding = explain(&dumps, arguments.clock_skew).map_err(|it| BadInput(it.to_string()))?;

    let mut answer = Answer::default();
    answer.lines.push(String::from(match (finding.hang, finding.causes.is_empty()) {
        (true, _) => "The job hangs.",
        (false, false) => "No hang found, but the job's data may be wrong.",
        (false, true) if finding.undecided => "These dumps cannot tell whether the job hangs.",
        (false, true) => "No hang found.",
    }));
    answer.row("ranks", dumps.len());
    answer.row("calls", finding.calls);
    for line in first_few(finding.waits.iter().map(|wait| &wait.message)) {
        answer.row("stuck", line);
    }
    first_few(finding.notes.iter()).into_iter().for_each(|note| answer.row("note", note));
    answer.refusals = first_few(finding.causes.iter().map(|cause| &cause.message));
    answer.fields = fields_of(&finding);
    Ok(answer)
}
