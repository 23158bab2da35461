//! Bounds what inlining makes. Functions that call each other multiply all that they hold.

use lowwater::graph::MAX_OPS;

use crate::{AttributeValue, Node, OnnxError};

/// The most bytes of names, operands and attributes, over all nodes.
const MAX_BYTES: usize = 256 << 20;

/// What a name or a list's entry takes, apart from its text.
pub(super) const ENTRY_BYTES: usize = 8;

#[derive(Default)]
pub(super) struct Growth {
    nodes: usize,
    bytes: usize,
}

impl Growth {
    /// Counts `node`, with its name and attributes.
    pub fn add_node(&mut self, node: &Node) -> Result<(), OnnxError> {
        self.nodes += 1;
        if self.nodes > MAX_OPS {
            let cause = format!("the model has more than {MAX_OPS} nodes, which is the limit");
            return Err(OnnxError::unsupported(node, cause));
        }
        let attributes = node.attributes.iter().map(|it| it.name.len() + owned_bytes(&it.value));
        let names = node.name.len() + node.op_type.len() + node.domain.len();
        self.add_bytes(names + attributes.sum::<usize>())
    }

    pub fn add_bytes(&mut self, bytes: usize) -> Result<(), OnnxError> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_BYTES {
            let cause = format!(
                "its names and attributes pass the limit of {} MiB, with functions inlined",
                MAX_BYTES >> 20
            );
            return Err(OnnxError::unsupported("the model", cause));
        }
        Ok(())
    }
}

/// A tensor's or a subgraph's data is shared among its copies.
fn owned_bytes(value: &AttributeValue) -> usize {
    ENTRY_BYTES
        + match value {
            AttributeValue::Ints(list) => size_of_val(&list[..]),
            AttributeValue::Floats(list) => size_of_val(&list[..]),
            AttributeValue::Text(text) => text.len(),
            AttributeValue::Texts(list) => list.iter().map(|text| ENTRY_BYTES + text.len()).sum(),
            _ => 0,
        }
}
