//! Walks the tree for several nearby points at once, one in each SIMD lane.

use std::hint::select_unpredictable;
use std::ops::Range;

use fearless_simd::{f32x8, f64x8, prelude::*};

use super::bvh::{Bvh, LANES, unrolled};

pub type Lanes<S> = f64x8<S>;

/// A run is measured in halves, since the sums for all of it would not fit AVX2's registers.
const HALF: usize = LANES / 2;

/// What a walk is for. Its methods must be inlined, to be compiled for the walk's instructions.
pub trait Visitor<S: Simd> {
    /// Whether `node` is of no use, however near.
    #[inline(always)]
    fn ignores(&self, _node: usize) -> bool {
        false
    }

    /// Whether any lane needs points of `node` that are at these squared distances or further.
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
    /// The same in the tree's sketch.
    sketched: Vec<f32x8<S>>,
    waiting: Vec<usize>,
    /// About how many vector operations the walks have taken.
    pub work: usize,
}

impl<'a, S: Simd> Packet<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, bvh: &'a Bvh) -> Self {
        let coordinates = vec![Lanes::splat(simd, 0.0); bvh.dimensions];
        let sketched = vec![f32x8::splat(simd, 0.0); bvh.dimensions];
        Self { simd, bvh, coordinates, waiting: Vec::new(), sketched, work: 0 }
    }

    /// Takes the points at `indices` among `queries`, which are in the tree's units.
    #[inline(always)]
    pub fn load(&mut self, queries: &[f64], indices: [usize; LANES]) {
        for (lane, index) in indices.into_iter().enumerate() {
            let point = &queries[index * self.bvh.dimensions..];
            for (lanes, &value) in self.coordinates.iter_mut().zip(point) {
                lanes[lane] = value;
            }
        }
        if let Some(sketch) = &self.bvh.sketch {
            for (axis, lanes) in self.coordinates.iter().enumerate() {
                self.sketched[axis] = f32x8::from_fn(self.simd, |at| sketch.place(axis, lanes[at]));
            }
        }
    }

    /// Shows `visitor` the tree, roughly from the points at `positions` outwards.
    #[inline(always)]
    pub fn walk(&mut self, positions: [usize; LANES], visitor: &mut impl Visitor<S>) {
        let (bvh, home) = (self.bvh, positions[LANES / 2]);
        self.load(&bvh.coordinates, positions);
        let mut index = 0;
        while !bvh.nodes[index].is_leaf() {
            let right = index + bvh.nodes[index].right as usize;
            index = self.descend(index, right, home < bvh.nodes[right].start as usize);
        }
        self.walk_from(index, visitor);
    }

    /// Shows `visitor` the subtree at `index`, and then those that wait.
    #[inline(always)]
    pub fn walk_from(&mut self, mut index: usize, visitor: &mut impl Visitor<S>) {
        let bvh = self.bvh;
        let (mut boxes, mut sketched, mut measured) = (0, 0, 0);
        loop {
            boxes += 1;
            if !visitor.ignores(index) && visitor.enters(index, self.gaps(index)) {
                let node = &bvh.nodes[index];
                if !node.is_leaf() {
                    let centre = self.coordinates[node.axis as usize][LANES / 2];
                    index = self.descend(index, index + node.right as usize, centre <= node.border);
                    continue;
                }
                for (number, run) in node.runs().enumerate() {
                    if let Some(sketch) = &bvh.sketch {
                        sketched += 1;
                        let bound = sketch.bound(self.simd, &self.sketched, index, number);
                        if !visitor.enters(index, bound) {
                            continue;
                        }
                    }
                    measured += 1;
                    let distances = self.distances(&bvh.coordinates[run.start * bvh.dimensions..]);
                    visitor.scan(run, &distances);
                }
            }
            let Some(next) = self.waiting.pop() else { break };
            index = next;
        }
        self.work += boxes * (6 * bvh.dimensions + 40)
            + (sketched / 3 + measured) * LANES * (3 * bvh.dimensions + 6);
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
        unrolled!(self.bvh, |dimensions, squares| {
            let bounds = &self.bvh.bounds[node * dimensions..][..dimensions];
            let mut sum = Lanes::splat(self.simd, 0.0);
            for (&lanes, &[low, high]) in self.coordinates[..dimensions].iter().zip(bounds) {
                let gap = lanes - lanes.max(low).min(high);
                sum += if squares { gap * gap } else { gap.abs() };
            }
            sum
        })
    }

    /// The squared distances to the first [`LANES`] points of `run`.
    #[inline(always)]
    pub fn distances(&self, run: &[f64]) -> [Lanes<S>; LANES] {
        unrolled!(self.bvh, |dimensions, squares| {
            let [a, b, c, d] = self.sums(run, dimensions, squares);
            let [e, f, g, h] = self.sums(&run[HALF * dimensions..], dimensions, squares);
            [a, b, c, d, e, f, g, h]
        })
    }

    #[inline(always)]
    fn sums(&self, half: &[f64], dimensions: usize, squares: bool) -> [Lanes<S>; HALF] {
        let mut rest = &half[..HALF * dimensions];
        let queries = &self.coordinates[..dimensions];
        let mut points: [&[f64]; HALF] = [&[]; HALF];
        for point in &mut points {
            (*point, rest) = rest.split_at(dimensions);
        }
        let mut sums = [Lanes::splat(self.simd, 0.0); HALF];
        for axis in 0..dimensions {
            for (sum, point) in sums.iter_mut().zip(points) {
                let gap = queries[axis] - point[axis];
                *sum += if squares { gap * gap } else { gap.abs() };
            }
        }
        sums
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
