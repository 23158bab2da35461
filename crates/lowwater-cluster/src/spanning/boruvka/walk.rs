//! Searches the tree for least edges, skipping the nodes that hold no alien.

use std::ops::Range;

use fearless_simd::{dispatch, mask64x8, prelude::*};

use super::round::{MIXED, Round};
use crate::spanning::bvh::LANES;
use crate::spanning::coarse::Coarse;
use crate::spanning::job::Job;
use crate::spanning::packet::{Lanes, Packet, Visitor, set_bits};

/// Searches for those of `searchers` that still must. Returns the work done.
pub fn search(round: &Round, job: &Job, searchers: &[u32]) -> usize {
    dispatch!(job.level, simd => search_with(simd, round, searchers))
}

#[inline(always)]
fn search_with<S: Simd>(simd: S, round: &Round, searchers: &[u32]) -> usize {
    let mut packet = Packet::new(simd, round.bvh);
    let mut searchers = searchers.iter().map(|&position| position as usize);
    while let Some(first) = searchers.find(|&position| round.must_search(position)) {
        let (mut positions, mut count) = ([first; LANES], 1);
        for position in searchers.by_ref().filter(|&at| round.must_search(at)).take(LANES - 1) {
            positions[count] = position;
            count += 1;
        }
        let mut least = LeastEdges::new(simd, round, positions, count);
        packet.walk(positions, &mut least);
        least.finish();
    }
    packet.work
}

/// Each lane's least edge so far. Components and positions are floats, to share the lanes' masks.
struct LeastEdges<'a, S: Simd> {
    simd: S,
    round: &'a Round<'a>,
    positions: [usize; LANES],
    /// How many lanes search.
    count: usize,
    /// The component of all that search, or [`MIXED`].
    label: u32,
    components: Lanes<S>,
    cores: Lanes<S>,
    /// The squared weight above which an edge cannot win; negative in a lane that does not search.
    limits: Lanes<S>,
    weights: Lanes<S>,
    lengths: Lanes<S>,
    targets: Lanes<S>,
    /// The targets' rows.
    rows: Lanes<S>,
    /// The least squared weight that the skipped aliens could have.
    skipped: Lanes<S>,
}

impl<'a, S: Simd> LeastEdges<'a, S> {
    #[inline(always)]
    fn new(simd: S, round: &'a Round<'a>, positions: [usize; LANES], count: usize) -> Self {
        let components = positions.iter().map(|&at| round.components[at]);
        let far = Lanes::splat(simd, f64::INFINITY);
        let mut least = Self {
            simd,
            round,
            positions,
            count,
            label: components.reduce(|a, b| if a == b { a } else { MIXED }).unwrap_or(MIXED),
            components: positions.map(|at| f64::from(round.components[at])).simd_into(simd),
            cores: positions.map(|at| round.neighbours.cores[at]).simd_into(simd),
            limits: Lanes::splat(simd, -1.0),
            weights: far,
            lengths: far,
            targets: far,
            rows: far,
            skipped: far,
        };
        least.share_radii();
        least
    }

    #[inline(always)]
    fn share_radii(&mut self) {
        let round = self.round;
        let radius = |lane: usize| &round.radii[round.components[self.positions[lane]] as usize];
        for lane in set_bits(self.weights.simd_lt(self.limits).to_bitmask()) {
            radius(lane).lower_to(Coarse::of(self.weights[lane]));
        }
        for lane in 0..self.count {
            self.limits[lane] = radius(lane).get().most();
        }
    }

    /// Which lanes rank an edge below their least. For one point, the ends rank as the far one does.
    #[inline(always)]
    fn improves(&self, weights: Lanes<S>, lengths: Lanes<S>, row: u32) -> mask64x8<S> {
        let by_row = lengths.simd_eq(self.lengths) & self.rows.simd_gt(f64::from(row));
        let by_length = lengths.simd_lt(self.lengths) | by_row;
        weights.simd_lt(self.weights) | (weights.simd_eq(self.weights) & by_length)
    }

    #[inline(always)]
    fn finish(&self) {
        let round = self.round;
        for lane in 0..self.count {
            let (position, weight) = (self.positions[lane], self.weights[lane]);
            if weight <= self.limits[lane] || weight < self.skipped[lane] {
                let target = self.targets[lane] as usize;
                let least = round.rank_at(position, target, self.lengths[lane]);
                round.settle(position, &least);
            } else {
                let outlook = &round.outlooks[position];
                outlook.set(self.skipped[lane], outlook.target());
            }
        }
    }
}

impl<S: Simd> Visitor<S> for LeastEdges<'_, S> {
    #[inline(always)]
    fn ignores(&self, node: usize) -> bool {
        self.round.labels[node] == self.label && self.label != MIXED
    }

    #[inline(always)]
    fn enters(&mut self, node: usize, gaps: Lanes<S>) -> bool {
        let round = self.round;
        let weights = gaps.max(self.cores.max(round.least[node].core.least()));
        let has_aliens = self.components.simd_ne(f64::from(round.labels[node]));
        let improves = self.improves(weights, gaps, round.least[node].row);
        let is_needed = (has_aliens & weights.simd_le(self.limits) & improves).any_true();
        if !is_needed {
            self.skipped = has_aliens.select(self.skipped.min(weights), self.skipped);
        }
        is_needed
    }

    #[inline(always)]
    fn scan(&mut self, run: Range<usize>, distances: &[Lanes<S>; LANES]) {
        let round = self.round;
        let before = self.weights;
        for (position, &lengths) in run.zip(distances) {
            let weights = lengths.max(self.cores.max(round.neighbours.cores[position]));
            let is_alien = self.components.simd_ne(f64::from(round.components[position]));
            let row = round.bvh.rows[position];
            let wins = is_alien & self.improves(weights, lengths, row);
            self.rows = wins.select(Lanes::splat(self.simd, f64::from(row)), self.rows);
            self.weights = wins.select(weights, self.weights);
            self.lengths = wins.select(lengths, self.lengths);
            self.targets = wins.select(Lanes::splat(self.simd, position as f64), self.targets);
        }
        if self.weights.simd_lt(before.min(self.limits)).any_true() {
            self.share_radii();
        }
    }
}
