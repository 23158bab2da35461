//! What the planner answers.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::check::{CheckError, Traffic};
use crate::graph::OpId;
use crate::plan::{RankPlan, Transfer};
use crate::schedule::checkpoints::Checkpoints;
use crate::size::{show, show_at_least};

/// A plan that the checker has proved, and its figures.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The plan, with its peak and the budget that it was made for.
    pub plan: RankPlan,
    /// The plan's schedule, as ids.
    pub schedule: Vec<OpId>,
    /// The plan's transfers, with ids.
    pub transfers: Vec<Transfer>,
    /// What they come to, if there are any.
    pub traffic: Option<Traffic>,
    /// The operator at the first step that holds the peak. An empty graph has none.
    pub peak_op: Option<OpId>,
    /// The peak of the graph's plain order.
    pub plain_peak_bytes: u64,
    /// The largest single operator, as in [`Graph::floor`](crate::graph::Graph::floor).
    pub floor_bytes: u64,
    /// What repeats and transfers add to the cost of the graph: 0.1 is 10%.
    pub added_cost: f64,
    /// The same for floating-point operations.
    pub added_flops: f64,
    /// No schedule within the budget, or within this peak if there is no budget, adds less cost.
    pub added_cost_bound: f64,
    /// Why the planner stopped.
    pub stop: Stop,
    /// What [`Strategy::Checkpoints`](super::Strategy::Checkpoints) chose.
    pub checkpoints: Option<Checkpoints>,
}

/// Why the planner stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// No schedule is better.
    Optimal,
    /// No schedule is better by more than 0.1% of the added cost.
    NearBound,
    /// The search did all the work that its effort allows.
    WorkLimit,
    /// The time limit passed.
    TimeLimit,
    /// The known schedule served, and nothing was searched.
    Reused,
    /// The checkpoint solver finished. It is exact for its own objective.
    Solved,
}

impl Display for Stop {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Optimal => "no plan is better",
            Self::NearBound => "within 0.1% of the least possible cost",
            Self::WorkLimit => "at the search's work limit",
            Self::TimeLimit => "at the time limit",
            Self::Reused => "a known plan served",
            Self::Solved => "the checkpoint solver finished",
        })
    }
}

impl Stop {
    /// The name that JSON gives it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Optimal => "optimal",
            Self::NearBound => "near_bound",
            Self::WorkLimit => "work_limit",
            Self::TimeLimit => "time_limit",
            Self::Reused => "reused",
            Self::Solved => "solved",
        }
    }
}

/// A budget that was not met, and what does work.
#[derive(Clone, Debug)]
pub struct Shortfall {
    /// The budget that was asked for.
    pub budget_bytes: u64,
    /// The least budget that worked. Planning again with it succeeds.
    pub least_bytes: u64,
    /// No schedule has a lower peak than this.
    pub bound_bytes: u64,
    /// The operator that proves that nothing fits, or else the one at the peak of `least`.
    pub op: OpId,
    /// That operator's name.
    pub op_name: String,
    /// The plan whose peak is `least_bytes`.
    pub least: Outcome,
}

/// Why there is no plan.
#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    /// It is proved that no schedule fits.
    #[error(
        "cannot fit in {}: every schedule holds at least {} at operator {:?}; the least budget that works is {} ({} bytes)",
        show(.0.budget_bytes), show(.0.bound_bytes), .0.op_name, show_at_least(.0.least_bytes), .0.least_bytes
    )]
    CannotFit(Box<Shortfall>),
    /// A schedule that fits may exist, but none was found.
    #[error(
        "no fit found in {}: the least budget that works is {} ({} bytes), with its peak at operator {:?}",
        show(.0.budget_bytes), show_at_least(.0.least_bytes), .0.least_bytes, .0.op_name
    )]
    NoFitFound(Box<Shortfall>),
    /// An option that must be a finite number, zero or more, is not.
    #[error("the {name} must be a finite number and not negative, but is {value}")]
    BadOption {
        /// The option.
        name: &'static str,
        /// What it was.
        value: f64,
    },
    /// The cancel flag was set.
    #[error("planning was cancelled")]
    Cancelled,
    /// The checker refused the planner's schedule, which is a fault in Lowwater.
    #[error("internal error: the checker refused the plan: {0}")]
    Refused(#[from] CheckError),
}
