//! Points in a `.npy` file.

use std::io::Read;

use lowwater_cluster::{Error, Points};
use lowwater_onnx::ElementType as Type;

use super::Coordinates::{Double, Single};
use super::cells::ROUNDED;
use super::columns::Names;
use super::{PointFile, ReadOptions};
use crate::npy::Array;

/// Floats of up to 32 bits become `f32`, and all else `f64`.
pub fn read(file: impl Read, options: &ReadOptions) -> Result<PointFile, String> {
    let array = Array::open(file)?;
    let (element, width) = match array.ty.shape[..] {
        [0] | [0, _] | [_, 0] => return Err("there are no points".into()),
        [count, ..] if count > Points::<f64>::MOST => return Err(Error::TooMany(count).to_string()),
        [_] => (array.ty.element, 1),
        [_, width] => (array.ty.element, width),
        ref shape => return Err(format!("its shape is {shape:?}, but points are a matrix")),
    };
    // Only the chosen columns must be exact, so a rounded number is marked as NaN until then.
    let exact = |whole: i128| if whole as f64 as i128 == whole { whole as f64 } else { f64::NAN };
    let all = match element {
        Type::Float16 => Single(array.elements(|b| half::f16::from_le_bytes(b).into())?),
        Type::Float32 => Single(array.elements(f32::from_le_bytes)?),
        Type::Float64 => Double(array.elements(f64::from_le_bytes)?),
        Type::Int8 => Double(array.elements(|b| i8::from_le_bytes(b).into())?),
        Type::Int16 => Double(array.elements(|b| i16::from_le_bytes(b).into())?),
        Type::Int32 => Double(array.elements(|b| i32::from_le_bytes(b).into())?),
        Type::Int64 => Double(array.elements(|b| exact(i64::from_le_bytes(b).into()))?),
        Type::Uint16 => Double(array.elements(|b| u16::from_le_bytes(b).into())?),
        Type::Uint32 => Double(array.elements(|b| u32::from_le_bytes(b).into())?),
        Type::Uint64 => Double(array.elements(|b| exact(u64::from_le_bytes(b).into()))?),
        _ => Double(array.elements(|[byte]| byte.into())?),
    };
    let names = Names { header: None, width };
    let chosen = names.find_all(&options.columns)?;
    let (coordinates, chosen) = match all {
        all if chosen.is_empty() => (all, (0..width).collect()),
        Single(values) => (Single(pick(&values, width, &chosen)), chosen),
        Double(values) => (Double(pick(&values, width, &chosen)), chosen),
    };
    if let (Type::Int64 | Type::Uint64, Double(values)) = (element, &coordinates)
        && let Some(at) = values.iter().position(|value| value.is_nan())
    {
        let row = at / chosen.len();
        return Err(format!("row {row}, counting from 0, has {ROUNDED}"));
    }
    let ((columns, left_out), empty_rows) = (names.divide(&chosen), Vec::new());
    Ok(PointFile { coordinates, columns, left_out, ids: None, title_rows: 0, empty_rows })
}

fn pick<T: Copy>(values: &[T], width: usize, chosen: &[usize]) -> Vec<T> {
    values.chunks(width).flat_map(|row| chosen.iter().map(|&column| row[column])).collect()
}
