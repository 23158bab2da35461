//! The online rule: drop what frees the most bytes, for the longest, at the least cost.
//!
//! It is the rule of Dynamic Tensor Rematerialization (Kirisame et al., ICLR 2021), but a backward
//! runs in reverse, so the time to a value's next use is known and need not be guessed.

use rustc_hash::FxHashSet;

use super::Ledger;
use crate::course::ValueId;

/// These bound the work of one choice, however long the step.
const CANDIDATES: usize = 192;
const NEIGHBOURS: usize = 256;

impl Ledger {
    /// Drops the value that is missed least. Returns whether there was one.
    pub fn evict(&mut self) -> bool {
        let Some((victim, is_sent)) = self.victim() else { return false };
        self.following.is_disturbed |= self.states[victim].is_planned;
        self.evictions += 1;
        if is_sent {
            self.send(victim);
        }
        self.free(victim);
        // The next to go can be on its way while the step works.
        if let Some((next, true)) = is_sent.then(|| self.victim()).flatten() {
            self.send(next);
        }
        true
    }

    /// Also says whether it is better reloaded than made again.
    fn victim(&self) -> Option<(ValueId, bool)> {
        let free = self.resident.iter().copied().filter(|&value| self.can_drop(value));
        let (mut candidates, planned): (Vec<_>, Vec<_>) =
            free.partition(|&value| !self.states[value].is_planned);
        if candidates.is_empty() {
            candidates = planned;
        }
        let step = candidates.len().div_ceil(CANDIDATES).max(1);
        let sampled = candidates.into_iter().skip(self.evictions % step).step_by(step);
        let mut seen = FxHashSet::default();
        let scored = sampled.map(|value| (self.regret(value, &mut seen), value));
        scored.min_by(|a, b| a.0.0.total_cmp(&b.0.0)).map(|((_, is_sent), value)| (value, is_sent))
    }

    /// How many values it has dropped for want of room.
    pub fn evictions(&self) -> usize {
        self.evictions
    }

    /// The bytes of the resident values that cannot be dropped now.
    pub fn fixed_bytes(&self) -> u64 {
        self.resident.iter().filter(|&&value| !self.can_drop(value)).map(|&v| self.bytes(v)).sum()
    }

    /// Whether `value` could be dropped once its user is done, with only autograd to ask for it.
    pub fn can_spare(&self, value: ValueId) -> bool {
        let state = &self.states[value];
        state.is_resident && state.pins + state.deferred == 0 && !self.is_irreplaceable(value)
    }

    pub(super) fn can_drop(&self, value: ValueId) -> bool {
        let state = &self.states[value];
        let can_return = !self.is_irreplaceable(value) || self.may_send(value);
        state.hold.is_none() && state.pins == 0 && can_return
    }

    fn regret(&self, value: ValueId, seen: &mut FxHashSet<ValueId>) -> (f64, bool) {
        let distance = self.cursor.abs_diff(value.index()) + 1;
        let is_remade = !self.is_root(value) && !self.is_far(value);
        let remaking = if is_remade { self.gap_cost(value, seen) } else { u64::MAX };
        let transfer = self.transfer_cost(value).filter(|&cost| cost < remaking);
        let regret = transfer.unwrap_or(remaking) as f64 / self.bytes(value) as f64;
        (regret / distance as f64, transfer.is_some())
    }

    /// The cost of `value`, of the missing values that it needs, and of those that need it.
    fn gap_cost(&self, value: ValueId, seen: &mut FxHashSet<ValueId>) -> u64 {
        seen.clear();
        let mut cost = 0;
        let mut pending = vec![(value, true), (value, false)];
        while let Some((next, is_upwards)) = pending.pop().filter(|_| seen.len() < NEIGHBOURS) {
            let Some(writer) = self.writer(next).map(|call| self.call(call)) else { continue };
            cost += writer.work.cost * u64::from(is_upwards || next != value);
            let mut visit = |other: ValueId| {
                let state = &self.states[other];
                if !state.is_at_hand() && state.is_wanted() && seen.insert(other) {
                    pending.push((other, is_upwards));
                }
            };
            if is_upwards {
                writer.reads.iter().copied().for_each(&mut visit);
            } else {
                let readers = self.consumers[next].iter().filter(|&&call| self.can_repeat[call]);
                readers.flat_map(|&call| &self.call(call).writes).copied().for_each(&mut visit);
            }
        }
        cost
    }
}
