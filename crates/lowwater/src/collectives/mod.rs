//! Gives the collectives of all ranks one order, so that no rank can deadlock.
//! `docs/collectives.md` has the method.

mod alternatives;
mod cycle;
mod fault;
mod fit;
mod matching;
mod merged;
mod sort;
#[cfg(test)]
mod tests;
mod twins;

use crate::graph::{Graph, OpId};
use crate::plan::RankPlan;
pub use fault::{Call, Fault, JobError, MissingRank, Wait, show_ranks};
pub use fit::{Attempt, Fitted};
use merged::Merged;
use sort::Sorted;

/// One order of all the collectives of a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order {
    /// Every key, in running order.
    pub keys: Vec<u64>,
    /// For each rank, the neighbours in that order that its graph does not already link.
    pub edges: Vec<Vec<[OpId; 2]>>,
}

/// The graphs of all ranks, which are known to have a safe order.
pub struct Job<'a> {
    merged: Merged<'a>,
    first: Sorted,
}

impl<'a> Job<'a> {
    /// Orders the collectives of `graphs`, one for each rank, or says why no order is safe.
    ///
    /// Time is linear in the size of the graphs, apart from logarithms.
    ///
    /// ```
    /// let rank = |[first, second]: [u64; 2]| {
    ///     lowwater::format::graph_from_json(&format!(
    ///         r#"{{"format": "lowwater-graph", "version": 1, "tensors": [], "ops": [
    ///             {{"name": "a", "reads": [], "writes": [], "collective": {{"key": {first}}}}},
    ///             {{"name": "b", "reads": [], "writes": [], "collective": {{"key": {second}}}}}]}}"#
    ///     ))
    /// };
    /// // As given, each rank would wait for the other.
    /// let graphs = [&rank([1, 2])?, &rank([2, 1])?];
    /// assert_eq!(lowwater::collectives::Job::new(&graphs)?.order().keys, [2, 1]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn new(graphs: &'a [&'a Graph]) -> Result<Self, JobError> {
        let merged = Merged::new(graphs)?;
        Ok(Self { first: sort::largest_first(&merged)?, merged })
    }

    /// The order that takes the largest ready key first. Schedules that keep its edges are safe.
    pub fn order(&self) -> &Order {
        &self.first.order
    }
}

/// Pins the collectives to the graph's plain order, for a rank that is planned without the others.
pub fn keep_given_order(graph: Graph) -> Graph {
    let is_collective = |op: &&OpId| graph.op_spec(**op).collective.is_some();
    let given: Vec<OpId> = graph.plain_order().iter().filter(is_collective).copied().collect();
    let edges: Vec<_> = given.array_windows().copied().collect();
    if edges.is_empty() { graph } else { graph.with_edges(&edges).expect("a valid order's edges") }
}

impl Order {
    /// Writes the edges of `rank`, whose graph is `graph`, and its wait lists into its plan.
    pub fn export(&self, rank: usize, graph: &Graph, plan: &mut RankPlan) {
        let collectives = graph.spec().ops.iter().filter(|op| op.collective.is_some());
        plan.wait_for = collectives.map(|op| (op.name.clone(), Vec::new())).collect();
        plan.edges.clear();
        for edge in &self.edges[rank] {
            let [first, second] = edge.map(|op| graph.op_spec(op));
            let keys = first.collective.iter().map(|collective| collective.key);
            plan.wait_for.insert(second.name.clone(), keys.collect());
            plan.edges.push([first.name.clone(), second.name.clone()]);
        }
    }
}
