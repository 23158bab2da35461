//! Lets a node write its gradient over the value that it saved, which is the same as dropping that.

use pyo3::prelude::*;

use super::state::State;

/// For a smaller value, getting between the node and its kernel takes longer than the kernel.
const LEAST_BYTES: u64 = 256 << 10;

impl State {
    /// Once a backward has been measured, a node with room for a separate gradient is left alone.
    pub fn is_worth_overwriting(&self, index: usize) -> bool {
        let bytes = self.ledger.bytes(self.handle(index).value);
        let has_room = || {
            let expected = self.ledger.expected_of_node().unwrap_or(self.backward_bytes);
            self.account.live() + expected + bytes <= self.limit.bytes
        };
        bytes >= LEAST_BYTES && !(self.is_backward_measured && has_room())
    }

    /// A value that is wanted again is given up only for lack of room. Either way the course notes
    /// no bytes for the gradient, since those are never needed.
    pub fn surrender(&mut self, py: Python, index: usize, is_retained: bool) -> PyResult<bool> {
        let value = self.handle(index).value;
        // The first to save a value is the last to ask for it.
        let is_last = self.slots[value].handles.first() == Some(&index);
        if !is_last || !self.ledger.can_spare(value) || self.users(py, value) != 1 {
            return Ok(false);
        }
        let (bytes, slot) = (self.ledger.bytes(value), &self.slots[value]);
        let is_wanted = match self.ledger.is_rehearsing() {
            true => !slot.is_stand_in,
            false => is_retained || slot.handles.len() > 1 || self.ledger.is_planned(value),
        };
        self.spared_bytes = bytes;
        let limit = self.limit_with(bytes).0.max(self.account.peak());
        if is_wanted && self.account.live() + bytes <= limit {
            return Ok(false);
        }
        self.ledger.discard(&[value]);
        self.collect(py)?;
        self.read_gauge(py)?;
        Ok(true)
    }
}
