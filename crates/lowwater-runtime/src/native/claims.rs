//! The operators that have native kernels, and the attributes whose meaning those know.

use lowwater_onnx::{CONTRIB, Node};

/// Before this set, many operators meant something else. `Not` has had only one version.
const FIRST_OPSET: i64 = 7;

/// The most inputs and outputs, and the attributes.
fn claim(op_type: &str) -> Option<(usize, usize, &'static str)> {
    const ANY: usize = usize::MAX;
    Some(match op_type {
        "Abs" | "Sign" | "Mish" | "Atan" | "Round" | "Softplus" | "GlobalMaxPool" | "Ceil"
        | "Cos" | "Erf" | "Exp" | "Floor" | "HardSwish" | "IsNaN" | "Log" | "Neg" | "Not"
        | "Reciprocal" | "Relu" | "Sigmoid" | "Sin" | "Sqrt" | "Tanh" | "Identity"
        | "GlobalAveragePool" => (1, 1, ""),
        "Add" | "And" | "Div" | "Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual"
        | "Mul" | "Or" | "Pow" | "PRelu" | "Sub" | "Xor" | "MatMul" | "Expand" | "Tile" => {
            (2, 1, "")
        }
        "Max" | "Min" | "Sum" => (ANY, 1, ""),
        "Where" | "Range" => (3, 1, ""),
        "ArgMax" | "ArgMin" => (1, 1, "axis keepdims select_last_index"),
        "ConvTranspose" => {
            (3, 1, "auto_pad dilations group kernel_shape output_padding pads strides")
        }
        "CumSum" => (2, 1, "exclusive reverse"),
        "DepthToSpace" => (1, 1, "blocksize mode"),
        "SpaceToDepth" => (1, 1, "blocksize"),
        "GatherND" => (2, 1, "batch_dims"),
        "ScatterElements" => (3, 1, "axis reduction"),
        "ScatterND" => (3, 1, "reduction"),
        "GroupNormalization" => (3, 1, "epsilon num_groups stash_type"),
        "InstanceNormalization" => (3, 1, "epsilon"),
        "RMSNormalization" | "SimplifiedLayerNormalization" => (2, 1, "axis epsilon stash_type"),
        "GRU" => (6, 2, "direction hidden_size layout linear_before_reset"),
        "LSTM" => (7, 3, "direction hidden_size input_forget layout"),
        "Resize" => (
            4,
            1,
            "antialias coordinate_transformation_mode cubic_coeff_a exclude_outside \
             extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
        ),
        "TopK" => (2, 2, "axis k largest sorted"),
        "QuantizeLinear" => (3, 1, "axis output_dtype saturate"),
        "DequantizeLinear" => (3, 1, "axis"),
        "DynamicQuantizeLinear" => (1, 3, ""),
        "MatMulInteger" => (4, 1, ""),
        "QLinearMatMul" => (8, 1, ""),
        "ConvInteger" => (4, 1, "auto_pad dilations group kernel_shape pads strides"),
        "QLinearConv" => (9, 1, "auto_pad dilations group kernel_shape pads strides"),
        "AveragePool" => {
            (1, 1, "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides")
        }
        "BatchNormalization" => (5, 1, "epsilon momentum spatial training_mode"),
        // These two attributes bear only on 8-bit floats.
        "Cast" => (1, 1, "to saturate round_mode"),
        "Clip" => (3, 1, "min max"),
        "Concat" => (ANY, 1, "axis"),
        "ConstantOfShape" => (1, 1, "value"),
        "Conv" => (3, 1, "auto_pad dilations group kernel_shape pads strides"),
        "Dropout" => (2, 1, "ratio seed"),
        "Flatten" | "Softmax" | "LogSoftmax" => (1, 1, "axis"),
        "Gather" | "GatherElements" => (2, 1, "axis"),
        "Gelu" => (1, 1, "approximate"),
        "Gemm" => (3, 1, "alpha beta transA transB"),
        "HardSigmoid" => (1, 1, "alpha beta"),
        "LayerNormalization" => (3, 3, "axis epsilon stash_type"),
        "Elu" | "LeakyRelu" | "Swish" => (1, 1, "alpha"),
        "MaxPool" => (1, 1, "auto_pad ceil_mode dilations kernel_shape pads storage_order strides"),
        "Pad" => (4, 1, "mode pads value"),
        "ReduceL1" | "ReduceL2" | "ReduceLogSum" | "ReduceMax" | "ReduceMean" | "ReduceMin"
        | "ReduceProd" | "ReduceSum" | "ReduceSumSquare" => {
            (2, 1, "axes keepdims noop_with_empty_axes")
        }
        "Reshape" => (2, 1, "allowzero"),
        "Slice" => (5, 1, "axes ends starts"),
        "Split" => (2, ANY, "axis num_outputs split"),
        "Squeeze" | "Unsqueeze" => (2, 1, "axes"),
        "Transpose" => (1, 1, "perm"),
        "Trilu" => (2, 1, "upper"),
        _ => return None,
    })
}

/// The same for ONNX Runtime's own operators.
fn contrib_claim(op_type: &str) -> Option<(usize, usize, &'static str)> {
    Some(match op_type {
        "Gelu" => (1, 1, ""),
        "BiasGelu" | "FastGelu" => (2, 1, ""),
        "QuickGelu" => (1, 1, "alpha"),
        "FusedConv" => (
            4,
            1,
            "activation activation_params auto_pad dilations group kernel_shape pads strides",
        ),
        "FusedGemm" => {
            (3, 1, "activation activation_alpha activation_beta alpha beta transA transB")
        }
        "FusedMatMul" => (2, 1, "alpha transA transB transBatchA transBatchB"),
        "SkipLayerNormalization" => (5, 4, "epsilon"),
        "SkipSimplifiedLayerNormalization" => (4, 4, "epsilon"),
        "MatMulNBits" => (6, 1, "K N accuracy_level bits block_size"),
        "QGemm" => (9, 1, "alpha transA transB"),
        "QLinearAdd" | "QLinearMul" => (8, 1, ""),
        "QLinearGlobalAveragePool" => (5, 1, "channels_last"),
        "QLinearSigmoid" => (5, 1, ""),
        _ => return None,
    })
}

pub(super) fn check(node: &Node) -> Result<(), String> {
    let is_contrib = node.domain == CONTRIB && node.opset == 1;
    let found = if is_contrib { contrib_claim(&node.op_type) } else { claim(node.standard_type()) };
    let (inputs, outputs, known) = found.ok_or("there is no kernel")?;
    if !is_contrib && node.opset < FIRST_OPSET && node.op_type != "Not" {
        return Err(format!("operator set {} is older than {FIRST_OPSET}", node.opset));
    }
    let is_known = |name: &str| known.split_whitespace().any(|known| known == name);
    if let Some(attribute) = node.attributes.iter().find(|a| !is_known(&a.name)) {
        return Err(format!("attribute {:?} is not supported", attribute.name));
    }
    for (what, ids, most) in [("input", &node.inputs, inputs), ("output", &node.outputs, outputs)] {
        if let Some(last) = ids.iter().rposition(Option::is_some).filter(|&last| last >= most) {
            return Err(format!("{what} {last} is not supported"));
        }
    }
    if !node.bodies.is_empty() {
        return Err("a subgraph is not supported".into());
    }
    node.output(0).map(drop).ok_or_else(|| "output 0 is missing".into())
}
