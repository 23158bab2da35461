//! The goals that have no budget: the least peak, for a limited cost.

use super::{CHAINS, Found, ROUNDS, Search};
use crate::graph::OpId;
use crate::schedule::aim::{Aim, CLOSE_ENOUGH};
use crate::schedule::problem::Candidate;
use crate::schedule::timeline::Timeline;

/// Steps of the descent are shares of the peak. It ends when they have shrunk past the least.
const FIRST_STEP: f64 = 0.4;
const LEAST_STEP: f64 = 0.004;

impl Search<'_> {
    /// The least peak found that is worth its cost, and then the least cost at that peak.
    pub fn least_peak(&self, known: Option<&[OpId]>) -> Found {
        let forward = self.problem.forward().cost.max(1) as f64;
        self.lowest(Aim::Peak { forward, enough: self.least_possible().0 }, known)
    }

    /// The same, within the cost and FLOPs of one forward.
    pub fn within_forward(&self, known: Option<&[OpId]>) -> Found {
        let limit = self.problem.forward();
        self.lowest(Aim::PeakWithin { limit, enough: self.least_possible().0 }, known)
    }

    /// Its result does not depend on what this search has done before.
    fn lowest(&self, aim: Aim, known: Option<&[OpId]>) -> Found {
        let mut best = aim.better(
            self.base().0.clone(),
            Timeline::new(&self.problem, self.checkpointed()).candidate(),
        );
        if let Some(known) = known {
            best = aim.better(best, self.timeline(known).candidate());
        }
        let start = self.watch.spent();
        best = self.descend(aim, best);
        if aim.is_met(&best) {
            // The last few bytes above the bound can be very dear.
            let eased = best.peak.saturating_add(best.peak / CLOSE_ENOUGH);
            let seeds = self.seeds(&[&best.order], eased, best.added.cost);
            best = seeds.into_iter().fold(best, |best, other| aim.better(best, other));
        }
        best = self.improve(&[best], aim, self.work.chain / 2, ROUNDS);

        let mut seeds = self.seeds(&[&best.order, self.checkpointed()], best.peak, best.added.cost);
        seeds.retain(|seed| seed.peak <= best.peak);
        let spent = (self.watch.spent() - start) / CHAINS as u64;
        let work = self.work.chain.saturating_sub(spent).max(self.work.chain / 5);
        let (cheapest, bound) = self.cheapest(&seeds, best.peak, work, ROUNDS);
        // The cheapest may have more FLOPs than the aim allows.
        let best = aim.better(best, cheapest);
        self.found(&best, bound, best.peak <= self.least_possible().0)
    }

    /// Lowers the budget in steps, which shrink when greedy eviction fails.
    fn descend(&self, aim: Aim, mut best: Candidate) -> Candidate {
        let start = self.watch.spent();
        let spent = || self.watch.spent() - start;
        let (mut step, mut seeding_work) = (FIRST_STEP, 0);
        while step >= LEAST_STEP && !aim.is_met(&best) && spent() < self.work.descent {
            let budget = aim.budget_after(&best, step);
            // Pruning takes some of the cost back.
            let limit = aim.cost_limit(&best, budget);
            let limit = limit.saturating_add(limit / 8);
            // Fresh seeds escape the best schedule's habits, but cost more at each lower budget.
            let before = spent();
            let tried = if before + 3 * seeding_work < self.work.descent / 3 {
                let seeds = self.seeds(&[&best.order, self.checkpointed()], budget, limit);
                seeding_work = spent() - before;
                seeds
            } else {
                vec![self.finish_greedily(&best.order, budget, limit)]
            };
            best = tried.into_iter().fold(best, |best, other| aim.better(best, other));
            if best.peak > budget {
                step = step.min(1.0 - budget as f64 / best.peak as f64) / 2.0;
            }
        }
        best
    }
}
