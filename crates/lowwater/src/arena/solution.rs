//! What the packer answers.

use serde::Serialize;

use super::{InvalidBuffer, Violation};

/// A packing that [`validate`](super::validate) has accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Solution {
    /// Each buffer's offset in its pool.
    pub offsets: Vec<u64>,
    /// The index of each buffer's pool.
    pub pools: Vec<usize>,
    /// The figures of each pool.
    pub usage: Vec<Usage>,
    /// Why the search stopped.
    pub stop: Stop,
}

/// The figures of one pool, given the buffers that went in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The largest `offset + size`.
    pub height: u64,
    /// The most bytes that are occupied at one time.
    pub load: u64,
    /// No packing is lower. At least the load, and more where that was proved.
    pub bound: u64,
}

impl Solution {
    /// The bytes needed, over all pools.
    pub fn height(&self) -> u64 {
        self.usage.iter().map(|usage| usage.height).sum()
    }

    /// The load, over all pools.
    pub fn load(&self) -> u64 {
        self.usage.iter().map(|usage| usage.load).sum()
    }

    /// The lower bound on [`height`](Self::height).
    pub fn bound(&self) -> u64 {
        self.usage.iter().map(|usage| usage.bound).sum()
    }

    /// Whether it is proved that no pool can hold its buffers in fewer bytes.
    pub fn is_optimal(&self) -> bool {
        self.height() == self.bound()
    }
}

/// Why the packer stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// No packing is lower.
    Optimal,
    /// The buffers fit, which is all that the [`Aim`](super::Aim) asks.
    Fits,
    /// The search did all the work that its effort allows.
    WorkLimit,
    /// The time limit passed.
    TimeLimit,
}

/// A capacity that was not met, and what does work.
#[derive(Clone, Debug)]
pub struct Misfit {
    /// The index of the pool that overflows.
    pub pool: usize,
    /// Its capacity.
    pub capacity: u64,
    /// The indices of a few buffers that do not fit even alone. Empty when nothing is proved.
    pub witness: Vec<usize>,
    /// The lowest packing found. It breaks no rule but the capacities.
    pub least: Solution,
}

impl Misfit {
    /// The least capacity that worked for the pool.
    pub fn least_bytes(&self) -> u64 {
        self.least.usage[self.pool].height
    }
}

/// Why there is no packing.
#[derive(Debug, thiserror::Error)]
pub enum PackError {
    /// It is proved that no packing fits.
    #[error("cannot fit in {} bytes; the least that worked is {}", .0.capacity, .0.least_bytes())]
    CannotFit(Box<Misfit>),
    /// A packing that fits may exist, but none was found.
    #[error("no fit found in {} bytes; the least that worked is {}", .0.capacity, .0.least_bytes())]
    NoFitFound(Box<Misfit>),
    /// Pinned buffers collide, so no capacity is enough.
    #[error("cannot fit: as pinned, {0}")]
    PinsCollide(Violation),
    /// A buffer makes no sense.
    #[error(transparent)]
    Invalid(#[from] InvalidBuffer),
    /// The effort is negative or not a number.
    #[error("the effort must be a number and not negative, but is {0}")]
    BadEffort(f64),
    /// The cancel flag was set.
    #[error("packing was cancelled")]
    Cancelled,
    /// The validator refused the search's packing, which is a fault in Lowwater.
    #[error("internal error: the validator refused the packing: {0}")]
    Refused(#[from] Violation),
}
