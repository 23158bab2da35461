//! The operators of ONNX Runtime's own that its quantising and optimising tools write.

use super::{Call, Gap, Outputs, broadcast, linear, window};
use crate::ElementType::Float32;

pub(super) fn outputs(call: &Call) -> Outputs {
    let like_input = |shape| Ok(vec![(call.element(0)?, shape)]);
    match call.node.op_type.as_str() {
        "QLinearAdd" | "QLinearMul" => like_input(broadcast(&call.shape(0)?, &call.shape(3)?)?),
        "QLinearSigmoid" | "Gelu" | "BiasGelu" | "FastGelu" | "QuickGelu" => {
            like_input(call.shape(0)?)
        }
        "FusedConv" => like_input(window::convolution(call, 1)?),
        "FusedGemm" => like_input(linear::gemm(call, 1)?),
        "FusedMatMul"
            if !call.flag("transBatchA", false)? && !call.flag("transBatchB", false)? =>
        {
            let operand = |position, flag| {
                let mut shape = call.shape_from_rank(position, 1)?;
                if let ([.., rows, columns], true) = (&mut shape[..], call.flag(flag, false)?) {
                    std::mem::swap(rows, columns);
                }
                Ok::<_, Gap>(shape)
            };
            like_input(linear::multiply(&operand(0, "transA")?, &operand(1, "transB")?)?)
        }
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => {
            let (whole, mut rows) =
                ((call.element(0)?, call.shape(0)?), call.shape_from_rank(0, 1)?);
            rows.iter_mut().rev().take(1).for_each(|size| *size = 1);
            Ok(vec![whole.clone(), (Float32, rows.clone()), (Float32, rows), whole])
        }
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
