//! Rewrites the file's operators into those that have kernels. Other back ends' pass through.
//!
//! A lowered `Conv` or pool has its channels last. A lowered `Conv` or `MatMul` takes a bias as
//! input 2 and a residual as input 3, and may have the attributes below.
//!
//! One lowering serves many sizes. So it may ask whether a variable's axis has size 0, 1 or more,
//! and nothing else about it, and it must drop an operand whose elements it has used.

mod epilogue;
mod expand;
mod layout;
mod patterns;

use std::collections::HashSet;

use lowwater_onnx::{Node, ValueId};

use crate::editor::Editor;

/// The activation that ends an operator. That activation's own attributes are beside it.
pub(super) const THEN: &str = "lowwater.then";
/// Marks a `MatMul` whose constant right operand is stored transposed.
pub(super) const TRANSPOSED: &str = "lowwater.transposed";
pub(super) const BIAS: usize = 2;
pub(super) const RESIDUAL: usize = 3;

pub(super) fn lower(
    editor: &mut Editor,
    segment: Vec<Node>,
    results: &[ValueId],
) -> Result<Vec<Node>, String> {
    let mut nodes = Vec::new();
    for node in segment {
        expand::expand(editor, node, &mut nodes)?;
    }
    patterns::replace(&editor.model, &mut nodes);
    let nodes = layout::channels_last(editor, without_unused(nodes, results), results)?;
    Ok(epilogue::fuse(&editor.model, nodes, results))
}

fn without_unused(mut nodes: Vec<Node>, results: &[ValueId]) -> Vec<Node> {
    let mut needed: HashSet<_> = results.iter().copied().collect();
    nodes.reverse();
    nodes.retain(|node| {
        let is_needed = node.outputs.iter().flatten().any(|id| needed.contains(id));
        needed.extend(node.reads().filter(|_| is_needed));
        is_needed
    });
    nodes.reverse();
    nodes
}
