//! Memory over time with the plan and without it, both as the checker counts it.

use lowwater::check::held_bytes;
use lowwater::graph::{Graph, OpId};
use lowwater::plan::Transfer;
use serde::Serialize;

use crate::Rank;
use crate::exact::Exact;

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Timeline {
    /// The operator of each step.
    steps: Vec<usize>,
    held: Vec<Exact>,
    /// For each step, what the plain order holds when it has done as much of the work.
    held_before: Vec<Exact>,
    backward_step: Option<usize>,
}

impl Timeline {
    pub fn new(rank: &Rank, schedule: &[OpId], transfers: &[Transfer]) -> Self {
        let (graph, unplanned) = (rank.graph, rank.unplanned);
        let mut has_run = vec![false; graph.ops().len()];
        let is_first: Vec<_> =
            schedule.iter().map(|op| !std::mem::replace(&mut has_run[op.index()], true)).collect();
        // A cost of 0 still takes a turn.
        let work = |graph: &Graph, op: OpId| graph.ops()[op].cost + 1;
        let plain = unplanned.plain_order();
        let before: Vec<_> = plain
            .iter()
            .map(|&op| work(unplanned, op))
            .zip(held_bytes(unplanned, plain, &[]))
            .collect();
        let new_work: Vec<_> = (schedule.iter().zip(&is_first))
            .map(|(&op, &is_first)| if is_first { work(graph, op) } else { 0 })
            .collect();

        // Each half is lined up by itself, since a rewrite adds more steps to one than the other.
        let halves = rank.backward_phase.and_then(|phase| {
            let forward_ops = |graph: &Graph| {
                let count = graph.ops().iter().filter(|op| op.phase < phase).count();
                (1..graph.ops().len()).contains(&count).then_some(count)
            };
            let mut first_runs = (0..schedule.len()).filter(|&step| is_first[step]);
            Some((first_runs.nth(forward_ops(graph)? - 1)? + 1, forward_ops(unplanned)?))
        });
        let (step, plain_step) = halves.unwrap_or((0, 0));
        let mut held_before = stretch(&before[..plain_step], &new_work[..step]);
        held_before.extend(stretch(&before[plain_step..], &new_work[step..]));
        Self {
            steps: schedule.iter().map(|op| op.index()).collect(),
            held: held_bytes(graph, schedule, transfers).into_iter().map(Exact).collect(),
            held_before,
            backward_step: halves.map(|(step, _)| step),
        }
    }
}

/// For each step of `new_work`, the most that is held over the same share of the work in `before`,
/// whose steps are pairs of work and bytes. No peak is lost, and a repeat stands still.
fn stretch(before: &[(u64, u64)], new_work: &[u64]) -> Vec<Exact> {
    // Each is scaled by the other's total, so that both end together with no rounding.
    let total_before: u128 = before.iter().map(|&(work, _)| u128::from(work)).sum();
    let total: u128 = new_work.iter().copied().map(u128::from).sum();
    let mut steps = before.iter();
    let (mut reached, mut reached_before, mut held) = (0, 0, 0);
    let most_held = |&work: &u64| {
        let mut most = if reached_before > reached || work == 0 { held } else { 0 };
        reached += u128::from(work) * total_before;
        while reached_before < reached
            && let Some(&(work, bytes)) = steps.next()
        {
            reached_before += u128::from(work) * total;
            (held, most) = (bytes, most.max(bytes));
        }
        Exact(most)
    };
    new_work.iter().map(most_held).collect()
}
