//! Works out which calls make missing values again, and follows them as they run.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Ledger;
use crate::course::{CallId, ValueId};

impl Ledger {
    /// The calls that make `targets` resident, in their recorded order. Those that need a root
    /// which is gone, or one that is not `available`, are left out. A far value needs no call, and
    /// is to be reloaded when it is a target or an operand.
    ///
    /// What they read stays resident until [`repeated`](Self::repeated) or
    /// [`abandon`](Self::abandon). If that would take more than `room` bytes, some of it is dropped
    /// first and made again by the chain.
    pub fn chain(
        &mut self,
        targets: &[ValueId],
        room: u64,
        mut available: impl FnMut(ValueId) -> bool,
    ) -> Vec<CallId> {
        loop {
            let calls = self.feasible(self.ancestors(targets), &mut available);
            match self.in_the_way(&calls, room) {
                Some(value) => {
                    if self.is_root(value) {
                        self.send(value);
                    }
                    self.free(value);
                }
                None => {
                    for &call in &calls {
                        let reads = &self.course.calls[call].reads;
                        reads.iter().for_each(|&value| self.states[value].pins += 1);
                    }
                    return calls;
                }
            }
        }
    }

    fn ancestors(&self, targets: &[ValueId]) -> BTreeSet<CallId> {
        let (mut calls, mut pending) = (BTreeSet::new(), targets.to_vec());
        while let Some(value) = pending.pop() {
            if let Some(call) = self.writer(value).filter(|&call| self.can_repeat[call])
                && !self.states[value].is_at_hand()
                && calls.insert(call)
            {
                pending.extend(&self.call(call).reads);
            }
        }
        calls
    }

    fn feasible(
        &self,
        calls: BTreeSet<CallId>,
        available: &mut impl FnMut(ValueId) -> bool,
    ) -> Vec<CallId> {
        let mut made = FxHashSet::default();
        let feasible = calls.into_iter().filter(|&call| {
            let has = |&value: &ValueId| match self.is_resident(value) {
                true => available(value),
                false if self.is_far(value) => true,
                false => self.writer(value).is_some_and(|writer| made.contains(&writer)),
            };
            self.call(call).reads.iter().all(has) && made.insert(call)
        });
        feasible.collect()
    }

    /// If the chain needs more than `room`, the largest resident value that waits at its peak.
    fn in_the_way(&self, calls: &[CallId], room: u64) -> Option<ValueId> {
        if calls.len() < 2 {
            return None;
        }
        let mut last_reads = FxHashMap::default();
        for (step, &call) in calls.iter().enumerate() {
            let reads = self.call(call).reads.iter().copied();
            let counted = reads.filter(|&value| !self.is_resident(value) || self.can_drop(value));
            last_reads.extend(counted.map(|value| (value, step)));
        }
        let bytes = |values: &mut dyn Iterator<Item = &ValueId>| -> u64 {
            values.map(|&value| self.bytes(value)).sum()
        };
        let mut live =
            self.fixed_bytes() + bytes(&mut last_reads.keys().filter(|&&v| self.is_resident(v)));
        let (mut peak, mut reloaded) = ((0, 0), FxHashSet::default());
        for (step, call) in calls.iter().map(|&call| self.call(call)).enumerate() {
            let ends = |value: &&ValueId| last_reads.get(*value) == Some(&step);
            let is_away = |value: &&ValueId| self.is_far(**value) && !self.is_resident(**value);
            live += bytes(&mut call.reads.iter().filter(is_away).filter(|&&v| reloaded.insert(v)));
            let written = bytes(&mut call.writes.iter());
            let reused = bytes(&mut call.changes.iter().filter(ends));
            peak = peak.max(((live + written + call.workspace).saturating_sub(reused), step));
            let stays = |value: &&ValueId| {
                last_reads.contains_key(*value) && !self.states[**value].is_at_hand()
            };
            live += bytes(&mut call.writes.iter().filter(stays));
            live -= bytes(&mut call.reads.iter().filter(ends));
        }
        let (peak, step) = peak;
        let waiting = last_reads.iter().filter(|&(&value, &last)| {
            peak > room
                && last > step
                && self.is_resident(value)
                && self.bytes(value) > 0
                && !self.call(calls[step]).reads.contains(&value)
        });
        waiting.map(|(&value, _)| value).max_by_key(|&value| (self.bytes(value), value))
    }

    /// Whether the call about to be repeated may change its operand `value`, and not a copy.
    pub fn may_destroy(&self, value: ValueId) -> bool {
        let state = &self.states[value];
        // A plan makes roots of results as it lets go of what they were made from.
        let is_last_use = self.is_on_plan() && state.readers == 1 && !state.is_kept();
        let is_spare = is_last_use && self.bytes(value) > 0 || !self.is_irreplaceable(value);
        state.pins == 1 && state.hold.is_none() && !state.is_planned && is_spare
    }

    /// `call` has run again, and has changed the operands in `destroyed`.
    pub fn repeated(&mut self, call: CallId, destroyed: &[ValueId]) {
        destroyed.iter().for_each(|&value| self.change(value, |state| state.is_resident = false));
        for value in self.call(call).writes.clone() {
            self.change(value, |state| state.is_resident = true);
            self.send_if_planned(value);
        }
        if destroyed.iter().any(|&value| self.is_irreplaceable(value)) {
            self.retire_all([call]);
        }
        self.abandon(call);
        self.call(call).writes.clone().into_iter().for_each(|value| self.settle(value));
    }

    /// `call` of a chain will not run.
    pub fn abandon(&mut self, call: CallId) {
        for value in self.call(call).reads.clone() {
            self.states[value].pins -= 1;
            self.settle(value);
        }
    }

    /// What is in `values` is worthless, though they can be made again.
    pub fn discard(&mut self, values: &[ValueId]) {
        for &value in values {
            self.end_hold(value);
            self.free(value);
        }
    }

    /// Keeps `value` resident, once it is, until [`unpin`](Self::unpin).
    pub fn pin(&mut self, value: ValueId) {
        self.states[value].pins += 1;
    }

    /// Undoes one [`pin`](Self::pin).
    pub fn unpin(&mut self, value: ValueId) {
        self.states[value].pins -= 1;
        self.settle(value);
    }

    /// `value` is resident though no repeat made it: as a copy, a reload, or a rehearsal's stand-in.
    pub fn supply(&mut self, value: ValueId) {
        self.change(value, |state| state.is_resident = true);
    }
}
