//! Counts a search's work, and watches for the caller's interruptions.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::limits::Limits;

/// The work between two looks at the clock and the cancel flag: about a millisecond.
const POLL_WORK: u64 = 400_000;

/// What all the threads of one search share.
pub(crate) struct Watch<'a> {
    limits: Limits<'a>,
    expected: AtomicU64,
    spent: AtomicU64,
    timed_out: AtomicBool,
}

impl<'a> Watch<'a> {
    pub fn new(limits: &Limits<'a>) -> Self {
        let (expected, spent) = (AtomicU64::new(1), AtomicU64::new(0));
        Self { limits: *limits, expected, spent, timed_out: AtomicBool::new(false) }
    }

    /// Whether the deadline has cut a search short.
    pub fn timed_out(&self) -> bool {
        self.timed_out.load(Relaxed)
    }

    /// Sets the work that progress is a share of.
    pub(crate) fn expect(&self, work: u64) {
        self.expected.store(work.max(1), Relaxed);
    }

    /// The work of all meters so far. It is exact, and so repeatable, while none is in use.
    pub(crate) fn spent(&self) -> u64 {
        self.spent.load(Relaxed)
    }

    /// A meter that runs out after `allowance`.
    pub(crate) fn meter(&self, allowance: u64) -> Meter<'_> {
        Meter { watch: self, allowance, spent: 0, polled: 0, interrupted: self.poll(0) }
    }

    fn poll(&self, work: u64) -> bool {
        let spent = self.spent.fetch_add(work, Relaxed) + work;
        self.limits.report((spent as f64 / self.expected.load(Relaxed) as f64).min(0.99));
        if self.limits.is_out_of_time() {
            self.timed_out.store(true, Relaxed);
        }
        self.timed_out() || self.limits.is_cancelled()
    }
}

/// One thread's allowance of work.
pub(crate) struct Meter<'a> {
    watch: &'a Watch<'a>,
    allowance: u64,
    spent: u64,
    polled: u64,
    interrupted: bool,
}

impl Meter<'_> {
    /// Books `work`, and says whether to go on.
    pub fn spend(&mut self, work: u64) -> bool {
        self.spent += work;
        if self.spent - self.polled >= POLL_WORK {
            self.interrupted = self.watch.poll(self.spent - self.polled);
            self.polled = self.spent;
        }
        self.left() > 0
    }

    pub fn left(&self) -> u64 {
        if self.interrupted { 0 } else { self.allowance.saturating_sub(self.spent) }
    }

    /// Runs `part` on at most `allowance` of what is left.
    pub fn lend<T>(&mut self, allowance: u64, part: impl FnOnce(&mut Self) -> T) -> T {
        let whole = self.allowance;
        self.allowance = whole.min(self.spent.saturating_add(allowance));
        let result = part(self);
        self.allowance = whole;
        result
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        self.watch.spent.fetch_add(self.spent - self.polled, Relaxed);
    }
}
