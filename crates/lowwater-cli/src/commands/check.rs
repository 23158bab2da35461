//! `lowwater check`.

use std::fmt::Display;
use std::path::PathBuf;

use lowwater::check::{Proof, RanksError};
use lowwater::job::{self, CheckedRank};
use lowwater::plan::RankPlan;
use serde_json::json;

use crate::answer::{Answer, BadInput, bytes, merged, percent};
use crate::input::read_with;
use crate::models::{ModelOptions, job_fault};
use crate::output_file::OutputFile;
use crate::report;

#[derive(clap::Args)]
pub struct Arguments {
    /// Graph, ONNX or TFLite files, in the order they were planned.
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<PathBuf>,
    /// The plan to check.
    #[arg(long, value_name = "PLAN.json")]
    plan: PathBuf,
    /// Write a page that shows the plan, if it is valid.
    #[arg(long, value_name = "PAGE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    reading: ModelOptions,
}

pub fn run(arguments: &Arguments) -> Result<Answer, BadInput> {
    let paths = &arguments.models;
    let models = arguments.reading.read_all(paths, false)?;
    let plan = read_with(&arguments.plan, lowwater::format::plan_from_json)?;
    let inputs: Vec<_> =
        models.iter().flat_map(|model| &model.files).chain([&arguments.plan]).cloned().collect();
    let page =
        arguments.report.as_ref().map(|path| OutputFile::reserve(path, &inputs)).transpose()?;
    let graphs: Vec<_> = models.iter().map(|model| &model.graph).collect();
    let checked = job::check(&graphs, &plan).map_err(|error| match error {
        job::Error::RankCount { .. } => BadInput::in_file(&arguments.plan, error),
        _ => job_fault(paths, &error),
    })?;

    let plan_name = arguments.plan.display();
    let (mut answer, mut entries, mut shown) = (Answer::default(), Vec::new(), Vec::new());
    for (index, (result, rank)) in checked.ranks.iter().zip(&plan.ranks).enumerate() {
        let model = paths[index].display().to_string();
        let entry = match result {
            Ok(CheckedRank { graph, proof }) => {
                answer.lines.push(format!("{model}: the plan is valid"));
                summarise(&mut answer, rank, proof);
                shown.push(report::rank(&paths[index], graph, rank, models[index].bounded));
                let claims =
                    json!({"arena_bytes": rank.arena_bytes, "budget_bytes": rank.budget_bytes});
                merged(proof, claims)
            }
            Err(fault) => {
                answer
                    .refusals
                    .push(format!("{plan_name} fails on {model}, rank {index}: {fault}"));
                json!({"error": fault.to_string()})
            }
        };
        entries.push(merged(entry, json!({"model": model, "valid": result.is_ok()})));
    }
    answer.field("ranks", entries);
    answer.lines.extend(checked.missing.iter().map(unchecked));
    answer.refusals.extend(checked.fault.iter().map(|it| format!("{plan_name} is unsafe: {it}")));
    if let Some(RanksError::Deadlock(cycle)) = &checked.fault {
        answer.field("cycle", json!(cycle));
    }
    if checked.is_valid() {
        answer.lines.extend((graphs.len() > 1).then(|| "The ranks cannot deadlock.".into()));
        page.map(|page| report::write(&page, shown, &[])).transpose()?;
    }
    Ok(answer)
}

/// The line for a rank that was planned or checked without the others.
pub fn unchecked(missing: impl Display) -> String {
    format!("Other ranks are missing, and not checked: {missing}.")
}

fn summarise(answer: &mut Answer, rank: &RankPlan, proof: &Proof) {
    let place = proof.peak_step.map(|step| format!(" at step {step}, {}", rank.schedule[step]));
    answer.row("peak", bytes(proof.peak_bytes) + &place.unwrap_or_default());
    match (rank.arena_bytes, &proof.pool_bytes) {
        (Some(arena), Some(_)) => answer.row("arena", bytes(arena)),
        _ => answer.row("arena", "not checked, since the plan has no offsets"),
    }
    if let Some(budget) = rank.budget_bytes {
        answer.row("budget", bytes(budget));
    }
    answer.row("repeats", proof.repeats);
    answer.row("added cost", percent(proof.added_cost));
    answer.row("added FLOPs", percent(proof.added_flops));
    proof.traffic.inspect(|traffic| answer.row("offloaded", traffic));
}
