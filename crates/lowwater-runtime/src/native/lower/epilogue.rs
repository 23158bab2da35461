//! Folds a bias, a residual and an activation, in that order, into the product before them.

use std::collections::HashMap;

use lowwater_onnx::{AttributeValue, Model, Node, ValueId};

use super::{BIAS, RESIDUAL, THEN};
use crate::editor::set;
use crate::native::call::Call;
use crate::native::kernels::{activation, is_depthwise};

pub(super) fn fuse(model: &Model, nodes: Vec<Node>, results: &[ValueId]) -> Vec<Node> {
    let mut uses: HashMap<_, usize> = HashMap::new();
    for id in nodes.iter().flat_map(Node::reads).chain(results.iter().copied()) {
        *uses.entry(id).or_default() += 1;
    }
    // Products that one node reads and that have no activation yet, by their output.
    let mut open: HashMap<ValueId, usize> = HashMap::new();
    let mut fused: Vec<Option<Node>> = Vec::new();
    for mut node in nodes {
        let found = (0..node.inputs.len().min(2)).find_map(|position| {
            let index = *open.get(&node.input(position)?)?;
            Some((index, absorb(model, fused[index].as_ref()?, &node, position)?))
        });
        if let Some((index, product)) = found {
            // It moves to the later place, by which its new input exists.
            (fused[index], node) = (None, product);
        }
        if matches!(node.standard_type(), "Conv" | "MatMul" | "MatMulNBits")
            && node.text(THEN) == Ok(None)
            && let Some(output) = node.output(0).filter(|id| uses.get(id) == Some(&1))
        {
            open.insert(output, fused.len());
        }
        fused.push(Some(node));
    }
    fused.into_iter().flatten().collect()
}

/// `product` with the work of `next`, which reads it at `position`.
fn absorb(model: &Model, product: &Node, next: &Node, position: usize) -> Option<Node> {
    let call = Call { model, node: product };
    let ty = call.output();
    if model.values[next.output(0)?].ty != *ty {
        return None;
    }
    let mut fused = Node { outputs: next.outputs.clone(), ..product.clone() };
    if next.standard_type() != "Add" {
        activation(next.standard_type(), Call { model, node: next }).ok()??;
        set(&mut fused, THEN, AttributeValue::Text(next.op_type.clone()));
        fused.attributes.extend(next.attributes.iter().cloned());
        return Some(fused);
    }
    let addend = next.input(1 - position)?;
    let other = &model.values[addend].ty;
    let is_row =
        other.shape.last() == ty.shape.last() && ty.shape.last() == Some(&other.elements());
    let slot = match () {
        () if call.has(RESIDUAL) => return None,
        () if is_row && !call.has(BIAS) && call.shape(1).ok()?.len() > 1 => BIAS,
        () if other == ty && !is_depthwise(call) => RESIDUAL,
        () => return None,
    };
    fused.inputs.resize(fused.inputs.len().max(RESIDUAL + 1), None);
    fused.inputs[slot] = Some(addend);
    Some(fused)
}
