//! `NonZero`, which counts before it allocates. ONNX Runtime's first gathers its result where no
//! budget sees it.

use bytemuck::{cast_slice, cast_slice_mut};
use lowwater_kernels::dense_strides;
use lowwater_onnx::ElementType::{Bool, Float32, Int8, Int32, Int64, Uint8};
use lowwater_onnx::{Model, Node, TensorType};

use crate::Buffer;
use crate::allowance::Allowance;

pub(crate) fn accepts(model: &Model, node: &Node) -> bool {
    let ("NonZero", &[Some(input)], [Some(_)]) =
        (node.standard_type(), &node.inputs[..], &node.outputs[..])
    else {
        return false;
    };
    let ty = &model.values[input].ty;
    let is_known = matches!(ty.element, Bool | Float32 | Int8 | Int32 | Int64 | Uint8);
    is_known && !ty.shape.is_empty() && node.attributes.is_empty()
}

pub(crate) fn run(
    ty: &TensorType,
    bytes: &[u8],
    allowance: &Allowance,
) -> Result<(TensorType, Buffer), String> {
    match ty.element {
        _ if bytes.is_empty() => places::<u8>(ty, &[], allowance),
        Float32 => places::<f32>(ty, cast_slice(bytes), allowance),
        Int32 => places::<i32>(ty, cast_slice(bytes), allowance),
        Int64 => places::<i64>(ty, cast_slice(bytes), allowance),
        _ => places(ty, bytes, allowance),
    }
}

fn places<T: Default + PartialEq>(
    ty: &TensorType,
    elements: &[T],
    allowance: &Allowance,
) -> Result<(TensorType, Buffer), String> {
    let found = || (0..elements.len()).filter(|&at| elements[at] != T::default());
    let count = found().count();
    let result = TensorType { element: Int64, shape: vec![ty.shape.len(), count] };
    if !allowance.take(result.bytes()) {
        return Err("there is no room for its output".into());
    }
    let buffer = Buffer::zeroed(result.bytes(), allowance.is_limited());
    let mut buffer = buffer.map_err(|error| error.to_string())?;
    let rows = cast_slice_mut::<u8, i64>(&mut buffer).chunks_exact_mut(count.max(1));
    for ((row, stride), size) in rows.zip(dense_strides(&ty.shape)).zip(&ty.shape) {
        row.iter_mut()
            .zip(found())
            .for_each(|(place, at)| *place = (at / stride as usize % size) as i64);
    }
    Ok((result, buffer))
}
