//! Solves one back end's problem: ties, levels, sizes, bytes, and then proof if it is small.

use std::cmp::Reverse;

use super::dag::Direction;
use super::expand::Expansion;
use super::layout::Layout;
use super::problem::{Assignment, Problem};
use super::ties::{self, Tie};
use super::{Stop, exact, layers};
use crate::work::limits::Limits;
use crate::work::meter::{Meter, Watch};

/// Each stage may do this much work, and `WORK_PER_NODE` more for each node.
const BASE_WORK: u64 = 10_000_000;
const WORK_PER_NODE: u64 = 300;
/// A move looks at this many nodes, and at `REGION_SEGMENTS` average segments' worth more.
const REGION_NODES: usize = 256;
const REGION_SEGMENTS: usize = 4;

pub(super) struct Found {
    pub assignment: Assignment,
    /// For each node, whether it was still a candidate once ties were settled.
    pub is_bound: Vec<bool>,
    pub stop: Stop,
}

pub(super) fn solve(problem: Problem, ties: &[Tie], limits: &Limits) -> Found {
    let watch = Watch::new(limits);
    let work = BASE_WORK + WORK_PER_NODE * problem.dag.len() as u64;
    watch.expect(work);
    let meter = || watch.meter((work as f64 * limits.effort) as u64);
    let mut found = if ties.is_empty() {
        solve_untied(problem, meter)
    } else {
        let bound = ties::bind(problem, ties, &mut meter());
        let merged =
            solve_untied(Problem { dag: &bound.dag, units: &bound.units, ..problem }, meter);
        Found {
            assignment: Assignment::new(bound.node_of.iter().map(|&node| merged.assignment[node])),
            is_bound: bound.node_of.iter().map(|&node| merged.is_bound[node]).collect(),
            stop: merged.stop,
        }
    };
    if let Some((better, stop)) = exact::search(problem, ties, problem.score(&found.assignment)) {
        found.assignment = better.unwrap_or(found.assignment);
        found.stop = stop;
    } else if watch.timed_out() {
        found.stop = Stop::TimeLimit;
    }
    found
}

/// Starts once with everything as early as it can be, and once as late.
fn solve_untied<'w>(problem: Problem, meter: impl Fn() -> Meter<'w>) -> Found {
    let [early, late] = Direction::BOTH.map(|direction| {
        let mut layout = Layout::new(problem, layers::peel(problem, direction));
        feed_small_segments(&mut layout, &mut meter());
        keep_largest_segments(&mut layout);
        let stop = improve(&mut layout, direction.reversed(), &mut meter());
        (layout.assignment(), stop)
    });
    let is_late_better = problem.score(&late.0) < problem.score(&early.0);
    let (assignment, stop) = if is_late_better { late } else { early };
    Found { assignment, is_bound: problem.units.iter().map(Option::is_some).collect(), stop }
}

fn expansion(layout: &Layout, segment: usize, direction: Direction) -> Expansion {
    let average = layout.levels.len() / (layout.last / 2);
    Expansion { segment, direction, max_nodes: REGION_NODES + REGION_SEGMENTS * average }
}

/// Lets each segment that is too small take nodes that others can spare, one at a time.
fn feed_small_segments(layout: &mut Layout, meter: &mut Meter) {
    for segment in layout.segments() {
        for direction in Direction::BOTH {
            if !layout.is_too_small(segment) || layout.totals[segment].ops == 0 {
                break;
            }
            let expansion = Expansion { segment, direction, max_nodes: REGION_NODES };
            for node in expansion.within_reach(layout).collect::<Vec<_>>() {
                if layout.is_too_small(segment) && meter.left() > 0 {
                    expansion.apply(layout, &[node], meter);
                }
            }
        }
    }
}

fn keep_largest_segments(layout: &mut Layout) {
    let mut segments = layout.segments();
    segments.sort_by_key(|&level| (layout.is_too_small(level), Reverse(layout.totals[level].ops)));
    for (rank, level) in segments.into_iter().enumerate() {
        if layout.is_too_small(level) || rank >= layout.problem.max_segments() {
            layout.dissolve(level);
        }
    }
}

/// Sweeps to and fro, expanding each segment, until a sweep each way has changed nothing.
fn improve(layout: &mut Layout, mut direction: Direction, meter: &mut Meter) -> Stop {
    let is_uncovered = |layout: &Layout, node: usize| {
        layout.part(node).is_none() && layout.problem.units[node].is_some()
    };
    let any_uncovered = (0..layout.levels.len()).any(|node| is_uncovered(layout, node));
    let mut idle_sweeps = 0;
    while idle_sweeps < Direction::BOTH.len() {
        idle_sweeps += 1;
        let mut segments = layout.segments();
        segments.sort_by_key(|&level| direction.orient(level, layout.last));
        for segment in segments {
            let expansion = expansion(layout, segment, direction);
            let mut wanted = Vec::new();
            if any_uncovered {
                wanted.extend(expansion.within_reach(layout).filter(|&n| is_uncovered(layout, n)));
                meter.spend(expansion.max_nodes as u64);
            }
            if layout.totals[segment].ops > 0 && expansion.apply(layout, &wanted, meter) {
                idle_sweeps = 0;
            }
            if meter.left() == 0 {
                return Stop::WorkLimit;
            }
        }
        direction = direction.reversed();
    }
    Stop::Settled
}
