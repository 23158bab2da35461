//! The work that a call may still do, and the threads that it may do it on.

use crate::work::meter::Meter;
use crate::work::meter::Watch;

/// What a first packing may take even when no work is left. Only huge problems reach it.
const OPENING_WORK: u64 = 400_000_000;

pub(super) struct Budget<'a> {
    pub watch: &'a Watch<'a>,
    pub threads: usize,
    /// In visits to table entries, each a few nanoseconds.
    pub left: u64,
}

impl Budget<'_> {
    pub fn spend(&mut self, work: u64) {
        self.left = self.left.saturating_sub(work);
    }

    /// Whether no work is left, the deadline has passed, or the caller has cancelled.
    pub fn is_spent(&self) -> bool {
        self.watch.meter(self.left).left() == 0
    }

    /// Runs `part` on at most `allowance` of what is left.
    pub fn lend<T>(&mut self, allowance: u64, part: impl FnOnce(&mut Self) -> T) -> T {
        let kept = self.left.saturating_sub(allowance);
        self.left -= kept;
        let result = part(self);
        self.left += kept;
        result
    }

    /// Runs `part`, which makes a first packing, whatever is left.
    pub fn open<T>(&mut self, part: impl FnOnce(&mut Meter) -> T) -> T {
        let mut meter = self.watch.meter(OPENING_WORK);
        let result = part(&mut meter);
        self.spend(OPENING_WORK - meter.left());
        result
    }
}
