//! Walks the tree for one point at a time, with a run of the sketch in the SIMD lanes.
//!
//! In many dimensions the queries of a packet share few leaves, so most of its lanes are wasted.
//! This walk only sieves: every distance that reaches a result is measured again, exactly.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fearless_simd::prelude::*;

use super::bvh::{Bvh, LANES, Sketch};
use super::dense::Sieve;
use super::packet::{Lanes, set_bits};

/// A box is measured in this many dimensions at a time.
const STRETCH: usize = 32;

/// Space that one walk leaves for the next.
pub struct Solo<'a, S: Simd> {
    simd: S,
    bvh: &'a Bvh,
    sketch: &'a Sketch,
    sketched: Vec<f32>,
    /// Each of the query's coordinates twice, to lie beside a box's bounds.
    doubled: Vec<[f64; 2]>,
    /// Nodes by the bits of their least squared distance, the least first.
    waiting: BinaryHeap<(Reverse<u64>, usize)>,
    /// In the units of a packet's work.
    pub work: usize,
}

impl<'a, S: Simd> Solo<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, bvh: &'a Bvh, sketch: &'a Sketch) -> Self {
        let (sketched, doubled) = (vec![0.0; bvh.dimensions], vec![[0.0; 2]; bvh.dimensions]);
        Self { simd, bvh, sketch, sketched, doubled, waiting: BinaryHeap::new(), work: 0 }
    }

    /// Offers `sieve` every point that may be within the limit of its one query, from the nearest
    /// leaf outwards.
    #[inline(always)]
    pub fn walk(&mut self, query: &[f64], sieve: &mut impl Sieve) {
        let (bvh, sketch, mut limit) = (self.bvh, self.sketch, f64::INFINITY);
        sketch.place_all(query, &mut self.sketched);
        self.doubled.iter_mut().zip(query).for_each(|(both, &value)| *both = [value; 2]);
        self.waiting.clear();
        self.waiting.push((Reverse(0), 0));
        while let Some((Reverse(gap), at)) = self.waiting.pop() {
            let (node, gap) = (&bvh.nodes[at], f64::from_bits(gap));
            if gap >= limit {
                break;
            }
            if !node.is_leaf() {
                for child in [at + 1, at + node.right as usize] {
                    let gap = self.gap(child, node.axis as usize, limit).max(gap);
                    if gap < limit {
                        self.waiting.push((Reverse(gap.to_bits()), child));
                    }
                }
                continue;
            }
            let cutoff = sketch.cutoff(limit);
            for (number, run) in node.runs().enumerate() {
                let (sums, terms) = sketch.sums(self.simd, &self.sketched, at, number, cutoff);
                self.work += 2 * terms;
                let near = sums.simd_le(cutoff).to_bitmask() & ((1 << run.len()) - 1);
                for lane in set_bits(near) {
                    self.work += bvh.dimensions / 2;
                    limit = sieve.offer(0, run.start + lane, sketch.between(sums[lane]));
                }
            }
        }
    }

    /// A squared distance that no point of `node` is below. Any of the dimensions give one, so this
    /// stops well past `limit`, or once the rest seem unlikely to reach it.
    #[inline(always)]
    fn gap(&mut self, node: usize, split_axis: usize, limit: f64) -> f64 {
        let (simd, dimensions) = (self.simd, self.bvh.dimensions);
        let bounds = &self.bvh.bounds[node * dimensions..][..dimensions];
        let square = |(&[low, high], &[value, _]): (&[f64; 2], &[f64; 2])| {
            (low - value).max(value - high).max(0.0).powi(2)
        };
        // Only a low bound above the query counts, or a high one below it.
        let signs = Lanes::from_slice(simd, [[1.0, -1.0]; LANES / 2].as_flattened());
        let (stretches, rest) = bounds.as_chunks::<STRETCH>();
        let (queries, query_rest) = self.doubled.as_chunks::<STRETCH>();
        let mut total: f64 = rest.iter().zip(query_rest).map(square).sum();
        let mut done = rest.len();
        for (stretch, query) in stretches.iter().zip(queries) {
            let (stretch, query) = (stretch.as_flattened(), query.as_flattened());
            let mut sums = Lanes::splat(simd, 0.0);
            for (ends, query) in stretch.chunks_exact(LANES).zip(query.chunks_exact(LANES)) {
                let gaps = Lanes::from_slice(simd, ends) - Lanes::from_slice(simd, query);
                let gaps = (gaps * signs).max(0.0);
                sums = gaps.mul_add(gaps, sums);
            }
            total += sums.reduce_sum();
            done += STRETCH;
            if total > 2.0 * limit || total / (done as f64) < limit / (4 * dimensions) as f64 {
                break;
            }
        }
        self.work += 2 * done;
        // These sums round in another order than a distance's. Each is within a share of
        // `(dimensions + 1) * 2^-53` of the true one, apart from what underflows.
        let share = 1.0 - (dimensions + 8) as f64 * 2.0 * f64::EPSILON;
        let total = total.max(square((&bounds[split_axis], &self.doubled[split_axis])));
        (total * share - f64::MIN_POSITIVE).max(0.0)
    }
}
