//! A model's arena as a graph and a plan, for a report.

use lowwater::deploy::Placed;
use lowwater::graph::{Graph, GraphError, TensorSpec};
use lowwater::plan::{Placement, RankPlan};

/// Every other tensor's name starts with its index.
const TAIL: &str = "the tail: records, kernel state and variables";

/// The main subgraph, with the arena's tail as one more tensor that is always live.
#[derive(Clone, Debug)]
pub struct Chart {
    /// After tiling.
    pub graph: Graph,
    /// Its order and offsets.
    pub plan: RankPlan,
    /// Before tiling.
    pub unplanned: Graph,
}

impl Chart {
    /// `tail_bytes` is the given model's tail, and `arena_bytes` the new model's whole arena.
    pub(super) fn new(
        (graph, placed): &(Graph, Placed),
        arena_bytes: u64,
        unplanned: &Graph,
        tail_bytes: u64,
    ) -> Result<Self, GraphError> {
        let (offset, mut plan) = (placed.arena_bytes, placed.plan.clone());
        let bytes = arena_bytes.saturating_sub(offset);
        let pool = graph.pools()[0].name.clone();
        let tail = Placement { tensor: Some(TAIL.into()), step: None, pool, offset, bytes };
        plan.placements.get_or_insert_default().push(tail);
        plan.peak_bytes += bytes;
        plan.arena_bytes = Some(offset + bytes);
        Ok(Self {
            graph: with_tail(graph, bytes)?,
            plan,
            unplanned: with_tail(unplanned, tail_bytes)?,
        })
    }
}

fn with_tail(graph: &Graph, bytes: u64) -> Result<Graph, GraphError> {
    let mut spec = graph.spec().clone();
    spec.tensors.push(TensorSpec { name: TAIL.into(), bytes, ..TensorSpec::default() });
    spec.outputs.push(TAIL.into());
    Graph::new(spec)
}
