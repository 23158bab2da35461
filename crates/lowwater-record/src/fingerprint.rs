//! Notices writes that no kernel call announced.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

const SAMPLES: usize = 8;
const SAMPLE_BYTES: usize = 32;

/// A hash of a few places in some bytes, and perhaps one of all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    sampled: u64,
    whole: Option<u64>,
}

impl Fingerprint {
    /// Reads all of `bytes` if `is_thorough`, and otherwise takes constant time.
    pub fn of(bytes: &[u8], is_thorough: bool) -> Self {
        Self { sampled: sample(bytes), whole: is_thorough.then(|| xxh3_64(bytes)) }
    }

    /// Stands for bytes that the host cannot read, with a checksum if their device made one.
    pub fn remote(length: u64, checksum: Option<u64>) -> Self {
        Self { sampled: length, whole: checksum }
    }

    /// Whether it covers every byte.
    pub fn is_thorough(self) -> bool {
        self.whole.is_some()
    }

    /// Whether the two may be of the same bytes.
    pub fn agrees_with(self, other: Self) -> bool {
        self.sampled == other.sampled && self.whole.zip(other.whole).is_none_or(|(a, b)| a == b)
    }
}

fn sample(bytes: &[u8]) -> u64 {
    if bytes.len() <= SAMPLES * SAMPLE_BYTES {
        return xxh3_64(bytes);
    }
    // Sevenths of the length, so that the samples fall in different columns of a matrix.
    let last = bytes.len() - SAMPLE_BYTES;
    let starts = (0..SAMPLES).map(|index| last / (SAMPLES - 1) * index);
    starts.fold(last as u64, |seed, at| xxh3_64_with_seed(&bytes[at..at + SAMPLE_BYTES], seed))
}
