//! Seeded random numbers from integer and basic float operations, so the same on every machine.

/// The SplitMix64 generator.
pub(crate) struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        ((u128::from(self.next()) * limit as u128) >> 64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> Option<T> {
        items.get(self.below(items.len())).copied()
    }

    /// A number that passes `x` with a chance of about 2 to the power `-x`.
    pub fn exponential(&mut self) -> f64 {
        let bits = self.next();
        f64::from((bits as u32).leading_zeros()) + (bits >> 32) as f64 / (1u64 << 32) as f64
    }

    /// A number from 1 up to 2 to the power `octaves`, with each octave as likely as the others.
    pub fn scale(&mut self, octaves: usize) -> usize {
        let least = 1 << self.below(octaves);
        least + self.below(least)
    }
}
