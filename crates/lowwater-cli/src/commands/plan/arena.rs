//! The part of `lowwater plan` that gives offsets.

use std::path::Path;

use lowwater::deploy::{DeployError, Deployment, Placed, deploy, place};
use lowwater::graph::Graph;
use lowwater::plan::RankPlan;
use lowwater::{Options, Outcome, Strategy, arena, size};
use serde_json::{Value, json};

use super::Planned;
use crate::answer::{Answer, BadInput, bytes, counted, percent};

/// The search for a training step's schedule has used most of the time that a user will wait.
const HURRIED_EFFORT: f64 = 0.01;

/// A hurried arena that is further above the peak than this is worth a full search.
const TOLERATED_WASTE: f64 = 0.03;

/// Plans a graph whose budget bounds its arena.
pub fn plan_for_arena(
    answer: &mut Answer,
    graph: &Graph,
    path: &Path,
    options: &Options,
) -> Planned {
    if options.strategy != Strategy::Search {
        return Err(BadInput::in_file(path, "--strategy checkpoints is only for training steps"));
    }
    let error = match deploy(graph, options) {
        Ok(deployment) => {
            let ops = counted(graph.ops().len(), "operator");
            answer.lines.push(format!("{}: {ops}", path.display()));
            let entry = describe(answer, graph, &deployment);
            return Ok((Some(deployment.placed.plan), entry));
        }
        Err(error) => error,
    };
    let entry = match &error {
        DeployError::OverBudget(over) => {
            let op = over.least.proof.peak_step.map(|step| &over.least.plan.schedule[step]);
            json!({
                "fits": false,
                "proved": over.is_proved(),
                "budget_bytes": over.budget_bytes,
                "least_bytes": over.least.arena_bytes,
                "bound_bytes": over.bound_bytes,
                "op": op,
            })
        }
        DeployError::PoolOverflows(overflow) => json!({
            "fits": false,
            "proved": false,
            "pool": overflow.pool,
            "budget_bytes": overflow.capacity,
            "least_bytes": overflow.least_bytes,
        }),
        _ => return Err(BadInput::in_file(path, error)),
    };
    answer.refusals.push(format!("{}: {error}", path.display()));
    let DeployError::OverBudget(over) = error else { return Ok((None, entry)) };
    Ok((Some(over.least.plan), entry))
}

/// Places a schedule that was chosen for its peak, and adds the arena to the summary and `entry`.
pub fn add_offsets(
    answer: &mut Answer,
    entry: &mut Value,
    graph: &Graph,
    outcome: &Outcome,
    options: &Options,
) -> Result<RankPlan, DeployError> {
    let pack = |effort| {
        place(
            graph,
            &outcome.schedule,
            &arena::Options { effort, threads: options.threads, ..arena::Options::default() },
        )
    };
    let mut placed = pack(HURRIED_EFFORT)?;
    let tolerated = placed.plan.peak_bytes as f64 * (1.0 + TOLERATED_WASTE);
    if placed.arena_bytes as f64 > tolerated && options.time_limit.is_none() {
        placed = std::cmp::min_by_key(placed, pack(options.effort)?, |placed| placed.arena_bytes);
    }
    describe_arena(answer, entry, &placed);
    let budget_bytes = outcome.plan.budget_bytes;
    Ok(RankPlan { budget_bytes, budget_is_for_peak: budget_bytes.is_some(), ..placed.plan })
}

/// Adds the rows of the summary, and returns the same as JSON.
fn describe(answer: &mut Answer, graph: &Graph, deployment: &Deployment) -> Value {
    let Placed { plan, proof, .. } = &deployment.placed;
    let mut entry = json!({
        "fits": true,
        "plain_peak_bytes": deployment.plain_peak_bytes,
        "peak_bytes": plan.peak_bytes,
        "budget_bytes": plan.budget_bytes,
        "floor_bytes": graph.floor().0,
        "order_bound_bytes": deployment.order_bound_bytes,
        "optimal": deployment.is_optimal(),
        "repeats": proof.repeats,
        "added_cost": proof.added_cost,
        "added_flops": proof.added_flops,
    });
    answer.row("unplanned", size::show(deployment.plain_peak_bytes));
    answer.row("peak", bytes(plan.peak_bytes));
    describe_arena(answer, &mut entry, &deployment.placed);
    if let Some(budget) = plan.budget_bytes {
        answer.row("budget", bytes(budget));
    }
    answer.row("floor", size::show(graph.floor().0));
    if proof.repeats > 0 {
        answer.row("repeats", proof.repeats);
        answer.row("added cost", percent(proof.added_cost));
        answer.row("added FLOPs", percent(proof.added_flops));
    } else if deployment.is_optimal() {
        answer.row("bound", "no order has a smaller arena");
    } else {
        answer.row("bound", format!("every order needs {}", bytes(deployment.order_bound_bytes)));
    }
    entry
}

fn describe_arena(answer: &mut Answer, entry: &mut Value, placed: &Placed) {
    answer.row("arena", bytes(placed.arena_bytes));
    let named = placed.proof.pool_bytes.iter().flatten().filter(|(name, _)| !name.is_empty());
    named.for_each(|(name, &used)| answer.row("", format!("{} in pool {name}", bytes(used))));
    entry["arena_bytes"] = placed.arena_bytes.into();
    entry["pool_bytes"] = json!(placed.proof.pool_bytes);
}
