//! Tensors in NumPy's `.npy` files.

use std::io::{self, Read};
use std::path::Path;

use lowwater_onnx::{ElementType, TensorType};
use npyz::{DType, NpyHeader, Order, WriteOptions, WriterBuilder};

use crate::answer::BadInput;

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy itself reads no header above 10,000 bytes.
const MAX_HEADER_BYTES: u32 = 1 << 16;
/// A multiple of every element's size.
const CHUNK_BYTES: u64 = 1 << 16;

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

/// A file whose header has been read.
pub struct Array<R> {
    pub ty: TensorType,
    header: NpyHeader,
    data: R,
}

impl<R: Read> Array<R> {
    pub fn open(mut data: R) -> Result<Self, String> {
        let invalid =
            |cause: &dyn ToString| format!("not a valid .npy file: {}", cause.to_string());
        let mut start = [0; 12];
        data.read_exact(&mut start).map_err(|error| invalid(&error))?;
        // From version 2 the header's length has four bytes, and the library allocates that much.
        let [.., version, _, a, b, c, d] = start;
        if start.starts_with(MAGIC)
            && version > 1
            && u32::from_le_bytes([a, b, c, d]) > MAX_HEADER_BYTES
        {
            return Err(invalid(&"its header is too long"));
        }
        let header = NpyHeader::from_reader(start.chain(&mut data)).map_err(|it| invalid(&it))?;
        let code = header.dtype().descr().trim_matches('\'').replace('>', "<");
        let known = TYPES.iter().find(|known| known.1 == code);
        let &(element, _) =
            known.ok_or(format!("{code} is not a type of real numbers that can be read"))?;
        let shape = header.shape().iter().map(|&size| size as usize).collect();
        Ok(Self { ty: TensorType { element, shape }, header, data })
    }

    /// The elements in row-major order. `decode` gets each one's bytes, little-endian.
    pub fn elements<T: Copy, const BYTES: usize>(
        mut self,
        decode: impl Fn([u8; BYTES]) -> T,
    ) -> Result<Vec<T>, String> {
        let (shape, is_big_endian) = (&self.ty.shape, self.header.dtype().descr().contains('>'));
        // Memory grows with the data, since a damaged header may claim any size.
        let (mut values, mut chunk, mut bytes) = (Vec::new(), Vec::new(), 0);
        let mut next = |chunk: &mut _| self.data.by_ref().take(CHUNK_BYTES).read_to_end(chunk);
        while next(&mut chunk).map_err(|error| error.to_string())? > 0 {
            let (elements, _) = chunk.as_chunks_mut::<BYTES>();
            if is_big_endian {
                elements.iter_mut().for_each(|element| element.reverse());
            }
            values.extend(elements.iter().map(|&element| decode(element)));
            bytes += chunk.len();
            chunk.clear();
        }
        if shape.iter().try_fold(BYTES, |bytes, &size| bytes.checked_mul(size)) != Some(bytes) {
            let wanted = match shape[..] {
                [rows, width] => format!("{rows} rows of {width}"),
                _ => format!("a {}", self.ty),
            };
            return Err(format!("its {bytes} bytes of data do not make {wanted}"));
        }
        if self.header.order() == Order::Fortran {
            // The last axis changes fastest in the result, and slowest in the file.
            let place = |(rest, at), &size: &usize| (rest / size, at * size + rest % size);
            let element = |index| values[shape.iter().rev().fold((index, 0), place).1];
            values = (0..values.len()).map(element).collect();
        }
        Ok(values)
    }
}

/// A tensor's type and its bytes, which are row-major and little-endian.
pub fn read(path: &Path) -> Result<(TensorType, Vec<u8>), BadInput> {
    let file = std::fs::File::open(path).map_err(|error| BadInput::in_file(path, error))?;
    let array = Array::open(file).map_err(|cause| BadInput::in_file(path, cause))?;
    let ty = array.ty.clone();
    let bytes = match ty.element.bits() {
        8 => array.elements(|[byte]| byte),
        16 => array.elements::<_, 2>(|it| it).map(Vec::into_flattened),
        32 => array.elements::<_, 4>(|it| it).map(Vec::into_flattened),
        _ => array.elements::<_, 8>(|it| it).map(Vec::into_flattened),
    };
    Ok((ty, bytes.map_err(|cause| BadInput::in_file(path, cause))?))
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
