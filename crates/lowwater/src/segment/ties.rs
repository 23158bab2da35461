//! Merges each operator that is barred from a boundary with the neighbours that it needs.

use std::cmp::Reverse;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use super::constraints::{Clusters, Unit};
use super::dag::Dag;
use super::problem::{Assignment, Problem};
use crate::work::meter::Meter;

/// The work of one round, for each node.
const ROUND_WORK: u64 = 40;

/// A node that can be in a segment only with all of its partners.
pub(super) struct Tie {
    pub node: usize,
    pub partners: Vec<usize>,
}

/// A problem with no ties left: each is inside one node, or its operator is the host's.
pub(super) struct Bound<'a> {
    pub dag: Dag,
    pub units: Vec<Option<Unit<'a>>>,
    /// The new node of each old one.
    pub node_of: Vec<usize>,
}

/// Hands the host each node with a partner there, and so on from it.
pub(super) fn evict_stranded(units: &mut [Option<Unit>], ties: &[Tie]) {
    let mut dependants = vec![Vec::new(); units.len()];
    for tie in ties {
        tie.partners.iter().for_each(|&partner| dependants[partner].push(tie.node));
    }
    let mut on_host: Vec<_> = (0..units.len()).filter(|&node| units[node].is_none()).collect();
    while let Some(node) = on_host.pop() {
        on_host.extend(dependants[node].iter().filter(|&&tied| units[tied].take().is_some()));
    }
}

pub(super) fn bind<'a>(problem: Problem<'a>, ties: &[Tie], meter: &mut Meter) -> Bound<'a> {
    let (dag, mut units) = (problem.dag, problem.units.to_vec());
    let clusters = loop {
        let live: Vec<_> = ties.iter().filter(|tie| units[tie.node].is_some()).collect();
        let mut clusters = Clusters::new(&units);
        let conflicts =
            |tie: &&Tie| !clusters.merge(tie.partners.iter().copied().chain([tie.node]));
        let mut refused: Vec<_> = live.iter().copied().filter(conflicts).collect();
        if refused.is_empty() {
            let has_time = meter.spend(ROUND_WORK * dag.len() as u64);
            for mut knot in close_cycles(dag, &mut clusters, &live) {
                // A tie that spans more of the graph is likelier to be the one around the host.
                knot.sort_by_key(|tie| {
                    Reverse(tie.partners.iter().map(|partner| partner.abs_diff(tie.node)).max())
                });
                refused.extend(&knot[..if has_time { 1 } else { knot.len().div_ceil(2) }]);
            }
        }
        if refused.is_empty() {
            break clusters;
        }
        refused.iter().for_each(|tie| units[tie.node] = None);
        evict_stranded(&mut units, ties);
    };
    let groups = Assignment::new((0..dag.len()).map(|node| Some(clusters.root(node))));
    let (dag, node_of) = dag.contract(&groups);
    let mut units = vec![None; dag.len()];
    for (old, &new) in node_of.iter().enumerate() {
        units[new] = clusters.unit(old);
    }
    Bound { dag, units, node_of }
}

/// Merges the clusters of each cycle. Returns the ties within each that cannot merge.
fn close_cycles<'t>(dag: &Dag, clusters: &mut Clusters, ties: &[&'t Tie]) -> Vec<Vec<&'t Tie>> {
    let root = |node| NodeIndex::new(clusters.root(node));
    let quotient = DiGraph::<(), ()>::from_edges(dag.edges().map(|(a, b)| (root(a), root(b))));
    let (mut knots, mut knot_of) = (Vec::new(), vec![None; dag.len()]);
    for cycle in kosaraju_scc(&quotient).into_iter().filter(|component| component.len() > 1) {
        if !clusters.merge(cycle.iter().map(|root| root.index())) {
            cycle.iter().for_each(|root| knot_of[root.index()] = Some(knots.len()));
            knots.push(Vec::new());
        }
    }
    for &tie in ties {
        if let Some(knot) = knot_of[clusters.root(tie.node)] {
            knots[knot].push(tie);
        }
    }
    knots
}
