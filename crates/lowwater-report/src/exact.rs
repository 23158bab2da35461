//! Whole numbers that reach the page unrounded.

use serde::{Serialize, Serializer};

/// Written as a string, since JavaScript reads a number above 2^53 as a nearby one.
#[derive(Clone, Copy, PartialEq)]
pub struct Exact(pub u64);

impl Serialize for Exact {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}
