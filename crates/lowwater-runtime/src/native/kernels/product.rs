//! Matrix products, and the operators that slide a window.

use lowwater_kernels::{
    Activation, Axis, Channelwise, Combine, Factors, Packing, Product, Walk, WeightOrder, Window,
    broadcast_strides,
};
use lowwater_onnx::WindowAxis;

use super::{activation, product_of};
use crate::backend::Kernel;
use crate::memory::Operands;
use crate::native::call::{Call, require};
use crate::native::lower::{BIAS, RESIDUAL, THEN, TRANSPOSED};

fn epilogue(call: Call) -> Result<Activation, String> {
    Ok(activation(call.node.text(THEN)?.unwrap_or_default(), call)?.unwrap_or(Activation::NONE))
}

fn factors<'a>(operands: &Operands<'a>) -> Factors<'a> {
    let weights = operands.optional(1).unwrap_or_default();
    Factors { input: operands.input(0), weights, bias: operands.optional(BIAS) }
}

/// The output, holding the residual if there is one.
fn target<'a>(operands: &'a mut Operands, product: &Product) -> &'a mut [f32] {
    if product.accumulates { operands.output_from(RESIDUAL) } else { operands.output(0) }
}

fn window(call: Call, kernel: &[usize]) -> Result<Window, String> {
    let shape = call.shape(0)?;
    let sizes = &shape[1..shape.len() - 1];
    require(sizes.len() <= 3, "over three spatial axes are not supported")?;
    let mut axes = [Axis::pointwise(1); 3];
    let found = call.node.windows(sizes, kernel)?.into_iter().zip(sizes);
    for (axis, (found, &input)) in axes[3 - sizes.len()..].iter_mut().zip(found) {
        let WindowAxis { kernel, stride, dilation, pad_before, pad_after, output } = found;
        *axis = Axis { input, output, kernel, stride, dilation, pad_before, pad_after };
    }
    Ok(Window { images: shape[0], axes })
}

/// Whether this is a convolution in which each channel makes one channel.
pub(in crate::native) fn is_depthwise(call: Call) -> bool {
    let groups = call.int("group", 1).map_or(1, |groups| groups as usize);
    let has_one_each = |shape: &[usize]| shape.last() == Some(&groups);
    groups > 1 && call.shape(0).is_ok_and(has_one_each) && has_one_each(&call.output().shape)
}

fn weight_order(is_packed: bool, is_by_column: bool) -> WeightOrder {
    match (is_packed, is_by_column) {
        (true, _) => WeightOrder::Panels,
        (false, true) => WeightOrder::ByColumn,
        (false, false) => WeightOrder::ByRow,
    }
}

pub(super) fn convolution(call: Call, is_packed: bool) -> Result<Kernel, String> {
    call.require_floats()?;
    let (shape, is_by_column) = (call.shape(1)?, call.is_constant(1));
    let (kernel, channels, filters) = match shape {
        [filters, channels, kernel @ ..] if is_by_column => (kernel, *channels, *filters),
        [kernel @ .., channels, filters] => (kernel, *channels, *filters),
        _ => return Err("its weights have too few axes".into()),
    };
    let stated = call.node.ints("kernel_shape")?.filter(|sizes| !sizes.is_empty());
    let agrees = |stated: &[i64]| stated.iter().map(|&s| s as usize).eq(kernel.iter().copied());
    require(stated.is_none_or(agrees), "kernel_shape is not that of the weights")?;
    let has_bias_each = !call.has(BIAS) || call.input(BIAS)?.elements() == filters;
    require(has_bias_each, "it needs one bias for each filter")?;
    let (window, activation) = (window(call, kernel)?, epilogue(call)?);
    let (groups, order) = (call.int("group", 1)? as usize, weight_order(is_packed, is_by_column));
    let panels = !is_depthwise(call) || order == WeightOrder::ByColumn;
    let columns = if panels { filters / groups } else { filters };
    let packing = Packing { columns, channels, taps: window.taps(), is_by_column: true, panels };
    let kernel = if panels {
        let accumulates = call.has(RESIDUAL);
        let product = Product { window, groups, channels, columns, order, accumulates, activation };
        Kernel::new(move |operands, workers| {
            product.run(factors(operands), target(operands, &product), workers);
        })
    } else {
        channelwise(Channelwise {
            window,
            channels: filters,
            combine: Combine::Weighted,
            activation,
        })
    };
    Ok(Kernel { packed: is_packed.then_some((1, packing)), ..kernel.in_place(&[RESIDUAL]) })
}

fn channelwise(kernel: Channelwise) -> Kernel {
    Kernel::new(move |operands, workers| kernel.run(factors(operands), operands.output(0), workers))
}

pub(super) fn pool(call: Call) -> Result<Kernel, String> {
    call.require_floats()?;
    let kernel = call.node.ints("kernel_shape")?.unwrap_or_default();
    let window = window(call, &Vec::from_iter(kernel.iter().map(|&size| size as usize)))?;
    let combine = match call.int("count_include_pad", 0)? {
        _ if call.node.op_type == "MaxPool" => Combine::Max,
        0 => Combine::Mean,
        _ => Combine::PaddedMean,
    };
    // The standard's cases and other runtimes disagree on the divisor of such a window.
    let overhangs = |axis: &Axis| {
        let reach = axis.output.saturating_sub(1) * axis.stride + (axis.kernel - 1) * axis.dilation;
        reach >= axis.pad_before + axis.input + axis.pad_after
    };
    let is_unclear = combine == Combine::PaddedMean && window.axes.iter().any(overhangs);
    require(!is_unclear, "count_include_pad is not supported where a window passes the padding")?;
    let channels = call.shape(0)?.last().copied().unwrap_or(1);
    Ok(channelwise(Channelwise { window, channels, combine, activation: Activation::NONE }))
}

pub(super) fn matmul(call: Call, may_pack: bool) -> Result<Kernel, String> {
    call.require_floats()?;
    let is_by_column = call.int(TRANSPOSED, 0)? != 0;
    let (right_batch, columns) = match call.shape(1)? {
        [columns, _] if is_by_column => (&[][..], *columns),
        [batch @ .., _, columns] => (batch, *columns),
        _ => (&[][..], 1),
    };
    let (&channels, leading) = call.shape(0)?.split_last().ok_or("a scalar is not a matrix")?;
    let (left_batch, rows) = match leading {
        [batch @ .., rows] if !right_batch.is_empty() => (batch, *rows),
        _ => (&[][..], product_of(leading)),
    };
    let batch = &call.output().shape[..left_batch.len().max(right_batch.len())];
    let walk =
        Walk::new(batch, [left_batch, right_batch].map(|s| broadcast_strides(s, batch.len())));
    let is_packed = may_pack && right_batch.is_empty();
    let order = weight_order(is_packed, is_by_column);
    let (window, accumulates, activation) =
        (Window::pointwise(rows), call.has(RESIDUAL), epilogue(call)?);
    let product = Product { window, groups: 1, channels, columns, order, accumulates, activation };
    let kernel = Kernel::new(move |operands, workers| {
        let (all, [left, right, each]) = (factors(operands), product.sizes());
        let cost = each * channels / 16;
        workers.for_each_piece(target(operands, &product), each, cost, &|first, piece| {
            for (index, output) in (first..).zip(piece.chunks_exact_mut(each)) {
                let (start, along) = (walk.start(index / walk.length), index % walk.length);
                let at = |side: usize| start[side] as usize + along * walk.steps[side] as usize;
                let input = &all.input[at(0) * left..][..left];
                let weights = &all.weights[at(1) * right..][..right];
                product.run(Factors { input, weights, ..all }, output, workers);
            }
        });
    });
    let packing = Packing { columns, channels, taps: 1, is_by_column, panels: true };
    Ok(Kernel { packed: is_packed.then_some((1, packing)), ..kernel.in_place(&[RESIDUAL]) })
}
