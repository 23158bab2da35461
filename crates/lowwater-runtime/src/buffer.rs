//! Bytes outside the arena: results that outlive a stage, and what ONNX Runtime asks for.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, Weak};

use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::MmapMut;

use crate::RuntimeError;

/// Under a budget, a block of this size goes back to the system as soon as it is freed. The heap
/// is faster, but keeps what it has had.
const LEAST_MAPPED_BYTES: usize = 64 << 10;
/// Smaller outputs are quick to get from the heap.
const LEAST_RECYCLED_BYTES: usize = 16 << 10;

/// Bytes that are aligned for any element.
#[derive(Debug)]
pub struct Buffer {
    block: Block,
    len: usize,
    /// Where its block goes when it is dropped.
    bin: Weak<Bin>,
}

type Bin = Mutex<Vec<Vec<u128>>>;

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
        Ok(Self { block: block.map_err(failure)?, len, bin: Weak::new() })
    }

    pub(crate) fn copy_of(bytes: &[u8], is_budgeted: bool) -> Result<Self, RuntimeError> {
        let mut buffer = Self::zeroed(bytes.len(), is_budgeted)?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // It never waits, since a forked process may have inherited the lock.
        if let (Some(bin), Block::Heap(words)) = (self.bin.upgrade(), &mut self.block)
            && let Ok(mut blocks) = bin.try_lock()
        {
            blocks.push(std::mem::take(words));
        }
    }
}

/// Gives a run the blocks of earlier outputs that the caller has dropped. New pages cost several
/// times as much as copying into them, which is all that happens to a key/value cache.
#[derive(Default)]
pub(crate) struct Recycler {
    /// Of the run before the last, and of the last. The caller often holds that one's outputs.
    bins: [Arc<Bin>; 2],
    spare: Vec<Vec<u128>>,
}

impl Recycler {
    pub fn begin_run(&mut self) {
        for mut bin in self.bins.iter().filter_map(|bin| bin.try_lock().ok()) {
            self.spare.append(&mut bin);
        }
        self.bins = [self.bins[1].clone(), Arc::default()];
    }

    /// Bytes of any value. A new block has room to serve a longer output later.
    pub fn take(&mut self, len: usize) -> Result<Buffer, RuntimeError> {
        if len < LEAST_RECYCLED_BYTES {
            return Buffer::zeroed(len, false);
        }
        let suits = |words: &Vec<u128>| (len..=len + len / 4).contains(&size_of_val(&words[..]));
        let mut buffer = match self.spare.iter().position(suits) {
            Some(at) => {
                Buffer { block: Block::Heap(self.spare.swap_remove(at)), len, bin: Weak::new() }
            }
            None => Buffer::zeroed(len + len / 8, false)?,
        };
        (buffer.len, buffer.bin) = (len, Arc::downgrade(&self.bins[1]));
        Ok(buffer)
    }

    /// Frees what has not been taken.
    pub fn release(&mut self) {
        self.spare.clear();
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
