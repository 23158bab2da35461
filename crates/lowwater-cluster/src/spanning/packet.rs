//! Walks the tree for several nearby points at once, one in each SIMD lane.

use std::hint::select_unpredictable;
use std::ops::Range;

use fearless_simd::{f64x8, prelude::*};

use super::bvh::{Bvh, LANES, unrolled};

pub type Lanes<S> = f64x8<S>;

/// What a walk is for. Its methods must be inlined, to be compiled for the walk's instructions.
pub trait Visitor<S: Simd> {
    /// Whether `node` is of no use, however near.
    #[inline(always)]
    fn ignores(&self, _node: usize) -> bool {
        false
    }

    /// Whether any lane needs `node`, whose box is at these squared distances.
    fn enters(&mut self, node: usize, gaps: Lanes<S>) -> bool;

    /// Takes the squared distances to each point of a run. Those past its end mean nothing.
    fn scan(&mut self, run: Range<usize>, distances: &[Lanes<S>; LANES]);
}

/// The points that search, with space that one walk leaves for the next.
pub struct Packet<'a, S: Simd> {
    simd: S,
    bvh: &'a Bvh,
    /// One for each dimension.
    coordinates: Vec<Lanes<S>>,
    waiting: Vec<usize>,
    /// About how many vector operations the walks have taken.
    pub work: usize,
}

impl<'a, S: Simd> Packet<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, bvh: &'a Bvh) -> Self {
        let coordinates = vec![Lanes::splat(simd, 0.0); bvh.dimensions];
        Self { simd, bvh, coordinates, waiting: Vec::new(), work: 0 }
    }

    /// Shows `visitor` the tree, roughly from the points at `positions` outwards.
    #[inline(always)]
    pub fn walk(&mut self, positions: [usize; LANES], visitor: &mut impl Visitor<S>) {
        let (bvh, home) = (self.bvh, positions[LANES / 2]);
        for (lane, position) in positions.into_iter().enumerate() {
            for (lanes, &value) in self.coordinates.iter_mut().zip(bvh.point(position)) {
                lanes[lane] = value;
            }
        }
        let mut index = 0;
        while !bvh.nodes[index].is_leaf() {
            let right = index + bvh.nodes[index].right as usize;
            index = self.descend(index, right, home < bvh.nodes[right].start as usize);
        }
        let centre = bvh.point(home);
        let (mut boxes, mut runs) = (0, 0);
        loop {
            boxes += 1;
            if !visitor.ignores(index) && visitor.enters(index, self.gaps(index)) {
                let node = &bvh.nodes[index];
                if !node.is_leaf() {
                    let (axis, right) = (node.axis as usize, index + node.right as usize);
                    index = self.descend(index, right, centre[axis] <= bvh.bounds(right)[axis][0]);
                    continue;
                }
                for run in node.runs() {
                    runs += 1;
                    visitor.scan(run.clone(), &self.distances(run.start));
                }
            }
            let Some(next) = self.waiting.pop() else { break };
            index = next;
        }
        self.work += boxes * (6 * bvh.dimensions + 40) + runs * LANES * (3 * bvh.dimensions + 6);
    }

    /// Returns one child of `parent`, and leaves the other waiting.
    #[inline(always)]
    fn descend(&mut self, parent: usize, right: usize, goes_left: bool) -> usize {
        let (near, far) = select_unpredictable(goes_left, (parent + 1, right), (right, parent + 1));
        self.waiting.push(far);
        near
    }

    /// Rounding is monotonic, so no point of the box has a lower squared distance than this.
    #[inline(always)]
    fn gaps(&self, node: usize) -> Lanes<S> {
        unrolled!(self.coordinates.len(), |dimensions| {
            let bounds = &self.bvh.bounds[node * dimensions..][..dimensions];
            let mut sum = Lanes::splat(self.simd, 0.0);
            for (&lanes, &[low, high]) in self.coordinates.iter().zip(bounds) {
                let gap = lanes - lanes.max(low).min(high);
                sum += gap * gap;
            }
            sum
        })
    }

    #[inline(always)]
    fn distances(&self, first: usize) -> [Lanes<S>; LANES] {
        unrolled!(self.coordinates.len(), |dimensions| {
            let mut rest = &self.bvh.coordinates[first * dimensions..][..LANES * dimensions];
            let mut points: [&[f64]; LANES] = [&[]; LANES];
            for point in &mut points {
                (*point, rest) = rest.split_at(dimensions);
            }
            let mut sums = [Lanes::splat(self.simd, 0.0); LANES];
            #[expect(clippy::needless_range_loop, reason = "one range drops all the bounds checks")]
            for axis in 0..dimensions {
                for index in 0..LANES {
                    let difference = self.coordinates[axis] - points[index][axis];
                    sums[index] += difference * difference;
                }
            }
            sums
        })
    }
}

/// A position for each lane, where spare lanes repeat the last.
#[inline(always)]
pub fn lanes_of(run: &Range<usize>) -> [usize; LANES] {
    std::array::from_fn(|lane| (run.start + lane).min(run.end - 1))
}

/// The indices of the bits that are set, from the lowest.
#[inline(always)]
pub fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}
