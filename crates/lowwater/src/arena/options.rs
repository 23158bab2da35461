//! What a caller asks of the packer.

use crate::work::limits::Limits;

/// When a pool is packed well enough.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Aim {
    /// When no packing is lower.
    #[default]
    Lowest,
    /// When it is within its capacity. A pool without one is still made as low as can be.
    Fit,
    /// When it is no higher than this. Unlike a capacity, missing it is no error.
    Within(u64),
}

/// The options of [`solve`](super::solve).
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// When to stop.
    pub aim: Aim,
    /// At an effort of 1, a problem that is never settled takes some seconds; 0.02 suits a caller
    /// in a hurry, and 0 runs only the first heuristics.
    pub limits: Limits<'a>,
}

impl<'a> From<Limits<'a>> for Options<'a> {
    fn from(limits: Limits<'a>) -> Self {
        Self { aim: Aim::default(), limits }
    }
}
