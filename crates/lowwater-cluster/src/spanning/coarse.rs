//! Bounds on squared distances, in half the space.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The high half of a float that is not negative. It sorts as the floats do, but floats within a
/// millionth of each other may share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Coarse(u32);

impl Coarse {
    /// Above every squared distance, and still finite.
    pub const FAR: Self = Self(0x7fd0_0000);

    #[inline]
    pub fn of(value: f64) -> Self {
        Self((value.to_bits() >> 32) as u32)
    }

    /// The least float with this high half.
    #[inline]
    pub const fn least(self) -> f64 {
        f64::from_bits((self.0 as u64) << 32)
    }

    /// The greatest.
    #[inline]
    pub const fn most(self) -> f64 {
        f64::from_bits((self.0 as u64) << 32 | u32::MAX as u64)
    }
}

/// A bound that threads share.
pub struct SharedCoarse(AtomicU32);

impl SharedCoarse {
    pub fn new(value: Coarse) -> Self {
        Self(AtomicU32::new(value.0))
    }

    #[inline]
    pub fn get(&self) -> Coarse {
        Coarse(self.0.load(Relaxed))
    }

    #[inline]
    fn set(&self, value: Coarse) {
        self.0.store(value.0, Relaxed);
    }

    /// Lowers it with no branch and no lock. A race may undo another thread's lowering, so it may
    /// rise again, but only to a value that some thread gave it.
    #[inline]
    pub fn offer(&self, value: Coarse) {
        self.set(self.get().min(value));
    }

    /// For a bound that only one thread writes at a time.
    #[inline]
    pub fn raise_to(&self, value: Coarse) {
        self.set(self.get().max(value));
    }

    #[inline]
    pub fn lower_to(&self, value: Coarse) {
        if value < self.get() {
            self.0.fetch_min(value.0, Relaxed);
        }
    }
}
