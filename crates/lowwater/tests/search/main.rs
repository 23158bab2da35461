//! The planner, judged by the checker, by an exact oracle and by the best known schedules.

mod best_known;
mod goals;
mod graphs;
mod layers;
mod offloading;
mod oracle;
mod properties;
#[path = "../shared/mod.rs"]
mod shared;
mod sweep;

use lowwater::graph::Graph;
use lowwater::{Goal, Limits, Options, Outcome, PlanError};

fn try_plan(graph: &Graph, goal: Goal, effort: f64) -> Result<Outcome, PlanError> {
    lowwater::plan(graph, &Options::new(goal).with_limits(Limits::default().scaled(effort)))
}

fn added_cost(graph: &Graph, outcome: &Outcome) -> u64 {
    let runs: u64 = outcome.schedule.iter().map(|&op| graph.ops()[op].cost).sum();
    runs - graph.ops().iter().map(|op| op.cost).sum::<u64>()
}
