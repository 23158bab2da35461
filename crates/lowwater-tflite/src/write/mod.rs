//! Rewrites a model without understanding most of it.

mod compact;
mod edit;
mod front;
mod plan;

pub(crate) use edit::{Edit, NewOperator, NewTensor};
pub(crate) use plan::with_plan;
