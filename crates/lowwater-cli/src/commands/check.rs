//! `lowwater check`.

use std::path::PathBuf;

use lowwater::check::{Proof, RanksError, check, check_ranks};
use lowwater::graph::Graph;
use lowwater::plan::RankPlan;
use lowwater::segment::separate;
use serde_json::{Value, json};

use crate::answer::{Answer, BadInput, bytes, percent};
use crate::input::read_plan;
use crate::models::{Model, ModelOptions, excuse_missing_ranks};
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
    let mut graphs = arguments.reading.read_all(&arguments.models)?;
    let plan = read_plan(&arguments.plan)?;
    let inputs: Vec<_> =
        graphs.iter().flat_map(|model| &model.files).chain([&arguments.plan]).cloned().collect();
    let page =
        arguments.report.as_ref().map(|path| OutputFile::reserve(path, &inputs)).transpose()?;
    let plan_name = arguments.plan.display();
    let mut answer = Answer::default();
    if plan.ranks.len() != graphs.len() {
        let (ranks, models) = (plan.ranks.len(), graphs.len());
        return Err(BadInput(format!(
            "{plan_name} needs one model for each rank: it has {ranks}, and was given {models}"
        )));
    }
    let mut ranks = Vec::new();
    for (index, (Model { graph, .. }, rank)) in graphs.iter_mut().zip(&plan.ranks).enumerate() {
        let model = arguments.models[index].display().to_string();
        let mut entry = match check_rank(graph, rank) {
            Ok(proof) => {
                answer.lines.push(format!("{model}: the plan is valid"));
                describe(&mut answer, rank, &proof)
            }
            Err(fault) => {
                answer
                    .refusals
                    .push(format!("{plan_name} fails on {model}, rank {index}: {fault}"));
                json!({"valid": false, "error": fault.to_string()})
            }
        };
        entry["model"] = model.into();
        ranks.push(entry);
    }
    answer.field("ranks", ranks);
    if answer.refusals.is_empty() {
        let graphs: Vec<_> = graphs.iter().map(|model| &model.graph).collect();
        check_together(&mut answer, arguments, &graphs, &plan.ranks)?;
    }
    if let Some(page) = page.filter(|_| answer.refusals.is_empty()) {
        report::write(&page, &answer, &graphs, &arguments.models, &plan, &[])?;
    }
    Ok(answer)
}

/// Leaves in `graph` the one that the plan is for, with the copies between its back ends.
fn check_rank(graph: &mut Graph, plan: &RankPlan) -> Result<Proof, Box<dyn std::error::Error>> {
    *graph = separate(graph, &plan.segments)?;
    Ok(check(graph, plan)?)
}

fn check_together(
    answer: &mut Answer,
    arguments: &Arguments,
    graphs: &[&Graph],
    plans: &[RankPlan],
) -> Result<(), BadInput> {
    match check_ranks(graphs, plans) {
        Ok(()) if graphs.len() > 1 => answer.lines.push("The ranks cannot deadlock.".into()),
        Ok(()) => {}
        Err(ref missing @ RanksError::MissingRank { ref at, .. }) => {
            answer.lines.push(excuse_missing_ranks(graphs, &arguments.models[at.rank], missing)?);
        }
        Err(fault) => {
            answer.refusals.push(format!("{} is unsafe: {fault}", arguments.plan.display()));
            if let RanksError::Deadlock(cycle) = fault {
                answer.field("cycle", json!(cycle));
            }
        }
    }
    Ok(())
}

/// Adds the rows of the summary, and returns the same as JSON.
fn describe(answer: &mut Answer, rank: &RankPlan, proof: &Proof) -> Value {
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
    let mut entry = json!(proof);
    entry["valid"] = true.into();
    entry["arena_bytes"] = rank.arena_bytes.into();
    entry["budget_bytes"] = rank.budget_bytes.into();
    entry
}
