//! Memory for a step's large tensors, apart from the C heap.
//!
//! There, small allocations land between freed tensors and leave holes too small for the next, so
//! a process comes to hold several times its step's peak. Here the pages stay from step to step,
//! and only as many as the tensors have needed at once.

use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};
use range_alloc::RangeAllocator;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// The size of a huge page. Memory is counted and given back in these.
const CHUNK_BYTES: usize = 2 << 20;
const ALIGNMENT: usize = 64;
const LEAST_SEGMENT_BYTES: usize = 64 << 20;
/// A new segment is so many times its first block and all earlier segments, so one soon serves.
const GROWTH: usize = 4;
/// So many may be resident beyond the most that were ever in use.
const SPARE_CHUNKS: usize = 8;

#[derive(Clone, Copy, Default)]
struct Chunk {
    blocks: u32,
    is_resident: bool,
}

struct Segment {
    map: MmapRaw,
    /// The address of its first whole chunk.
    start: usize,
    free: RangeAllocator<usize>,
    chunks: Vec<Chunk>,
}

impl Segment {
    fn new(bytes: usize) -> Option<Self> {
        let count = bytes.div_ceil(CHUNK_BYTES);
        let length = (count + 1).checked_mul(CHUNK_BYTES)?;
        let map = MmapRaw::from(MmapOptions::new().len(length).no_reserve_swap().map_anon().ok()?);
        // Without huge pages it is only slower.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let start = (map.as_ptr() as usize).next_multiple_of(CHUNK_BYTES);
        let free = RangeAllocator::new(start..start + count * CHUNK_BYTES);
        Some(Self { map, start, free, chunks: vec![Chunk::default(); count] })
    }

    fn chunks_of(&mut self, block: &Range<usize>) -> &mut [Chunk] {
        let (first, end) = (block.start - self.start, block.end - self.start);
        &mut self.chunks[first / CHUNK_BYTES..end.div_ceil(CHUNK_BYTES)]
    }

    /// Gives back the pages of up to `most` idle chunks, the last first. Returns how many.
    fn shed(&mut self, most: usize) -> usize {
        let skipped = self.start - self.map.as_ptr() as usize;
        let chunks = self.chunks.iter_mut().enumerate().rev();
        let idle = chunks.filter(|(_, chunk)| chunk.is_resident && chunk.blocks == 0).take(most);
        idle.map(|(index, chunk)| {
            chunk.is_resident = false;
            let (advice, offset) = (memmap2::UncheckedAdvice::DontNeed, index * CHUNK_BYTES);
            // SAFETY: no block lies on the chunk, so nobody wants its contents.
            let _ =
                unsafe { self.map.unchecked_advise_range(advice, skipped + offset, CHUNK_BYTES) };
        })
        .count()
    }
}

/// Shares out address space by best fit, and bounds how much of it is resident.
pub struct Pool {
    /// The smallest first.
    segments: Vec<Segment>,
    /// The end of each block, by its start.
    ends: FxHashMap<usize, usize>,
    used_chunks: usize,
    most_used_chunks: usize,
    resident_chunks: usize,
    /// Nothing has been taken since it was released, so no step is known to want its pages.
    is_resting: bool,
}

impl Pool {
    /// It holds nothing.
    pub const EMPTY: Self = Self {
        segments: Vec::new(),
        ends: FxHashMap::with_hasher(FxBuildHasher),
        used_chunks: 0,
        most_used_chunks: 0,
        resident_chunks: 0,
        is_resting: true,
    };

    /// The address of a new block, unless the system refuses the space.
    pub fn take(&mut self, bytes: usize) -> Option<usize> {
        let bytes = bytes.max(1).checked_next_multiple_of(ALIGNMENT)?;
        let block = self.allocate(bytes).or_else(|| {
            let reserved: usize = self.segments.iter().map(|segment| segment.map.len()).sum();
            let size = bytes.checked_add(reserved)?.checked_mul(GROWTH)?;
            self.segments.push(Segment::new(size.max(LEAST_SEGMENT_BYTES))?);
            self.allocate(bytes)
        })?;
        for chunk in self.segments.last_mut()?.chunks_of(&block) {
            self.used_chunks += usize::from(chunk.blocks == 0);
            self.resident_chunks += usize::from(!chunk.is_resident);
            *chunk = Chunk { blocks: chunk.blocks + 1, is_resident: true };
        }
        self.ends.insert(block.start, block.end);
        self.is_resting = false;
        self.most_used_chunks = self.most_used_chunks.max(self.used_chunks);
        self.shed_to(self.most_used_chunks + SPARE_CHUNKS);
        Some(block.start)
    }

    /// Earlier segments are left to empty.
    fn allocate(&mut self, bytes: usize) -> Option<Range<usize>> {
        self.segments.last_mut()?.free.allocate_range(bytes).ok()
    }

    /// Whether one of its blocks starts at `address`.
    pub fn has(&self, address: usize) -> bool {
        self.ends.contains_key(&address)
    }

    /// Frees the block at `address`, if it has one.
    pub fn give_back(&mut self, address: usize) {
        let Some(end) = self.ends.remove(&address) else { return };
        let segment =
            self.segments.iter_mut().find(|it| it.free.initial_range().contains(&address));
        let segment = segment.expect("a segment stays while it has a block");
        segment.free.free_range(address..end);
        for chunk in segment.chunks_of(&(address..end)) {
            chunk.blocks -= 1;
            self.used_chunks -= usize::from(chunk.blocks == 0);
        }
        if self.is_resting && self.idle_bytes() > 0 {
            self.release();
        }
    }

    /// The bytes that are resident and in no block's chunk.
    pub fn idle_bytes(&self) -> usize {
        (self.resident_chunks - self.used_chunks) * CHUNK_BYTES
    }

    /// Gives the system all that is idle, or becomes so before the next block is taken.
    pub fn release(&mut self) {
        self.shed_to(0);
        (self.most_used_chunks, self.is_resting) = (self.used_chunks, true);
        self.segments.retain(|segment| !segment.free.is_empty());
    }

    fn shed_to(&mut self, chunks: usize) {
        for segment in &mut self.segments {
            self.resident_chunks -= segment.shed(self.resident_chunks.saturating_sub(chunks));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_keep_their_contents_and_little_else_stays_resident() {
        let (mut pool, mut random) = (Pool::EMPTY, fastrand::Rng::with_seed(1));
        let (mut blocks, mut peak) = (Vec::<(usize, usize, u8)>::new(), 0);
        let marks = |address: usize, bytes: usize| {
            (0..bytes).step_by(1 << 19).chain([bytes - 1]).map(move |at| (address + at) as *mut u8)
        };
        for round in 0..2000 {
            if blocks.len() > random.usize(..24) {
                let (address, bytes, mark) = blocks.swap_remove(random.usize(..blocks.len()));
                // SAFETY: each mark is inside a block that has not been given back.
                assert!(marks(address, bytes).all(|at| unsafe { *at } == mark));
                pool.give_back(address);
                assert!(!pool.has(address));
            } else {
                let most = 1 << random.usize(16..25);
                let bytes = random.usize(1..most);
                let address = pool.take(bytes).unwrap();
                assert_eq!(address % ALIGNMENT, 0);
                // SAFETY: as above.
                marks(address, bytes).for_each(|at| unsafe { *at = round as u8 | 1 });
                blocks.push((address, bytes, round as u8 | 1));
            }
            if round % 500 == 499 {
                pool.release();
                assert_eq!(pool.idle_bytes(), 0);
            }
            peak = peak.max(blocks.iter().map(|block| block.1).sum());
            assert!(pool.resident_chunks * CHUNK_BYTES <= peak * 3 / 2 + (24 << 20));
        }
        blocks.iter().for_each(|block| pool.give_back(block.0));
        assert!(pool.segments.is_empty() && pool.resident_chunks == 0);
    }

    #[test]
    fn a_block_that_no_machine_has_is_refused() {
        let mut pool = Pool::EMPTY;
        assert_eq!((pool.take(usize::MAX), pool.take(1 << 60)), (None, None));
    }
}
