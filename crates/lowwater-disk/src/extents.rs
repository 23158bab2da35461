//! Shares out a file, or a pool of memory, in whole pages.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use range_alloc::RangeAllocator;

const PAGE_BYTES: u64 = 4096;

/// The free parts of a range of bytes.
pub struct Extents(Mutex<RangeAllocator<u64>>);

/// A part of that range, which is free again once this is dropped.
pub struct Extent {
    owner: Arc<Extents>,
    range: Range<u64>,
}

impl Extents {
    /// All of `capacity` bytes are free.
    pub fn new(capacity: u64) -> Arc<Self> {
        Arc::new(Self(Mutex::new(RangeAllocator::new(0..capacity))))
    }

    /// The smallest free part that holds `bytes`, if any does.
    pub fn take(self: &Arc<Self>, bytes: u64) -> Option<Extent> {
        let bytes = bytes.max(1).checked_next_multiple_of(PAGE_BYTES)?;
        Some(Extent { range: self.0.lock().allocate_range(bytes).ok()?, owner: self.clone() })
    }

    /// The bytes that are taken.
    pub fn used_bytes(&self) -> u64 {
        let ranges = self.0.lock();
        ranges.initial_range().end - ranges.total_available()
    }
}

impl Extent {
    /// Its offset.
    pub fn start(&self) -> u64 {
        self.range.start
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.owner.0.lock().free_range(self.range.clone());
    }
}
