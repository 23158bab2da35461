//! The operators of ONNX Runtime's own that its quantising tools write.

use super::{Call, Gap, Outputs, broadcast, linear, window};
use crate::ElementType::Float32;

pub(super) fn outputs(call: &Call) -> Outputs {
    let like_input = |shape| Ok(vec![(call.element(0)?, shape)]);
    match call.node.op_type.as_str() {
        "QLinearAdd" | "QLinearMul" => like_input(broadcast(&call.shape(0)?, &call.shape(3)?)?),
        "QLinearSigmoid" => like_input(call.shape(0)?),
        "QLinearGlobalAveragePool" if !call.flag("channels_last", false)? => {
            window::global_pool(call)
        }
        "QGemm" => {
            let element = if call.has(7) { call.element(8).or(call.element(0))? } else { Float32 };
            Ok(vec![(element, linear::gemm(call, 3)?)])
        }
        "MatMulNBits" => {
            let (mut shape, depth) = (call.shape_from_rank(0, 1)?, call.required_int("K")?);
            ensure!(shape.pop() == Some(depth), "the rows of input 0 must have length {depth}");
            shape.push(call.required_int("N")?);
            like_input(shape)
        }
        _ => Err(Gap::Unknown("the operator is not known".into())),
    }
}
