//! How much a search may do, and how its caller watches it.

use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

/// The limits of any search. Only a deadline makes a result depend on the machine.
///
/// ```
/// use lowwater::{Limits, Options};
///
/// let limits = Limits { effort: 4.0, ..Limits::default() };
/// let limits = limits.with_time_limit(std::time::Duration::from_secs(2));
/// let options = Options::default().with_limits(limits);
/// ```
#[derive(Clone, Copy)]
pub struct Limits<'a> {
    /// Multiplies the work that a search may do. At 0 it returns its first result.
    pub effort: f64,
    /// When this has passed, a search returns the best that it has.
    pub deadline: Option<Instant>,
    /// The most threads to use. By default, as many as there are cores and work for them.
    pub threads: Option<NonZeroUsize>,
    /// Setting this flag ends the call soon, with its `Cancelled` error if it has one.
    pub cancel: Option<&'a AtomicBool>,
    /// Called often, from any thread, with about the share of the work that is done.
    pub progress: Option<&'a (dyn Fn(f64) + Sync)>,
}

impl Default for Limits<'_> {
    fn default() -> Self {
        Self { effort: 1.0, deadline: None, threads: None, cancel: None, progress: None }
    }
}

impl Limits<'_> {
    /// The same limits, with a deadline that is `limit` from now.
    pub fn with_time_limit(self, limit: Duration) -> Self {
        Self { deadline: Instant::now().checked_add(limit), ..self }
    }

    /// The same limits, with `share` of the effort.
    pub fn scaled(self, share: f64) -> Self {
        Self { effort: self.effort * share, ..self }
    }

    /// The limits of the first of `parts` searches that share the time left evenly.
    pub(crate) fn first_of(self, parts: usize) -> Self {
        let Some(deadline) = self.deadline else { return self };
        let left = deadline.saturating_duration_since(Instant::now());
        self.with_time_limit(left / u32::try_from(parts).unwrap_or(u32::MAX))
    }

    pub(crate) fn is_out_of_time(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancel.is_some_and(|flag| flag.load(std::sync::atomic::Ordering::Relaxed))
    }

    pub(crate) fn thread_count(&self) -> usize {
        let threads = self.threads.or_else(|| std::thread::available_parallelism().ok());
        threads.map_or(1, NonZeroUsize::get)
    }

    pub(crate) fn report(&self, share: f64) {
        self.progress.inspect(|report| report(share));
    }
}
