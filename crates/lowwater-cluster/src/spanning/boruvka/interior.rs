//! Spares the inside of a large component: one search from a cell's box bounds all its points.

use super::round::{MIXED, Round};
use crate::spanning::bvh::unrolled;
use crate::spanning::coarse::Coarse;

/// In more, a box is too loose a bound on its points.
const MOST_DIMENSIONS: usize = 3;

/// Fewer points than this find their own bounds sooner.
const POINTS_WORTH_A_SEARCH: usize = 16;

/// Whether the points below the node `cell` are in one component, and its box is of use.
pub fn is_inner(round: &Round, cell: usize) -> bool {
    round.bvh.dimensions <= MOST_DIMENSIONS && round.labels[cell] != MIXED
}

/// Raises the floors of those points of a cell that could win, and drops any that then cannot.
pub fn narrow(round: &Round, cell: usize, open: &mut Vec<u32>) {
    if open.len() >= POINTS_WORTH_A_SEARCH && is_inner(round, cell) {
        let floor = Coarse::of(distance_to_aliens(round, cell));
        open.iter().for_each(|&position| round.outlooks[position as usize].floor.raise_to(floor));
        round.narrow(open);
    }
}

/// The squared distance from the box of `cell` to its nearest alien.
fn distance_to_aliens(round: &Round, cell: usize) -> f64 {
    let (bvh, label) = (round.bvh, round.labels[cell]);
    let to_node = |node: usize| {
        unrolled!(bvh, |dimensions, squares| {
            let bounds = |node| &bvh.bounds[node * dimensions..][..dimensions];
            between(bounds(cell), bounds(node).iter().copied(), squares)
        })
    };
    let to_point = |position: usize| {
        unrolled!(bvh, |dimensions, squares| {
            let point = bvh.point(position)[..dimensions].iter().map(|&value| [value; 2]);
            between(&bvh.bounds[cell * dimensions..][..dimensions], point, squares)
        })
    };
    let (mut least, mut waiting) = (f64::INFINITY, vec![(0.0, 0)]);
    while let Some((gap, index)) = waiting.pop() {
        let node = &bvh.nodes[index];
        if gap >= least || round.labels[index] == label {
            continue;
        }
        if node.is_leaf() {
            let aliens = node.positions().filter(|&position| round.components[position] != label);
            least = aliens.map(to_point).fold(least, f64::min);
        } else {
            let [a, b] = [index + 1, index + node.right as usize].map(|it| (to_node(it), it));
            waiting.extend(if a.0 < b.0 { [b, a] } else { [a, b] });
        }
    }
    least
}

/// Rounding is monotonic, so no two points of the boxes have a lower squared distance than this.
#[inline(always)]
fn between(own: &[[f64; 2]], other: impl Iterator<Item = [f64; 2]>, squares: bool) -> f64 {
    own.iter().zip(other).fold(0.0, |sum, (&[low, high], [other_low, other_high])| {
        let gap = (low - other_high).max(other_low - high).max(0.0);
        sum + if squares { gap * gap } else { gap }
    })
}
