//! What a caller asks of the planner.

use std::str::FromStr;

use crate::graph::OpId;
use crate::size;
use crate::work::limits::Limits;

/// What to aim for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Goal {
    /// The least added cost within this many bytes.
    Budget(u64),
    /// The same, within this percentage of the plain order's peak.
    Percent(f64),
    /// The least peak found that is worth its cost, and then the least cost at that peak.
    LeastPeak,
    /// The least peak that adds no more than one forward's cost and FLOPs. The forward is every
    /// phase but the last or, in a graph of one phase, the repeatable operators.
    #[default]
    WithinForward,
}

/// Reads a budget as people write it: a [size](size::parse), a percentage, or `min`.
///
/// ```
/// use lowwater::Goal;
///
/// assert_eq!("2 KiB".parse(), Ok(Goal::Budget(2048)));
/// assert_eq!("25 % ".parse(), Ok(Goal::Percent(25.0)));
/// assert_eq!("Min".parse(), Ok(Goal::LeastPeak));
/// ```
impl FromStr for Goal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("min") {
            return Ok(Self::LeastPeak);
        }
        let Some(number) = text.strip_suffix('%') else {
            return size::parse(text).map(Self::Budget).map_err(|error| error.to_string());
        };
        let share = number.trim().parse().ok().filter(|&it: &f64| it.is_finite() && it >= 0.0);
        share
            .map(Self::Percent)
            .ok_or_else(|| "a percentage is a number, 0 or more, as in 25%".into())
    }
}

/// How to choose what is recomputed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    /// Search over all orders and repeats, on the true peak.
    #[default]
    Search,
    /// Keep the checkpoints of [`checkpoints::solve`](crate::schedule::checkpoints::solve). The
    /// goal then only says whether they fit.
    Checkpoints,
}

/// Reads `search` or `checkpoints`, in any letter case.
impl FromStr for Strategy {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_lowercase().as_str() {
            "search" => Ok(Self::Search),
            "checkpoints" => Ok(Self::Checkpoints),
            _ => {
                Err(format!("the strategy must be \"search\" or \"checkpoints\", but is {name:?}"))
            }
        }
    }
}

/// The options of [`plan`](super::plan).
#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// What to aim for.
    pub goal: Goal,
    /// Stands for the plain order's peak, in percentages and results. For a graph with added edges.
    pub baseline_bytes: Option<u64>,
    /// How to get there.
    pub strategy: Strategy,
    /// A schedule to start from, such as the plan for another shape. An invalid one is ignored.
    pub known: Option<&'a [OpId]>,
    /// Whether to return `known` with no search, if it is valid and meets the goal's limits.
    pub reuse: bool,
    /// How much the search may do.
    pub limits: Limits<'a>,
}

impl<'a> Options<'a> {
    /// The defaults, with `goal`.
    pub fn new(goal: Goal) -> Self {
        Self {
            goal,
            baseline_bytes: None,
            strategy: Strategy::Search,
            known: None,
            reuse: false,
            limits: Limits::default(),
        }
    }

    /// The same options, with `limits`.
    pub fn with_limits(self, limits: Limits<'a>) -> Self {
        Self { limits, ..self }
    }
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self::new(Goal::default())
    }
}
