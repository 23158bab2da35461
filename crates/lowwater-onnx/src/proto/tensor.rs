//! `TensorProto` and `SparseTensorProto`: finds a tensor's bytes, and checks their count.

use std::path::{Component, Path};

use super::Span;
use super::wire::Field;
use crate::types::STRING;
use crate::{Data, ElementType, OnnxError, Tensor, TensorType};

/// The fields that may hold a tensor's elements.
#[derive(Default)]
struct Stored<'a> {
    little_endian: Vec<Span<'a>>,
    varints: Vec<Field<'a>>,
    external: Vec<(&'a str, &'a str)>,
    is_external: bool,
}

pub(super) fn dense(mut span: Span<'_>) -> Result<(&str, Tensor), OnnxError> {
    let (mut name, mut code, mut shape, mut stored) = ("", 0, Vec::new(), Stored::default());
    while let Some(field) = span.next_field()? {
        match field.number {
            1 => field.each_int(|size| shape.push(size.into()))?,
            2 => code = field.int()?,
            4 | 10 => stored.little_endian.push(field.fixed()?),
            5 | 7 | 11 => stored.varints.push(field),
            8 => name = field.text()?,
            9 => stored.little_endian = vec![field.span()?],
            13 => stored.external.push(entry(field.span()?)?),
            14 => stored.is_external = field.int()? == 1,
            _ => {}
        }
    }
    let place = || format!("tensor {name:?}");
    let invalid = |cause| OnnxError::invalid(place(), cause);
    let refuse = if code == STRING { OnnxError::shapeless } else { OnnxError::unsupported };
    let element = ElementType::from_code(code).map_err(|cause| refuse(place(), cause))?;
    let ty = TensorType::checked(element, &shape).map_err(invalid)?;
    let data = match stored.little_endian.as_slice() {
        _ if stored.is_external => external(&span, &stored.external, &ty).map_err(invalid)?,
        [] => from_varints(stored.varints, element)?,
        [whole] => whole.data(),
        pieces => Data::Memory(pieces.iter().flat_map(Span::bytes).copied().collect()),
    };
    if data.byte_count() != ty.bytes() {
        let (held, needed) = (data.byte_count(), ty.bytes());
        return Err(invalid(format!("holds {held} bytes, but {ty} takes {needed}")));
    }
    Ok((name, Tensor { ty, data }))
}

pub(super) fn entry(mut span: Span<'_>) -> Result<(&str, &str), OnnxError> {
    let (mut key, mut value) = ("", "");
    while let Some(field) = span.next_field()? {
        match field.number {
            1 => key = field.text()?,
            2 => value = field.text()?,
            _ => {}
        }
    }
    Ok((key, value))
}

fn from_varints(fields: Vec<Field>, element: ElementType) -> Result<Data, OnnxError> {
    let width = element.bits().div_ceil(8).min(8);
    if let [field] = &fields[..]
        && let Ok(span) = field.clone().span()
        && let encoded @ Data::Embedded { .. } = span.data()
    {
        let mut len = 0;
        field.clone().each_int(|_| len += width)?;
        return Ok(Data::Varints { encoded: encoded.into(), width, len });
    }
    let mut bytes = Vec::new();
    for field in fields {
        field.each_int(|int| bytes.extend(&int.to_le_bytes()[..width]))?;
    }
    Ok(Data::Memory(bytes.into()))
}

fn external(span: &Span, entries: &[(&str, &str)], ty: &TensorType) -> Result<Data, String> {
    let find = |key| entries.iter().rfind(|entry| entry.0 == key).map(|entry| entry.1);
    let number = |key, default| match find(key) {
        Some(text) => text.parse().map_err(|_| format!("its external {key} is {text:?}")),
        None => Ok(default),
    };
    let text = find("location").filter(|text| !text.is_empty());
    let text = text.ok_or("its data is external, but has no location")?;
    // Backslashes and drives count everywhere, so that a model is refused on all systems or none.
    let portable = text.replace('\\', "/");
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(&portable).components().all(descends) || text.get(1..2) == Some(":") {
        return Err(format!("its external data {text:?} is outside the model's folder"));
    }
    let folder = span.source.folder.clone().ok_or_else(|| {
        format!("its data is in {text:?}, but a model given as bytes has no folder; give its path")
    })?;
    Ok(Data::External {
        folder,
        location: text.into(),
        offset: number("offset", 0)? as u64,
        len: number("length", ty.bytes())?,
    })
}

pub(super) fn sparse(mut span: Span<'_>) -> Result<(&str, Tensor), OnnxError> {
    let (mut values, mut indices, mut shape) = (None, None, Vec::new());
    while let Some(field) = span.next_field()? {
        match field.number {
            1 => values = Some(dense(field.span()?)?),
            2 => indices = Some(dense(field.span()?)?.1),
            3 => field.each_int(|size| shape.push(size.into()))?,
            _ => {}
        }
    }
    let Some(((name, values), indices)) = values.zip(indices) else {
        return Err(span.corrupt("a sparse tensor ends without its values or its indices"));
    };
    let place = format!("sparse tensor {name:?}");
    let is_external = |tensor: &Tensor| matches!(tensor.data, Data::External { .. });
    if is_external(&values) || is_external(&indices) || values.ty.element.bits() < 8 {
        return Err(OnnxError::unsupported(place, "external or packed elements are not handled"));
    }
    let invalid = |cause| OnnxError::invalid(&place, cause);
    let ty = TensorType::checked(values.ty.element, &shape).map_err(invalid)?;
    let starts = element_starts(&ty, values.ty.elements(), &indices.ty, &indices.data.read()?)
        .ok_or_else(|| invalid(format!("its indices do not match its values and {ty}")))?;
    let values = values.data.read()?.into();
    let data = Data::Sparse { len: ty.bytes(), starts: starts.into(), values };
    Ok((name, Tensor { ty, data }))
}

/// Indices are either flat or one row of coordinates for each element.
fn element_starts(
    ty: &TensorType,
    count: usize,
    index_type: &TensorType,
    indices: &[u8],
) -> Option<Vec<usize>> {
    let limits = match (index_type.element, index_type.shape.as_slice()) {
        (ElementType::Int64, &[rows]) if rows == count => vec![ty.elements()],
        (ElementType::Int64, &[rows, rank @ (1..)]) if (rows, rank) == (count, ty.shape.len()) => {
            ty.shape.clone()
        }
        _ => return None,
    };
    let start = |row: &[[u8; 8]]| {
        let flat = row.iter().zip(&limits).try_fold(0, |flat, (&index, &limit)| {
            let index = usize::try_from(i64::from_le_bytes(index)).ok().filter(|&i| i < limit)?;
            Some(flat * limit + index)
        });
        Some(flat? * ty.element.bits() / 8)
    };
    indices.as_chunks().0.chunks(limits.len()).map(start).collect()
}
