//! The grids of a runtime that loops. Its tiles cost no lasting bytes, so the best grid is the
//! coarsest that fits.

use std::ops::Range;

use super::grids::Choice;
use crate::estimate::{Estimate, Profile};
use crate::{Edges, Halo, Network, RANK, Region, Shape, Target};

/// The most tiles in a region.
const MAX_TILES: i64 = 1 << 16;
/// The least side of a tile along an axis that has halos.
const LEAST_SIDE: i64 = 4;

/// An axis along which a run can be cut.
struct Cut {
    axis: usize,
    has_halo: bool,
    /// Tiles whose side is a multiple of this start in the same phase of every stride, and so are
    /// alike.
    period: i64,
}

/// The coarsest grid of `run` that is found to stay within `cap`.
pub(super) fn coarsest(
    network: &Network,
    profile: &Profile,
    target: &mut impl Target,
    run: &Range<usize>,
    cap: u64,
) -> Option<Choice> {
    let shape = network.tensors[network.ops[run.end - 1].writes[0]].shape;
    let cut = |axis| {
        let ops = network.follow(run, axis)?;
        let has_halo = ops.iter().any(|&(_, rule, along)| rule.windows[along].reach > 1);
        let sizes = ops.iter().map(|&(op, _, along)| network.tensors[op.writes[0]].shape[along]);
        Some(Cut { axis, has_halo, period: shape[axis] / sizes.min()? })
    };
    let cuts: Vec<_> = (0..RANK).filter_map(cut).collect();
    let all = std::iter::successors(Some(shape), |&sides| finer(shape, sides, &cuts)).skip(1);
    let count = |sides: &Shape| (0..RANK).map(|at| tiles(shape[at], sides[at])).product::<i64>();
    let all: Vec<_> = all.take_while(|sides| count(sides) <= MAX_TILES).collect();

    let (mut open, mut best) = (0..all.len(), None);
    while !open.is_empty() {
        let at = open.start.midpoint(open.end);
        let grid = std::array::from_fn(|axis| {
            let (size, side) = (shape[axis], all[at][axis]);
            (0..tiles(size, side)).map(|tile| side.min(size - tile * side)).collect()
        });
        let region =
            Region { ops: run.clone(), grid, halo: Halo::Recomputed, edges: Edges::Cropped };
        match Estimate::of_loop(network, profile, &region, target) {
            Some(estimate) if estimate.peak_bytes > cap => open.start = at + 1,
            // A tile that cannot be made is too small.
            estimate => {
                open.end = at;
                best = estimate
                    .map(|estimate| Choice { region, estimate, is_balanced: true })
                    .or(best);
            }
        }
    }
    best
}

fn tiles(size: i64, side: i64) -> i64 {
    (size + side - 1) / side
}

/// Shortens the outermost side that has no halo, or else the longest.
fn finer(shape: Shape, mut sides: Shape, cuts: &[Cut]) -> Option<Shape> {
    let free = cuts.iter().find(|cut| !cut.has_halo && sides[cut.axis] > 1);
    let long = cuts.iter().rev().filter(|cut| sides[cut.axis] > LEAST_SIDE);
    let &Cut { axis, period, .. } = free.or(long.max_by_key(|cut| sides[cut.axis]))?;
    let unit = if sides[axis] > period { period } else { 1 };
    let most = (sides[axis] - 1 - sides[axis] / 16) / unit;
    // As many tiles as that side needs, but as even as they can be.
    let units = tiles(shape[axis], unit);
    sides[axis] = tiles(units, tiles(units, most.max(1))) * unit;
    Some(sides)
}
