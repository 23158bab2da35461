//! What every search shares: its limits, the count of its work, its threads and its random numbers.

pub mod crew;
pub mod limits;
pub mod meter;
pub mod random;
