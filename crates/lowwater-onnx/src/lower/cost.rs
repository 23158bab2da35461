//! Estimates what a node costs, so that recomputation prefers the cheap ones.

use crate::{Model, Node, TensorType, ValueId};

/// Keeps the sum over a million nodes within the graph's limit.
const MAX_COST: u64 = 1 << 42;

/// Floating-point operations of the products, and those plus the elements moved.
pub(super) fn flops_and_cost(model: &Model, node: &Node) -> (u64, u64) {
    let touched = node.reads().chain(node.outputs.iter().flatten().copied());
    let elements = |id: ValueId| model.values[id].ty.elements() as u64;
    let moved = touched.map(elements).fold(1, u64::saturating_add);
    let flops = multiplications(model, node).unwrap_or(0).saturating_mul(2);
    (flops.min(MAX_COST), flops.saturating_add(moved).min(MAX_COST))
}

fn multiplications(model: &Model, node: &Node) -> Option<u64> {
    let input = |position| Some(&model.values[node.input(position)?].ty);
    let output = &model.values[node.output(0)?].ty;
    let per_filter = |weights: &TensorType| weights.elements().checked_div(*weights.shape.first()?);
    let (count, depth) = match node.standard_type() {
        "Conv" | "ConvInteger" | "DeformConv" => (output, per_filter(input(1)?)?),
        "QLinearConv" => (output, per_filter(input(3)?)?),
        "ConvTranspose" => (input(0)?, per_filter(input(1)?)?),
        "MatMul" | "MatMulNBits" | "MatMulInteger" | "QLinearMatMul" => {
            (output, *input(0)?.shape.last()?)
        }
        "Gemm" => (output, input(0)?.elements().checked_div(*output.shape.first()?)?),
        _ => return None,
    };
    Some((count.elements() as u64).saturating_mul(depth as u64))
}
