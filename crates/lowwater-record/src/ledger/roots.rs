//! What happens when a value that cannot be made again is changed, or goes away.

use rustc_hash::FxHashSet;

use super::{Ledger, State};
use crate::course::{CallId, ValueId};

/// The calls that need a value, directly or through values that lie between.
struct Fallout {
    calls: Vec<CallId>,
    /// Where the search stopped.
    frontier: Vec<ValueId>,
    /// Whether something between is kept for later.
    strands_a_value: bool,
}

impl Ledger {
    fn fallout(&self, value: ValueId, stops: impl Fn(&State) -> bool) -> Fallout {
        let mut fallout =
            Fallout { calls: Vec::new(), frontier: Vec::new(), strands_a_value: false };
        let (mut pending, mut seen) = (vec![value], FxHashSet::default());
        while let Some(next) = pending.pop() {
            for &call in self.consumers[next].iter().filter(|&&call| self.can_repeat[call]) {
                if !seen.insert(call) {
                    continue;
                }
                fallout.calls.push(call);
                for &result in &self.call(call).writes {
                    let state = &self.states[result];
                    if stops(state) || state.is_anchored {
                        fallout.frontier.push(result);
                    } else {
                        fallout.strands_a_value |= state.is_kept() || state.pins > 0;
                        pending.push(result);
                    }
                }
            }
        }
        fallout
    }

    /// The bytes that would become roots if nothing were made from `value` again. There is no such
    /// figure if something saved depends on it.
    pub fn cost_of_cutting(&self, value: ValueId) -> Option<u64> {
        let fallout = self.fallout(value, |state| state.hold.is_some());
        let bytes = fallout.frontier.iter().map(|&value| self.bytes(value)).sum();
        (!fallout.strands_a_value && self.states[value].deferred == 0).then_some(bytes)
    }

    /// The contents of `value` are gone. If it is a root, nothing is made from it again: what is
    /// resident stays so, and what has been dropped is lost.
    pub fn spoil(&mut self, value: ValueId) {
        self.forget_far(value);
        let fallout = self.is_root(value).then(|| self.fallout(value, State::is_at_hand));
        self.end_hold(value);
        self.free(value);
        if let Some(Fallout { calls, frontier, strands_a_value }) = fallout {
            // An earlier backward could repeat the calls between, and a plan for it still may.
            let last: FxHashSet<_> = frontier.iter().filter_map(|&it| self.writer(it)).collect();
            for &call in calls.iter().filter(|call| strands_a_value || last.contains(call)) {
                self.course.calls[call].repeatable = false;
            }
            self.retire_all(calls);
        }
        self.settle(value);
    }

    /// `value` is away for now, as a sharded weight is between its forward and its backward. What
    /// the step goes on with must then not depend on it.
    pub fn anchor_results_of(&mut self, value: ValueId) {
        for result in self.fallout(value, |state| state.hold.is_some()).frontier {
            self.states[result].is_anchored = true;
            if let Some(call) = self.writer(result) {
                self.course.calls[call].repeatable = false;
            }
        }
    }

    /// The bytes written by calls from `first` on that cannot be repeated.
    pub fn root_bytes_since(&self, first: CallId) -> u64 {
        let calls = self.course.calls[first..].iter().filter(|call| !call.repeatable);
        calls.flat_map(|call| &call.writes).map(|&value| self.bytes(value)).sum()
    }

    /// No call from `first` on is to be repeated, unless something that is kept depends on it.
    pub fn forbid_since(&mut self, first: CallId) {
        let calls = &self.course.calls[first..];
        let is_missed = |&value: &ValueId| self.is_kept(value) && !self.is_resident(value);
        if !calls.iter().flat_map(|call| &call.writes).any(is_missed) {
            self.course.calls[first..].iter_mut().for_each(|call| call.repeatable = false);
            self.retire_all((first.index()..self.course.calls.len()).map(CallId::new));
        }
    }

    pub(super) fn retire_all(&mut self, calls: impl IntoIterator<Item = CallId>) {
        for call in calls {
            if self.can_repeat[call] {
                self.retire(call).into_iter().for_each(|operand| self.settle(operand));
            }
        }
    }

    /// Whether `value` is a root that the plan is done with, and that only repeats could want.
    pub(super) fn has_outlived_its_plan(&self, value: ValueId) -> bool {
        let state = &self.states[value];
        self.is_following()
            && state.is_resident
            && state.readers > 0
            && !(state.is_planned || state.is_kept() || state.hold.is_some() || state.pins > 0)
            && self.bytes(value) > 0
            && self.is_irreplaceable(value)
            && !self.plan_reloads(value)
    }

    /// Gives up making anything from `value`, unless that loses something. Returns what to settle.
    pub(super) fn strand(&mut self, value: ValueId) -> Vec<ValueId> {
        let fallout = self.fallout(value, State::is_at_hand);
        let calls = fallout.calls.into_iter().filter(|_| !fallout.strands_a_value);
        calls.flat_map(|call| self.retire(call)).collect()
    }
}
