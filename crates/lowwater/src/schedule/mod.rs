//! Orders a graph's operators and chooses what to recompute. `docs/search.md` has the method.

mod aim;
mod anneal;
pub mod checkpoints;
pub(crate) mod cut;
mod greedy;
mod moves;
mod offload;
mod options;
pub mod order;
mod outcome;
mod planner;
mod problem;
mod search;
mod timeline;

pub use offload::transfers_for;
pub use options::{Goal, Options, Strategy};
pub use outcome::{Outcome, PlanError, Shortfall, Stop};
pub(crate) use planner::budget_of;
pub use planner::plan;
