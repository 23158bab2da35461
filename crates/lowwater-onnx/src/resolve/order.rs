//! Sorts a graph's nodes. ONNX requires them sorted, but editing tools often leave them not.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use crate::OnnxError;
use crate::proto::{GraphProto, NodeProto, Setting};

/// The positions of `nodes`, in the valid order nearest to the given one.
pub(super) fn sorted(nodes: &[NodeProto]) -> Result<Vec<usize>, OnnxError> {
    let mut makers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        makers.extend(node.outputs.iter().filter(|name| !name.is_empty()).map(|&n| (n, index)));
    }
    let makers_of = |node: &NodeProto| -> Vec<usize> {
        needs(node).iter().filter_map(|name| makers.get(name).copied()).collect()
    };
    let waits_for: Vec<_> = nodes.iter().map(makers_of).collect();
    let mut followers = vec![Vec::new(); nodes.len()];
    for (index, makers) in waits_for.iter().enumerate() {
        makers.iter().for_each(|&maker| followers[maker].push(index));
    }
    let mut waiting: Vec<_> = waits_for.iter().map(Vec::len).collect();
    let mut ready: BinaryHeap<_> =
        (0..nodes.len()).filter(|&index| waiting[index] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &follower in &followers[index] {
            waiting[follower] -= 1;
            if waiting[follower] == 0 {
                ready.push(Reverse(follower));
            }
        }
    }
    match waiting.iter().position(|&count| count > 0) {
        None => Ok(order),
        Some(stuck) => {
            let NodeProto { name, op_type, .. } = nodes[stuck];
            let place = format!("node {stuck}, {name:?} ({op_type})");
            Err(OnnxError::invalid(place, "its inputs depend on a cycle of nodes"))
        }
    }
}

pub(super) fn needs<'p>(node: &NodeProto<'p>) -> Vec<&'p str> {
    let mut names = node.inputs.clone();
    for attribute in &node.attributes {
        if let Setting::Graph(graph, _) = &attribute.setting {
            names.extend(free_names(graph));
        }
    }
    names
}

/// The names that `graph` uses and does not define.
pub(super) fn free_names<'p>(graph: &GraphProto<'p>) -> BTreeSet<&'p str> {
    let results = graph.outputs.iter().map(|output| output.name);
    let mut names: BTreeSet<_> = graph.nodes.iter().flat_map(needs).chain(results).collect();
    let inputs = graph.inputs.iter().map(|input| input.name);
    let constants = graph.initializers.iter().map(|&(name, _)| name);
    let made = graph.nodes.iter().flat_map(|node| node.outputs.iter().copied());
    for defined in inputs.chain(constants).chain(made).chain([""]) {
        names.remove(defined);
    }
    names
}
