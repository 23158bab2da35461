//! Plans a neural network into a byte budget, and proves the plan.

pub mod arena;
pub mod check;
pub mod collectives;
pub mod deploy;
pub mod format;
pub mod graph;
pub mod plan;
mod planner;
pub mod schedule;
pub mod segment;
#[cfg(test)]
#[path = "../tests/shared/mod.rs"]
mod shared;
pub mod size;

pub use planner::{
    Bounded, Goal, Options, Outcome, PlanError, Point, Shortfall, Stop, Strategy, SweepError, plan,
    sweep,
};
