//! Points in a `.npy` file.

use std::io::Read;

use lowwater_cluster::{Error, Points};
use npyz::{DType, Endianness, Order, TypeChar};

use super::cells::ROUNDED;
use super::columns::Names;
use super::{Coordinates, PointFile, ReadOptions};

/// A multiple of every element's size.
const CHUNK_BYTES: u64 = 1 << 16;

/// Floats of up to 32 bits become `f32`, and all else `f64`.
pub fn read(mut file: impl Read, options: &ReadOptions) -> Result<PointFile, String> {
    let header = crate::npy::read_header(&mut file)?;
    let (count, width) = match *header.shape() {
        [count] => (count as usize, 1),
        [count, width] => (count as usize, width as usize),
        ref shape => return Err(format!("its shape is {shape:?}, but points are a matrix")),
    };
    if count == 0 || width == 0 {
        return Err("there are no points".into());
    }
    if count > Points::<f64>::MOST {
        return Err(Error::TooMany(count).to_string());
    }
    let unsupported = || format!("{} is not a type of real numbers", header.dtype().descr());
    let DType::Plain(code) = header.dtype() else { return Err(unsupported()) };
    let is_big_endian = code.endianness() == Endianness::Big;
    let is_by_column = header.order() == Order::Fortran;
    let data = Data { file, count, width, is_big_endian, is_by_column, wanted: &options.columns };
    use Coordinates::{Double, Single};
    match (code.type_char(), code.size_field()) {
        (TypeChar::Float, 2) => data.read(Single, |b| from_half(u16::from_le_bytes(b))),
        (TypeChar::Float, 4) => data.read(Single, f32::from_le_bytes),
        (TypeChar::Float, 8) => data.read(Double, f64::from_le_bytes),
        (TypeChar::Int, 1) => data.read(Double, |b| i8::from_le_bytes(b).into()),
        (TypeChar::Int, 2) => data.read(Double, |b| i16::from_le_bytes(b).into()),
        (TypeChar::Int, 4) => data.read(Double, |b| i32::from_le_bytes(b).into()),
        (TypeChar::Int, 8) => data.read_long(|b| i64::from_le_bytes(b).into()),
        (TypeChar::Uint | TypeChar::Bool, 1) => data.read(Double, |[byte]| byte.into()),
        (TypeChar::Uint, 2) => data.read(Double, |b| u16::from_le_bytes(b).into()),
        (TypeChar::Uint, 4) => data.read(Double, |b| u32::from_le_bytes(b).into()),
        (TypeChar::Uint, 8) => data.read_long(|b| u64::from_le_bytes(b).into()),
        _ => Err(unsupported()),
    }
}

/// What follows the header.
struct Data<'a, R> {
    file: R,
    count: usize,
    width: usize,
    is_big_endian: bool,
    is_by_column: bool,
    wanted: &'a [String],
}

impl<R: Read> Data<'_, R> {
    /// Only the chosen columns must be exact, so a rounded number is marked as NaN until then.
    fn read_long(self, decode: fn([u8; 8]) -> i128) -> Result<PointFile, String> {
        let exact =
            |whole: i128| if whole as f64 as i128 == whole { whole as f64 } else { f64::NAN };
        let file = self.read(Coordinates::Double, |bytes| exact(decode(bytes)))?;
        match (0..file.count()).find(|&row| file.row(row).any(f64::is_nan)) {
            Some(row) => Err(format!("row {row}, counting from 0, has a whole number {ROUNDED}")),
            None => Ok(file),
        }
    }

    fn read<T: Copy, const BYTES: usize>(
        mut self,
        wrap: fn(Vec<T>) -> Coordinates,
        decode: impl Fn([u8; BYTES]) -> T,
    ) -> Result<PointFile, String> {
        // Memory grows with the data, since a damaged header may claim any size.
        let (mut values, mut chunk, mut bytes) = (Vec::new(), Vec::new(), 0);
        let mut next = |chunk: &mut _| self.file.by_ref().take(CHUNK_BYTES).read_to_end(chunk);
        while next(&mut chunk).map_err(|error| error.to_string())? > 0 {
            let (elements, _) = chunk.as_chunks_mut::<BYTES>();
            if self.is_big_endian {
                elements.iter_mut().for_each(|element| element.reverse());
            }
            values.extend(elements.iter().map(|&element| decode(element)));
            bytes += chunk.len();
            chunk.clear();
        }
        let (count, width) = (self.count, self.width);
        if count.checked_mul(width) != Some(values.len()) || bytes % BYTES != 0 {
            return Err(format!("its {bytes} bytes of data do not make {count} rows of {width}"));
        }
        let names = Names { header: None, width };
        let chosen = match self.wanted {
            [] => (0..width).collect(),
            wanted => names.find_all(wanted)?,
        };
        if self.is_by_column || !self.wanted.is_empty() {
            let (down, across) = if self.is_by_column { (1, count) } else { (width, 1) };
            let places = |row| chosen.iter().map(move |column| row * down + column * across);
            values = (0..count).flat_map(places).map(|at| values[at]).collect();
        }
        let (columns, left_out) = names.divide(&chosen);
        let (coordinates, empty_rows) = (wrap(values), Vec::new());
        Ok(PointFile { coordinates, columns, left_out, ids: None, title_rows: 0, empty_rows })
    }
}

fn from_half(bits: u16) -> f32 {
    let magnitude = match bits & 0x7fff {
        0x7c00 => f32::INFINITY,
        0x7c01.. => f32::NAN,
        // The same bits in an `f32`, times the difference of the exponents' biases.
        rest => f32::from_bits(u32::from(rest) << 13) * f32::from_bits((127 + 112) << 23),
    };
    if bits & 0x8000 == 0 { magnitude } else { -magnitude }
}
