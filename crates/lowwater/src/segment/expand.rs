//! The move that improves a layout: one segment takes the best set of nodes from one side of it.
//!
//! A tensor stops costing in a part once all its ends there leave, and starts costing in the
//! segment once any end enters. A node that moves pushes its successors ahead of it. All three are
//! edges of a flow network, so the best set is a minimum cut.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::dag::Direction;
use super::layout::{Layout, Part};
use crate::schedule::cut::network::{Network, SINK, SOURCE, UNBOUNDED};
use crate::work::meter::Meter;

/// The worth of an operator that is wanted in the segment: more than all of a graph's bytes.
const WANTED: i128 = 1 << 64;
/// The work of looking at a node or an edge, in units of one step of the flow.
const VISIT_WORK: u64 = 8;
/// The network's vertices for nodes follow its source and sink.
const FIRST_VERTEX: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct Expansion {
    /// The level of the segment that grows.
    pub segment: usize,
    /// The way that nodes move to reach it.
    pub direction: Direction,
    /// The most nodes that may move.
    pub max_nodes: usize,
}

/// The nodes that may move, each with the level that it would go to.
#[derive(Default)]
struct Region {
    moves: Vec<(usize, usize)>,
    index_of: FxHashMap<usize, usize>,
}

impl Expansion {
    /// Units that could enter the segment, from among the nearest on the side that they come from.
    pub fn within_reach(self, layout: &Layout) -> impl Iterator<Item = usize> {
        let behind = (0..self.rank(layout, self.segment)).rev().take(self.max_nodes);
        let nodes = behind.flat_map(move |rank| layout.members(self.rank(layout, rank)));
        let enters = move |&node: &usize| self.destination(layout, node) == Some(self.segment);
        nodes.take(self.max_nodes).filter(enters)
    }

    /// Brings in as much of `wanted` as it can, and then what saves bytes. Says if any moved.
    pub fn apply(self, layout: &mut Layout, wanted: &[usize], meter: &mut Meter) -> bool {
        let region = self.region(layout, wanted, meter);
        let mut spared = Vec::new();
        loop {
            let moves = self.best_moves(layout, &region, wanted, &spared, meter);
            let starved = starved_by(layout, &moves);
            if starved.is_empty() {
                moves.iter().for_each(|&(node, level)| layout.relocate(node, level));
                return !moves.is_empty();
            }
            spared.extend(starved);
        }
    }

    /// A level as counted in the direction of the move.
    fn rank(self, layout: &Layout, level: usize) -> usize {
        self.direction.orient(level, layout.last)
    }

    /// Where `node` would go: into the segment or, if it is the host's, just past it.
    fn destination(self, layout: &Layout, node: usize) -> Option<usize> {
        let (goal, reach) = (self.rank(layout, self.segment), layout.reach(node, self.direction));
        if self.rank(layout, layout.levels[node]) >= goal || reach < goal {
            return None;
        }
        let constraints = layout.totals[self.segment].constraints;
        if layout.problem.units[node].is_some_and(|unit| constraints.implies(unit.constraints)) {
            return Some(self.segment);
        }
        (layout.part(node).is_none() && reach > goal).then(|| self.rank(layout, goal + 1))
    }

    /// The nodes that must move as well if `node` goes to `level`.
    fn pushed(self, layout: &Layout, node: usize, level: usize) -> impl Iterator<Item = usize> {
        let is_passed =
            move |&next: &usize| self.rank(layout, layout.levels[next]) < self.rank(layout, level);
        layout.problem.dag.next(node, self.direction).iter().copied().filter(is_passed)
    }

    /// Grows outwards from the segment and from `wanted`, along tensors and pushes.
    fn region(self, layout: &Layout, wanted: &[usize], meter: &mut Meter) -> Region {
        let dag = layout.problem.dag;
        let (mut region, mut seen_nets) = (Region::default(), FxHashSet::default());
        let mut sharing_with = |node: usize, found: &mut Vec<usize>| {
            for &net in dag.nets_of[node].iter().filter(|&&net| seen_nets.insert(net)) {
                let ends = dag.nets[net].nodes.iter().take(self.max_nodes);
                found.extend(ends.filter(|&&end| layout.problem.units[end].is_some()));
            }
        };
        let mut found = wanted.to_vec();
        layout.members(self.segment).for_each(|node| sharing_with(node, &mut found));
        let (mut looked_at, mut edges) = (0, 0);
        while region.moves.len() < self.max_nodes
            && let Some(&node) = found.get(looked_at)
        {
            looked_at += 1;
            if let Some(level) = self.destination(layout, node)
                && !region.index_of.contains_key(&node)
            {
                region.index_of.insert(node, region.moves.len());
                region.moves.push((node, level));
                edges += dag.next(node, self.direction).len();
                found.extend(self.pushed(layout, node, level));
                if level == self.segment {
                    sharing_with(node, &mut found);
                }
            }
        }
        meter.spend(VISIT_WORK * (1 + found.len() + edges) as u64);
        region
    }

    /// The least set of moves that gains most, with none out of the `spared` segments.
    fn best_moves(
        self,
        layout: &Layout,
        region: &Region,
        wanted: &[usize],
        spared: &[usize],
        meter: &mut Meter,
    ) -> Vec<(usize, usize)> {
        let mut edges = self.order_edges(layout, region, spared);
        for node in wanted {
            if let Some((index, unit)) = region.index_of.get(node).zip(layout.problem.units[*node])
            {
                edges.push((SOURCE, FIRST_VERTEX + index, WANTED * unit.ops as i128));
            }
        }
        let vertices = self.add_byte_edges(layout, region, &mut edges);
        meter.spend(2 * VISIT_WORK * edges.len() as u64);
        let mut network = Network::new(vertices, edges.iter().map(|&(from, to, _)| (from, to)));
        network.max_flow(edges.iter().map(|&(.., capacity)| capacity), meter);
        if network.is_reached(SINK) {
            // The work ran out before there was a cut.
            return Vec::new();
        }
        let moves = (FIRST_VERTEX..).zip(&region.moves);
        moves.filter(|&(vertex, _)| network.is_reached(vertex)).map(|(_, &step)| step).collect()
    }

    /// Ties each move to those that it forces, or to the sink if it cannot be made.
    fn order_edges(self, layout: &Layout, region: &Region, spared: &[usize]) -> Vec<Edge> {
        let mut edges = Vec::new();
        for (vertex, &(node, level)) in (FIRST_VERTEX..).zip(&region.moves) {
            if spared.contains(&layout.levels[node]) {
                edges.push((vertex, SINK, UNBOUNDED));
            }
            for next in self.pushed(layout, node, level) {
                let keeps_ahead = |&&index: &&usize| {
                    self.rank(layout, region.moves[index].1) >= self.rank(layout, level)
                };
                let forced = region.index_of.get(&next).filter(keeps_ahead);
                edges.push((vertex, forced.map_or(SINK, |index| FIRST_VERTEX + index), UNBOUNDED));
            }
        }
        edges
    }

    /// Adds a vertex for each saving and each cost in bytes. Returns the count of all vertices.
    fn add_byte_edges(self, layout: &Layout, region: &Region, edges: &mut Vec<Edge>) -> usize {
        let dag = layout.problem.dag;
        let mut ends: Vec<(usize, Part, usize)> = Vec::new();
        for (vertex, &(node, level)) in (FIRST_VERTEX..).zip(&region.moves) {
            if level == self.segment {
                ends.extend(dag.nets_of[node].iter().map(|&net| (net, layout.part(node), vertex)));
            }
        }
        ends.sort_unstable();
        let mut fresh = FIRST_VERTEX + region.moves.len();
        for ends in ends.chunk_by(|one, other| one.0 == other.0) {
            let net = ends[0].0;
            let bytes = i128::from(dag.nets[net].bytes);
            if layout.ends(net, Some(self.segment)) == 0 {
                edges.extend(ends.iter().map(|&(.., vertex)| (vertex, fresh, UNBOUNDED)));
                edges.push((fresh, SINK, bytes));
                fresh += 1;
            }
            for leaving in ends.chunk_by(|one, other| one.1 == other.1) {
                if leaving.len() == layout.ends(net, leaving[0].1) {
                    edges.extend(leaving.iter().map(|&(.., vertex)| (fresh, vertex, UNBOUNDED)));
                    edges.push((SOURCE, fresh, bytes));
                    fresh += 1;
                }
            }
        }
        fresh
    }
}

/// From, to and capacity.
type Edge = (usize, usize, i128);

/// The segments that `moves` would leave too small, but not empty.
fn starved_by(layout: &Layout, moves: &[(usize, usize)]) -> Vec<usize> {
    let mut left = BTreeMap::new();
    for &(node, _) in moves {
        if let Some((level, unit)) = layout.part(node).zip(layout.problem.units[node]) {
            let total = left.entry(level).or_insert(layout.totals[level]);
            total.ops -= unit.ops;
            total.size -= unit.size;
        }
    }
    left.retain(|_, total| total.ops > 0 && total.size < layout.problem.rules.min_size);
    left.into_keys().filter(|&level| !layout.is_too_small(level)).collect()
}
