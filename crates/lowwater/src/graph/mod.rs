//! The validated, immutable graph that every pass borrows. `docs/formats.md` has the memory model.

mod build;
mod collective;
mod error;
mod limits;
mod order;
mod pools;
mod share;
mod spec;
#[cfg(test)]
mod tests;
mod traits;

use index_vec::IndexVec;

pub use error::GraphError;
pub use limits::{MAX_FAR_COST, MAX_OPS, MAX_POOLS, MAX_TOTAL};
pub use share::Share;
pub use spec::{
    Collective, FarSpec, GraphSpec, OpSpec, OverlapSpec, PartSpec, PoolSpec, TensorSpec, ViewSpec,
};
pub use traits::{Device, Dim};

index_vec::define_index_type! {
    /// An operator's position in [`GraphSpec::ops`].
    pub struct OpId = u32;
}

index_vec::define_index_type! {
    /// A tensor's position in [`GraphSpec::tensors`].
    pub struct TensorId = u32;
}

/// A tensor as the passes see it.
#[derive(Clone, Debug, Default)]
pub struct Tensor {
    /// What a live copy counts for: 0 for a view, a resident tensor and its later versions.
    pub bytes: u64,
    /// The operator that writes it. Without one, it is live from the start.
    pub writer: Option<OpId>,
    /// The operators that read it or a view of it, each once.
    pub readers: Vec<OpId>,
    /// Whether it or a view of it is a graph output.
    pub is_output: bool,
    /// Inputs of the writer, none smaller than this tensor and none offered to another output.
    /// If a step is the last read of a copy of any, this tensor's bytes do not count in that step.
    /// Holds the overwritten version, if there is one.
    pub reuses: Vec<TensorId>,
    /// Every way that it may lie over an input that dies as it is written, `reuses` among them.
    pub shares: Vec<Share>,
    /// The index in [`Graph::pools`] of the memory that it must go in. `None` is any.
    pub pool: Option<usize>,
    /// The operator that destroys this version. It is never repeatable.
    pub overwritten_by: Option<OpId>,
    /// Whether it may be offloaded, which takes bytes and a far place.
    pub may_leave: bool,
}

impl Tensor {
    /// The bytes that writing it adds to its step, given which inputs die there.
    pub(crate) fn fresh_bytes(&self, dies: impl Fn(TensorId) -> bool) -> u64 {
        let shared = self.shares.iter().filter(|share| dies(share.input));
        shared.fold(self.bytes, |fresh, share| fresh.saturating_sub(share.bytes))
    }
}

/// An operator as the passes see it.
#[derive(Clone, Debug)]
pub struct Op {
    /// Inputs, each once, with views replaced by their storage, and any version it overwrites.
    pub reads: Vec<TensorId>,
    /// Outputs.
    pub writes: Vec<TensorId>,
    /// Time of one run.
    pub cost: u64,
    /// Floating-point operations of one run.
    pub flops: u64,
    /// Bytes held only while it runs.
    pub workspace: u64,
    /// Whether it may run more than once.
    pub repeatable: bool,
    /// First runs go in order of phase.
    pub phase: u32,
    /// Operators whose first run precedes this one's.
    pub after: Vec<OpId>,
    /// Other operators that overwrite an input: every run of this one precedes each of them.
    pub deadlines: Vec<OpId>,
}

/// Operators and tensors that are known to have a valid schedule.
#[derive(Clone, Debug)]
pub struct Graph {
    spec: GraphSpec,
    tensors: IndexVec<TensorId, Tensor>,
    ops: IndexVec<OpId, Op>,
    order: Vec<OpId>,
    pools: Vec<PoolSpec>,
}

impl Graph {
    /// Validates `spec`.
    pub fn new(spec: GraphSpec) -> Result<Self, GraphError> {
        limits::check(&spec)?;
        let (mut tensors, ops) = build::resolve(&spec)?;
        let order = order::plain_order(&spec, &tensors, &ops)?;
        let pools = pools::assign(&spec, &mut tensors)?;
        Ok(Self { spec, tensors, ops, order, pools })
    }

    /// The same graph, in which the second operator of each pair also comes after the first.
    pub fn with_edges(&self, edges: &[[OpId; 2]]) -> Result<Self, GraphError> {
        let mut graph = self.clone();
        for &[first, second] in edges {
            graph.spec.ops[second.index()].after.push(self.op_spec(first).name.clone());
            graph.ops[second].after.push(first);
        }
        graph.order = order::plain_order(&graph.spec, &graph.tensors, &graph.ops)?;
        Ok(graph)
    }

    /// The graph as it was given.
    pub fn spec(&self) -> &GraphSpec {
        &self.spec
    }

    /// Every tensor.
    pub fn tensors(&self) -> &IndexVec<TensorId, Tensor> {
        &self.tensors
    }

    /// Every operator.
    pub fn ops(&self) -> &IndexVec<OpId, Op> {
        &self.ops
    }

    /// The declared pools or, if there are none, an unnamed one and those that tensors name.
    pub fn pools(&self) -> &[PoolSpec] {
        &self.pools
    }

    /// The pool that workspaces must go in. `None` is any.
    pub(crate) fn workspace_pool(&self) -> Option<usize> {
        self.spec.pools.is_empty().then_some(0)
    }

    /// Whether any tensor is a sub-tensor of another, or may overlap one in part.
    pub fn shares_in_part(&self) -> bool {
        self.tensors.iter().any(|tensor| tensor.shares.len() > tensor.reuses.len())
    }

    /// An operator's name, kind and module.
    pub fn op_spec(&self, op: OpId) -> &OpSpec {
        &self.spec.ops[op.index()]
    }

    /// A tensor's name and declared size.
    pub fn tensor_spec(&self, tensor: TensorId) -> &TensorSpec {
        &self.spec.tensors[tensor.index()]
    }

    /// A valid schedule with no repeats: the given order, if that is valid.
    pub fn plain_order(&self) -> &[OpId] {
        &self.order
    }

    /// The least that a step running `op` holds: reads, writes and workspace, less reuse.
    pub fn footprint(&self, op: OpId) -> u64 {
        let op = &self.ops[op];
        let fresh = op.writes.iter().map(|&t| self.tensors[t].fresh_bytes(|_| true));
        op.reads.iter().map(|&t| self.tensors[t].bytes).chain(fresh).sum::<u64>() + op.workspace
    }

    /// The largest footprint, which no schedule can beat, and the first operator that has it.
    pub fn floor(&self) -> (u64, Option<OpId>) {
        let largest = self.ops.indices().rev().max_by_key(|&op| self.footprint(op));
        (largest.map_or(0, |op| self.footprint(op)), largest)
    }
}
