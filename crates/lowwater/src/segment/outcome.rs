//! What the pass returns.

use std::fmt;

use serde::Serialize;

use crate::graph::{Device, Dim, OpId};

/// A graph divided among back ends and the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segmentation {
    /// The segments, as they come in `order`.
    pub segments: Vec<Segment>,
    /// A valid schedule in which each segment is one unbroken run.
    pub order: Vec<OpId>,
    /// Each tensor's bytes, once for each other segment, or the host, that reads it.
    pub cut_bytes: u64,
    /// One for each back end.
    pub turns: Vec<Turn>,
}

/// Operators that one back end runs as a whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The back end's position among those given.
    pub backend: usize,
    /// In a valid order.
    pub ops: Vec<OpId>,
    /// What the back end and the operators together say of the device.
    pub device: Device,
    /// The batch size, if the back end has batch rules and any operator has a batch.
    pub batch: Option<Dim>,
    /// The largest batch, if any is known.
    pub max_batch: Option<u64>,
}

/// How one back end fared with the operators that earlier ones left.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Turn {
    /// Those that it left too, in the graph's order.
    pub left_out: Vec<(OpId, Reason)>,
    /// The kinds that it does not accept, the costliest first. Only the most common are listed.
    pub unsupported: Vec<KindCost>,
    /// No fewer segments could cover every operator that it may take.
    pub segments_bound: usize,
    /// Why its search ended.
    pub stop: Stop,
}

/// What one unsupported kind of operator costs, going by dependencies alone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct KindCost {
    /// The operators' `kind`.
    pub kind: String,
    /// How many there are.
    pub ops: usize,
    /// How many fewer segments there would be if it were supported.
    pub splits: usize,
    /// The splits that it would cause if all else were supported.
    pub splits_alone: usize,
}

/// Why a search ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// No segmentation is better.
    Optimal,
    /// No move that the search knows improves it.
    Settled,
    /// The search's work ran out.
    WorkLimit,
    /// The deadline passed.
    TimeLimit,
}

/// Why a back end did not take an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The back end does not accept it.
    Unsupported,
    /// It is pinned to another device.
    OtherDevice,
    /// The input that sets its batch has no known rank.
    UnknownRank,
    /// The input that sets its batch has a rank below 2.
    NoBatchAxis,
    /// It broadcasts a static batch above 1 against another batch.
    BroadcastsBatch,
    /// A dimension other than the first is not static.
    UnknownInnerDim,
    /// Its static batch is above its own maximum.
    AboveMaxBatch,
    /// It would lie on a boundary that it is barred from.
    OnBoundary,
    /// Its segment would be below the minimum size.
    TooSmall,
    /// The back end has all the segments that it may.
    TooManySegments,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unsupported => "not supported",
            Self::OtherDevice => "pinned to another device",
            Self::UnknownRank => "an input's rank is unknown",
            Self::NoBatchAxis => "the rank is below 2, so there is no batch axis",
            Self::BroadcastsBatch => "broadcasts a static batch above 1 against another",
            Self::UnknownInnerDim => "an inner dimension is unknown",
            Self::AboveMaxBatch => "the batch is above its stated maximum",
            Self::OnBoundary => "barred from a segment's boundary",
            Self::TooSmall => "the segment would be too small",
            Self::TooManySegments => "the cap on segments is reached",
        })
    }
}
