//! What `shrink` returns.

use std::collections::BTreeSet;

use lowwater::Point;

use super::Chart;
use crate::Arena;

/// A model and its figures.
#[derive(Clone, Debug)]
pub struct Shrunk {
    /// The file to deploy.
    pub file: Vec<u8>,
    /// What was done.
    pub verdict: Verdict,
    /// The size that was asked for.
    pub budget_bytes: Option<u64>,
    /// What the given file needs, on the core that needs the most. A budget bounds this figure.
    pub before: Arena,
    /// What the new one does.
    pub after: Arena,
    /// Both, under each library and kind of core that may run the model, by name.
    pub by_kernels: Vec<(&'static str, [Arena; 2])>,
    /// The head with the given file. Under [`Kernels::Any`](crate::Kernels::Any) it is the
    /// reference kernels' head.
    pub before_bytes: u64,
    /// The same with the new one.
    pub after_bytes: u64,
    /// No order of the main subgraph's operators has a smaller head. A model that must stay has none.
    pub bound_bytes: Option<u64>,
    /// Variable tensors, which are kept in the tail.
    pub variable_bytes: u64,
    /// The operators whose scratch buffers and state are in none of the figures.
    pub unknown_operators: BTreeSet<String>,
    /// The operators that now run in tiles.
    pub regions: Vec<TiledRegion>,
    /// Those of the given model's convolutions and matrix products, and of the new model's.
    pub multiplications: [u64; 2],
    /// The same with copies and operators' starts counted too.
    pub work: [u64; 2],
    /// The builtin operators that the resolver must now register as well.
    pub added_operators: BTreeSet<String>,
    /// What each budget costs, from the least up. Only [`sweep`](super::sweep) fills it.
    pub curve: Vec<Point>,
    /// The plan, for a report. A model that must stay has none.
    pub chart: Option<Chart>,
}

impl Shrunk {
    /// The added multiplications as a share of the given model's: 0.1 is 10%.
    pub fn added_multiplications(&self) -> f64 {
        growth(self.multiplications)
    }

    /// The same for work.
    pub fn added_work(&self) -> f64 {
        growth(self.work)
    }
}

fn growth([before, after]: [u64; 2]) -> f64 {
    (after as f64 - before as f64) / before.max(1) as f64
}

/// What became of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It carries our plan.
    Planned,
    /// It carries our plan, in place of one that had this fault with the chosen kernels.
    Replaced(String),
    /// It is unchanged, since no plan of ours takes less.
    NoGain,
    /// It is unchanged, for this reason.
    Immovable(String),
}

/// Operators that run once for each tile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TiledRegion {
    /// Their indices in the given file.
    pub operators: Vec<usize>,
    /// The number of tiles along each axis of the last one's output.
    pub grid: Vec<usize>,
}
