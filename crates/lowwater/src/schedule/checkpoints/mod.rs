//! The exact checkpoint solver of Feng and Huang (CVPR 2021). `docs/checkpoints.md` explains it.

mod choose;
mod division;
mod dominators;
mod flow;
mod forward;
mod recompute;
mod side_branches;
#[cfg(test)]
mod tests;

use crate::graph::{Graph, OpId, TensorId};
use forward::Forward;

/// The tensors to keep through the forward, and a schedule that recomputes the others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoints {
    /// The chosen tensors, in the order they are written.
    pub tensors: Vec<TensorId>,
    /// Their bytes plus those of the largest segment. This is not the schedule's peak.
    pub objective_bytes: u64,
    /// The bytes of the largest segment.
    pub segment_bytes: u64,
    /// No choice has a smaller objective. It equals `objective_bytes` unless the work ran out.
    pub objective_bound_bytes: u64,
    /// A valid schedule in which no operator runs more than twice.
    pub schedule: Vec<OpId>,
}

/// Chooses the checkpoints with the least bytes plus largest recomputed segment.
///
/// A graph that lacks a forward or a backward has nothing to recompute, and keeps its plain order.
///
/// ```
/// let text = std::fs::read_to_string("tests/fixtures/graph-v1.json")?;
/// let graph = lowwater::format::graph_from_json(&text)?;
/// let chosen = lowwater::schedule::checkpoints::solve(&graph);
/// assert_eq!(chosen.objective_bytes, chosen.objective_bound_bytes);
/// let proof = lowwater::check::replay(&graph, &chosen.schedule)?;
/// assert!(proof.repeats < graph.ops().len());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn solve(graph: &Graph) -> Checkpoints {
    let forward = Forward::of(graph);
    let pieces = division::divide(&forward.flow);
    let (choice, objective_bound_bytes) =
        choose::best_choice(&forward.flow.vertices, &pieces, choose::WORK_LIMIT);

    let mut dropped = forward.droppable.clone();
    let mut tensors = Vec::new();
    for &op in graph.plain_order() {
        if forward.vertex_of[op].is_some_and(|vertex| choice.is_checkpoint[vertex]) {
            dropped[op] = false;
            tensors.extend(graph.ops()[op].writes.iter().filter(|&&t| forward.flows_on[t]));
        }
    }
    Checkpoints {
        tensors,
        objective_bytes: choice.objective_bytes(),
        segment_bytes: choice.segment_bytes,
        objective_bound_bytes,
        schedule: recompute::schedule(graph, &forward, dropped),
    }
}
