//! Copies of values in the far place, from which a value comes back without a repeat.

use lowwater::graph::FarSpec;

use super::Ledger;
use crate::course::ValueId;

/// Without a plan, no more than so many far values are reloaded before they are asked for.
const RELOADED_AHEAD: usize = 2;

impl Ledger {
    /// From now on values may be sent to `far`, if that is somewhere.
    pub fn set_far(&mut self, far: Option<FarSpec>) {
        self.far = far;
    }

    /// Whether `value` has a far copy, which may still be on its way there.
    pub fn is_far(&self, value: ValueId) -> bool {
        self.states[value].is_far
    }

    /// Whether what `value` holds would be gone for good with its storage.
    pub fn is_irreplaceable(&self, value: ValueId) -> bool {
        self.is_root(value) && !self.is_far(value)
    }

    pub(super) fn may_send(&self, value: ValueId) -> bool {
        let has_room = |far: FarSpec| {
            far.capacity.is_none_or(|capacity| self.far_bytes + self.bytes(value) <= capacity)
        };
        self.far.is_some_and(has_room) && !self.is_far(value) && self.course.may_leave(value)
    }

    /// What it costs a step with no plan to have `value` back from the far place.
    pub(super) fn transfer_cost(&self, value: ValueId) -> Option<u64> {
        let (far, bytes) = (self.far?, self.bytes(value));
        // Such a step hides about half of the link's time.
        let one_way = (far.overhead(bytes) + far.link_cost(bytes) / 2) as u64;
        let is_far = self.is_far(value);
        (is_far || self.may_send(value)).then_some(if is_far { one_way } else { 2 * one_way })
    }

    pub(super) fn send(&mut self, value: ValueId) {
        if self.may_send(value) && self.is_resident(value) {
            self.states[value].is_far = true;
            self.far_values.insert(value);
            self.far_bytes += self.bytes(value);
            self.chores.sent.push(value);
        }
    }

    /// The far copy of `value`, if it has one, is worthless or not wanted.
    pub fn forget_far(&mut self, value: ValueId) {
        if std::mem::take(&mut self.states[value].is_far) {
            self.far_values.remove(&value);
            self.far_bytes -= self.bytes(value);
            self.chores.forgotten.push(value);
        }
    }

    /// A far value that a backward with no plan will soon ask for.
    pub fn due_from_far(&self) -> Option<ValueId> {
        let earlier = self.far_values.range(..ValueId::new(self.cursor)).rev().copied();
        let mut next = earlier.filter(|&value| self.is_kept(value)).take(RELOADED_AHEAD);
        let is_online = !self.is_following() && !self.is_rehearsing();
        next.find(|&value| !self.is_resident(value)).filter(|_| is_online)
    }
}
