//! Bytes outside the arena: results that outlive a stage, and what ONNX Runtime asks for.

use std::io;
use std::ops::{Deref, DerefMut};

use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::MmapMut;

use crate::RuntimeError;

/// Under a budget, a block of this size goes back to the system as soon as it is freed. The heap
/// is faster, but keeps what it has had.
const LEAST_MAPPED_BYTES: usize = 64 << 10;

/// Bytes that are aligned for any element.
#[derive(Debug)]
pub struct Buffer {
    block: Block,
    len: usize,
}

#[derive(Debug)]
enum Block {
    Heap(Vec<u128>),
    Mapped(MmapMut),
}

impl Buffer {
    pub(crate) fn zeroed(len: usize, is_budgeted: bool) -> Result<Self, RuntimeError> {
        let block = if is_budgeted && len >= LEAST_MAPPED_BYTES {
            MmapMut::map_anon(len).map(Block::Mapped)
        } else {
            let words = bytemuck::try_zeroed_vec(len.div_ceil(size_of::<u128>()));
            words.map(Block::Heap).map_err(|()| io::ErrorKind::OutOfMemory.into())
        };
        let failure =
            |cause| RuntimeError::System { action: format!("reserve {len} bytes"), cause };
        Ok(Self { block: block.map_err(failure)?, len })
    }

    pub(crate) fn copy_of(bytes: &[u8], is_budgeted: bool) -> Result<Self, RuntimeError> {
        let mut buffer = Self::zeroed(bytes.len(), is_budgeted)?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.block {
            Block::Heap(words) => &cast_slice(words)[..self.len],
            Block::Mapped(map) => map,
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.block {
            Block::Heap(words) => &mut cast_slice_mut(words)[..self.len],
            Block::Mapped(map) => map,
        }
    }
}
