//! Tensors in NumPy's `.npy` files.

use std::io::{self, Read};
use std::path::Path;

use lowwater_onnx::{ElementType, TensorType};
use npyz::{DType, NpyHeader, Order, WriteOptions, WriterBuilder};

use crate::answer::BadInput;

pub const MAGIC: &[u8] = b"\x93NUMPY";

const TYPES: [(ElementType, &str); 12] = [
    (ElementType::Bool, "|b1"),
    (ElementType::Float16, "<f2"),
    (ElementType::Float32, "<f4"),
    (ElementType::Float64, "<f8"),
    (ElementType::Int8, "|i1"),
    (ElementType::Int16, "<i2"),
    (ElementType::Int32, "<i4"),
    (ElementType::Int64, "<i8"),
    (ElementType::Uint8, "|u1"),
    (ElementType::Uint16, "<u2"),
    (ElementType::Uint32, "<u4"),
    (ElementType::Uint64, "<u8"),
];

/// NumPy itself reads no header above 10,000 bytes.
const MAX_HEADER_BYTES: u32 = 1 << 16;

/// Leaves `file` at the start of the data.
pub fn read_header(mut file: impl Read) -> Result<NpyHeader, String> {
    let invalid = |cause: &dyn ToString| format!("not a valid .npy file: {}", cause.to_string());
    let mut start = [0; 12];
    file.read_exact(&mut start).map_err(|error| invalid(&error))?;
    // From version 2 the header's length has four bytes, and the library allocates that much.
    let [.., version, _, a, b, c, d] = start;
    if start.starts_with(MAGIC)
        && version > 1
        && u32::from_le_bytes([a, b, c, d]) > MAX_HEADER_BYTES
    {
        return Err(invalid(&"its header is too long"));
    }
    NpyHeader::from_reader(start.chain(file)).map_err(|error| invalid(&error))
}

/// A tensor's type and its bytes, which are row-major, little-endian and as many as that type needs.
pub fn read(path: &Path) -> Result<(TensorType, Vec<u8>), BadInput> {
    let refuse = |cause: String| BadInput::in_file(path, cause);
    let mut bytes = std::fs::read(path).map_err(|error| BadInput::in_file(path, error))?;
    let mut rest = &bytes[..];
    let header = read_header(&mut rest).map_err(refuse)?;
    let described = header.dtype().descr();
    let little_endian = described.trim_matches('\'').replace('>', "<");
    let known = TYPES.iter().find(|(_, code)| little_endian == *code);
    let &(element, _) =
        known.ok_or_else(|| refuse(format!("{described} is not a supported type")))?;
    let shape: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
    let needed = shape.iter().try_fold(element.bits() / 8, |bytes, &size| bytes.checked_mul(size));
    let ty = TensorType { element, shape };
    if needed != Some(rest.len()) {
        return Err(refuse(format!("its {} bytes of data do not make a {ty}", rest.len())));
    }
    bytes.drain(..bytes.len() - rest.len());
    let width = element.bits() / 8;
    if described.contains('>') {
        bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::Fortran {
        bytes = to_row_major(&bytes, &ty.shape, width);
    }
    Ok((ty, bytes))
}

fn to_row_major(bytes: &[u8], shape: &[usize], width: usize) -> Vec<u8> {
    // The last axis changes fastest in the result, and slowest in the file.
    let element = |index: usize| {
        let place = |(rest, at), &size: &usize| (rest / size, at * size + rest % size);
        let (_, at) = shape.iter().rev().fold((index, 0), place);
        &bytes[at * width..][..width]
    };
    (0..bytes.len() / width).flat_map(element).copied().collect()
}

/// What comes before a tensor's bytes in its file.
pub fn header(ty: &TensorType) -> io::Result<Vec<u8>> {
    let code = TYPES.iter().find(|(element, _)| *element == ty.element);
    let code = code.and_then(|(_, code)| code.parse().ok());
    let code = code.ok_or_else(|| io::Error::other(format!("NumPy has no {}", ty.element)))?;
    let shape: Vec<_> = ty.shape.iter().map(|&size| size as u64).collect();
    let options = WriteOptions::new_header_only().dtype(DType::Plain(code)).shape(&shape);
    options.writer(Vec::new()).write_header_only()
}
