//! Operators that pick elements by position, or fill with one value.

use bytemuck::pod_read_unaligned;
use lowwater_kernels::elementwise::repeat;
use lowwater_kernels::{Packing, Walk, dense_strides};
use lowwater_onnx::{Data, ElementType};

use super::product_of;
use crate::backend::Kernel;
use crate::native::call::{Call, require};

/// A table of this size that nothing else reads stays in the file, if its rows are worth a system
/// call each. A run needs few of them.
const LEAST_UNREAD_BYTES: usize = 8 << 20;
const LEAST_ROW_BYTES: usize = 256;

/// A table that a product shares, as tied embeddings do, is read in that one's `order`.
pub(super) fn gather(call: Call, order: Option<Option<Packing>>) -> Result<Kernel, String> {
    let (shape, axis) = (call.shape(0)?, call.axis(0)?);
    let (size, bytes) = (shape[axis], product_of(&shape[axis + 1..]) * call.width()?);
    let (width, read): (_, fn(&[u8]) -> i64) = match call.input(1)?.element {
        ElementType::Int64 => (8, |bytes| pod_read_unaligned(bytes)),
        ElementType::Int32 => (4, |bytes| pod_read_unaligned::<i32>(bytes).into()),
        other => return Err(format!("{other} is not supported as an index")),
    };
    let is_table = |packing: &Packing| axis == 0 && shape == [packing.columns, packing.channels];
    let packed = order.flatten().filter(is_table).filter(Packing::has_rows);
    let table = call.model.values[call.id(0)?].constant.clone().filter(|data| {
        let is_large = data.byte_count() >= LEAST_UNREAD_BYTES && bytes >= LEAST_ROW_BYTES;
        order.is_none() && axis == 0 && is_large && matches!(data, Data::Embedded { .. })
    });
    let unread = table.as_ref().map(|_| 0);
    let kernel = Kernel::fallible(move |operands, _| {
        let (input, indices) = (operands.optional(0).unwrap_or_default(), operands.input::<u8>(1));
        let short = operands.short(0);
        let blocks = operands.output::<u8>(0).chunks_exact_mut(indices.len() / width * bytes);
        for (outer, block) in blocks.enumerate() {
            for (target, index) in
                block.chunks_exact_mut(bytes).zip(indices.chunks(width).map(read))
            {
                let at = usize::try_from(if index < 0 { index + size as i64 } else { index }).ok();
                let outside = || format!("index {index} is outside an axis of size {size}");
                let at = at.filter(|&at| at < size).ok_or_else(outside)?;
                match (&table, packed) {
                    (Some(table), _) => {
                        table.read_at(at * bytes, target).map_err(|error| error.to_string())?
                    }
                    (_, Some(packing)) => packing.read_row(input, short, at, target),
                    _ => target.copy_from_slice(&input[(outer * size + at) * bytes..][..bytes]),
                }
            }
        }
        Ok(())
    });
    Ok(Kernel { packed: packed.map(|packing| (0, packing)), unread, ..kernel })
}

pub(super) fn pad(call: Call) -> Result<Kernel, String> {
    let (shape, width) = (call.shape(0)?, call.width()?);
    let pads = call.list("pads", 1)?.unwrap_or_default();
    require(pads.iter().all(|&pad| pad >= 0), "negative pads are not supported")?;
    let axes = call.list("axes", 3)?.unwrap_or_else(|| (0..shape.len() as i64).collect());
    let (strides, mut first) = (dense_strides(&call.output().shape), 0);
    for (axis, before) in axes.into_iter().zip(pads) {
        first += before as usize * strides[call.index(axis)?] as usize;
    }
    let default = match call.node.float("value")? {
        Some(value) => call.require_floats().map(|()| value.to_le_bytes().to_vec())?,
        None => vec![0; width],
    };
    let is_element = !call.has(2) || call.input(2)?.bytes() == width;
    require(is_element, "its value must be one element")?;
    let walk = Walk::new(shape, [strides]);
    Ok(Kernel::new(move |operands, _| {
        let (input, value) = (operands.input::<u8>(0), operands.optional(2).unwrap_or(&default));
        let (output, step) = (operands.output(0), walk.steps[0] as usize);
        repeat(value, output);
        let run = if step == 1 { walk.length * width } else { width };
        for (row, source) in input.chunks((walk.length * width).max(1)).enumerate() {
            let start = first + walk.start(row)[0] as usize;
            for (index, source) in source.chunks_exact(run).enumerate() {
                output[(start + index * step) * width..][..run].copy_from_slice(source);
            }
        }
    }))
}

pub(super) fn triangle(call: Call) -> Result<Kernel, String> {
    let &[.., height, length] = call.shape(0)? else { return Err("it needs matrices".into()) };
    let (width, is_upper) = (call.width()?, call.int("upper", 1)? != 0);
    let is_integer = |ty: &lowwater_onnx::TensorType| ty.element == ElementType::Int64;
    let is_offset = !call.has(1) || is_integer(call.input(1)?) && call.input(1)?.elements() == 1;
    require(is_offset, "its diagonal must be one int64")?;
    let kernel = Kernel::new(move |operands, _| {
        let diagonal = operands.optional::<i64>(1).map_or(0, |offset| offset[0]);
        let rows = operands.output_from::<u8>(0).chunks_exact_mut(length * width);
        for (index, row) in rows.enumerate() {
            let border = diagonal.saturating_add((index % height) as i64 + i64::from(!is_upper));
            let (left, right) = row.split_at_mut(border.clamp(0, length as i64) as usize * width);
            if is_upper { left } else { right }.fill(0);
        }
    });
    Ok(kernel.in_place(&[0]))
}

pub(super) fn constant_of_shape(call: Call) -> Result<Kernel, String> {
    require(call.is_constant(0), "input 0 must be a constant")?;
    let width = call.width()?;
    let value = call.node.tensor("value")?.map_or(Ok(vec![0; width]), |tensor| tensor.data.read());
    let value = value.map_err(|error| error.to_string())?;
    require(value.len() == width, "its value must be one element")?;
    Ok(Kernel::new(move |operands, _| repeat(&value, operands.output(0))))
}
