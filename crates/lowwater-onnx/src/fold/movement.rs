//! Folds the operators that only copy elements.

use super::Number;
use crate::TensorType;
use crate::infer::{Call, indexing, layout};

/// Visits the coordinates of `shape` in row-major order.
pub(super) fn coordinates(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut rest: usize| {
        let mut at = vec![0; shape.len()];
        for (coordinate, size) in at.iter_mut().zip(shape).rev() {
            (*coordinate, rest) = (rest % size, rest / size);
        }
        at
    })
}

/// Fills `shape` from an input. `source` maps an output position and an input axis to a coordinate.
fn pick(
    call: &Call,
    position: usize,
    shape: &[usize],
    source: impl Fn(&[usize], usize) -> usize,
) -> Option<Vec<Number>> {
    let (numbers, sizes) = (call.numbers(position).ok()?, &call.input(position).ok()?.ty.shape);
    let flat = |at: &[usize]| (0..sizes.len()).fold(0, |sum, a| sum * sizes[a] + source(at, a));
    let mut at = vec![0; shape.len()];
    let next = |_| {
        let number = numbers.get(flat(&at)).copied();
        for (coordinate, &size) in at.iter_mut().zip(shape).rev() {
            *coordinate = if *coordinate + 1 == size { 0 } else { *coordinate + 1 };
            if *coordinate != 0 {
                break;
            }
        }
        number
    };
    (0..shape.iter().product()).map(next).collect()
}

/// Broadcasts an input to `shape`.
pub(super) fn stretch(call: &Call, position: usize, shape: &[usize]) -> Option<Vec<Number>> {
    let sizes = &call.input(position).ok()?.ty.shape;
    let added = shape.len().checked_sub(sizes.len())?;
    pick(call, position, shape, |at, axis| if sizes[axis] == 1 { 0 } else { at[added + axis] })
}

pub(super) fn tile(call: &Call, shape: &[usize]) -> Option<Vec<Number>> {
    call.numbers(1).ok()?;
    let sizes = &call.input(0).ok()?.ty.shape;
    pick(call, 0, shape, |at, axis| at[axis] % sizes[axis])
}

pub(super) fn transpose(call: &Call, shape: &[usize]) -> Option<Vec<Number>> {
    let mut output_axis = vec![0; shape.len()];
    for (output, input) in layout::permutation(call).ok()?.into_iter().enumerate() {
        output_axis[input] = output;
    }
    pick(call, 0, shape, |at, axis| at[output_axis[axis]])
}

pub(super) fn slice(call: &Call, shape: &[usize]) -> Option<Vec<Number>> {
    let strides = indexing::slice(call).ok()?;
    pick(call, 0, shape, |at, a| (strides[a].start + at[a] as i128 * strides[a].step) as usize)
}

pub(super) fn gather(call: &Call) -> Option<Vec<Number>> {
    let mut shape = call.input(0).ok()?.ty.shape.clone();
    let axis = call.axis(0, shape.len()).ok()?;
    let position = |index| crate::infer::axis_index(index, shape[axis]).ok();
    let indices: Vec<_> = call.ints(1).ok()?.into_iter().map(position).collect::<Option<_>>()?;
    shape[axis] = indices.len();
    pick(call, 0, &shape, |at, other| if other == axis { indices[at[axis]] } else { at[other] })
}

pub(super) fn concat(call: &Call, shape: &[usize]) -> Option<Vec<Number>> {
    let parts = (0..call.node.inputs.len()).map(|position| call.numbers(position).ok());
    let parts: Vec<_> = parts.collect::<Option<_>>()?;
    let rows: usize = shape[..call.axis(0, shape.len()).ok()?].iter().product();
    let mut joined = Vec::new();
    for row in (0..rows).take_while(|_| !shape.contains(&0)) {
        for part in &parts {
            joined.extend(&part[row * part.len() / rows..][..part.len() / rows]);
        }
    }
    Some(joined)
}

pub(super) fn split(call: &Call, types: &[&TensorType]) -> Option<Vec<Vec<Number>>> {
    call.list_or_input("split", 1).ok()?;
    let axis = call.axis(0, types.first()?.shape.len()).ok()?;
    let mut start = 0;
    let part = |ty: &&TensorType| {
        let numbers = pick(call, 0, &ty.shape, |at, a| at[a] + if a == axis { start } else { 0 });
        start += ty.shape[axis];
        numbers
    };
    types.iter().map(part).collect()
}
