//! Why a plan is refused.

/// The first fault that the replay met.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CheckError {
    /// A fault in one step.
    #[error("step {step}: operator {op:?} {fault}")]
    Step {
        /// The position in the schedule, counted from 0.
        step: usize,
        /// The operator that runs there.
        op: String,
        /// What goes wrong.
        fault: StepFault,
    },
    /// The schedule leaves an operator out.
    #[error("operator {op:?} never runs")]
    NeverRuns {
        /// The first such operator.
        op: String,
    },
    /// A copy or a workspace is not where it may be.
    #[error("{what} {fault}")]
    Placement {
        /// The tensor or workspace, and its step.
        what: String,
        /// What is wrong with its place.
        fault: PlacementFault,
    },
    /// A transfer cannot be made as the plan has it.
    #[error("transfer {index}, of {tensor:?}, {fault}")]
    Transfer {
        /// Its position among the plan's transfers.
        index: usize,
        /// What it copies.
        tensor: String,
        /// What is wrong with it.
        fault: TransferFault,
    },
    /// The placements need more than the plan says.
    #[error("the placements use {used} bytes, but the plan's arena_bytes is {claimed}")]
    PastArena {
        /// Over all pools.
        used: u64,
        /// The plan's figure.
        claimed: u64,
    },
    /// The plan's own figures break its budget.
    #[error("the plan needs {needed} bytes, over its budget_bytes of {budget}")]
    OverBudget {
        /// The larger of its peak and its arena.
        needed: u64,
        /// Its budget.
        budget: u64,
    },
}

/// What is wrong with a transfer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransferFault {
    /// The graph has no such tensor.
    #[error("is of a tensor that is not in the graph")]
    Unknown,
    /// The graph has no far place, or the tensor has no bytes or must stay near.
    #[error("is of a tensor that may not be offloaded")]
    StaysNear,
    /// Offsets are not defined for reloaded copies.
    #[error("is in a plan that has placements")]
    WithPlacements,
    /// Its steps are out of order, or not in the schedule.
    #[error("must start no later than its wait, which comes between two steps")]
    OutOfRange,
    /// An offload of what does not exist yet, or any more.
    #[error("starts when the tensor is not yet written, or has been overwritten")]
    Absent,
    /// A second offload, or a reload while another is under way.
    #[error("repeats a transfer that has already started")]
    Twice,
    /// A reload of what has not arrived.
    #[error("starts before an offload of the tensor has been waited for")]
    NotFar,
    /// A read of a copy that is still on its way.
    #[error("has not been waited for when step {0} reads the tensor")]
    ReadEarly(usize),
    /// A step ends the life of a copy that is in transit.
    #[error("is still under way when step {0} writes over the tensor")]
    Freed(usize),
    /// The far place is full.
    #[error("needs more than the {0} bytes of the far place")]
    PastCapacity(u64),
}

/// What is wrong with the place of a copy or a workspace.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlacementFault {
    /// It needs bytes, and the plan gives it none.
    #[error("has no placement")]
    Missing,
    /// The schedule makes no such thing, or it is placed twice.
    #[error("has a placement too many")]
    Surplus,
    /// The plan is for another size.
    #[error("has {0} bytes, which is not what its placement says")]
    Size(u64),
    /// Its offset breaks its alignment.
    #[error("is not at a multiple of its alignment, {0}")]
    Misaligned(u64),
    /// The graph has no such pool, or wants another.
    #[error("may not go in pool {0:?}")]
    WrongPool(String),
    /// It does not lie within its pool.
    #[error("ends past the {0} bytes of its pool")]
    PastCapacity(u64),
    /// It would destroy bytes that are still needed.
    #[error("overlaps {0}, which is still in use")]
    Collides(String),
    /// A new version is not where the old one was.
    #[error("overwrites {0:?}, so it must have the same place")]
    Moved(String),
}

/// What goes wrong in a step.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StepFault {
    /// The graph has no operator of this name.
    #[error("is not in the graph")]
    Unknown,
    /// A second run of an operator that may run only once.
    #[error("runs again, but is not repeatable")]
    NotRepeatable,
    /// A read of a value that does not exist yet.
    #[error("reads {tensor:?} before {writer:?} writes it")]
    Unwritten {
        /// What is read.
        tensor: String,
        /// Its writer.
        writer: String,
    },
    /// A read of a version that is gone.
    #[error("reads {tensor:?} after {by:?} has overwritten it")]
    Overwritten {
        /// What is read.
        tensor: String,
        /// The operator that destroyed it.
        by: String,
    },
    /// A first run that breaks an `after` edge.
    #[error("must come after {awaited:?}, which has not run")]
    TooEarly {
        /// The operator to wait for.
        awaited: String,
    },
    /// A first run after its phase has ended.
    #[error("is in phase {phase}, but first runs after {later:?}, which is in a later phase")]
    PhaseOver {
        /// The operator's own phase.
        phase: u32,
        /// An operator of a later phase that has run.
        later: String,
    },
    /// A first run between two of a segment that it is not in.
    #[error("runs in the midst of segment {segment}")]
    Interrupts {
        /// The segment's position in the plan.
        segment: usize,
    },
    /// The plan understates its memory.
    #[error("holds {held} bytes, but the plan's {field} is {claimed}")]
    HoldsMore {
        /// The true peak.
        held: u64,
        /// The field that is too small.
        field: &'static str,
        /// Its value.
        claimed: u64,
    },
}
