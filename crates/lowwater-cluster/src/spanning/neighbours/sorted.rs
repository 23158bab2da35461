//! The quick way to a few neighbours: each lane's list is kept sorted with `min` and `max` alone.

use std::ops::Range;

use fearless_simd::{prelude::*, u64x8};

use super::{Found, Wanted};
use crate::spanning::bvh::{Bvh, LANES};
use crate::spanning::coarse::Coarse;
use crate::spanning::packet::{Lanes, Visitor, set_bits};

const HIGH_HALF: u64 = !(u32::MAX as u64);
/// Added to each key, so that none is subnormal: a process may have set those to read as zero.
const LIFT: u64 = f64::MIN_POSITIVE.to_bits();

/// A key is a float whose high half is a squared distance's, and whose low half is a position.
pub struct SortedLanes<S: Simd> {
    simd: S,
    home: Range<usize>,
    keys: Vec<Lanes<S>>,
    /// Only a squared distance below this improves a lane's list.
    limits: Lanes<S>,
}

impl<S: Simd> SortedLanes<S> {
    #[inline(always)]
    pub fn new(simd: S, count: usize) -> Self {
        let limits = Lanes::splat(simd, 0.0);
        Self { simd, home: 0..0, keys: vec![limits; count], limits }
    }

    #[inline(always)]
    pub fn start(&mut self, home: Range<usize>) {
        self.home = home;
        self.limits = Lanes::splat(self.simd, Coarse::FAR.least());
        self.keys.fill(self.limits);
    }

    /// Starts for points outside the tree, which need no squared distance above their `bounds`.
    #[inline(always)]
    pub fn start_within(&mut self, bounds: Lanes<S>) {
        self.home = usize::MAX..usize::MAX;
        let above = (bounds.to_bits() | !HIGH_HALF) + 1;
        self.limits = Lanes::from_bits(above);
        self.keys.fill(Lanes::from_bits(above + LIFT));
    }

    /// Whether the keys tell each lane's last point from the one before it.
    #[inline(always)]
    pub fn last_is_further(&self) -> bool {
        let [.., before, last] = self.keys[..] else { return false };
        (before.to_bits() & HIGH_HALF).simd_lt(last.to_bits() & HIGH_HALF).all_true()
    }

    /// The positions that a lane has found, but for the last.
    #[inline(always)]
    pub fn positions(&self, lane: usize) -> impl Iterator<Item = usize> {
        self.keys[..self.keys.len() - 1]
            .iter()
            .map(move |keys| keys[lane].to_bits() as u32 as usize)
    }

    /// Writes the results. Returns false if the keys are too coarse to tell a core distance.
    #[inline(always)]
    pub(super) fn finish(&self, bvh: &Bvh, wanted: Wanted, found: &mut Found) -> bool {
        for (lane, position) in self.home.clone().enumerate() {
            let (core, list) = found.of(position, wanted);
            let key = |rank: usize| self.keys[rank][lane];
            let neighbour = |rank| key(rank).to_bits() as u32;
            for (rank, entry) in list.iter_mut().enumerate() {
                *entry = neighbour(rank);
            }
            let Some(rank) = wanted.core_rank() else { continue };
            let is_level = |other| Coarse::of(key(other)) == Coarse::of(key(rank));
            let distance = |rank| bvh.squared_distance(position, neighbour(rank) as usize);
            if is_level(wanted.count - 1) {
                return false;
            }
            *core = if is_level(rank + 1) || rank > 0 && is_level(rank - 1) {
                let mut distances: Vec<f64> = (0..wanted.count).map(distance).collect();
                *distances.select_nth_unstable_by(rank, f64::total_cmp).1
            } else {
                distance(rank)
            };
        }
        true
    }

    /// For each lane, a squared distance above all that it has found.
    #[inline(always)]
    pub fn ceilings(&self) -> [f64; LANES] {
        self.limits.to_array().map(|limit| Coarse::of(limit).most().next_up())
    }

    #[inline(always)]
    fn insert(&mut self, distances: Lanes<S>, position: usize) {
        let key = Lanes::from_bits((distances.to_bits() & HIGH_HALF) + (LIFT + position as u64));
        let mut carried = key;
        for slot in &mut self.keys {
            let old = *slot;
            *slot = old.min(carried);
            carried = old.max(key);
        }
    }
}

impl<S: Simd> Visitor<S> for SortedLanes<S> {
    #[inline(always)]
    fn enters(&mut self, _node: usize, gaps: Lanes<S>) -> bool {
        gaps.simd_lt(self.limits).any_true()
    }

    #[inline(always)]
    fn scan(&mut self, run: Range<usize>, distances: &[Lanes<S>; LANES]) {
        let (start, count) = (run.start, run.len());
        if start == self.home.start {
            // A point is not its own neighbour, nor is it that of the spare lanes that repeat it.
            let points = u64x8::from_fn(self.simd, |lane| lane.min(count - 1) as u64);
            let far = Lanes::splat(self.simd, Coarse::FAR.least());
            for (index, &distances) in distances[..count].iter().enumerate() {
                self.insert(points.simd_eq(index as u64).select(far, distances), start + index);
            }
        } else {
            let mut useful = 0;
            for (index, distances) in distances.iter().enumerate() {
                useful |= u64::from(distances.simd_lt(self.limits).any_true()) << index;
            }
            for index in set_bits(useful & ((1 << count) - 1)) {
                self.insert(distances[index], start + index);
            }
        }
        let last = self.keys[self.keys.len() - 1];
        self.limits = Lanes::from_bits((last.to_bits() & HIGH_HALF) - LIFT);
    }
}
