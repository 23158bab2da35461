//! Operators on bytes that stand for floats.

use bytemuck::cast_slice;
use lowwater_kernels::integer::{Finish, IntegerProduct, MAX_DEPTH, Terms};
use lowwater_kernels::quantise::Grid;
use lowwater_kernels::{Activation, Packing, Stored, Walk, Window, broadcast_strides};
use lowwater_onnx::ElementType::{Float32, Int8, Int32, Uint8};
use lowwater_onnx::TensorType;

use super::product::{epilogue, window};
use super::product_of;
use crate::backend::Kernel;
use crate::memory::Operands;
use crate::native::call::{Call, require};
use crate::native::lower::{BIAS, FIRST_GRID, OUTPUT_GRID, SECOND_GRID, TRANSPOSED};

/// Elements that one thread takes at the least.
const BLOCK: usize = 4096;

fn is_signed(ty: &TensorType) -> Result<bool, String> {
    match ty.element {
        Int8 => Ok(true),
        Uint8 => Ok(false),
        other => Err(format!("{other} is not supported")),
    }
}

/// Where an operator has the scale of some bytes. Their zero is the next input.
#[derive(Clone, Copy)]
struct Scale {
    position: usize,
    is_signed: bool,
}

impl Scale {
    /// There may be one of each, or `count`.
    fn new(call: Call, position: usize, ty: &TensorType, count: usize) -> Result<Self, String> {
        call.require_list(position, Float32, &[1, count])?;
        call.require_list(position + 1, ty.element, &[1, count])?;
        Ok(Self { position, is_signed: is_signed(ty)? })
    }

    fn grid(self, operands: &Operands, index: usize) -> Grid {
        let scale =
            operands.optional::<f32>(self.position).map_or(1.0, |all| all[index % all.len()]);
        let zero =
            operands.optional::<u8>(self.position + 1).map_or(0, |all| all[index % all.len()]);
        Grid::new(scale, zero, self.is_signed)
    }
}

/// How many scales there are, and how many elements in a row have the same one.
fn runs(call: Call) -> Result<[usize; 2], String> {
    if call.input(1)?.elements() == 1 {
        return Ok([1, BLOCK]);
    }
    let [_, count, length] = call.around(call.axis(1)?)?;
    require(call.shape(1)? == [count], "it needs one scale, or one for each place along its axis")?;
    Ok([count, length])
}

pub(super) fn quantise(call: Call) -> Result<Kernel, String> {
    call.require_list(0, Float32, &[call.output().elements()])?;
    let [count, length] = runs(call)?;
    let scale = Scale::new(call, 1, call.output(), count)?;
    Ok(Kernel::new(move |operands, workers| {
        let (reader, input) = (operands.reader(), operands.input::<f32>(0));
        workers.for_each_piece(operands.output(0), length, length, &|first, piece| {
            for (index, bytes) in (first..).zip(piece.chunks_mut(length)) {
                scale.grid(&reader, index).quantise(&input[index * length..], bytes);
            }
        });
    }))
}

pub(super) fn dequantise(call: Call) -> Result<Kernel, String> {
    require(call.output().element == Float32, "only float32 is supported as its output")?;
    let [count, length] = runs(call)?;
    if call.input(0)?.element == Int32 {
        call.require_list(2, Int32, &[1, count])?;
        return Ok(Kernel::new(move |operands, _| {
            let (input, scales) = (operands.input::<i32>(0), operands.input::<f32>(1));
            let zeros = operands.optional::<i32>(2).unwrap_or(&[0]);
            for (at, (value, whole)) in operands.output(0).iter_mut().zip(input).enumerate() {
                let steps = whole.wrapping_sub(zeros[at / length % zeros.len()]);
                *value = steps as f32 * scales[at / length % count];
            }
        }));
    }
    let scale = Scale::new(call, 1, call.input(0)?, count)?;
    Ok(Kernel::new(move |operands, workers| {
        let (reader, input) = (operands.reader(), operands.input::<u8>(0));
        workers.for_each_piece(operands.output(0), length, length / 2, &|first, piece| {
            for (index, values) in (first..).zip(piece.chunks_mut(length)) {
                scale.grid(&reader, index).dequantise(&input[index * length..], values);
            }
        });
    }))
}

pub(super) fn quantise_dynamically(call: Call) -> Result<Kernel, String> {
    call.require_list(0, Float32, &[call.output().elements()])?;
    require(call.node.outputs.iter().flatten().count() == 3, "it must have all its outputs")?;
    Ok(Kernel::new(|operands, workers| {
        let input = operands.input::<f32>(0);
        let grid = Grid::covering(input);
        workers.for_each_piece(operands.output(0), BLOCK, BLOCK, &|first, bytes| {
            grid.quantise(&input[first * BLOCK..], bytes);
        });
        operands.output(1)[0] = grid.scale;
        operands.output(2)[0] = grid.zero as u8;
    }))
}

pub(super) fn combine(call: Call) -> Result<Kernel, String> {
    let (left, right, output) = (call.input(0)?, call.input(1)?, call.output());
    let (first, second) =
        (Scale::new(call, FIRST_GRID, left, 1)?, Scale::new(call, SECOND_GRID, right, 1)?);
    let (result, is_product) =
        (Scale::new(call, OUTPUT_GRID, output, 1)?, call.node.op_type == "QLinearMul");
    let strides = [left, right].map(|ty| broadcast_strides(&ty.shape, output.shape.len()));
    let walk = Walk::new(&output.shape, strides);
    Ok(Kernel::new(move |operands, workers| {
        let inputs = [(first, 0), (second, 1)]
            .map(|(it, at)| (it.grid(operands, 0), operands.input::<u8>(at)));
        let grid = result.grid(operands, 0);
        workers.for_each_piece(operands.output(0), BLOCK, BLOCK, &|piece, mut rest| {
            let mut at = piece * BLOCK;
            while !rest.is_empty() {
                let (starts, column) = (walk.start(at / walk.length), at % walk.length);
                let count = rest.len().min(walk.length - column);
                let row = |side: usize| {
                    let bytes = &inputs[side].1[starts[side] as usize..];
                    (
                        inputs[side].0,
                        if walk.steps[side] == 0 { &bytes[..1] } else { &bytes[column..][..count] },
                    )
                };
                let (output, tail) = rest.split_at_mut(count);
                grid.combine([row(0), row(1)], is_product, output);
                (rest, at) = (tail, at + count);
            }
        });
    }))
}

pub(super) fn product(call: Call) -> Result<Kernel, String> {
    require(call.is_constant(1), "its weights must be constant")?;
    let (input, weights, output) = (call.input(0)?, call.input(1)?, call.output());
    let is_convolution = call.node.op_type == "ConvInteger";
    let is_by_column = is_convolution || call.int(TRANSPOSED, 0)? != 0;
    let rows = || Window::pointwise(product_of(&input.shape[..input.shape.len() - 1]));
    let (window, channels, filters) = match weights.shape[..] {
        [filters, channels, ref kernel @ ..] if is_convolution => {
            (window(call, kernel)?, channels, filters)
        }
        [columns, channels] if is_by_column => (rows(), channels, columns),
        [channels, columns] => (rows(), channels, columns),
        _ => return Err("its weights must be one matrix".into()),
    };
    let (groups, taps) = (call.int("group", 1)? as usize, window.taps());
    require((1..=MAX_DEPTH).contains(&(taps * channels)), "its sums are too long, or empty")?;
    let product = IntegerProduct { window, groups, channels, columns: filters / groups };
    let (first, second) =
        (Scale::new(call, FIRST_GRID, input, 1)?, Scale::new(call, SECOND_GRID, weights, filters)?);
    let result = match output.element {
        Float32 | Int32 => None,
        _ => Some(Scale::new(call, OUTPUT_GRID, output, 1)?),
    };
    let is_float = output.element == Float32;
    let has_shifts = is_float && call.input(BIAS).is_ok_and(|ty| ty.element == Float32);
    call.require_list(BIAS, if has_shifts { Float32 } else { Int32 }, &[filters])?;
    let Activation::Clamp(least, most) = epilogue(call)? else {
        return Err("it can only clamp".into());
    };

    let (is_signed, panels) = (second.is_signed, !product.is_depthwise());
    let (columns, stored) = if panels {
        (product.columns, Stored::Quads { is_signed })
    } else {
        (filters, Stored::Plain(1))
    };
    let packing = Packing { columns, channels, taps, is_by_column, panels, stored };
    let kernel = Kernel::new(move |operands, workers| {
        let bias = operands.optional::<i32>(BIAS).unwrap_or_default();
        let (bias, shifts) = if has_shifts { (&[][..], cast_slice(bias)) } else { (bias, &[][..]) };
        let terms = Terms {
            input: operands.input(0),
            grid: first.grid(operands, 0),
            weights: operands.input(1),
            is_signed,
            scales: operands.optional(SECOND_GRID).unwrap_or(&[1.0]),
            zeros: operands.optional(SECOND_GRID + 1).unwrap_or_default(),
            bias,
            finish: match result {
                Some(result) => Finish::Bytes([least, most], result.grid(operands, 0)),
                None if is_float => Finish::Floats(shifts),
                None => Finish::Sums,
            },
        };
        product.run(&terms, operands.output(0), workers);
    });
    Ok(Kernel { packed: Some((1, packing)), ..kernel })
}
