//! Makes the kernel of a lowered node. All that can be checked before a run is checked here.

mod attention;
mod elementwise;
mod indexing;
mod movement;
mod product;
mod quantised;
mod recurrent;
mod resample;
mod scattered;
mod selection;
mod statistics;

use super::call::Call;
use crate::backend::{Kernel, Orders};
pub(super) use elementwise::{activation, is_elementwise};
pub(super) use product::{is_depthwise, kernel_shape, window};

pub(super) fn build(call: Call, shared: &Orders) -> Result<Kernel, String> {
    let order = |position| call.node.input(position).and_then(|id| shared.get(&id)).copied();
    let may_pack = call.is_constant(1) && order(1) != Some(None);
    match call.node.op_type.as_str() {
        "Conv" => product::convolution(call, may_pack),
        "MatMul" => product::matmul(call, may_pack),
        "ConvTranspose" => product::transposed_convolution(call, may_pack),
        "MatMulNBits" => product::four_bits(call),
        "Attention" => attention::build(call),
        "LSTM" | "GRU" => recurrent::build(call, may_pack),
        "ConvInteger" | "MatMulInteger" => quantised::product(call),
        "QuantizeLinear" => quantised::quantise(call),
        "DequantizeLinear" => quantised::dequantise(call),
        "DynamicQuantizeLinear" => quantised::quantise_dynamically(call),
        "QLinearAdd" | "QLinearMul" => quantised::combine(call),
        "InstanceNormalization" | "GroupNormalization" => statistics::group_normalization(call),
        "RMSNormalization" => statistics::root_normalization(call),
        "ReduceSum" if call.require_floats().is_err() => selection::reduction(call),
        "ReduceMax" | "ReduceMin" | "ReduceProd" => selection::reduction(call),
        "ArgMax" | "ArgMin" => selection::extreme(call),
        "TopK" => selection::top(call),
        "CumSum" => selection::running_sum(call),
        "Range" => selection::range(call),
        "GatherElements" | "ScatterElements" => scattered::by_element(call),
        "GatherND" | "ScatterND" => scattered::by_coordinates(call),
        "Resize" => resample::resize(call),
        "Pad" if call.node.text("mode")?.is_some_and(|mode| mode != "constant") => {
            resample::border(call)
        }
        "DepthToSpace" | "SpaceToDepth" => movement::move_blocks(call),
        "MaxPool" | "AveragePool" => product::pool(call),
        "Softmax" | "LogSoftmax" => statistics::softmax(call),
        "LayerNormalization" => statistics::layer_normalization(call),
        "ReduceMean" | "ReduceSum" => statistics::reduction(call),
        "Cast" if call.input(0)? == call.output() => Ok(movement::copy()),
        "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" | "Identity" | "Dropout" => {
            Ok(movement::copy())
        }
        "Transpose" => movement::transpose(call),
        "Slice" => movement::slice(call),
        "Expand" => movement::expand(call),
        "Tile" => movement::tile(call),
        "Concat" => movement::concat(call),
        "Split" => movement::split(call),
        "Gather" => indexing::gather(call, order(0)),
        "Pad" => indexing::pad(call),
        "Trilu" => indexing::triangle(call),
        "ConstantOfShape" => indexing::constant_of_shape(call),
        _ => elementwise::build(call),
    }
}

fn product_of(sizes: &[usize]) -> usize {
    sizes.iter().product()
}
