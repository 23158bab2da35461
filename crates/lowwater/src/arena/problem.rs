//! The packing problem. Every range is half-open.

use std::ops::Range;
use std::str::FromStr;

use crate::size;

/// The most that a problem's sizes, alignments and highest pin may add up to. Below it, no offset
/// that a search tries can overflow.
pub const MOST_BYTES: u64 = 1 << 60;

/// Buffers, and the memories that they go in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// No two may hold the same byte of a pool at the same time.
    pub buffers: Vec<Buffer>,
    /// Fastest first: a buffer that may go anywhere prefers the earlier ones.
    pub pools: Vec<Pool>,
}

/// One address space, starting at 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    /// For messages.
    pub name: String,
    /// No buffer's `offset + size` may exceed this.
    pub capacity: Option<u64>,
}

/// Reads a name and perhaps a [size](size::parse), as in `sram=256KiB` or `dram`.
impl FromStr for Pool {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, size) = text.split_once('=').map_or((text, None), |(name, it)| (name, Some(it)));
        if name.trim().is_empty() {
            return Err("a pool needs a name, as in sram=256KiB".into());
        }
        let capacity = size.map(size::parse).transpose().map_err(|error| error.to_string())?;
        Ok(Self { name: name.trim().into(), capacity })
    }
}

/// Bytes that keep one offset for their whole life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// For messages.
    pub name: String,
    /// When it holds its bytes, apart from `gaps`.
    pub lifespan: Range<i64>,
    /// All of it lies inside the pool, even bytes that gaps keep free throughout.
    pub size: u64,
    /// The offset is a multiple of this, which is any number from 1.
    pub alignment: u64,
    /// The offset that it must have. With several pools it also needs a `pool`.
    pub offset: Option<u64>,
    /// An offset to try first, as from an earlier packing. A bad one does no harm.
    pub hint: Option<u64>,
    /// Times at which it holds less than all its bytes. They lie inside the lifespan, in any
    /// order, and do not overlap.
    pub gaps: Vec<Gap>,
    /// The index of the pool that it must go in. `None` is any.
    pub pool: Option<usize>,
}

/// A time at which other buffers may use some or all of a buffer's bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    /// When.
    pub lifespan: Range<i64>,
    /// The bytes that stay occupied, counted from the buffer's offset.
    pub window: Option<Range<u64>>,
}

/// A buffer that makes no sense.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("buffer {name:?}: {cause}")]
pub struct InvalidBuffer {
    /// Its index.
    pub buffer: usize,
    /// Its name.
    pub name: String,
    /// What is wrong.
    pub cause: String,
}

impl Problem {
    /// A problem with one pool, which has no capacity.
    pub fn new(buffers: Vec<Buffer>) -> Self {
        Self { buffers, pools: vec![Pool::default()] }
    }

    /// A problem with one pool of `capacity` bytes.
    pub fn with_capacity(buffers: Vec<Buffer>, capacity: u64) -> Self {
        Self { buffers, pools: vec![Pool { capacity: Some(capacity), ..Pool::default() }] }
    }

    /// Finds the first buffer that breaks a rule stated on its fields.
    pub fn check(&self) -> Result<(), InvalidBuffer> {
        let (mut total, mut highest_pin) = (0u128, 0);
        for (index, buffer) in self.buffers.iter().enumerate() {
            total += u128::from(buffer.size) + u128::from(buffer.alignment);
            highest_pin = highest_pin.max(buffer.offset.unwrap_or(0));
            let too_large = total + u128::from(highest_pin) > u128::from(MOST_BYTES);
            let fault = buffer.fault(self.pools.len()).or_else(|| {
                too_large.then(|| "with it, sizes and offsets pass the limit of 2^60 bytes".into())
            });
            if let Some(cause) = fault {
                return Err(InvalidBuffer { buffer: index, name: buffer.name.clone(), cause });
            }
        }
        Ok(())
    }
}

impl Buffer {
    /// A buffer with no constraints.
    pub fn new(name: impl Into<String>, lifespan: Range<i64>, size: u64) -> Self {
        let (name, gaps) = (name.into(), Vec::new());
        Self { name, lifespan, size, alignment: 1, offset: None, hint: None, gaps, pool: None }
    }

    /// The times and bytes that it occupies, in order of time. Neither range is ever empty.
    pub(crate) fn occupancy(&self) -> Vec<(Range<i64>, Range<u64>)> {
        let (mut parts, mut now) = (Vec::new(), self.lifespan.start);
        for gap in self.gaps_in_order() {
            parts.push((now..gap.lifespan.start, 0..self.size));
            parts.extend(gap.window.clone().map(|window| (gap.lifespan.clone(), window)));
            now = gap.lifespan.end;
        }
        parts.push((now..self.lifespan.end, 0..self.size));
        parts.retain(|(times, bytes)| !times.is_empty() && !bytes.is_empty());
        parts
    }

    fn gaps_in_order(&self) -> Vec<&Gap> {
        let mut gaps: Vec<_> = self.gaps.iter().filter(|gap| !gap.lifespan.is_empty()).collect();
        gaps.sort_by_key(|gap| gap.lifespan.start);
        gaps
    }

    fn fault(&self, pools: usize) -> Option<String> {
        let Range { start, end } = self.lifespan;
        if end < start {
            return Some(format!("it ends at {end}, before it starts at {start}"));
        }
        if self.alignment == 0 {
            return Some("its alignment is 0, and must be 1 or more".into());
        }
        if let Some(offset) = self.offset.filter(|offset| offset % self.alignment != 0) {
            let alignment = self.alignment;
            return Some(format!("offset {offset} is not a multiple of its alignment {alignment}"));
        }
        if self.pool.unwrap_or(0) >= pools {
            return Some(format!("its pool is not one of the {pools} that the problem has"));
        }
        if self.offset.is_some() && self.pool.is_none() && pools > 1 {
            return Some("it has an offset, so it must also name its pool".into());
        }
        self.gaps.iter().find_map(|gap| self.fault_in_gap(gap)).or_else(|| {
            let gaps = self.gaps_in_order();
            let pair = gaps.windows(2).find(|two| two[1].lifespan.start < two[0].lifespan.end)?;
            Some(format!("two of its gaps overlap at time {}", pair[1].lifespan.start))
        })
    }

    fn fault_in_gap(&self, gap: &Gap) -> Option<String> {
        let Range { start, end } = gap.lifespan;
        if end < start {
            return Some(format!("a gap ends at {end}, before it starts at {start}"));
        }
        if start < self.lifespan.start || self.lifespan.end < end {
            return Some(format!("the gap that starts at {start} is not inside its lifespan"));
        }
        let Range { start: low, end: high } = gap.window.clone()?;
        (high < low || self.size < high)
            .then(|| format!("window {low}:{high} is not a part of its {} bytes", self.size))
    }
}
