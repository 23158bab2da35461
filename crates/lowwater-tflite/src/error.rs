//! Why a model is refused.

use lowwater::deploy::DeployError;
use lowwater::graph::GraphError;

use crate::Shrunk;

/// A fault in a TFLite file, or something in it that cannot be planned.
#[derive(Debug, thiserror::Error)]
pub enum TfliteError {
    /// The bytes are not a TFLite model.
    #[error("not a valid TFLite file: {0}")]
    Corrupt(String),
    /// The model is beyond TFLite Micro, or past one of our limits.
    #[error("{0}")]
    Unsupported(String),
    /// The interpreter has no kernel for an operator.
    #[error("TFLite Micro cannot run this model: {0}")]
    NoKernel(String),
    /// No arena was found within the budget.
    #[error(transparent)]
    OverBudget(Box<OverBudget>),
    /// The model may depend on where its tensors are, so they must stay there.
    #[error("{0}")]
    Immovable(String),
    /// The model does not make a valid graph.
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// Planning failed.
    #[error(transparent)]
    Deploy(#[from] DeployError),
    /// The rewritten model failed its check, which is a fault in Lowwater.
    #[error("internal error: the rewritten model is not safe: {0}")]
    Refused(String),
}

/// A budget that was missed.
#[derive(Debug, thiserror::Error)]
#[error(
    "no arena was found within {budget_bytes} bytes. The least that works is {} bytes: \
     {} of head, {} of tail. {cause}",
    least.after.bytes, least.after.head_bytes, least.after.tail_bytes
)]
pub struct OverBudget {
    /// What was asked for.
    pub budget_bytes: u64,
    /// The model with the least arena, whose size works as a budget.
    pub least: Shrunk,
    /// A sentence on what sets that size.
    pub cause: String,
}

impl TfliteError {
    /// Says which part of the model the fault is in.
    pub(crate) fn within(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Corrupt(cause) => Self::Corrupt(format!("{place}: {cause}")),
            Self::Unsupported(cause) => Self::Unsupported(format!("{place}: {cause}")),
            other => other,
        }
    }
}
