//! The part of `lowwater plan` that keeps the ranks of a job in step.

use std::path::{Path, PathBuf};

use lowwater::check::check_ranks;
use lowwater::collectives::{Attempt, Fault, Fitted, Job, JobError};
use lowwater::graph::Graph;
use lowwater::plan::{Plan, RankPlan};
use lowwater::{Options, size};
use serde_json::{Value, json};

use super::Planned;
use crate::answer::{Answer, BadInput};
use crate::models::excuse_missing_ranks;

/// The most faults to print. The JSON has all of them.
const MAX_SHOWN_FAULTS: usize = 20;

/// All that is to be said about one rank under one order of collectives.
#[derive(Clone)]
struct Report {
    /// The rank that it was made for. Later ranks with the same graph get a copy.
    rank: usize,
    answer: Answer,
    plan: Option<RankPlan>,
    entry: Value,
}

impl Report {
    fn fits(&self) -> bool {
        self.answer.refusals.is_empty()
    }
}

/// Plans each rank with `plan_rank`, under an order that they share. If a budget is missed,
/// `answer` has a refusal, and the plan is the least one found.
pub fn plan_job(
    answer: &mut Answer,
    graphs: &[&Graph],
    paths: &[PathBuf],
    options: &Options,
    plan_rank: impl Fn(&mut Answer, usize, &Graph, &Options) -> Planned,
) -> Result<Option<Plan>, BadInput> {
    let attempt = |rank: usize, graph: &Graph, options: &Options| {
        let mut answer = Answer::default();
        let (plan, mut entry) = plan_rank(&mut answer, rank, graph, options)?;
        entry["model"] = paths[rank].display().to_string().into();
        let excess_bytes =
            shortfall(&entry).map_or(0, |[budget, least]| least.saturating_sub(budget).max(1));
        Ok(Attempt { value: Report { rank, answer, plan, entry }, excess_bytes })
    };
    let job = match Job::new(graphs) {
        Ok(job) => job,
        Err(JobError::Unsafe(faults)) => {
            refuse(answer, &faults);
            return Ok(None);
        }
        Err(JobError::MissingRank(missing)) => {
            let note = excuse_missing_ranks(graphs, &paths[missing.call.rank], &missing)?;
            let plan = gather(answer, vec![attempt(0, graphs[0], options)?.value]);
            answer.lines.push(note);
            return Ok(plan);
        }
    };

    let Fitted { order, ranks, bound_bytes } = job.fit(options, attempt)?;
    let mut reports: Vec<_> = ranks.into_iter().map(|attempt| attempt.value).collect();
    for (rank, report) in reports.iter_mut().enumerate() {
        if report.rank != rank {
            refer_to_twin(report, &paths[rank], &paths[report.rank]);
        }
        if let Some(plan) = &mut report.plan {
            order.export(rank, graphs[rank], plan);
        }
        if !report.fits() && !order.edges[rank].is_empty() {
            restate_for_all_orders(report, &paths[rank], bound_bytes[rank]);
        }
    }
    let Some(plan) = gather(answer, reports) else { return Ok(None) };
    check_ranks(graphs, &plan.ranks).map_err(BadInput::unproved)?;
    if !answer.refusals.is_empty() {
        return Ok(Some(plan));
    }
    if !order.keys.is_empty() {
        let edges: usize = order.edges.iter().map(Vec::len).sum();
        answer.lines.push("The ranks cannot deadlock.".into());
        answer.row("collectives", order.keys.len());
        answer.row("added edges", edges);
    }
    answer.field("order", order.keys);
    Ok(Some(plan))
}

fn refer_to_twin(report: &mut Report, path: &Path, twin: &Path) {
    let line = format!("{}: the same as {}", path.display(), twin.display());
    let fits = report.fits();
    let Answer { lines, refusals, .. } = &mut report.answer;
    *if fits { lines } else { refusals } = vec![line];
    report.entry["model"] = path.display().to_string().into();
}

fn gather(answer: &mut Answer, reports: Vec<Report>) -> Option<Plan> {
    let (mut entries, mut plans) = (Vec::new(), Vec::new());
    for report in reports {
        answer.lines.extend(report.answer.lines);
        answer.refusals.extend(report.answer.refusals);
        entries.push(report.entry);
        plans.push(report.plan);
    }
    answer.field("ranks", entries);
    Some(Plan { ranks: plans.into_iter().collect::<Option<_>>()? })
}

fn refuse(answer: &mut Answer, faults: &[Fault]) {
    answer.refusals.extend(faults.iter().take(MAX_SHOWN_FAULTS).map(Fault::to_string));
    if faults.len() > MAX_SHOWN_FAULTS {
        answer
            .refusals
            .push(format!("and faults in {} more keys", faults.len() - MAX_SHOWN_FAULTS));
    }
    let with_keys = |fault: &Fault| {
        let mut entry = json!(fault);
        entry["keys"] = fault.keys().into();
        entry
    };
    answer.field("faults", faults.iter().map(with_keys).collect::<Value>());
}

/// The budget that a rank missed, and the least that works.
fn shortfall(entry: &Value) -> Option<[u64; 2]> {
    Some([entry["budget_bytes"].as_u64()?, entry["least_bytes"].as_u64()?])
}

/// What was proved under one order says nothing about the others: only `bound` holds for all.
fn restate_for_all_orders(report: &mut Report, path: &Path, bound: u64) {
    let is_for_one_pool = report.entry.get("pool").is_some();
    let Some([budget, least]) = shortfall(&report.entry).filter(|_| !is_for_one_pool) else {
        return;
    };
    let is_proved = bound > budget;
    report.entry["proved"] = is_proved.into();
    report.entry["bound_bytes"] = bound.into();
    report.answer.refusals = vec![format!(
        "{}: {} in {}: every schedule holds at least {}; under the best order of collectives found, the least budget that works is {} ({least} bytes)",
        path.display(),
        if is_proved { "cannot fit" } else { "no fit found" },
        size::show(budget),
        size::show(bound),
        size::show_at_least(least),
    )];
}
