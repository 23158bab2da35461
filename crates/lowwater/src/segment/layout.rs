//! Levels under change, with the tallies that moves consult.

use rustc_hash::FxHashMap;

use super::constraints::Unit;
use super::dag::Direction;
use super::layers::{is_segment, segments_in};
use super::problem::{Assignment, Problem};

/// A segment's level, or `None` for the host.
pub(super) type Part = Option<usize>;

pub(super) struct Layout<'a> {
    pub problem: Problem<'a>,
    pub levels: Vec<usize>,
    /// The highest level, which is the host's.
    pub last: usize,
    /// For each segment's level, its totals. Its constraints outlast the nodes that brought them.
    pub totals: Vec<Unit<'a>>,
    /// For each level, the units that are or were there.
    visitors: Vec<Vec<usize>>,
    /// How many ends each net has in each part.
    ends: FxHashMap<(usize, Part), usize>,
    /// The depths counted from the start and from the end.
    depths: [Vec<usize>; 2],
}

impl<'a> Layout<'a> {
    pub fn new(problem: Problem<'a>, levels: Vec<usize>) -> Self {
        let last = 2 * segments_in(&levels);
        let mut layout = Self {
            problem,
            levels,
            last,
            totals: vec![Unit::default(); last + 1],
            visitors: vec![Vec::new(); last + 1],
            ends: FxHashMap::with_capacity_and_hasher(
                2 * problem.dag.nets.len(),
                Default::default(),
            ),
            depths: Direction::BOTH.map(|direction| problem.depths(direction)),
        };
        let external = problem.dag.nets.iter().enumerate().filter(|(_, net)| net.is_external);
        layout.ends.extend(external.map(|(net, _)| ((net, None), 1)));
        (0..problem.dag.len()).for_each(|node| layout.enter(node));
        layout
    }

    pub fn part(&self, node: usize) -> Part {
        Some(self.levels[node]).filter(|&level| is_segment(level))
    }

    pub fn ends(&self, net: usize, part: Part) -> usize {
        self.ends.get(&(net, part)).copied().unwrap_or(0)
    }

    /// The levels of the segments that are not empty.
    pub fn segments(&self) -> Vec<usize> {
        (1..self.last).step_by(2).filter(|&level| self.totals[level].ops > 0).collect()
    }

    /// The units at `level`. One that left and came back is there twice.
    pub fn members(&self, level: usize) -> impl Iterator<Item = usize> {
        self.visitors[level].iter().copied().filter(move |&node| self.levels[node] == level)
    }

    /// The furthest level that dependencies let `node` reach, counted in `direction`.
    pub fn reach(&self, node: usize, direction: Direction) -> usize {
        self.last.saturating_sub(self.depths[direction.reversed() as usize][node])
    }

    pub fn is_too_small(&self, level: usize) -> bool {
        self.totals[level].size < self.problem.rules.min_size
    }

    pub fn relocate(&mut self, node: usize, level: usize) {
        let part = self.part(node);
        for &net in &self.problem.dag.nets_of[node] {
            *self.ends.entry((net, part)).or_default() -= 1;
        }
        if let Some((from, unit)) = part.zip(self.problem.units[node]) {
            self.totals[from].ops -= unit.ops;
            self.totals[from].size -= unit.size;
        }
        self.levels[node] = level;
        self.enter(node);
    }

    /// Hands a segment to the host, which can close no cycle.
    pub fn dissolve(&mut self, level: usize) {
        for node in self.members(level).collect::<Vec<_>>() {
            self.relocate(node, level - 1);
        }
    }

    pub fn assignment(&self) -> Assignment {
        Assignment::new((0..self.levels.len()).map(|node| self.part(node)))
    }

    fn enter(&mut self, node: usize) {
        let part = self.part(node);
        for &net in &self.problem.dag.nets_of[node] {
            *self.ends.entry((net, part)).or_default() += 1;
        }
        let Some(unit) = self.problem.units[node] else { return };
        self.visitors[self.levels[node]].push(node);
        if let Some(level) = part {
            self.totals[level] =
                self.totals[level].merge(unit).expect("moves keep conflicts apart");
        }
    }
}
