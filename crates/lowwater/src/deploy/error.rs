//! Why a graph is not deployed.

use super::Placed;
use crate::arena::PackError;
use crate::check::CheckError;
use crate::schedule::PlanError;
use crate::size::{show, show_at_least};

/// A budget that no arena met.
#[derive(Clone, Debug)]
pub struct OverBudget {
    /// The budget that was asked for.
    pub budget_bytes: u64,
    /// No arena is smaller. If this is over the budget, it is proved that nothing fits.
    pub bound_bytes: u64,
    /// The smallest arena found. Deploying again within its size succeeds.
    pub least: Placed,
}

impl OverBudget {
    /// Whether it is proved that nothing fits.
    pub fn is_proved(&self) -> bool {
        self.bound_bytes > self.budget_bytes
    }
}

/// A pool whose capacity no packing met.
#[derive(Clone, Debug)]
pub struct Overflow {
    /// Its name.
    pub pool: String,
    /// Its capacity.
    pub capacity: u64,
    /// The least capacity that worked.
    pub least_bytes: u64,
}

/// Why there is no arena.
#[derive(Debug, thiserror::Error)]
pub enum DeployError {
    /// The budget is not met.
    #[error(
        "{} in {}: every arena takes at least {}; the least budget that works is {} ({} bytes)",
        if .0.is_proved() { "cannot fit" } else { "no fit found" },
        show(.0.budget_bytes), show(.0.bound_bytes), show_at_least(.0.least.arena_bytes),
        .0.least.arena_bytes
    )]
    OverBudget(Box<OverBudget>),
    /// A pool's capacity is not met.
    #[error(
        "no fit found in the {} bytes of pool {:?}: the least that worked is {} bytes",
        .0.capacity, .0.pool, .0.least_bytes
    )]
    PoolOverflows(Overflow),
    /// The graph wants two versions of one storage in different pools.
    #[error("tensor {0:?} overwrites a tensor that is in another pool")]
    VersionsApart(String),
    /// Offsets are not defined for reloaded copies.
    #[error("a graph that is planned as an arena cannot have a far place")]
    FarPlace,
    /// The search for what to recompute failed.
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// The packer failed.
    #[error(transparent)]
    Pack(#[from] PackError),
    /// The checker refused the schedule that was given, or else Lowwater has a fault.
    #[error("the checker refused the plan: {0}")]
    Refused(#[from] CheckError),
}
