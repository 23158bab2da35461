//! Chooses the pivots whose cuts bound the peak and the cost.

use std::cmp::Reverse;

use super::Search;
use crate::graph::{FarSpec, OpId};
use crate::schedule::cut::{cost_bound, peak_bound, priced};
use crate::schedule::problem::Candidate;
use crate::schedule::timeline::Timeline;

/// How many of the largest operators are tried for the peak, work permitting.
const LARGEST_OPS: usize = 16;
/// How many of a schedule's most crowded steps are tried for the cost.
const CROWDED_OPS: usize = 6;

impl Search<'_> {
    /// A peak that no schedule is under, and the operator that proves it.
    pub fn peak_bound(&self) -> (u64, Option<OpId>) {
        let (bytes, op) = self.least_possible();
        (bytes as u64, op)
    }

    pub(super) fn least_possible(&self) -> (i64, Option<OpId>) {
        *self.peak_bound.get_or_init(|| {
            let graph = self.problem.graph;
            let mut pivots = graph.plain_order().to_vec();
            pivots.sort_by_cached_key(|&op| Reverse(graph.footprint(op)));
            pivots.truncate(LARGEST_OPS);
            pivots.splice(pivots.len().min(1)..pivots.len().min(1), self.base().1);
            let mut meter = self.watch.meter(self.work.pass / 4);
            let (floor, largest) = graph.floor();
            let mut best = (floor as i64, largest);
            for pivot in pivots {
                if meter.left() == 0 {
                    break;
                }
                let bound = peak_bound(&self.problem, pivot, &mut meter);
                if bound > best.0 {
                    best = (bound, Some(pivot));
                }
            }
            best
        })
    }

    /// What the most crowded step holds, once all is repeated that costs under `price` a MiB.
    pub fn peak_at_price(&self, price: u64) -> u64 {
        self.priced(price).1 as u64
    }

    /// A cost that every schedule adds, if it may pass `budget` at `price` for each MiB.
    pub fn cost_at_price(&self, budget: u64, price: u64) -> i128 {
        let room = (u128::from(price) * u128::from(budget)).div_ceil(FarSpec::MIB.into());
        self.priced(price).0 - room as i128
    }

    fn priced(&self, price: u64) -> (i128, i64) {
        let mut meter = self.watch.meter(self.work.pass / 4);
        self.base().1.map_or((0, 0), |pivot| priced(&self.problem, pivot, price, &mut meter))
    }

    /// A cost that every schedule within `budget` adds. `near` is one of them.
    pub(super) fn least_cost(&self, near: &Candidate, budget: i64) -> i128 {
        if near.added.cost == 0 {
            return 0;
        }
        let crowded =
            |of: &Candidate| Timeline::new(&self.problem, &of.order).crowded_ops(CROWDED_OPS);
        let mut meter = self.watch.meter(self.work.pass / 2);
        let mut bound = 0;
        for pivot in [&self.base().0, near].into_iter().flat_map(crowded) {
            bound = bound.max(cost_bound(&self.problem, pivot, budget, &mut meter));
            if meter.left() == 0 {
                break;
            }
        }
        bound
    }
}
