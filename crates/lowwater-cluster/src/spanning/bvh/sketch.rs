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

/// In fewer, most runs of a leaf are needed anyway. In more, the tree is seldom walked.
const DIMENSIONS: RangeInclusive<usize> = 5..=32;

/// This also covers the roundings of the sums, and of a query outside the ball.
const SHARE: f32 = 1.0 - 1.0 / 128.0;
const SLACK: f32 = 1.0 / (1u64 << 36) as f32;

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
    /// `None` where it would be of no use.
    pub fn new(bvh: &Bvh) -> Option<Self> {
        let bounds = &bvh.bounds[..bvh.dimensions];
        let radius = bounds.iter().map(|[low, high]| (high - low).powi(2)).sum::<f64>().sqrt();
        if !DIMENSIONS.contains(&bvh.dimensions)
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
