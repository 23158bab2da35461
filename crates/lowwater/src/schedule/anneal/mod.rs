//! Simulated annealing on a timeline. It may pass through schedules that are over the budget.

mod penalty;
mod propose;
mod scale;

use super::aim::Aim;
use super::moves::Moves;
use super::problem::{Candidate, Problem};
use super::timeline::Timeline;
use crate::work::meter::Meter;
use crate::work::random::Random;
use penalty::Penalty;
pub(super) use scale::Scale;

/// The first temperature at a heat of 1, as a share of a typical repeat's cost.
const TEMPERATURE: f64 = 0.25;
/// The work is cut into this many stages, each cooler than the last by `COOLING`.
const STAGES: u64 = 64;
const COOLING: f64 = 0.95;
/// An aim with no budget keeps one that is this share below the best peak.
const BUDGET_STEP: f64 = 0.01;

struct Annealer<'p> {
    timeline: Timeline<'p>,
    moves: Moves,
    random: Random,
    penalty: Penalty,
    scale: Scale,
}

/// Improves `start` with all the work left on `meter`. `heat` scales the temperature.
pub(super) fn anneal(
    problem: &Problem,
    start: &Candidate,
    aim: Aim,
    scale: Scale,
    heat: f64,
    random: Random,
    meter: &mut Meter,
) -> Candidate {
    let mut best = start.clone();
    let timeline = Timeline::new(problem, &start.order);
    let mut penalty = Penalty::new(aim.budget_after(&best, BUDGET_STEP), scale, heat);
    penalty.observe(&timeline);
    let mut annealer = Annealer { timeline, moves: Moves::new(problem), random, penalty, scale };

    let stage_work = meter.left() / STAGES + 1;
    let mut next_stage = meter.left().saturating_sub(stage_work);
    let mut temperature = heat * TEMPERATURE * scale.cost;
    // Prices change slowly enough for the moves to answer, but a few times in every stage.
    let steps = start.order.len() as u64;
    let price_period = (steps / 4).min(stage_work / 3000).max(8);
    // Copying the best schedule is linear, so on a long one it waits its turn.
    let (copy_wait, mut waited) = (steps / 64, steps);
    let mut tries = 0;
    while !aim.is_met(&best) && meter.spend(annealer.timeline.take_work()) {
        let has_moved = annealer.step(temperature);
        (tries, waited) = (tries + 1, waited + 1);
        let timeline = &annealer.timeline;
        if (has_moved && waited > copy_wait || waited == copy_wait)
            && aim.rank(timeline.peak(), timeline.added()) < aim.rank_of(&best)
        {
            (best, waited) = (timeline.candidate(), 0);
        }
        if tries == price_period {
            tries = 0;
            annealer.adjust_prices(aim, &best);
        }
        if meter.left() < next_stage {
            next_stage = next_stage.saturating_sub(stage_work);
            temperature *= COOLING;
        }
    }
    best
}

impl Annealer<'_> {
    /// Tries one random move, and says whether it was kept.
    fn step(&mut self, temperature: f64) -> bool {
        let slack = temperature * self.random.exponential();
        let (cost, area) = (self.timeline.added().cost, self.timeline.area());
        self.timeline.charge(10);
        if self.propose(slack) {
            self.timeline.measure();
            let added = self.added_since(cost);
            let change = added + (self.penalty.of(&self.timeline) - self.penalty.total);
            // A free move that holds bytes for longer mostly wastes room that others could use.
            let is_waste = added == 0.0 && change >= 0.0 && self.timeline.area() > area;
            if change <= slack && (!is_waste || self.random.one_in(8)) {
                self.timeline.commit();
                self.penalty.observe(&self.timeline);
                return true;
            }
        }
        self.timeline.roll_back();
        false
    }

    fn added_since(&self, cost: i128) -> f64 {
        (self.timeline.added().cost - cost) as f64
    }

    /// Presses towards the budget for as long as reaching it at this cost would beat `best`.
    fn adjust_prices(&mut self, aim: Aim, best: &Candidate) {
        let budget = aim.budget_after(best, BUDGET_STEP);
        let has_cost_to_spare = matches!(aim, Aim::Cost { .. })
            || aim.rank(budget, self.timeline.added()) < aim.rank_of(best);
        self.penalty.budget = budget;
        if self.timeline.peak() > budget && has_cost_to_spare {
            self.penalty.raise();
        } else {
            self.penalty.lower();
        }
        self.penalty.observe(&self.timeline);
    }
}
