//! Why a model does not load or run.

use lowwater::deploy::DeployError;
use lowwater_onnx::{AttributeValue, Model, Node, OnnxError};

use crate::allowance::Allowance;

/// Why a model does not load or run.
#[derive(Debug, thiserror::Error)]
pub enum RuntimeError {
    /// No back end takes an operator.
    #[error("{operator}: {cause}")]
    Unsupported {
        /// The node, with its operands and attributes.
        operator: String,
        /// Each back end's reason.
        cause: String,
    },
    /// An input is unknown, missing, or of the wrong type or shape.
    #[error("input {name:?}: {cause}")]
    Input {
        /// The name that was given or expected.
        name: String,
        /// What is wrong.
        cause: String,
    },
    /// An operator met values that it cannot work on, such as an index out of range.
    #[error("node {node:?}: {cause}")]
    Failed {
        /// The node.
        node: String,
        /// What is wrong.
        cause: String,
    },
    /// A node does not fit in the budget, at a size that only a run reveals or even in tiles.
    #[error(
        "node {node:?}: no fit found; the least budget that works for it is {} ({least_bytes} bytes)",
        lowwater::size::show_at_least(*.least_bytes)
    )]
    OverBudget {
        /// The node.
        node: String,
        /// What is enough to go on. Later nodes may need more.
        least_bytes: u64,
    },
    /// The system did not supply weights, memory or threads.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: String,
        /// The system's answer.
        cause: std::io::Error,
    },
    /// The model is not valid.
    #[error(transparent)]
    Model(#[from] OnnxError),
    /// There is no plan, as when the budget is too low.
    #[error(transparent)]
    Plan(#[from] DeployError),
}

impl RuntimeError {
    /// The caller adds what else it holds.
    pub(crate) fn over_allowance(node: String, allowance: &Allowance) -> Self {
        Self::OverBudget { node, least_bytes: allowance.peak_bytes() as u64 }
    }

    /// The same error, where `bytes` more are held than it has counted.
    pub(crate) fn beside(mut self, bytes: usize) -> Self {
        if let Self::OverBudget { least_bytes, .. } = &mut self {
            *least_bytes += bytes as u64;
        }
        self
    }

    pub(crate) fn unsupported(model: &Model, node: &Node, cause: String) -> Self {
        let types: Vec<_> = node.reads().map(|id| model.values[id].ty.to_string()).collect();
        let mut operator = format!("{node} on {}", types.join(", "));
        for (index, attribute) in node.attributes.iter().enumerate() {
            let value = match &attribute.value {
                AttributeValue::Int(value) => value.to_string(),
                AttributeValue::Ints(values) => format!("{values:?}"),
                AttributeValue::Float(value) => format!("{value:?}"),
                AttributeValue::Floats(values) => format!("{values:?}"),
                AttributeValue::Text(text) => format!("{text:?}"),
                AttributeValue::Texts(texts) => format!("{texts:?}"),
                AttributeValue::Tensor(tensor) => tensor.ty.to_string(),
                AttributeValue::Encoded(_) => "...".into(),
            };
            let joint = if index == 0 { " with" } else { "," };
            operator += &format!("{joint} {}={value}", attribute.name);
        }
        Self::Unsupported { operator, cause }
    }
}
