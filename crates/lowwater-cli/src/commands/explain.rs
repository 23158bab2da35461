//! `lowwater explain`.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use crate::answer::{Answer, BadInput};
use crate::flags::parse_seconds;
use crate::flight::{Job, diagnose};

/// The most waits, and the most causes, to print. The JSON has all of them.
const MAX_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Flight Recorder dumps in JSON, one for each rank, with the rank in the name: trace_3.json.
    #[arg(required = true, value_name = "DUMP.json")]
    dumps: Vec<PathBuf>,
    /// The most that the hosts' clocks differ. Dumps further apart are from different jobs.
    #[arg(long, value_name = "SECONDS", default_value = "0.25")]
    #[arg(value_parser = parse_seconds, allow_negative_numbers = true)]
    clock_skew: Duration,
}

pub fn run(arguments: &Arguments) -> Result<Answer, BadInput> {
    let job = Job::read(&arguments.dumps)?;
    let finding = diagnose(&job, arguments.clock_skew)?;
    let has_hung = !finding.causes.is_empty();

    let mut answer = Answer::default();
    answer.lines.push(if has_hung { "The job hangs." } else { "No hang found." }.into());
    answer.row("ranks", job.ranks.len());
    answer.row("calls", job.ranks.iter().map(|rank| rank.calls.len()).sum::<usize>());
    for line in first_few(finding.waits.iter().map(|wait| &wait.message)) {
        answer.row("stuck", line);
    }
    first_few(finding.notes.iter()).into_iter().for_each(|note| answer.row("note", note));
    answer.refusals = first_few(finding.causes.iter().map(|cause| &cause.message));

    answer.field("hang", has_hung);
    answer.field("waits", json!(finding.waits));
    answer.field("causes", json!(finding.causes));
    answer.field("notes", finding.notes);
    Ok(answer)
}

fn first_few<'a>(lines: impl ExactSizeIterator<Item = &'a String>) -> Vec<String> {
    let rest = lines.len().saturating_sub(MAX_SHOWN);
    let ending = (rest > 0).then(|| format!("and {rest} more, which --json lists"));
    lines.take(MAX_SHOWN).cloned().chain(ending).collect()
}
