//! Operators that sum along axes.

use lowwater_kernels::reduce::Reduction;
use lowwater_kernels::rows;

use super::product_of;
use crate::backend::Kernel;
use crate::native::call::{Call, require};

pub(super) fn softmax(call: Call) -> Result<Kernel, String> {
    call.require_floats()?;
    let (shape, is_logarithm) = (call.shape(0)?, call.node.op_type == "LogSoftmax");
    // Older operator sets take all the axes from `axis` on as one.
    let (length, stride) = if call.node.opset < 13 {
        (product_of(&shape[call.axis(1)?..]), 1)
    } else {
        (shape[call.axis(-1)?], product_of(&shape[call.axis(-1)? + 1..]))
    };
    if stride == 1 {
        let kernel = Kernel::new(move |operands, workers| {
            workers.for_each_piece(operands.output_from(0), length, 4 * length, &|_, piece| {
                piece.chunks_exact_mut(length).for_each(|row| rows::softmax(row, is_logarithm));
            });
        });
        return Ok(kernel.in_place(&[0]));
    }
    let kernel = Kernel::new(move |operands, _| {
        operands.output_from::<f32>(0);
        let (output, workspace) = operands.output_and_workspace::<f32, f32>(0);
        let row = &mut workspace[..length];
        for block in output.chunks_exact_mut(length * stride) {
            for lane in 0..stride {
                row.iter_mut().zip(block[lane..].iter().step_by(stride)).for_each(|(r, x)| *r = *x);
                rows::softmax(row, is_logarithm);
                block[lane..].iter_mut().step_by(stride).zip(&*row).for_each(|(x, r)| *x = *r);
            }
        }
    });
    Ok(Kernel { workspace_bytes: length * size_of::<f32>(), ..kernel.in_place(&[0]) })
}

pub(super) fn layer_normalization(call: Call) -> Result<Kernel, String> {
    call.require_floats()?;
    require(call.int("stash_type", 1)? == 1, "only a stash_type of float32 is supported")?;
    let (row, epsilon) = (&call.shape(0)?[call.axis(-1)?..], call.float("epsilon", 1e-5)?);
    let length = product_of(row);
    require(length > 0, "an empty row has no mean")?;
    for position in [1, 2].into_iter().filter(|&position| position == 1 || call.has(position)) {
        let shape = call.shape(position)?;
        let is_row = product_of(shape) == length && (row.ends_with(shape) || shape.ends_with(row));
        require(is_row, "its scale and bias must have the normalised shape")?;
    }
    let wanted = [1, 2].map(|position| call.node.output(position).is_some());
    let kernel = Kernel::new(move |operands, workers| {
        let (scale, shift) = (operands.input(1), operands.optional(2));
        let normalize = |row: &mut [f32]| rows::normalize(row, epsilon, scale, shift);
        let output = operands.output_from(0);
        if wanted == [false; 2] {
            return workers.for_each_piece(output, length, 2 * length, &|_, piece| {
                for row in piece.chunks_exact_mut(length) {
                    normalize(row);
                }
            });
        }
        for row in 0..output.len() / length {
            let statistics = normalize(&mut operands.output(0)[row * length..][..length]);
            for index in (0..2).filter(|&index| wanted[index]) {
                operands.output(index + 1)[row] = statistics[index];
            }
        }
    });
    Ok(kernel.in_place(&[0]))
}

pub(super) fn reduction(call: Call) -> Result<Kernel, String> {
    call.require_floats()?;
    let is_mean = call.node.op_type == "ReduceMean";
    if call.input(0)?.elements() == 0 {
        require(!is_mean || call.output().elements() == 0, "an empty tensor has no mean")?;
        return Ok(Kernel::new(|operands, _| operands.output(0).fill(0.0f32)));
    }
    let reduction = Reduction::new(call.shape(0)?, &call.reduced_axes()?);
    Ok(Kernel::new(move |operands, _| {
        reduction.run(operands.input(0), operands.output(0), is_mean);
    }))
}

pub(super) fn root_normalization(call: Call) -> Result<Kernel, String> {
    call.require_floats()?;
    require(call.int("stash_type", 1)? == 1, "only a stash_type of float32 is supported")?;
    let (row, epsilon) = (&call.shape(0)?[call.axis(-1)?..], call.float("epsilon", 1e-5)?);
    require(call.shape(1)? == row, "its scale must have the normalised shape")?;
    let length = product_of(row);
    let kernel = Kernel::new(move |operands, workers| {
        let scale = operands.input(1);
        workers.for_each_piece(operands.output_from(0), length, length, &|_, piece| {
            for row in piece.chunks_exact_mut(length) {
                rows::normalize_by_root(row, epsilon, scale);
            }
        });
    });
    Ok(kernel.in_place(&[0]))
}

/// An instance normalisation has a group for each channel.
pub(super) fn group_normalization(call: Call) -> Result<Kernel, String> {
    call.require_floats()?;
    require(call.int("stash_type", 1)? == 1, "only a stash_type of float32 is supported")?;
    let [_, channels, rest @ ..] = call.shape(0)? else { return Err("it needs channels".into()) };
    let groups = usize::try_from(call.int("num_groups", *channels as i64)?).unwrap_or(0);
    require(groups > 0 && channels % groups == 0, "its groups must divide its channels")?;
    // At first there was a scale for each group, and not for each channel.
    let is_by_group = call.node.op_type == "GroupNormalization" && call.node.opset < 21;
    let count = if is_by_group { groups } else { *channels };
    require(
        [call.shape(1)?, call.shape(2)?] == [[count]; 2],
        "its scale or its bias has the wrong shape",
    )?;
    let (length, parts) = (channels / groups * product_of(rest), count / groups);
    let epsilon = call.float("epsilon", 1e-5)?;
    let kernel = Kernel::new(move |operands, workers| {
        let (scale, shift) = (operands.input::<f32>(1), operands.input::<f32>(2));
        workers.for_each_piece(operands.output_from(0), length, 2 * length, &|first, piece| {
            for (index, row) in (first..).zip(piece.chunks_exact_mut(length)) {
                let own = index % groups * parts..(index % groups + 1) * parts;
                rows::normalize(row, epsilon, &scale[own.clone()], Some(&shift[own]));
            }
        });
    });
    Ok(kernel.in_place(&[0]))
}
