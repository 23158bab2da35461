//! Why a job is neither planned nor checked.

use crate::check::CheckError;
use crate::collectives::Fault;
use crate::deploy::DeployError;
use crate::graph::GraphError;
use crate::schedule::PlanError;

/// A fault of the job.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No order of the collectives is safe. There is at least one fault.
    #[error("{}", .0[0])]
    Unsafe(Vec<Fault>),
    /// A fault of one rank.
    #[error("rank {rank}: {cause}")]
    Rank {
        /// Which.
        rank: usize,
        /// What is wrong.
        cause: RankError,
    },
    /// A plan was checked against too few graphs, or too many.
    #[error("the plan needs one model for each rank: it has {ranks}, and was given {graphs}")]
    RankCount {
        /// In the plan.
        ranks: usize,
        /// Given.
        graphs: usize,
    },
    /// The checker refused the planner's result, which is a fault in Lowwater.
    #[error("internal error: the checker refused the plan: {0}")]
    Refused(String),
}

/// A fault of one rank.
#[derive(Debug, thiserror::Error)]
pub enum RankError {
    /// The graph passes a limit, or cannot take its segments.
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// Scheduling failed, or was cancelled.
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// Placing failed, or was cancelled.
    #[error(transparent)]
    Deploy(#[from] DeployError),
    /// Its plan is wrong.
    #[error(transparent)]
    Check(#[from] CheckError),
    /// The checkpoint solver knows nothing of arenas.
    #[error("the checkpoints strategy is only for training steps")]
    CheckpointsForArena,
    /// Its collectives meet ranks that have no graph.
    #[error("a rank's file is missing: {0}; give one for each rank, in order")]
    OthersMissing(String),
}

impl Error {
    pub(super) fn in_rank<E: Into<RankError>>(rank: usize) -> impl Fn(E) -> Self {
        move |cause| Self::Rank { rank, cause: cause.into() }
    }
}
