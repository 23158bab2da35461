//! Why a graph is refused.

use super::{MAX_FAR_COST, MAX_OPS, MAX_POOLS, MAX_TOTAL};

/// A fault in a [`GraphSpec`](super::GraphSpec).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GraphError {
    /// Past [`MAX_OPS`].
    #[error("the graph has more than {MAX_OPS} operators, which is the limit")]
    TooManyOps,
    /// Past [`MAX_POOLS`].
    #[error("the graph has more than {MAX_POOLS} pools, which is the limit")]
    TooManyPools,
    /// Past [`MAX_FAR_COST`].
    #[error("a cost of the far place is over {MAX_FAR_COST}, which is the limit")]
    FarTooCostly,
    /// A name is too long.
    #[error("the {noun} name that starts {start:?} passes the limit of {limit} bytes")]
    LongName {
        /// What it names.
        noun: &'static str,
        /// Its first characters.
        start: String,
        /// The most bytes of such a name.
        limit: usize,
    },
    /// Past [`MAX_TOTAL`].
    #[error("{place}: the graph's {quantity} overflow the limit of {MAX_TOTAL} in total")]
    Overflow {
        /// The tensor or operator at which the sum passed the limit.
        place: String,
        /// What was summed.
        quantity: &'static str,
    },
    /// A fault in one operator.
    #[error("operator {name:?} {cause}")]
    Op {
        /// The operator.
        name: String,
        /// What is wrong with it.
        cause: String,
    },
    /// A fault in one tensor.
    #[error("tensor {name:?} {cause}")]
    Tensor {
        /// The tensor.
        name: String,
        /// What is wrong with it.
        cause: String,
    },
    /// Two pools have this name.
    #[error("pool {0:?} is declared twice")]
    PoolDeclaredTwice(String),
    /// Operators that each wait for the next, and the last for the first.
    #[error("operators form a cycle, each waiting for the next: {}", show_cycle(.0))]
    Cycle(Vec<String>),
}

impl GraphError {
    pub(super) fn op(name: &str, cause: impl Into<String>) -> Self {
        Self::Op { name: name.into(), cause: cause.into() }
    }

    pub(super) fn tensor(name: &str, cause: impl Into<String>) -> Self {
        Self::Tensor { name: name.into(), cause: cause.into() }
    }
}

fn show_cycle(names: &[String]) -> String {
    const SHOWN: usize = 12;
    let mut parts: Vec<String> = names.iter().take(SHOWN).map(|n| format!("{n:?}")).collect();
    if names.len() > SHOWN {
        parts.push(format!("({} more)", names.len() - SHOWN));
    }
    parts.extend(names.first().map(|n| format!("{n:?}")));
    parts.join(" -> ")
}
