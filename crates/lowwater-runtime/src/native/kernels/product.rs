//! Matrix products, and the operators that slide a window.

use lowwater_kernels::{
    Activation, Axis, Blocks, Channelwise, Combine, Factors, Narrow, Packing, Product, Short,
    Spread, Stored, Walk, WeightOrder, Window, broadcast_strides,
};
use lowwater_onnx::{ElementType, WindowAxis};

use super::{activation, product_of};
use crate::backend::Kernel;
use crate::memory::Operands;
use crate::native::call::{Call, require};
use crate::native::lower::{BIAS, PHASE, RESIDUAL, THEN, TRANSPOSED};

pub(super) fn epilogue(call: Call) -> Result<Activation, String> {
    Ok(activation(call.node.text(THEN)?.unwrap_or_default(), call)?.unwrap_or(Activation::NONE))
}

fn factors<'a>(operands: &Operands<'a>, is_half: bool) -> Factors<'a> {
    let factors =
        Factors { input: operands.input(0), bias: operands.optional(BIAS), ..<_>::default() };
    if let Some(short) = is_half.then_some(Short::Half).or(operands.short(1)) {
        return Factors { narrow: Some(Narrow::Shorts(short, operands.input(1))), ..factors };
    }
    Factors { weights: operands.optional(1).unwrap_or_default(), ..factors }
}

fn stored(is_half: bool) -> Stored {
    Stored::Plain(if is_half { 2 } else { 4 })
}

/// The output, holding the residual if there is one.
fn target<'a>(operands: &'a mut Operands, product: &Product) -> &'a mut [f32] {
    if product.accumulates { operands.output_from(RESIDUAL) } else { operands.output(0) }
}

/// That of a pool, or of a convolution whose weights are in the file's order.
pub(in crate::native) fn kernel_shape(call: Call) -> Result<Vec<usize>, String> {
    if call.has(1) {
        return Ok(call.shape(1)?.iter().skip(2).copied().collect());
    }
    Ok(call.node.ints("kernel_shape")?.into_iter().flatten().map(|&size| size as usize).collect())
}

pub(in crate::native) fn window(call: Call, kernel: &[usize]) -> Result<Window, String> {
    window_over(call, call.shape(0)?, kernel)
}

fn window_over(call: Call, shape: &[usize], kernel: &[usize]) -> Result<Window, String> {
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
    let is_half = call.require_floats_or_halves()?;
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
    require(panels || !is_half, "depthwise weights of float16 are not supported")?;
    let (taps, stored) = (window.taps(), stored(is_half));
    let packing = Packing { columns, channels, taps, is_by_column: true, panels, stored };
    let kernel = if panels {
        let accumulates = call.has(RESIDUAL);
        let product = Product { window, groups, channels, columns, order, accumulates, activation };
        let phase = match call.node.ints(PHASE)? {
            Some(&[top, left]) => Some([top as usize, left as usize]),
            _ => window.suits_squares().then_some([0; 2]),
        };
        Kernel::new(move |operands, workers| {
            let (factors, output) = (factors(operands, is_half), target(operands, &product));
            match phase {
                Some(phase) => product.run_in_squares(phase, factors, output, workers),
                None => product.run(factors, output, workers),
            }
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
    Kernel::new(move |operands, workers| {
        kernel.run(factors(operands, false), operands.output(0), workers)
    })
}

pub(super) fn pool(call: Call) -> Result<Kernel, String> {
    call.require_floats()?;
    let window = window(call, &kernel_shape(call)?)?;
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
    let is_half = call.require_floats_or_halves()?;
    let is_by_column = call.int(TRANSPOSED, 0)? != 0;
    let (right_batch, columns) = match call.shape(1)? {
        [batch @ .., columns, _] if is_by_column => (batch, *columns),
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
        let (all, [left, right, each]) = (factors(operands, is_half), product.sizes());
        let cost = each * channels / 16;
        workers.for_each_piece(target(operands, &product), each, cost, &|first, piece| {
            for (index, output) in (first..).zip(piece.chunks_exact_mut(each)) {
                let (start, along) = (walk.start(index / walk.length), index % walk.length);
                let at = |side: usize| start[side] as usize + along * walk.steps[side] as usize;
                let input = &all.input[at(0) * left..][..left];
                let own = at(1) * right..(at(1) + 1) * right;
                let factors = match all.narrow {
                    Some(Narrow::Shorts(short, bits)) => {
                        Factors { narrow: Some(Narrow::Shorts(short, &bits[own])), ..all }
                    }
                    _ => Factors { weights: &all.weights[own], ..all },
                };
                product.run(Factors { input, ..factors }, output, workers);
            }
        });
    });
    let stored = if is_half { stored(is_half) } else { Stored::Floats };
    let packing = Packing { columns, channels, taps: 1, is_by_column, panels: true, stored };
    Ok(Kernel { packed: is_packed.then_some((1, packing)), ..kernel.in_place(&[RESIDUAL]) })
}

pub(super) fn transposed_convolution(call: Call, may_pack: bool) -> Result<Kernel, String> {
    let is_half = call.require_floats_or_halves()?;
    let auto_pad = call.node.text("auto_pad")?.unwrap_or("NOTSET");
    require(auto_pad == "NOTSET", "only pads that are spelled out are supported")?;
    let &[inputs, columns, ref kernel @ ..] = call.shape(1)? else {
        return Err("its weights have too few axes".into());
    };
    let groups = usize::try_from(call.int("group", 1)?).unwrap_or(0);
    let is_whole = groups > 0 && inputs % groups == 0 && call.input(1)?.elements() > 0;
    require(is_whole && (groups == 1 || !is_half), "these groups are not supported")?;
    call.require_list(BIAS, ElementType::Float32, &[groups * columns])?;
    // It is the window of the opposite convolution, which `output_padding` must not lengthen.
    let (input, output) = (call.shape(0)?, &call.output().shape);
    let mut window = window_over(call, output, kernel)?;
    for (axis, &size) in window.axes.iter_mut().rev().zip(input[1..input.len() - 1].iter().rev()) {
        axis.output = size;
    }
    let is_packed = may_pack && groups == 1;
    let (order, channels) = (weight_order(is_packed, false), inputs / groups);
    let spread = Spread { window, groups, channels, columns, order };
    let (columns, stored) = (columns * window.taps(), stored(is_half));
    let packing = Packing { columns, channels, taps: 1, is_by_column: false, panels: true, stored };
    let workspace_bytes = spread.workspace() * size_of::<f32>();
    let kernel = Kernel::new(move |operands, workers| {
        let factors = factors(operands, is_half);
        let (output, workspace) = operands.output_and_workspace(0);
        spread.run(factors, output, workspace, workers);
    });
    Ok(Kernel { packed: is_packed.then_some((1, packing)), workspace_bytes, ..kernel })
}

/// A lowered `MatMulNBits` has its scales and zeros after the bias and the residual.
pub(super) fn four_bits(call: Call) -> Result<Kernel, String> {
    const SCALES: usize = RESIDUAL + 1;
    require(call.int("bits", 4)? == 4, "only 4 bits are supported")?;
    let length = usize::try_from(call.int("block_size", 0)?).unwrap_or(0);
    require(length > 0 && length % 2 == 0, "its blocks must have an even size")?;
    let (&channels, leading) = call.shape(0)?.split_last().ok_or("a scalar is not a matrix")?;
    let (columns, blocks) = (call.int("N", 0)? as usize, channels.div_ceil(length));
    require(call.is_constant(1) && call.has(SCALES) && channels > 0, "it needs constant weights")?;
    let bytes = blocks.saturating_mul(length / 2);
    call.require_list(0, ElementType::Float32, &[call.input(0)?.elements()])?;
    call.require_list(1, ElementType::Uint8, &[columns.saturating_mul(bytes)])?;
    call.require_list(BIAS, ElementType::Float32, &[columns])?;
    call.require_list(SCALES, ElementType::Float32, &[columns * blocks])?;
    call.require_list(SCALES + 1, ElementType::Uint8, &[columns * blocks.div_ceil(2)])?;
    let (window, order) = (Window::pointwise(product_of(leading)), WeightOrder::Panels);
    let (accumulates, activation) = (call.has(RESIDUAL), epilogue(call)?);
    let product = Product { window, groups: 1, channels, columns, order, accumulates, activation };
    let kernel = Kernel::new(move |operands, workers| {
        let (nibbles, scales) = (operands.input(1), operands.input(SCALES));
        let blocks = Blocks { nibbles, length, scales, zeros: operands.optional(SCALES + 1) };
        let (input, bias, narrow) =
            (operands.input(0), operands.optional(BIAS), Some(Narrow::Blocks(blocks)));
        product.run(
            Factors { input, bias, narrow, weights: &[] },
            target(operands, &product),
            workers,
        );
    });
    let stored = Stored::Plain(1);
    let packing =
        Packing { columns, channels: bytes, taps: 1, is_by_column: true, panels: true, stored };
    Ok(Kernel { packed: Some((1, packing)), ..kernel.in_place(&[RESIDUAL]) })
}
