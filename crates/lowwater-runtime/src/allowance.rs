//! Counts what kernels allocate during one run, against what the budget has left.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub(crate) struct Allowance {
    limit: Option<usize>,
    live: AtomicUsize,
    peak: AtomicUsize,
}

impl Allowance {
    pub fn new(limit: Option<usize>) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn is_limited(&self) -> bool {
        self.limit.is_some()
    }

    /// Counts `bytes`, and returns whether they are within the limit.
    pub fn take(&self, bytes: usize) -> bool {
        let live = self.live.fetch_add(bytes, Relaxed).saturating_add(bytes);
        self.peak.fetch_max(live, Relaxed);
        self.limit.is_none_or(|limit| live <= limit)
    }

    /// The bytes may have been taken in an earlier run.
    pub fn give_back(&self, bytes: usize) {
        self.live.update(Relaxed, Relaxed, |live| live.saturating_sub(bytes));
    }

    /// The most that was wanted at once, whether or not it was granted.
    pub fn peak_bytes(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub fn is_exceeded(&self) -> bool {
        self.limit.is_some_and(|limit| self.peak_bytes() > limit)
    }
}
