//! A block of queries, and a batch of candidates packed against it.
//!
//! Both are taken from the block's centre before they are rounded to `f32`, so the error goes with
//! the size of the neighbourhood and not with its offset. With squared lengths `q` and `x` from
//! there, a squared distance lies within `error * (q + x) + TINY` of `q + x - 2 * dot`.

use fearless_simd::prelude::*;

use super::tile::{self, ROWS};
use super::{BATCH, Sieve};
use crate::spanning::bvh::Bvh;
use crate::spanning::packet::set_bits;

/// The block's own size is scaled to this, which leaves room for much nearer and further points.
const SCALED_SIZE: f64 = (1u64 << 24) as f64;
/// Coordinates are clamped to this, so that sums of squares stay finite. That moves a candidate
/// towards every query, so its lower bound still holds.
const CLAMP: f32 = (1u64 << 48) as f32;
/// Covers all that underflows in `f32`.
const TINY: f64 = 1e-20;

pub struct Block<'a, S: Simd, const VECTORS: usize> {
    simd: S,
    bvh: &'a Bvh,
    centre: Vec<f64>,
    scale: f64,
    error: f64,
    /// For each panel of queries and each dimension, their coordinates.
    panels: Vec<[S::f32s; VECTORS]>,
    query_norms: Vec<f64>,
    /// A query may need a candidate only if the tile's sum for the two is at least this.
    thresholds: Vec<f32>,
    /// Each query's limit, scaled.
    limits: Vec<f64>,
    /// No query needs a candidate whose squared length is above this.
    reach: f64,
    candidates: Vec<usize>,
    rows: Vec<f32>,
    /// Infinite for a candidate that may have been clamped.
    norms: [f64; BATCH],
    starts: [f32; BATCH],
}

impl<'a, S: Simd, const VECTORS: usize> Block<'a, S, VECTORS> {
    const PANEL: usize = VECTORS * S::f32s::LEN;

    #[inline(always)]
    pub fn new(simd: S, bvh: &'a Bvh, queries: &[&[f64]]) -> Self {
        let dimensions = bvh.dimensions;
        let (centre, size) = frame(bvh, queries);
        let panels = queries.len().div_ceil(Self::PANEL);
        let mut block = Self {
            simd,
            bvh,
            centre,
            scale: SCALED_SIZE / size,
            // Twice what the roundings of the inputs, the sums and the threshold can add up to.
            error: (dimensions + 8) as f64 * 2.0 * f64::from(f32::EPSILON),
            panels: vec![[S::f32s::splat(simd, 0.0); VECTORS]; panels * dimensions],
            query_norms: Vec::new(),
            thresholds: vec![f32::INFINITY; panels * Self::PANEL],
            limits: vec![f64::INFINITY; queries.len()],
            reach: f64::INFINITY,
            candidates: Vec::new(),
            rows: vec![0.0; BATCH * dimensions],
            norms: [0.0; BATCH],
            starts: [0.0; BATCH],
        };
        block.thresholds[..queries.len()].fill(f32::NEG_INFINITY);
        for (index, &query) in queries.iter().enumerate() {
            let norm = block.pack(query, 0);
            block.query_norms.push(norm);
            let (vector, lane) = (index % Self::PANEL / S::f32s::LEN, index % S::f32s::LEN);
            let panel = &mut block.panels[index / Self::PANEL * dimensions..][..dimensions];
            for (vectors, &value) in panel.iter_mut().zip(&block.rows) {
                vectors[vector].as_mut_slice()[lane] = value;
            }
        }
        block
    }

    /// Adds a candidate to the batch if it is within reach, and returns the batch's size.
    #[inline(always)]
    pub fn add(&mut self, position: usize) -> usize {
        let row = self.candidates.len();
        let norm = self.pack(self.bvh.point(position), row);
        if norm <= self.reach {
            self.norms[row] = if norm < f64::from(CLAMP * CLAMP) { norm } else { f64::INFINITY };
            self.starts[row] = (-0.5 * (1.0 - self.error) * norm) as f32;
            self.candidates.push(position);
        }
        self.candidates.len()
    }

    /// Writes a point into a row of the batch, and returns its squared length.
    #[inline(always)]
    fn pack(&mut self, point: &[f64], row: usize) -> f64 {
        let packed = &mut self.rows[row * self.bvh.dimensions..][..self.bvh.dimensions];
        let pairs = point.iter().zip(&self.centre);
        for (packed, (value, centre)) in packed.iter_mut().zip(pairs) {
            *packed = (((value - centre) * self.scale) as f32).clamp(-CLAMP, CLAMP);
        }
        let chunks = packed.chunks_exact(S::f32s::LEN);
        let rest: f32 = chunks.remainder().iter().map(|value| value * value).sum();
        let mut sums = S::f32s::splat(self.simd, 0.0);
        for chunk in chunks {
            let values = S::f32s::from_slice(self.simd, chunk);
            sums = values.mul_add(values, sums);
        }
        f64::from(sums.reduce_sum() + rest)
    }

    /// Offers the pairs that may be near enough, and empties the batch.
    #[inline(always)]
    pub fn sift(&mut self, sieve: &mut impl Sieve) {
        let (dimensions, lanes) = (self.bvh.dimensions, S::f32s::LEN);
        let mut has_offered = false;
        for panel in 0..self.panels.len() / dimensions {
            for first in (0..self.candidates.len()).step_by(ROWS) {
                let sums = tile::products::<S, VECTORS>(
                    self.simd,
                    &self.panels[panel * dimensions..][..dimensions],
                    &self.rows[first * dimensions..],
                    &self.starts[first..],
                );
                let thresholds = &self.thresholds[panel * Self::PANEL..][..Self::PANEL];
                let mut passed = 0;
                for (vector, thresholds) in thresholds.chunks_exact(lanes).enumerate().take(VECTORS)
                {
                    let mut most = sums[0][vector];
                    for sums in &sums[1..] {
                        most = most.max(sums[vector]);
                    }
                    let passes = most.simd_ge(S::f32s::from_slice(self.simd, thresholds));
                    passed |= passes.to_bitmask() << (vector * lanes);
                }
                for index in set_bits(passed) {
                    let query = panel * Self::PANEL + index;
                    for (row, sums) in (first..self.candidates.len()).zip(&sums) {
                        let sum = sums[index / lanes].as_slice()[index % lanes];
                        if sum >= self.thresholds[query] {
                            self.offer(sieve, query, row, sum);
                            has_offered = true;
                        }
                    }
                }
            }
        }
        self.candidates.clear();
        if has_offered {
            // By the triangle inequality, through the centre.
            let reaches =
                self.query_norms.iter().zip(&self.limits).map(|(q, l)| q.sqrt() + l.sqrt());
            self.reach = (reaches.fold(0.0, f64::max) + TINY.sqrt()).powi(2) * (1.0 + self.error);
        }
    }

    #[inline(always)]
    fn offer(&mut self, sieve: &mut impl Sieve, query: usize, row: usize, sum: f32) {
        let (norm, area) = (self.query_norms[query], self.scale * self.scale);
        let base = (1.0 - self.error) * norm - TINY;
        let least = base - 2.0 * f64::from(sum);
        let most = least + 2.0 * (self.error * (norm + self.norms[row]) + TINY);
        let between = [least.max(0.0) / area, most / area];
        self.limits[query] = sieve.offer(query, self.candidates[row], between) * area;
        self.thresholds[query] = ((0.5 * (base - self.limits[query])) as f32).next_down();
    }
}

/// The queries' centre, and a length that is at least their reach from it. It is also at least the
/// way to a typical point, since the queries may all be equal; an outlier elsewhere has no say.
fn frame(bvh: &Bvh, queries: &[&[f64]]) -> (Vec<f64>, f64) {
    const SAMPLES: usize = 9;
    let mut centre = vec![0.0; bvh.dimensions];
    for &query in queries {
        centre.iter_mut().zip(query).for_each(|(sum, value)| *sum += value);
    }
    centre.iter_mut().for_each(|sum| *sum /= queries.len() as f64);
    let offset = |point: &[f64]| {
        let pairs = point.iter().zip(&centre);
        pairs.map(|(value, centre)| (value - centre).abs()).fold(0.0, f64::max)
    };
    let mut samples: Vec<f64> =
        (0..SAMPLES).map(|at| offset(bvh.point(at * bvh.count() / SAMPLES))).collect();
    samples.retain(|&offset| offset > 0.0);
    samples.sort_by(f64::total_cmp);
    let typical = samples.get(samples.len() / 2).map_or(1.0, |offset| offset.max(1.0));
    let size = queries.iter().map(|&query| offset(query)).fold(typical, f64::max);
    (centre, size)
}
