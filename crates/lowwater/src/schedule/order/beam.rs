//! Looks for an order of one segment in which no step passes a limit.
//!
//! What is live depends only on the set of tasks done, so each set is kept once. While the sets of
//! one size fit in the beam, the search is exhaustive.

use std::collections::HashSet;
use std::ops::Range;

use super::tasks::Tasks;
use crate::work::meter::Meter;

/// Work is counted in about nanoseconds.
const STATE_WORK: u64 = 200;
const EFFECT_WORK: u64 = 10;

pub(super) enum Verdict {
    /// An order of the segment's tasks, and its peak.
    Found(Vec<usize>, u64),
    /// No order stays within the limit.
    Impossible,
    /// The beam or the work ran out.
    Unknown,
}

struct State {
    /// One bit for each task of the segment.
    done: Vec<u64>,
    ready: Vec<usize>,
    live: u64,
    peak: u64,
}

/// A state, before it is built: a parent and the task that follows it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Extension {
    live: u64,
    peak: u64,
    parent: usize,
    task: usize,
}

pub(super) struct Beam<'a> {
    pub tasks: &'a Tasks<'a>,
    pub segment: Range<usize>,
    /// The bytes that are live as the segment starts.
    pub live: u64,
}

impl Beam<'_> {
    pub fn search(&self, limit: u64, width: usize, meter: &mut Meter) -> Verdict {
        let done = vec![0; self.segment.len().div_ceil(64)];
        let ready = self.segment.clone().filter(|&task| self.is_ready(&done, task)).collect();
        let mut states = vec![State { done, ready, live: self.live, peak: 0 }];
        let (mut trail, mut is_exhaustive) = (Vec::new(), true);
        for _ in self.segment.clone() {
            let mut steps = Vec::new();
            for (parent, state) in states.iter().enumerate() {
                if !self.extend(state, parent, limit, &mut steps, meter) {
                    return Verdict::Unknown;
                }
            }
            steps.sort_unstable();
            let (mut next, mut taken, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
            for step in steps {
                let state = &states[step.parent];
                let mut done = state.done.clone();
                let bit = step.task - self.segment.start;
                done[bit / 64] |= 1 << (bit % 64);
                meter.spend(STATE_WORK + (done.len() + state.ready.len()) as u64);
                if seen.contains(&done) {
                    continue;
                }
                if next.len() == width {
                    is_exhaustive = false;
                    break;
                }
                seen.insert(done.clone());
                next.push(self.advance(state, step, done));
                taken.push((step.parent as u32, step.task as u32));
            }
            if next.is_empty() {
                return if is_exhaustive { Verdict::Impossible } else { Verdict::Unknown };
            }
            states = next;
            trail.push(taken);
        }
        Verdict::Found(retrace(&trail), states[0].peak)
    }

    fn is_done(&self, done: &[u64], task: usize) -> bool {
        let Some(bit) = task.checked_sub(self.segment.start) else { return true };
        done.get(bit / 64).is_some_and(|word| word >> (bit % 64) & 1 == 1)
    }

    fn is_ready(&self, done: &[u64], task: usize) -> bool {
        self.tasks.list[task].leaders.iter().rev().all(|&leader| self.is_done(done, leader))
    }

    /// Adds the steps that are worth taking from `state`, and says whether work is left.
    fn extend(
        &self,
        state: &State,
        parent: usize,
        limit: u64,
        steps: &mut Vec<Extension>,
        meter: &mut Meter,
    ) -> bool {
        let first = steps.len();
        for &task in &state.ready {
            let effect =
                self.tasks.effect(task, state.live, |other| self.is_done(&state.done, other));
            if !meter.spend(EFFECT_WORK * effect.work) {
                return false;
            }
            if effect.held > limit {
                continue;
            }
            let step =
                Extension { live: effect.live, peak: state.peak.max(effect.held), parent, task };
            // Moving such a task to the front of any order raises none of its other steps.
            if effect.live <= state.live {
                steps.truncate(first);
                steps.push(step);
                break;
            }
            steps.push(step);
        }
        meter.left() > 0
    }

    fn advance(&self, state: &State, step: Extension, done: Vec<u64>) -> State {
        let waiting = state.ready.iter().filter(|&&task| task != step.task);
        let followers = self.tasks.list[step.task].followers.iter();
        let freed =
            followers.filter(|&&task| task < self.segment.end && self.is_ready(&done, task));
        let ready = freed.chain(waiting).copied().collect();
        State { done, ready, live: step.live, peak: step.peak }
    }
}

/// Follows the parents back from the one final state.
fn retrace(trail: &[Vec<(u32, u32)>]) -> Vec<usize> {
    let back = |state: &mut u32, taken: &Vec<(u32, u32)>| {
        let (parent, task) = taken[*state as usize];
        *state = parent;
        Some(task as usize)
    };
    let mut order: Vec<_> = trail.iter().rev().scan(0, back).collect();
    order.reverse();
    order
}
