//! The default search: seeds, then annealing, for each of the goals.

mod bounds;
mod lowest;
mod seeds;

use std::num::NonZeroUsize;
use std::sync::OnceLock;

use super::Stop;
use super::aim::{Aim, CLOSE_ENOUGH};
use super::anneal::{Scale, anneal};
use super::problem::{Candidate, Problem};
use super::timeline::Timeline;
use crate::graph::{Graph, OpId};
use crate::plan::Transfer;
use crate::work::crew::run_all;
use crate::work::limits::Limits;
use crate::work::meter::Watch;
use crate::work::random::Random;

/// Fixed, so that the plan does not depend on the number of cores.
const CHAINS: usize = 2;
const ROUNDS: u64 = 3;
/// A round recovers from full heat if it has this much work for each unit of the problem's size.
const FULL_HEAT_WORK: u64 = 20_000;

/// A schedule, and what is known about it.
pub(crate) struct Found {
    pub schedule: Vec<OpId>,
    pub transfers: Vec<Transfer>,
    pub peak_bytes: u64,
    /// No schedule within the budget, or else within this peak, adds less cost.
    pub cost_bound: i128,
    pub stop: Stop,
}

/// Allowances of work, in a timeline's units.
struct Work {
    /// For one greedy pass, or one set of cuts.
    pass: u64,
    /// For all the annealing on one chain, where it must lower the peak.
    chain: u64,
    /// The same where a budget is met. Seeds are then near the best, and a first step is waiting.
    polish: u64,
    /// For all the greedy passes on the way down to a least peak.
    descent: u64,
    /// How many seeds come from cuts.
    cuts: usize,
}

impl Work {
    fn new(problem: &Problem, effort: f64) -> Self {
        let size = problem.size;
        // Quadratic while that is milliseconds, then level, then linear up to a cap.
        let annealing = |plateau: u64, slope: u64| {
            let small = size.saturating_mul(size * 300).min(plateau);
            (small.max((size * slope).min(600_000_000)) as f64 * effort) as u64
        };
        Self {
            pass: (size * 6000).min(2_000_000_000),
            chain: annealing(160_000_000, 3000),
            polish: annealing(16_000_000, 1500),
            descent: (size * 25_000).min(800_000_000).max((size * 3000).min(2_500_000_000)),
            cuts: match size {
                ..20_000 => 4,
                20_000..500_000 => 2,
                _ => 1,
            },
        }
    }
}

pub(crate) struct Search<'a> {
    problem: Problem<'a>,
    watch: &'a Watch<'a>,
    limits: Limits<'a>,
    work: Work,
    base: OnceLock<(Candidate, Option<OpId>)>,
    checkpointed: OnceLock<Vec<OpId>>,
    peak_bound: OnceLock<(i64, Option<OpId>)>,
}

impl<'a> Search<'a> {
    pub fn new(graph: &'a Graph, watch: &'a Watch<'a>, limits: &Limits<'a>) -> Self {
        let problem = Problem::new(graph);
        let work = Work::new(&problem, limits.effort);
        watch.expect(work.chain.saturating_mul(CHAINS as u64));
        Self {
            problem,
            watch,
            limits: Limits {
                threads: NonZeroUsize::new(limits.thread_count().min(CHAINS)),
                ..*limits
            },
            work,
            base: OnceLock::new(),
            checkpointed: OnceLock::new(),
            peak_bound: OnceLock::new(),
        }
    }

    /// A search of another graph, with `share` of the effort.
    pub fn like<'b>(&'b self, graph: &'b Graph, share: f64) -> Search<'b> {
        Search::new(graph, self.watch, &self.limits.scaled(share))
    }

    /// The cheapest schedule found within `budget`, or else the one with the least peak.
    pub fn fit(&self, budget: u64, known: Option<&[OpId]>) -> Found {
        let budget = signed(budget);
        let plain = self.timeline(self.problem.graph.plain_order()).candidate();
        if plain.peak <= budget {
            return self.found(&plain, 0, true);
        }
        if self.base().0.peak <= budget {
            return self.found(&self.base().0, 0, true);
        }
        if budget < self.least_possible().0 {
            return self.least_peak(known);
        }
        let fenced = known.map(|schedule| self.problem.with_fences(schedule));
        let starts: Vec<_> = fenced.as_deref().into_iter().chain([self.checkpointed()]).collect();
        let mut seeds = self.seeds(&starts, budget, i128::MAX);
        self.watch.expect(self.work.polish.saturating_mul(CHAINS as u64));
        if seeds[0].peak > budget {
            self.watch.expect(self.work.chain.saturating_mul(CHAINS as u64));
            let aim = Aim::Cost { budget, enough: i128::MAX };
            seeds = vec![self.improve(&seeds, aim, self.work.chain / 8, 1)];
        }
        if seeds[0].peak > budget {
            // This is the very search that names the least budget, so that budget always works.
            let least = self.least_peak(known);
            if least.peak_bytes > budget as u64 {
                return least;
            }
            let order = self.problem.with_fences(&least.schedule);
            seeds = vec![self.finish_greedily(&order, budget, i128::MAX)];
        }
        self.polish(&seeds, budget, self.work.polish)
    }

    fn polish(&self, seeds: &[Candidate], budget: i64, work: u64) -> Found {
        // Little work goes further in one hot round than in several cool ones.
        let rounds = (work / self.problem.size / FULL_HEAT_WORK).clamp(1, ROUNDS);
        let (best, bound) = self.cheapest(seeds, budget, work, rounds);
        self.found(&best, bound, true)
    }

    /// The lowest order that repeats nothing.
    pub fn unrepeated(&self) -> Found {
        self.found(&self.base().0, 0, false)
    }

    /// What one greedy pass makes of `budget`, which it may miss.
    pub fn greedy(&self, budget: u64) -> Found {
        self.found(&self.nearest_seed(signed(budget)), 0, false)
    }

    /// The same as [`fit`](Self::fit), as one of several searches: it does half of the work, and
    /// gives up if no seed fits.
    pub fn polished(&self, budget: u64) -> Found {
        let budget = signed(budget);
        let seeds = self.seeds(&[self.checkpointed()], budget, i128::MAX);
        if seeds[0].peak > budget {
            self.found(&seeds[0], 0, false)
        } else {
            self.polish(&seeds, budget, self.work.polish / 2)
        }
    }

    pub fn forward_cost(&self) -> i128 {
        self.problem.forward().cost
    }

    /// Measures a valid schedule, with no search.
    pub fn appraise(&self, schedule: &[OpId], budget: Option<u64>, stop: Stop) -> Found {
        let candidate = self.timeline(schedule).candidate();
        let budget = candidate.peak.max(signed(budget.unwrap_or(0)));
        let bound = self.least_cost(&candidate, budget);
        Found { stop, ..self.found(&candidate, bound, false) }
    }

    pub fn is_within_forward(&self, schedule: &[OpId]) -> bool {
        self.timeline(schedule).added().is_within(self.problem.forward())
    }

    /// Lowers the cost of `seeds`, the first of which is within `budget`. Also returns its bound.
    fn cheapest(
        &self,
        seeds: &[Candidate],
        budget: i64,
        work: u64,
        rounds: u64,
    ) -> (Candidate, i128) {
        let bound = self.least_cost(&seeds[0], budget);
        let aim = Aim::Cost { budget, enough: bound + bound / i128::from(CLOSE_ENOUGH) };
        let best = self.improve(seeds, aim, work, rounds);
        (self.finish_greedily(&best.order, budget, i128::MAX), bound)
    }

    /// Anneals in `rounds`, each cooler than the last. The chains start the first from different
    /// seeds, and the others from the best so far.
    fn improve(&self, seeds: &[Candidate], aim: Aim, work: u64, rounds: u64) -> Candidate {
        let mut best = seeds[0].clone();
        let (work, size) = (work / rounds, self.problem.size as f64);
        // With few moves for each operator, heat only wrecks the seed.
        let mut heat = (work as f64 / size / FULL_HEAT_WORK as f64).clamp(0.2, 1.0);
        // A small graph recovers from anything, so there the second chain roams far.
        let second_heat = (2000.0 / size).clamp(0.5, 60.0);
        for round in 0..rounds {
            if aim.is_met(&best) || work < self.problem.size * 20 {
                break;
            }
            let scale = Scale::new(&self.problem, &best, self.base().0.peak);
            let results = run_all(CHAINS, self.limits.thread_count(), |chain| {
                let start = seeds.get(chain).filter(|_| round == 0).unwrap_or(&best);
                let random = Random::new(round << 32 | chain as u64);
                let heat = if chain == 0 { heat } else { heat * second_heat };
                anneal(&self.problem, start, aim, scale, heat, random, &mut self.watch.meter(work))
            });
            best = results.into_iter().fold(best, |best, other| aim.better(best, other));
            heat *= 0.6;
        }
        best
    }

    fn timeline(&self, schedule: &[OpId]) -> Timeline<'_> {
        Timeline::new(&self.problem, &self.problem.with_fences(schedule))
    }

    fn found(&self, best: &Candidate, cost_bound: i128, is_low_enough: bool) -> Found {
        let stop = self.stop(best.added.cost, cost_bound, is_low_enough);
        let schedule = self.problem.without_fences(&best.order);
        Found { schedule, transfers: Vec::new(), peak_bytes: best.peak as u64, cost_bound, stop }
    }

    /// `is_low_enough` says that the peak is all that the goal could ask.
    pub fn stop(&self, cost: i128, cost_bound: i128, is_low_enough: bool) -> Stop {
        match cost - cost_bound {
            ..=0 if is_low_enough => Stop::Optimal,
            gap if is_low_enough && gap <= cost_bound / i128::from(CLOSE_ENOUGH) => Stop::NearBound,
            _ if self.watch.timed_out() => Stop::TimeLimit,
            _ => Stop::WorkLimit,
        }
    }
}

/// Levels are signed, and no graph has more bytes than they hold.
pub(super) fn signed(budget: u64) -> i64 {
    budget.min(i64::MAX as u64) as i64
}
