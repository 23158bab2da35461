//! Reads FlatBuffers tables and vectors, checking every offset.

use std::ops::Range;

use crate::TfliteError;

type Result<T> = std::result::Result<T, TfliteError>;

fn slice(file: &[u8], at: usize, len: usize) -> Result<&[u8]> {
    file.get(at..).and_then(|rest| rest.get(..len)).ok_or_else(|| {
        let (end, size) = (at.saturating_add(len), file.len());
        TfliteError::Corrupt(format!("needs bytes {at} to {end} of a file of {size} (truncated?)"))
    })
}

fn array<const N: usize>(file: &[u8], at: usize) -> Result<[u8; N]> {
    Ok(slice(file, at, N)?.try_into().expect("the slice has N bytes"))
}

/// Where the offset that is stored at `at` points.
fn follow(file: &[u8], at: usize) -> Result<usize> {
    Ok(at.saturating_add(u32::from_le_bytes(array(file, at)?) as usize))
}

#[derive(Clone, Copy)]
pub(crate) struct Table<'a> {
    file: &'a [u8],
    pub position: usize,
    vtable: usize,
    /// For each field, its distance from `position`, or 0 if it is absent.
    slots: &'a [[u8; 2]],
}

/// The elements of a vector, and where they start.
#[derive(Clone, Copy, Default)]
pub(crate) struct Vector<'a> {
    pub bytes: &'a [u8],
    pub position: usize,
}

impl<'a> Table<'a> {
    /// The table that the offset at `at` points to.
    pub fn behind(file: &'a [u8], at: usize) -> Result<Self> {
        let position = follow(file, at)?;
        let back = i32::from_le_bytes(array(file, position)?);
        let vtable = usize::try_from(position as i64 - i64::from(back)).map_err(|_| {
            TfliteError::Corrupt(format!("the table at byte {position} points before the file"))
        })?;
        let size = usize::from(u16::from_le_bytes(array(file, vtable)?));
        let slots = slice(file, vtable + 4, size.saturating_sub(4))?.as_chunks().0;
        Ok(Self { file, position, vtable, slots })
    }

    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    /// The bytes of its vtable, and of its own fields.
    pub fn extents(&self) -> Result<[Range<usize>; 2]> {
        let size = usize::from(u16::from_le_bytes(array(self.file, self.vtable + 2)?));
        let vtable = self.vtable..self.vtable + 4 + 2 * self.slots.len();
        Ok([vtable, self.position..self.position + size.max(4)])
    }

    /// Where a field is, if it is present.
    pub fn field(&self, slot: usize) -> Option<usize> {
        let distance = u16::from_le_bytes(*self.slots.get(slot)?);
        (distance != 0).then_some(self.position + usize::from(distance))
    }

    fn scalar<const N: usize>(&self, slot: usize) -> Result<Option<[u8; N]>> {
        self.field(slot).map(|at| array(self.file, at)).transpose()
    }

    pub fn byte(&self, slot: usize) -> Result<u8> {
        Ok(self.scalar(slot)?.map_or(0, u8::from_le_bytes))
    }

    pub fn int(&self, slot: usize, default: i32) -> Result<i32> {
        Ok(self.scalar(slot)?.map_or(default, i32::from_le_bytes))
    }

    pub fn long(&self, slot: usize) -> Result<u64> {
        Ok(self.scalar(slot)?.map_or(0, u64::from_le_bytes))
    }

    /// Where a field that is an offset points.
    pub fn target(&self, slot: usize) -> Result<Option<usize>> {
        let check = |at| {
            let target = follow(self.file, at)?;
            slice(self.file, target, 4).map(|_| target)
        };
        self.field(slot).map(check).transpose()
    }

    pub fn table(&self, slot: usize) -> Result<Option<Self>> {
        self.field(slot).map(|at| Self::behind(self.file, at)).transpose()
    }

    /// An absent vector is empty.
    pub fn vector(&self, slot: usize, width: usize) -> Result<Vector<'a>> {
        let Some(at) = self.target(slot)? else { return Ok(Vector::default()) };
        let count = u32::from_le_bytes(array(self.file, at)?) as usize;
        let bytes = slice(self.file, at + 4, count.saturating_mul(width))?;
        Ok(Vector { bytes, position: at + 4 })
    }

    pub fn bytes(&self, slot: usize) -> Result<&'a [u8]> {
        Ok(self.vector(slot, 1)?.bytes)
    }

    pub fn ints(&self, slot: usize) -> Result<impl ExactSizeIterator<Item = i32> + use<'a>> {
        Ok(ints(self.vector(slot, 4)?.bytes))
    }

    /// Applies `read` to each table of a vector. An error says which `noun` it is in.
    pub fn each<T>(
        &self,
        slot: usize,
        noun: &str,
        mut read: impl FnMut(Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let list = self.vector(slot, 4).map_err(|e| e.within(format_args!("the {noun} list")))?;
        let one = |index| {
            let table = Self::behind(self.file, list.position + 4 * index);
            table.and_then(&mut read).map_err(|e| e.within(format_args!("{noun} {index}")))
        };
        (0..list.bytes.len() / 4).map(one).collect()
    }
}

pub(crate) fn ints(bytes: &[u8]) -> impl ExactSizeIterator<Item = i32> {
    bytes.as_chunks().0.iter().map(|&int| i32::from_le_bytes(int))
}

/// An integer from a FlexBuffers map, which is how a custom operator holds its options.
pub(crate) fn flexible_int(map: &[u8], key: &str) -> Option<u64> {
    let unsigned = |at: usize, width: usize| {
        let bytes = map.get(at..)?.get(..width).filter(|_| (1..=8).contains(&width))?;
        Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    };
    let back = |at: usize, width| at.checked_sub(unsigned(at, width)?);
    let &[.., packed_type, root_width] = map else { return None };
    let root_width = usize::from(root_width);
    let values = back(map.len().checked_sub(2 + root_width)?, root_width)?;
    let width = 1 << (packed_type & 3);
    let header = values.checked_sub(3 * width)?;
    let (keys, key_width) = (back(header, width)?, unsigned(header + width, width)?.min(9));
    let is_key = |&index: &usize| {
        let name = back(keys + index * key_width, key_width).map(|at| &map[at..]);
        name.and_then(|name| name.strip_prefix(key.as_bytes())?.first()) == Some(&0)
    };
    let index = (0..unsigned(header + 2 * width, width)?.min(256)).find(is_key)?;
    Some(unsigned(values + index * width, width)? as u64)
}
