//! Replays a plan and proves that each read finds the value that the graph meant.
//!
//! This shares no code with the searches, so that their faults cannot hide in it.

mod error;
mod memory;
#[cfg(test)]
pub(crate) mod random_graph;
mod ranks;
mod segments;
#[cfg(test)]
mod tests;
mod transfers;

use std::collections::{BTreeMap, HashMap};

use index_vec::{IndexVec, index_vec};
use serde::Serialize;

use crate::graph::{Graph, Op, OpId, TensorId};
use crate::plan::{Direction, RankPlan, Transfer};
pub use error::{CheckError, PlacementFault, StepFault, TransferFault};
pub use ranks::{Blocked, RanksError, check_ranks};
use transfers::Event;
pub use transfers::{Traffic, resolve_transfers};

/// What the replay of a valid schedule measured.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Proof {
    /// The bytes held by the largest step.
    pub peak_bytes: u64,
    /// The first step that holds that much, counted from 0. An empty schedule has none.
    pub peak_step: Option<usize>,
    /// How many steps are repeats.
    pub repeats: usize,
    /// The cost of the repeats, and the time lost to transfers, over the cost of the graph: 0.1 is
    /// 10%.
    pub added_cost: f64,
    /// The same for floating-point operations.
    pub added_flops: f64,
    /// The bytes used of each pool, if the plan has placements.
    pub pool_bytes: Option<BTreeMap<String, u64>>,
    /// What crosses the link, if anything does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Traffic>,
}

/// Proves that `plan` computes `graph` within the bytes that it claims.
///
/// ```
/// use lowwater::{check::check, plan::RankPlan};
///
/// let text = std::fs::read_to_string("tests/fixtures/branches.json")?;
/// let graph = lowwater::format::graph_from_json(&text)?;
/// let mut plan = RankPlan::new(&graph, graph.plain_order(), 210);
/// assert_eq!(check(&graph, &plan)?.peak_step, Some(2));
/// plan.schedule.reverse();
/// assert!(check(&graph, &plan).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn check(graph: &Graph, plan: &RankPlan) -> Result<Proof, CheckError> {
    let schedule = resolve(graph, &plan.schedule)?;
    let mut proof = replay_with(graph, &schedule, &resolve_transfers(graph, plan)?)?;
    segments::verify(plan)?;
    for (field, claim) in [("peak_bytes", Some(plan.peak_bytes)), ("arena_bytes", plan.arena_bytes)]
    {
        if let (Some(claimed), Some(step)) = (claim, proof.peak_step)
            && claimed < proof.peak_bytes
        {
            let fault = StepFault::HoldsMore { held: proof.peak_bytes, field, claimed };
            return Err(CheckError::Step { step, op: plan.schedule[step].clone(), fault });
        }
    }
    if let Some(placements) = &plan.placements {
        let pool_bytes = memory::verify(graph, &schedule, placements)?;
        let used = pool_bytes.values().fold(0, |sum: u64, &bytes| sum.saturating_add(bytes));
        let claimed = plan.arena_bytes.unwrap_or(0);
        if used > claimed {
            return Err(CheckError::PastArena { used, claimed });
        }
        proof.pool_bytes = Some(pool_bytes);
    }
    let arena_bytes = plan.arena_bytes.filter(|_| !plan.budget_is_for_peak);
    let needed = plan.peak_bytes.max(arena_bytes.unwrap_or(0));
    match plan.budget_bytes {
        Some(budget) if needed > budget => Err(CheckError::OverBudget { needed, budget }),
        _ => Ok(proof),
    }
}

/// Proves that `schedule`, whose ids are those of `graph`, is valid, and measures it.
pub fn replay(graph: &Graph, schedule: &[OpId]) -> Result<Proof, CheckError> {
    replay_with(graph, schedule, &[])
}

/// The same, for a schedule that makes `transfers`.
pub fn replay_with(
    graph: &Graph,
    schedule: &[OpId],
    transfers: &[Transfer],
) -> Result<Proof, CheckError> {
    let runs = verify(graph, schedule)?;
    let traffic = transfers::verify(graph, schedule, transfers)?;
    let held = held_bytes(graph, schedule, transfers);
    let peak_bytes = held.iter().copied().max().unwrap_or(0);
    let added = |amount: fn(&Op) -> u64| {
        let once: f64 = graph.ops().iter().map(|op| amount(op) as f64).sum();
        let again = graph.ops().iter().zip(&runs).map(|(op, n)| amount(op) as f64 * (n - 1) as f64);
        if once > 0.0 { again.sum::<f64>() / once } else { 0.0 }
    };
    Ok(Proof {
        peak_bytes,
        peak_step: held.iter().position(|&bytes| bytes == peak_bytes),
        repeats: schedule.len() - graph.ops().len(),
        added_cost: added(|op| op.cost) + traffic.map_or(0.0, |it| it.overhead + it.waiting),
        added_flops: added(|op| op.flops),
        pool_bytes: None,
        traffic,
    })
}

/// The operators of a plan's schedule, as ids.
pub fn resolve(graph: &Graph, names: &[String]) -> Result<Vec<OpId>, CheckError> {
    let ids: HashMap<_, _> =
        graph.ops().indices().map(|op| (&graph.op_spec(op).name, op)).collect();
    let find = |(step, name): (usize, &String)| {
        let unknown = || CheckError::Step { step, op: name.clone(), fault: StepFault::Unknown };
        ids.get(name).copied().ok_or_else(unknown)
    };
    names.iter().enumerate().map(find).collect()
}

/// Applies every rule of order, and returns how often each operator runs.
fn verify(graph: &Graph, schedule: &[OpId]) -> Result<IndexVec<OpId, usize>, CheckError> {
    let name = |op: OpId| graph.op_spec(op).name.clone();
    let mut runs: IndexVec<OpId, usize> = index_vec![0; graph.ops().len()];
    let mut latest_first_run: Option<OpId> = None;
    for (step, &id) in schedule.iter().enumerate() {
        let op = &graph.ops()[id];
        let refuse = |fault| Err(CheckError::Step { step, op: name(id), fault });
        if runs[id] > 0 && !op.repeatable {
            return refuse(StepFault::NotRepeatable);
        }
        for &read in &op.reads {
            let tensor = || graph.tensor_spec(read).name.clone();
            if let Some(writer) = graph.tensors()[read].writer.filter(|&by| runs[by] == 0) {
                return refuse(StepFault::Unwritten { tensor: tensor(), writer: name(writer) });
            }
            if let Some(by) = graph.tensors()[read].overwritten_by.filter(|&by| runs[by] > 0) {
                return refuse(StepFault::Overwritten { tensor: tensor(), by: name(by) });
            }
        }
        if runs[id] == 0 {
            if let Some(&awaited) = op.after.iter().find(|&&before| runs[before] == 0) {
                return refuse(StepFault::TooEarly { awaited: name(awaited) });
            }
            let previous = latest_first_run.replace(id);
            if let Some(later) = previous.filter(|&other| graph.ops()[other].phase > op.phase) {
                return refuse(StepFault::PhaseOver { phase: op.phase, later: name(later) });
            }
        }
        runs[id] += 1;
    }
    match runs.position(|&count| count == 0) {
        Some(op) => Err(CheckError::NeverRuns { op: name(op) }),
        None => Ok(runs),
    }
}

/// The bytes that each step holds, if `schedule` and `transfers` are valid.
///
/// Going backwards, the first read met is a copy's last. A tensor has one live copy at most, so the
/// graph's limit on total bytes rules out overflow.
pub fn held_bytes(graph: &Graph, schedule: &[OpId], transfers: &[Transfer]) -> Vec<u64> {
    let tensors = graph.tensors();
    let mut needed_later: IndexVec<TensorId, bool> = tensors.iter().map(|t| t.is_output).collect();
    let mut live: u64 = tensors.iter().filter(|t| t.is_output).map(|t| t.bytes).sum();
    let mut held = vec![0; schedule.len()];
    let mut events = transfers::events(transfers);
    for (step, &id) in schedule.iter().enumerate().rev() {
        let op = &graph.ops()[id];
        let mut only_here = op.workspace;
        for &write in &op.writes {
            if std::mem::take(&mut needed_later[write]) {
                live -= tensors[write].bytes;
            }
            let dying = tensors[write].shares.iter().filter(|share| !needed_later[share.input]);
            only_here += tensors[write].bytes.saturating_sub(dying.map(|share| share.bytes).sum());
        }
        for &read in &op.reads {
            if !std::mem::replace(&mut needed_later[read], true) {
                live += tensors[read].bytes;
            }
        }
        held[step] = live + only_here;
        // A transfer uses its near copy until the wait, and the start of a reload makes that copy.
        while let Some(Event { direction, is_wait, index, .. }) = events.pop_if(|e| e.step == step)
        {
            let tensor = transfers[index].tensor;
            if is_wait && !std::mem::replace(&mut needed_later[tensor], true) {
                live += tensors[tensor].bytes;
            } else if !is_wait && direction == Direction::Reload {
                needed_later[tensor] = false;
                live -= tensors[tensor].bytes;
            }
        }
    }
    held
}
