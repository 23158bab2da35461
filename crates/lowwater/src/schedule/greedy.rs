//! Passes over a whole timeline that take only moves that help.

use std::cmp::Reverse;

use super::moves::{Eviction, Moves, earliest_anchor, latest_anchor};
use super::timeline::{RunId, Timeline};
use crate::graph::TensorId;
use crate::work::meter::Meter;

const PRICE_GROWTH: f64 = 1.3;
/// Idle sweeps raise the price ever faster. When they do so by this much, nothing is left.
const LAST_GROWTH: f64 = 1e3;
/// A tensor that is this many times smaller than the excess is not worth a chain.
const SLIVER: i64 = 4096;
/// Hoisting more runs than this is slow, so a tensor that fails at it rests for some sweeps.
const LONG_HOIST: usize = 40;

/// Runs each step that frees memory as early as it can go, and each that takes memory as late.
pub(super) fn tidy(timeline: &mut Timeline, moves: &mut Moves, budget: i64, meter: &mut Meter) {
    let forwards = timeline.in_order().into_iter().map(|run| (run, true));
    let backwards = timeline.in_order().into_iter().rev().map(|run| (run, false));
    for (run, to_front) in forwards.chain(backwards) {
        if !meter.spend(timeline.take_work() + 2) {
            return;
        }
        if !timeline.is_placed(run) || timeline.problem.is_fence(timeline.op(run)) {
            continue;
        }
        let anchor = match (to_front, timeline.net(run)) {
            (true, ..0) => earliest_anchor(timeline, run),
            (false, 1..) => latest_anchor(timeline, run),
            _ => continue,
        };
        let (area, limit) = (timeline.area(), timeline.peak().max(budget));
        let is_valid = moves.slide(timeline, run, anchor);
        keep_if(timeline, |timeline| {
            is_valid && timeline.area() < area && timeline.peak() <= limit
        });
        timeline.relieve(run);
    }
}

/// Evicts until the timeline fits `budget` or adds more than `cost_limit`. Each sweep takes the
/// evictions that free bytes at under a price, and the price rises from sweep to sweep.
pub(super) fn squeeze(
    timeline: &mut Timeline,
    moves: &mut Moves,
    budget: i64,
    cost_limit: i128,
    meter: &mut Meter,
) {
    if !timeline.problem.tasks.iter().any(|task| task.repeatable) {
        return;
    }
    let mut sweep =
        Sweep { budget, price: timeline.problem.least_price(), number: 0, rests: Vec::new() };
    sweep.rests.resize(timeline.problem.values.len(), (0, 0));
    let mut growth = PRICE_GROWTH;
    while growth < LAST_GROWTH {
        let mut evicted = false;
        // Last reads first: their tensors are idle the longest.
        for reader in timeline.in_order().into_iter().rev() {
            if !timeline.is_placed(reader) {
                continue;
            }
            for read in timeline.task(reader).reads.iter().rev() {
                let goes_on = meter.spend(timeline.take_work() + 2);
                if !goes_on || timeline.peak() <= budget || timeline.added().cost > cost_limit {
                    return;
                }
                evicted |= timeline.is_placed(reader)
                    && sweep.try_read(timeline, moves, read.tensor, reader);
            }
        }
        growth = if evicted { PRICE_GROWTH } else { growth * growth.sqrt() };
        sweep.price *= growth;
        sweep.number += 1;
    }
}

struct Sweep {
    budget: i64,
    price: f64,
    number: u32,
    /// For each tensor, the sweep that may next try a long hoist, and how many have failed.
    rests: Vec<(u32, u32)>,
}

impl Sweep {
    fn try_read(
        &mut self,
        timeline: &mut Timeline,
        moves: &mut Moves,
        tensor: TensorId,
        reader: RunId,
    ) -> bool {
        let value = &timeline.problem.values[tensor];
        let writer = &timeline.problem.tasks[value.writer];
        let worth = self.price * value.bytes as f64;
        if !writer.repeatable || writer.cost as f64 > worth {
            return false;
        }
        let previous = timeline.uses_around(tensor, timeline.place(reader)).0.last();
        let crowded =
            previous.and_then(|last| timeline.highest_between(last.run, reader, self.budget));
        let Some((crowded, level)) = crowded else { return false };
        if value.bytes < (level - self.budget).min(self.budget) / SLIVER {
            return false;
        }
        let eviction = Eviction {
            tensor,
            reader,
            crowded,
            price: self.price,
            hoists: true,
            cost_limit: worth,
            // Loose, because runs that the eviction leaves unread pay some of it back.
            total_limit: 2.0 * worth,
            length_limit: usize::MAX,
        };
        let (ready, failures) = &mut self.rests[tensor.index()];
        if *ready <= self.number && moves.choose_chain(timeline, &eviction) {
            let last_hoisted = moves.last_hoisted(timeline, &eviction);
            if apply_if_it_helps(timeline, moves, &eviction, last_hoisted, self.budget) {
                return true;
            }
            if last_hoisted.is_none() {
                return false;
            }
            if moves.chain_length() > LONG_HOIST {
                *failures += 1;
                *ready = self.number + (1 << (*failures).min(4));
            }
        }
        let eviction = Eviction { hoists: false, ..eviction };
        moves.choose_chain(timeline, &eviction)
            && apply_if_it_helps(timeline, moves, &eviction, None, self.budget)
    }
}

/// Keeps the chosen chain if it lowers the crowded step at the price, and does not just move the
/// crowd to the chain's own steps.
fn apply_if_it_helps(
    timeline: &mut Timeline,
    moves: &mut Moves,
    eviction: &Eviction,
    last_hoisted: Option<RunId>,
    budget: i64,
) -> bool {
    let Eviction { reader, crowded, price, .. } = *eviction;
    let (peak, level, cost) = (timeline.peak(), timeline.level(crowded), timeline.added().cost);
    let start = timeline.step_from(reader, -1).unwrap_or(reader);
    let end = timeline.step_from(last_hoisted.unwrap_or(reader), 1).unwrap_or(reader);
    let mut ceiling = level - 1;
    if last_hoisted.is_some() {
        // Hoisting is free, so without a limit of its own it would merge all segments into one.
        let bytes = timeline.problem.values[eviction.tensor].bytes;
        let before = timeline.highest_between(start, end, budget);
        ceiling = ceiling.min(before.map_or(budget, |(_, held)| held.saturating_add(bytes)));
    }
    let is_valid = moves.evict(timeline, eviction);
    keep_if(timeline, |timeline| {
        let added = (timeline.added().cost - cost) as f64;
        if !is_valid || timeline.peak() > peak {
            return false;
        }
        if !timeline.is_placed(crowded) || !timeline.is_placed(end) {
            return added <= 0.0;
        }
        let start = if timeline.is_placed(start) { start } else { crowded };
        let freed = level - timeline.level(crowded);
        freed > 0
            && added <= price * freed as f64
            && timeline.highest_between(start, end, ceiling).is_none()
    })
}

/// Drops each repeat that `budget` does not need, dearest first.
pub(super) fn prune(timeline: &mut Timeline, moves: &mut Moves, budget: i64, meter: &mut Meter) {
    let mut repeats = timeline.in_order();
    repeats.retain(|&run| timeline.is_repeat(run));
    repeats.sort_by_key(|&run| Reverse(timeline.task(run).cost));
    for run in repeats {
        if !meter.spend(timeline.take_work() + 10) {
            return;
        }
        if timeline.is_placed(run) && timeline.is_repeat(run) {
            let is_valid = moves.drop_repeat(timeline, run);
            keep_if(timeline, |timeline| is_valid && timeline.peak() <= budget);
        }
    }
}

/// Commits the pending edits if their result passes `test`, and otherwise undoes them.
fn keep_if(timeline: &mut Timeline, test: impl FnOnce(&Timeline) -> bool) -> bool {
    timeline.measure();
    let passes = test(timeline);
    if passes {
        timeline.commit();
    } else {
        timeline.roll_back();
    }
    passes
}
