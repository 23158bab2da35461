//! A copy of the points in `f32`, which bounds the distances to a run in a fraction of the time
//! that they take.
//!
//! The points are moved into the unit ball, where rounding shifts each by at most 2^-24. So a
//! distance that comes out as `d` is at least about `d - 2^-22`, whose square is at least
//! `(1 - 2^-8) d^2 - 2^-36`.

use std::ops::RangeInclusive;

use fearless_simd::{f32x8, f64x8, prelude::*};
use rayon::prelude::*;

use super::{Bvh, LANES, Node};

/// This also covers the roundings of the sums, and of a query outside the ball.
const SHARE: f32 = 1.0 - 1.0 / 128.0;
const SLACK: f32 = 1.0 / (1u64 << 36) as f32;

/// Twice what rounding can shift two points of the ball by.
const SHIFT: f64 = 1.0 / (1u64 << 22) as f64;
/// After each so many dimensions, sums that are all too large already are given up.
const STRETCH: usize = 32;

/// A query's coordinates are clamped to this, which moves it towards every point.
const CLAMP: f32 = (1u64 << 40) as f32;

/// Below this, a bound could underflow.
const LEAST_RADIUS: f64 = 1e-100;

pub struct Sketch {
    centre: Vec<f64>,
    radius: f64,
    /// For each node, how many runs the leaves before it have.
    first_runs: Vec<u32>,
    /// For each run and each dimension, its points' coordinates. A short run repeats its last.
    runs: Vec<[f32; LANES]>,
}

impl Sketch {
    /// In fewer dimensions, a packet needs most runs of a leaf anyway. In more, it seldom walks.
    pub const FOR_PACKETS: RangeInclusive<usize> = 5..=32;

    /// `None` where it would be of no use, or the points' dimensions are not among these.
    pub fn new(bvh: &Bvh, dimensions: RangeInclusive<usize>) -> Option<Self> {
        let bounds = &bvh.bounds[..bvh.dimensions];
        let radius = bounds.iter().map(|[low, high]| (high - low).powi(2)).sum::<f64>().sqrt();
        if !dimensions.contains(&bvh.dimensions)
            || !bvh.ruler.sums_squares()
            || radius < LEAST_RADIUS
        {
            return None;
        }
        let (mut first_runs, mut all) = (Vec::new(), Vec::new());
        for node in &bvh.nodes {
            first_runs.push(all.len() as u32);
            all.extend(Some(node).filter(|node| node.is_leaf()).into_iter().flat_map(Node::runs));
        }
        let centre = bounds.iter().map(|[low, high]| low.midpoint(*high)).collect();
        let sketch = Self { centre, radius, first_runs, runs: Vec::new() };
        let mut runs = vec![[0.0; LANES]; all.len() * bvh.dimensions];
        runs.par_chunks_mut(bvh.dimensions).zip(all).for_each(|(rows, run)| {
            for lane in 0..LANES {
                let point = bvh.point((run.start + lane).min(run.end - 1));
                for (axis, row) in rows.iter_mut().enumerate() {
                    row[lane] = sketch.place(axis, point[axis]);
                }
            }
        });
        Some(Self { runs, ..sketch })
    }

    /// Where a coordinate of the tree lies here.
    #[inline(always)]
    pub fn place(&self, axis: usize, value: f64) -> f32 {
        (((value - self.centre[axis]) / self.radius) as f32).clamp(-CLAMP, CLAMP)
    }

    #[inline(always)]
    pub fn place_all(&self, point: &[f64], placed: &mut [f32]) {
        let (point, placed) = (&point[..self.centre.len()], &mut placed[..self.centre.len()]);
        (0..self.centre.len()).for_each(|axis| placed[axis] = self.place(axis, point[axis]));
    }

    /// The squared distances here from `query` to a leaf's `run`-th, and how many dimensions were
    /// summed: fewer than all only if every sum is above `cutoff`.
    #[inline(always)]
    pub fn sums<S: Simd>(
        &self,
        simd: S,
        query: &[f32],
        leaf: usize,
        run: usize,
        cutoff: f32,
    ) -> (f32x8<S>, usize) {
        let start = (self.first_runs[leaf] as usize + run) * query.len();
        let (stretches, rest) = self.runs[start..][..query.len()].as_chunks::<STRETCH>();
        let (queries, query_rest) = query.as_chunks::<STRETCH>();
        let (mut total, mut done) = (f32x8::splat(simd, 0.0), rest.len());
        for (values, &own) in rest.iter().zip(query_rest) {
            let gaps = f32x8::from_slice(simd, values) - own;
            total = gaps.mul_add(gaps, total);
        }
        for (stretch, query) in stretches.iter().zip(queries) {
            let mut sums = [f32x8::splat(simd, 0.0); 4];
            for (values, query) in stretch.chunks_exact(4).zip(query.chunks_exact(4)) {
                for (index, sum) in sums.iter_mut().enumerate() {
                    let gaps = f32x8::from_slice(simd, &values[index]) - query[index];
                    *sum = gaps.mul_add(gaps, *sum);
                }
            }
            total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
            done += STRETCH;
            if !total.simd_le(cutoff).any_true() {
                break;
            }
        }
        (total, done)
    }

    /// What the tree's squared distance lies between, for one of [`Self::sums`].
    #[inline(always)]
    pub fn between(&self, sum: f32) -> [f64; 2] {
        let distance = f64::from(sum.sqrt());
        let error = distance * self.error() + SHIFT;
        // The query may have been clamped.
        let most = if sum < CLAMP { distance + error } else { f64::INFINITY };
        [(distance - error).max(0.0), most].map(|end| (end * self.radius).powi(2))
    }

    /// A sum above this is of a squared distance above `limit`.
    #[inline(always)]
    pub fn cutoff(&self, limit: f64) -> f32 {
        let distance = (limit.sqrt() / self.radius + SHIFT) / (1.0 - self.error()).max(0.0);
        (distance * distance) as f32
    }

    /// At least twice the share of a distance that its roundings, and those of a query outside the
    /// ball, can add up to.
    #[inline(always)]
    fn error(&self) -> f64 {
        (self.centre.len() + 16) as f64 * 0.5 * f64::from(f32::EPSILON)
    }

    /// For each lane of `queries`, a squared distance that no point of a leaf's `run`-th is below.
    #[inline(always)]
    pub fn bound<S: Simd>(
        &self,
        simd: S,
        queries: &[f32x8<S>],
        leaf: usize,
        run: usize,
    ) -> f64x8<S> {
        let start = (self.first_runs[leaf] as usize + run) * queries.len();
        let mut sums = [f32x8::splat(simd, 0.0); LANES];
        for (&lanes, values) in queries.iter().zip(&self.runs[start..][..queries.len()]) {
            for (sum, &value) in sums.iter_mut().zip(values) {
                let gap = lanes - value;
                *sum = gap.mul_add(gap, *sum);
            }
        }
        let [a, b, c, d, e, f, g, h] = sums;
        let least = a.min(b).min(c.min(d)).min(e.min(f).min(g.min(h)));
        let least = (least * SHARE - SLACK).max(0.0).to_array();
        f64x8::from_fn(simd, |lane| f64::from(least[lane])) * (self.radius * self.radius)
    }
}
