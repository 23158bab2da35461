//! Why a model is refused.

use lowwater::graph::GraphError;

/// A fault in an ONNX file, or something in it that cannot be planned.
#[derive(Debug, thiserror::Error)]
pub enum OnnxError {
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The bytes are not an ONNX model.
    #[error("not a valid ONNX file: at byte {offset}, {cause}")]
    Corrupt {
        /// From the start of the file.
        offset: usize,
        /// What is wrong there.
        cause: String,
    },
    /// The model breaks a rule of ONNX.
    #[error("{place}: {cause}")]
    Invalid {
        /// The node or tensor.
        place: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The model may be valid, but is beyond what we handle.
    #[error("{place}: {cause}")]
    Unsupported {
        /// The node or tensor.
        place: String,
        /// What is missing.
        cause: String,
    },
    /// The model has strings, or uses sequences in a way that gives them no place in a plan.
    #[error("{place}: {cause}")]
    Shapeless {
        /// The node or tensor.
        place: String,
        /// What it has.
        cause: String,
    },
    /// A [`Runner`](crate::Runner) gave no answer.
    #[error("the reading was halted")]
    Halted,
    /// Dimensions need sizes from the caller.
    #[error("{place}: no size is given for dimension {}", .names.join(", "))]
    UnboundDimensions {
        /// The first tensor that has one.
        place: String,
        /// Their names, as keys of [`Dims`](crate::Dims).
        names: Vec<String>,
    },
    /// The model does not make a valid graph.
    #[error(transparent)]
    Graph(#[from] GraphError),
}

impl OnnxError {
    pub(crate) fn invalid(place: impl ToString, cause: impl ToString) -> Self {
        Self::Invalid { place: place.to_string(), cause: cause.to_string() }
    }

    pub(crate) fn shapeless(place: impl ToString, cause: impl ToString) -> Self {
        Self::Shapeless { place: place.to_string(), cause: cause.to_string() }
    }

    pub(crate) fn unsupported(place: impl ToString, cause: impl ToString) -> Self {
        Self::Unsupported { place: place.to_string(), cause: cause.to_string() }
    }
}
