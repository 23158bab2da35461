//! Gathers and scatters whose indices name single elements, or several axes at once.

use bytemuck::{cast_slice, cast_slice_mut};
use lowwater_kernels::{Walk, dense_strides};
use lowwater_onnx::ElementType::{Float32, Int32, Int64};

use super::product_of;
use crate::backend::Kernel;
use crate::memory::Operands;
use crate::native::call::{Call, require};

/// The indices of an operator, which are its input 1.
#[derive(Clone, Copy)]
struct Indices {
    is_wide: bool,
}

impl Indices {
    fn new(call: Call) -> Result<Self, String> {
        let element = call.input(1)?.element;
        require(matches!(element, Int32 | Int64), "its indices must be of int32 or int64")?;
        Ok(Self { is_wide: element == Int64 })
    }

    /// Index number `at`, as a position along an axis of `size`.
    #[inline]
    fn get(self, bytes: &[u8], at: usize, size: usize) -> Result<usize, String> {
        let index = if self.is_wide {
            cast_slice(bytes)[at]
        } else {
            i64::from(cast_slice::<u8, i32>(bytes)[at])
        };
        let place = usize::try_from(if index < 0 { index + size as i64 } else { index }).ok();
        place
            .filter(|&at| at < size)
            .ok_or_else(|| format!("index {index} is outside an axis of size {size}"))
    }
}

/// Moves `count` runs of `length` elements, each of which `locate` finds in input 0. A scatter has
/// the runs as input 2.
fn transfer(
    call: Call,
    [count, length]: [usize; 2],
    locate: impl Fn(&[u8], usize) -> Result<usize, String> + Send + Sync + 'static,
) -> Result<Kernel, String> {
    let (width, bytes) = (call.width()?, call.width()? * length);
    if call.node.op_type.starts_with("Gather") {
        return Ok(Kernel::fallible(move |operands, _| {
            let (input, indices) = (operands.input::<u8>(0), operands.input(1));
            for (run, target) in operands.output(0).chunks_exact_mut(bytes).enumerate() {
                target.copy_from_slice(&input[locate(indices, run)? * width..][..bytes]);
            }
            Ok(())
        }));
    }
    call.require_list(2, call.output().element, &[count * length])?;
    let combine: Option<fn(f32, f32) -> f32> = match call.node.text("reduction")?.unwrap_or("none")
    {
        "none" => None,
        _ if call.output().element != Float32 => return Err("only float32 is reduced".into()),
        "add" => Some(|a, b| a + b),
        "mul" => Some(|a, b| a * b),
        "max" => Some(f32::max),
        "min" => Some(f32::min),
        other => return Err(format!("the reduction {other:?} is not known")),
    };
    let scatter = move |operands: &mut Operands, _: &_| {
        let (indices, updates) = (operands.input(1), operands.input::<u8>(2));
        let output = operands.output_from::<u8>(0);
        for (run, update) in updates.chunks_exact(bytes.max(1)).enumerate() {
            let target = &mut output[locate(indices, run)? * width..][..bytes];
            match combine {
                None => target.copy_from_slice(update),
                Some(combine) => {
                    let pairs = cast_slice_mut(target).iter_mut().zip(cast_slice(update));
                    pairs.for_each(|(old, &new)| *old = combine(*old, new));
                }
            }
        }
        Ok(())
    };
    Ok(Kernel::fallible(scatter).in_place(&[0]))
}

pub(super) fn by_element(call: Call) -> Result<Kernel, String> {
    let (data, shape, axis) = (call.shape(0)?, call.shape(1)?, call.axis(0)?);
    let fits = |other: usize| other == axis || shape[other] <= data[other];
    require(
        shape.len() == data.len() && (0..data.len()).all(fits),
        "its indices do not suit its data",
    )?;
    let (indices, size, mut strides) = (Indices::new(call)?, data[axis], dense_strides(data));
    let stride = std::mem::take(&mut strides[axis]) as usize;
    let walk = Walk::new(shape, [strides]);
    if call.node.op_type == "GatherElements" && call.width()? == 4 {
        return Ok(Kernel::fallible(move |operands, _| {
            let (input, bytes) = (operands.input::<u32>(0), operands.input(1));
            for (row, targets) in operands.output(0).chunks_exact_mut(walk.length).enumerate() {
                let (start, step) = (walk.start(row)[0] as usize, walk.steps[0] as usize);
                for (at, target) in targets.iter_mut().enumerate() {
                    let index = indices.get(bytes, row * walk.length + at, size)?;
                    *target = input[start + at * step + index * stride];
                }
            }
            Ok(())
        }));
    }
    transfer(call, [product_of(shape), 1], move |bytes, at| {
        let start =
            walk.start(at / walk.length)[0] as usize + at % walk.length * walk.steps[0] as usize;
        Ok(start + indices.get(bytes, at, size)? * stride)
    })
}

pub(super) fn by_coordinates(call: Call) -> Result<Kernel, String> {
    let (data, indices) = (call.shape(0)?, Indices::new(call)?);
    let (&rank, leading) = call.shape(1)?.split_last().ok_or("its indices must have an axis")?;
    let shared = usize::try_from(call.int("batch_dims", 0)?).unwrap_or(usize::MAX);
    let fits = shared <= leading.len()
        && shared + rank <= data.len()
        && data[..shared] == leading[..shared];
    require(fits, "its indices do not suit its data")?;
    let (sizes, length) = (data[shared..][..rank].to_vec(), product_of(&data[shared + rank..]));
    let each = product_of(&leading[shared..]);
    transfer(call, [product_of(leading), length], move |bytes, run| {
        let add = |flat: usize, (at, &size): (usize, &usize)| {
            Ok::<_, String>(flat * size + indices.get(bytes, run * rank + at, size)?)
        };
        Ok(sizes.iter().enumerate().try_fold(run / each, add)? * length)
    })
}
