//! Finds the ranks that one plan can serve. Most jobs run a few programs on many ranks.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::graph::{Graph, GraphSpec, OpSpec};

/// For each rank, itself or an earlier one whose graph differs only in whom its collectives meet.
pub(super) fn first_twins(graphs: &[&Graph]) -> Vec<usize> {
    let mut firsts = HashMap::new();
    let first_twin = |(rank, graph): (usize, &&Graph)| {
        let first = *firsts.entry(fingerprint(graph)).or_insert(rank);
        if are_twins(graphs[first].spec(), graph.spec()) { first } else { rank }
    };
    graphs.iter().enumerate().map(first_twin).collect()
}

fn fingerprint(graph: &Graph) -> u64 {
    let mut hasher = DefaultHasher::new();
    graph.tensors().iter().for_each(|tensor| tensor.bytes.hash(&mut hasher));
    for (op, spec) in graph.ops().iter().zip(&graph.spec().ops) {
        (&spec.name, &op.reads, &op.after, op.cost, op.workspace).hash(&mut hasher);
    }
    hasher.finish()
}

fn are_twins(a: &GraphSpec, b: &GraphSpec) -> bool {
    let local = |op: &OpSpec| {
        let mut op = op.clone();
        (op.collective.take().map(|collective| collective.wait), op)
    };
    let GraphSpec { tensors, ops, outputs, pools, far } = a;
    (tensors, outputs, pools, far) == (&b.tensors, &b.outputs, &b.pools, &b.far)
        && ops.len() == b.ops.len()
        && ops.iter().zip(&b.ops).all(|(a, b)| a == b || local(a) == local(b))
}
