//! The output types of the standard operators.
//!
//! Sizes are `i128` here, so that no sum or product of two numbers from a file can overflow.

/// Refuses the node unless `condition` holds.
macro_rules! ensure {
    ($condition:expr, $($cause:tt)*) => {
        if !$condition {
            return Err(format!($($cause)*).into());
        }
    };
}

mod call;
mod contrib;
pub(crate) mod control;
pub(crate) mod elementwise;
pub(crate) mod indexing;
pub(crate) mod layout;
mod linear;
pub(crate) mod reduce;
mod resample;
mod sequential;
pub(crate) mod source;
pub(crate) mod window;

use crate::ElementType::{self, Float32, Int32, Int64, Uint8};
use crate::TensorType;
pub(crate) use call::Call;

pub(crate) type Shape = Vec<i128>;

/// An operator's possible outputs. The node may use only the first few.
type Outputs = Result<Vec<(ElementType, Shape)>, Gap>;

/// Why inference has no answer.
pub(crate) enum Gap {
    /// The node breaks its operator's rules.
    Invalid(String),
    /// The shapes cannot be derived, so the declared ones must serve.
    Unknown(String),
}

impl From<String> for Gap {
    fn from(cause: String) -> Self {
        Self::Invalid(cause)
    }
}

/// One type for each of the node's outputs.
pub(crate) fn output_types(call: &Call) -> Result<Vec<TensorType>, Gap> {
    let outputs = outputs(call)?;
    let (wanted, most) = (call.output_count, outputs.len());
    ensure!(wanted <= most, "has {wanted} outputs, but its operator makes {most}");
    let used = outputs.iter().take(wanted);
    used.map(|(element, shape)| Ok(TensorType::checked(*element, shape)?)).collect()
}

fn outputs(call: &Call) -> Outputs {
    let like_input = |shape: Shape| Ok(vec![(call.element(0)?, shape)]);
    let shaped_as_input = |element| Ok(vec![(element, call.shape(0)?)]);
    match call.node.standard_type() {
        "" if call.node.domain == crate::CONTRIB => contrib::outputs(call),
        name if elementwise::covers(name) => elementwise::outputs(call),
        name if reduce::covers(name) => reduce::reduction(call),
        "Identity"
        | "Softmax"
        | "LogSoftmax"
        | "Hardmax"
        | "LRN"
        | "LpNormalization"
        | "InstanceNormalization"
        | "GroupNormalization"
        | "MeanVarianceNormalization"
        | "CumSum"
        | "CumProd"
        | "LogCumSumExp"
        | "Trilu"
        | "ReverseSequence"
        | "RotaryEmbedding"
        | "Scatter"
        | "ScatterElements"
        | "ScatterND"
        | "TensorScatter" => like_input(call.shape(0)?),
        "RMSNormalization" => shaped_as_input(call.element(1)?),
        // ONNX Runtime has this in the standard domain.
        "SimplifiedLayerNormalization" if call.output_count == 1 => {
            shaped_as_input(call.element(1)?)
        }
        "EyeLike" | "Bernoulli" | "RandomNormalLike" | "RandomUniformLike" => {
            shaped_as_input(call.element_named("dtype", call.element(0)?)?)
        }
        "QuantizeLinear" => {
            shaped_as_input(call.element_named("output_dtype", call.element(2).unwrap_or(Uint8))?)
        }
        "DequantizeLinear" => {
            shaped_as_input(call.element_named("output_dtype", call.element(1)?)?)
        }
        "DynamicQuantizeLinear" => {
            Ok(vec![(Uint8, call.shape(0)?), (Float32, Vec::new()), (Uint8, Vec::new())])
        }
        "Dropout" => elementwise::dropout(call),
        "BatchNormalization" => reduce::batch_normalization(call),
        "LayerNormalization" => reduce::layer_normalization(call),
        "ArgMax" | "ArgMin" => reduce::arg_extreme(call),
        "TopK" => reduce::top_k(call),
        "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss" => reduce::loss(call),

        "Constant" => source::constant(call.node).map(|t| vec![(t.ty.element, call::widen(&t.ty))]),
        "ConstantOfShape" => source::constant_of_shape(call),
        "Range" => source::range(call),
        "RandomNormal" | "RandomUniform" => source::random(call),
        "HannWindow" | "HammingWindow" | "BlackmanWindow" => source::window(call),
        "Shape" => Ok(vec![(Int64, vec![source::shape_part(call)?.len() as i128])]),
        "Size" => Ok(vec![(Int64, Vec::new())]),

        "Reshape" => like_input(layout::reshape(call)?),
        "Flatten" => like_input(layout::flatten(call)?),
        "Squeeze" => like_input(layout::squeeze(call)?),
        "Unsqueeze" => like_input(layout::unsqueeze(call)?),
        "Transpose" => like_input(layout::transpose(call)?),
        "Concat" => like_input(layout::concat(call)?),
        "Split" => layout::split(call),
        "Expand" => like_input(broadcast(&call.shape(0)?, &call.ints(1)?)?),
        "Tile" => like_input(layout::tile(call)?),
        "DepthToSpace" | "SpaceToDepth" => like_input(layout::move_blocks(call)?),

        "Slice" => like_input(indexing::slice(call)?.iter().map(|axis| axis.count).collect()),
        "Gather" => like_input(indexing::gather(call)?),
        "GatherElements" => like_input(call.shape(1)?),
        "GatherND" => like_input(indexing::gather_nd(call)?),
        "OneHot" => Ok(vec![(call.element(2)?, indexing::one_hot(call)?)]),
        "Pad" => like_input(indexing::pad(call)?),
        "CenterCropPad" => like_input(indexing::center_crop_pad(call)?),

        "Conv" | "DeformConv" => like_input(window::convolution(call, 1)?),
        "ConvInteger" => Ok(vec![(Int32, window::convolution(call, 1)?)]),
        "QLinearConv" => Ok(vec![(call.element(7)?, window::convolution(call, 3)?)]),
        "ConvTranspose" => like_input(window::transposed_convolution(call)?),
        "MaxPool" | "AveragePool" | "LpPool" => window::pool(call),
        "GlobalAveragePool" | "GlobalMaxPool" | "GlobalLpPool" => window::global_pool(call),
        "MaxUnpool" => like_input(window::max_unpool(call)?),

        "Resize" | "Upsample" => like_input(resample::resize(call)?),
        "GridSample" => like_input(resample::grid_sample(call)?),
        "AffineGrid" => like_input(resample::affine_grid(call)?),
        "RoiAlign" => like_input(resample::roi_align(call)?),
        "Col2Im" => like_input(resample::columns_to_image(call)?),

        "MatMul" => like_input(linear::matmul(call, 1)?),
        "MatMulInteger" => Ok(vec![(Int32, linear::matmul(call, 1)?)]),
        "QLinearMatMul" => Ok(vec![(call.element(7)?, linear::matmul(call, 3)?)]),
        "Gemm" => like_input(linear::gemm(call, 1)?),
        "Einsum" => like_input(linear::einsum(call)?),
        "Det" => like_input(linear::determinant(call)?),

        "RNN" | "GRU" | "LSTM" => sequential::recurrent(call),
        "Attention" => sequential::attention(call),
        "DFT" => like_input(sequential::fourier(call)?),
        "STFT" => like_input(sequential::short_time_fourier(call)?),

        "If" => control::branches(call),
        "Loop" => control::repeated(call),
        "Scan" => control::scanned(call),
        "NonZero" | "NonMaxSuppression" | "Unique" | "Compress" => {
            Err(Gap::Unknown("its shape depends on the data".into()))
        }
        _ => Err(Gap::Unknown("the operator is not known".into())),
    }
}

/// Counts a negative axis from the end.
pub(crate) fn axis_index(axis: i128, rank: usize) -> Result<usize, String> {
    let index = usize::try_from(if axis < 0 { axis + rank as i128 } else { axis });
    index.ok().filter(|&i| i < rank).ok_or_else(|| format!("axis {axis} is outside rank {rank}"))
}

/// The given axes, which must differ, or else all of them.
fn axis_indices(axes: Option<Vec<i128>>, rank: usize) -> Result<Vec<usize>, Gap> {
    let Some(axes) = axes else { return Ok((0..rank).collect()) };
    let mut indices = Vec::new();
    for &axis in &axes {
        let index = axis_index(axis, rank)?;
        ensure!(!indices.contains(&index), "axis {axis} is given twice");
        indices.push(index);
    }
    Ok(indices)
}

/// Stops at a size that no tensor may have.
fn product(sizes: &[i128]) -> i128 {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size).clamp(-1 << 62, 1 << 62))
}

fn broadcast(left: &[i128], right: &[i128]) -> Result<Shape, Gap> {
    let (long, short) = if left.len() >= right.len() { (left, right) } else { (right, left) };
    let mut shape = long.to_vec();
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        }
        ensure!(other == 1 || other == *size, "shapes {left:?} and {right:?} do not broadcast");
    }
    Ok(shape)
}
