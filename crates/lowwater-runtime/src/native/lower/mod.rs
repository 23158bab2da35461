//! Rewrites the file's operators into those that have kernels. Other back ends' pass through.
//!
//! A lowered `Conv` or pool has its channels last. A lowered `Conv` or `MatMul` takes a bias as
//! input 2 and a residual as input 3, and may have the attributes below.
//!
//! One lowering serves many sizes. So it may ask whether a variable's axis has size 0, 1 or more,
//! and nothing else about it, and it must note each constant whose elements it has used.

mod epilogue;
mod expand;
mod fused;
mod layout;
mod patterns;
mod quantised;

use std::collections::HashSet;

use lowwater_onnx::{Model, Node, ValueId};

use super::call::Call;
use super::kernels;
use crate::backend::Orders;
use crate::editor::Editor;

/// The activation that ends an operator. That activation's own attributes are beside it.
pub(super) const THEN: &str = "lowwater.then";
/// Marks a `MatMul` whose right operand has its last two axes swapped.
pub(super) const TRANSPOSED: &str = "lowwater.transposed";
/// Marks a `Resize` whose tensors have their channels last, while its scales do not.
pub(super) const CHANNELS_LAST: &str = "lowwater.channels_last";
/// Marks a `Conv` on a tile of an image that runs in squares: how far into one its first output is.
pub(super) const PHASE: &str = "lowwater.phase";
/// The inputs at which a lowered operator on bytes has the scale of input 0, of input 1 and of its
/// output. Each zero follows its scale.
pub(super) const FIRST_GRID: usize = 4;
pub(super) const SECOND_GRID: usize = 6;
pub(super) const OUTPUT_GRID: usize = 8;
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
    patterns::replace(editor, &mut nodes);
    let nodes = layout::channels_last(editor, without_unused(nodes, results), results)?;
    Ok(epilogue::fuse(&editor.model, nodes, results))
}

/// Whether a node that a pattern has made can be laid out and run.
fn has_kernel(model: &Model, node: &Node) -> bool {
    let (mut editor, node, results) = isolate(model, node);
    let nodes = layout::channels_last(&mut editor, vec![node], &results);
    let builds = |node: &Node| kernels::build(Call { model: &editor.model, node }, &Orders::new());
    nodes.is_ok_and(|nodes| nodes.iter().all(|node| builds(node).is_ok()))
}

/// A model of only the values of `node`, the node within that, and its outputs.
pub(super) fn isolate(model: &Model, node: &Node) -> (Editor, Node, Vec<ValueId>) {
    let (mut alone, mut node) = (Model::default(), node.clone());
    for id in node.inputs.iter_mut().chain(&mut node.outputs).flatten() {
        *id = alone.values.push(model.values[*id].clone());
    }
    let results = node.outputs.iter().flatten().copied().collect();
    (Editor::new(alone), node, results)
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
