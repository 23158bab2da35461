//! The bytes of one tensor in the file.

use std::io::{Error, ErrorKind, Result};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Disk, Extent, Transit};

/// A transfer covers whole blocks of a parcel, and each block has a checksum.
pub const BLOCK_BYTES: usize = 64 << 10;
/// So much goes in one system call, and is hashed while it is in the cache.
const RUN_BYTES: usize = 8 * BLOCK_BYTES;

/// Its space is free again once it, and every transit of it, is dropped.
pub struct Parcel {
    disk: Arc<Disk>,
    extent: Extent,
    bytes: usize,
    /// A file that was cut short and has grown again reads as zeros, and only these would show it.
    sums: Mutex<Vec<Option<u64>>>,
}

/// A buffer that a lane's thread uses while its owner keeps away.
struct Lent<T>(T);

// SAFETY: the callers of `write` and `read` promise that.
unsafe impl<T> Send for Lent<T> {}

impl Parcel {
    pub(crate) fn new(disk: Arc<Disk>, extent: Extent, bytes: u64) -> Self {
        let bytes = bytes as usize;
        Self { disk, extent, bytes, sums: Mutex::new(vec![None; bytes.div_ceil(BLOCK_BYTES)]) }
    }

    /// Its bytes in the file, as memory. They are its own only for as long as it lives.
    pub fn map(&self) -> Result<MmapRaw> {
        MmapOptions::new().offset(self.extent.start()).len(self.bytes).map_raw(&self.disk.file)
    }

    /// Gives up its checksums until it is next written, for code that may change it in the file.
    pub fn trust(&self) {
        self.sums.lock().fill(None);
    }

    /// Starts to copy `buffer` to its bytes from `start` on.
    ///
    /// # Safety
    ///
    /// `buffer` must stay allocated until the transit has been waited for or dropped.
    pub unsafe fn write(self: &Arc<Self>, start: usize, buffer: *const [u8]) -> Result<Transit> {
        let (first, parcel, lent) =
            (self.block_at(start, buffer.len())?, self.clone(), Lent(buffer));
        Ok(self.disk.writer.start(move || {
            let lent = lent;
            // SAFETY: as the caller promised.
            for (block, run) in starts(first).zip(unsafe { &*lent.0 }.chunks(RUN_BYTES)) {
                let sums = (block..).zip(run.chunks(BLOCK_BYTES).map(xxh3_64));
                sums.for_each(|(block, sum)| parcel.sums.lock()[block] = Some(sum));
                parcel.disk.file.write_all_at(run, parcel.offset_of(block))?;
            }
            Ok(())
        }))
    }

    /// Starts to fill `buffer` from its bytes at `start`, whose write must have been waited for.
    ///
    /// # Safety
    ///
    /// `buffer` must stay allocated and unused until the transit has been waited for or dropped.
    pub unsafe fn read(self: &Arc<Self>, start: usize, buffer: *mut [u8]) -> Result<Transit> {
        let (first, parcel, lent) =
            (self.block_at(start, buffer.len())?, self.clone(), Lent(buffer));
        Ok(self.disk.reader.start(move || {
            let lent = lent;
            // SAFETY: as the caller promised.
            for (block, run) in starts(first).zip(unsafe { &mut *lent.0 }.chunks_mut(RUN_BYTES)) {
                let is_whole = match parcel.disk.file.read_exact_at(run, parcel.offset_of(block)) {
                    Err(error) if error.kind() != ErrorKind::UnexpectedEof => return Err(error),
                    outcome => outcome.is_ok(),
                };
                let mut sums = (block..).zip(run.chunks(BLOCK_BYTES).map(xxh3_64));
                let agrees =
                    |(at, sum): (usize, u64)| parcel.sums.lock()[at].is_none_or(|it| it == sum);
                if !is_whole || !sums.all(agrees) {
                    return Err(Error::other("its file has been cut short or changed"));
                }
            }
            Ok(())
        }))
    }

    fn block_at(&self, start: usize, length: usize) -> Result<usize> {
        let end = start.saturating_add(length);
        let is_edge =
            |at: usize| at == self.bytes || at < self.bytes && at.is_multiple_of(BLOCK_BYTES);
        let cause = || format!("{start}..{end} are not whole blocks of {} bytes", self.bytes);
        let block = (is_edge(start) && is_edge(end)).then_some(start / BLOCK_BYTES);
        block.ok_or_else(|| Error::new(ErrorKind::InvalidInput, cause()))
    }

    fn offset_of(&self, block: usize) -> u64 {
        self.extent.start() + (block * BLOCK_BYTES) as u64
    }
}

/// The first block of each run.
fn starts(first: usize) -> impl Iterator<Item = usize> {
    (first..).step_by(RUN_BYTES / BLOCK_BYTES)
}
