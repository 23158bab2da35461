//! Operators that copy elements in a regular pattern.

use lowwater_kernels::{Walk, broadcast_strides, dense_strides, gather};
use lowwater_onnx::ValueId;

use super::product_of;
use crate::backend::Kernel;
use crate::native::call::{Call, require};

/// What a concatenation fills at once, while that is in the first-level cache.
const BLOCK_BYTES: usize = 16 << 10;

pub(super) fn copy() -> Kernel {
    Kernel::new(|operands, _| {
        operands.output_from::<u8>(0);
    })
}

/// Fills the output, seen as `shape`, by stepping through the input from element `first`.
fn strided(
    call: Call,
    shape: &[usize],
    first: usize,
    strides: Vec<isize>,
) -> Result<Kernel, String> {
    let (walk, width) = (Walk::new(shape, [strides]), call.width()?);
    // Only such a run may have been planned inside the input.
    if walk.is_flat() && (walk.steps == [1] || walk.length == 1) {
        let bytes = walk.length * width;
        return Ok(Kernel::new(move |operands, _| {
            operands.copy((0, first * width), (0, 0), bytes)
        }));
    }
    Ok(Kernel::new(move |operands, workers| {
        gather(&walk, first, width, operands.input(0), operands.output(0), workers);
    }))
}

pub(super) fn transpose(call: Call) -> Result<Kernel, String> {
    let mut strides = dense_strides(call.shape(0)?);
    match call.node.ints("perm")?.filter(|order| !order.is_empty()) {
        Some(order) => {
            let permuted = order.iter().map(|&axis| Ok(strides[call.index(axis)?]));
            strides = permuted.collect::<Result<_, String>>()?;
        }
        None => strides.reverse(),
    }
    strided(call, &call.output().shape, 0, strides)
}

pub(super) fn expand(call: Call) -> Result<Kernel, String> {
    let shape = &call.output().shape;
    strided(call, shape, 0, broadcast_strides(call.shape(0)?, shape.len()))
}

pub(super) fn tile(call: Call) -> Result<Kernel, String> {
    let (input, output) = (call.shape(0)?, &call.output().shape);
    let shape = input.iter().zip(output).flat_map(|(&size, all)| [all / size.max(1), size]);
    let strides = dense_strides(input).into_iter().flat_map(|stride| [0, stride]);
    strided(call, &Vec::from_iter(shape), 0, strides.collect())
}

pub(super) fn move_blocks(call: Call) -> Result<Kernel, String> {
    let &[images, depth, height, width] = call.shape(0)? else {
        return Err("it needs images".into());
    };
    let side = call.int("blocksize", 1)? as usize;
    let (deep, tall, wide) = (depth / side / side, height / side, width / side);
    let (shape, order) = match call.node.text("mode")? {
        _ if call.node.op_type == "SpaceToDepth" => {
            ([images, depth, tall, side, wide, side], [0, 3, 5, 1, 2, 4])
        }
        None | Some("DCR") => ([images, side, side, deep, height, width], [0, 3, 4, 1, 5, 2]),
        Some("CRD") => ([images, deep, side, side, height, width], [0, 1, 4, 2, 5, 3]),
        Some(other) => return Err(format!("the mode {other:?} is not known")),
    };
    let strides = dense_strides(&shape);
    strided(call, &order.map(|axis| shape[axis]), 0, order.map(|axis| strides[axis]).into())
}

pub(super) fn slice(call: Call) -> Result<Kernel, String> {
    let (input, output) = (call.shape(0)?, &call.output().shape);
    let starts = call.list("starts", 1)?.unwrap_or_default();
    // Inference has used the ends, if they are constant.
    call.list("ends", 2)?;
    let axes = call.list("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    let (mut strides, mut first) = (dense_strides(input), 0);
    for ((start, axis), step) in starts.into_iter().zip(axes).zip(steps) {
        let axis = call.index(axis)?;
        let size = input[axis] as i64;
        let start = if start < 0 { start + size } else { start }.min(size - 1).max(0);
        first += start as usize * strides[axis] as usize;
        strides[axis] *= if output[axis] > 1 { step as isize } else { 0 };
    }
    strided(call, output, first, strides)
}

/// How many times the parts take turns in the whole, and the bytes of each one's turn.
fn turns(call: Call, parts: &[Option<ValueId>]) -> Result<(usize, Vec<usize>), String> {
    let (axis, width) = (call.axis(0)?, call.width()?);
    require(parts.iter().all(Option::is_some), "an omitted part is not supported")?;
    let turn = |&id: &ValueId| product_of(&call.model.values[id].ty.shape[axis..]) * width;
    Ok((product_of(&call.shape(0)?[..axis]), parts.iter().flatten().map(turn).collect()))
}

pub(super) fn concat(call: Call) -> Result<Kernel, String> {
    let (rounds, sizes) = turns(call, &call.node.inputs)?;
    // Only then may the parts have been planned inside the whole.
    if rounds == 1 {
        return Ok(Kernel::new(move |operands, _| {
            let mut offset = 0;
            for (part, &bytes) in sizes.iter().enumerate() {
                operands.copy((part, 0), (0, offset), bytes);
                offset += bytes;
            }
        }));
    }
    let length: usize = sizes.iter().sum();
    let height = BLOCK_BYTES.div_ceil(length.max(1));
    Ok(Kernel::new(move |operands, workers| {
        let reader = operands.reader();
        workers.for_each_piece(operands.output::<u8>(0), length, length / 8, &|first, piece| {
            for (top, block) in (first..).step_by(height).zip(piece.chunks_mut(height * length)) {
                let mut offset = 0;
                for (part, &bytes) in sizes.iter().enumerate().filter(|part| *part.1 > 0) {
                    let sources = reader.input::<u8>(part)[top * bytes..].chunks_exact(bytes);
                    for (round, source) in block.chunks_exact_mut(length).zip(sources) {
                        round[offset..][..bytes].copy_from_slice(source);
                    }
                    offset += bytes;
                }
            }
        });
    }))
}

pub(super) fn split(call: Call) -> Result<Kernel, String> {
    let (rounds, sizes) = turns(call, &call.node.outputs)?;
    Ok(Kernel::new(move |operands, _| {
        let mut offset = 0;
        for round in 0..rounds {
            for (part, &bytes) in sizes.iter().enumerate() {
                operands.copy((0, offset), (part, round * bytes), bytes);
                offset += bytes;
            }
        }
    }))
}
