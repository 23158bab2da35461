//! Starting points for a budget, each finished by greedy eviction.

use super::Search;
use crate::graph::OpId;
use crate::schedule::aim::Aim;
use crate::schedule::checkpoints;
use crate::schedule::cut::cut_seeds;
use crate::schedule::greedy::{prune, squeeze, tidy};
use crate::schedule::moves::Moves;
use crate::schedule::problem::Candidate;
use crate::schedule::timeline::Timeline;
use crate::work::crew::run_all;

impl Search<'_> {
    /// The plain order, reordered to free memory sooner, and the operator at its peak.
    pub(super) fn base(&self) -> &(Candidate, Option<OpId>) {
        self.base.get_or_init(|| {
            let mut timeline = self.timeline(self.problem.graph.plain_order());
            let mut moves = Moves::new(&self.problem);
            let mut meter = self.watch.meter(self.work.pass);
            for _ in 0..2 {
                tidy(&mut timeline, &mut moves, 0, &mut meter);
            }
            (timeline.candidate(), timeline.peak_op())
        })
    }

    pub(super) fn checkpointed(&self) -> &[OpId] {
        self.checkpointed.get_or_init(|| {
            self.problem.with_fences(&checkpoints::solve(self.problem.graph).schedule)
        })
    }

    /// Schedules for `budget`, best first: those from `starts`, the base and the cuts.
    pub(super) fn seeds(
        &self,
        starts: &[&[OpId]],
        budget: i64,
        cost_limit: i128,
    ) -> Vec<Candidate> {
        let (base, pivot) = self.base();
        let mut meter = self.watch.meter(self.work.pass);
        let cuts = pivot.map(|op| cut_seeds(&self.problem, &base.order, op, budget, &mut meter));
        let mut starts = starts.to_vec();
        starts.extend(cuts.iter().flatten().map(Vec::as_slice).take(self.work.cuts));
        starts.push(&base.order);
        let mut seeds = run_all(starts.len(), self.limits.thread_count(), |index| {
            self.finish_greedily(starts[index], budget, cost_limit)
        });
        let aim = Aim::Cost { budget, enough: 0 };
        seeds.sort_by_key(|seed| aim.rank_of(seed));
        seeds.dedup_by_key(|seed| (seed.peak, seed.added));
        seeds
    }

    /// The schedule from the cut that is nearest to `budget`.
    pub(super) fn nearest_seed(&self, budget: i64) -> Candidate {
        let (base, pivot) = self.base();
        let mut meter = self.watch.meter(self.work.pass);
        let cuts = pivot.map(|op| cut_seeds(&self.problem, &base.order, op, budget, &mut meter));
        self.finish_greedily(cuts.iter().flatten().next().unwrap_or(&base.order), budget, i128::MAX)
    }

    pub(super) fn finish_greedily(
        &self,
        start: &[OpId],
        budget: i64,
        cost_limit: i128,
    ) -> Candidate {
        let mut timeline = Timeline::new(&self.problem, start);
        let mut moves = Moves::new(&self.problem);
        let mut meter = self.watch.meter(self.work.pass);
        for _ in 0..2 {
            if timeline.peak() > budget && timeline.added().cost <= cost_limit {
                squeeze(&mut timeline, &mut moves, budget, cost_limit, &mut meter);
                tidy(&mut timeline, &mut moves, budget, &mut meter);
            }
        }
        let reached = timeline.peak().max(budget);
        prune(&mut timeline, &mut moves, reached, &mut self.watch.meter(self.work.pass));
        timeline.candidate()
    }
}
