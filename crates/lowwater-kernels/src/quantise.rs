//! Bytes that stand for floats, by a scale and a zero.

use rten_simd::{Isa, SimdOp};

use crate::rows::extreme;

/// Adding this rounds a small float to the nearest even integer, which is then its low bits.
const ROUNDER: f32 = 12_582_912.0;

/// What the bytes of a tensor mean. A byte's *level* is `byte ^ flip`, from 0 to 255 whether or
/// not the bytes are signed, and its value is `(level - zero) * scale`.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// The distance between levels.
    pub scale: f32,
    /// The level of 0.
    pub zero: i32,
    /// 128 for `i8`, and 0 for `u8`.
    pub flip: u8,
}

impl Grid {
    /// `zero` is a byte of the tensor's own type.
    pub fn new(scale: f32, zero: u8, is_signed: bool) -> Self {
        let flip = if is_signed { 0x80 } else { 0 };
        Self { scale, zero: (zero ^ flip).into(), flip }
    }

    /// The unsigned grid that just covers `values` and 0.
    pub fn covering(values: &[f32]) -> Self {
        struct Extremes<'a>(&'a [f32]);

        impl SimdOp for Extremes<'_> {
            type Output = (f32, f32);

            #[inline(always)]
            fn eval<I: Isa>(self, isa: I) -> (f32, f32) {
                let (mut least, mut most) = (0.0, 0.0);
                // The second pass finds a block in the first-level cache.
                for block in self.0.chunks(4096) {
                    least = extreme::<I, false>(isa, block, least);
                    most = extreme::<I, true>(isa, block, most);
                }
                (least, most)
            }
        }

        let (least, most) = Extremes(values).dispatch();
        let scale = if most == least { 1.0 } else { (most - least) / 255.0 };
        Self::new(scale, (-least / scale).clamp(0.0, 255.0).round_ties_even() as u8, false)
    }

    /// How many steps `byte` lies above zero.
    #[inline(always)]
    pub fn steps(self, byte: u8) -> i32 {
        i32::from(byte ^ self.flip) - self.zero
    }

    /// The steps that the bytes can stand for.
    pub fn reach(self) -> [f32; 2] {
        [-self.zero as f32, (255 - self.zero) as f32]
    }

    /// The byte that is nearest to `steps`, once that is within `bounds`, which are within reach.
    #[inline(always)]
    pub fn byte(self, steps: f32, [least, most]: [f32; 2]) -> u8 {
        let steps = if steps > least { steps } else { least };
        let steps = if steps < most { steps } else { most };
        ((steps + ROUNDER).to_bits() as i32).wrapping_add(self.zero) as u8 ^ self.flip
    }

    /// Rounds each of `values`.
    pub fn quantise(self, values: &[f32], bytes: &mut [u8]) {
        vectorised(
            #[inline(always)]
            move || {
                let reach = self.reach();
                for (byte, &value) in bytes.iter_mut().zip(values) {
                    *byte = self.byte(value / self.scale, reach);
                }
            },
        );
    }

    /// Writes the value of each of `bytes`.
    pub fn dequantise(self, bytes: &[u8], values: &mut [f32]) {
        vectorised(
            #[inline(always)]
            move || {
                for (value, &byte) in values.iter_mut().zip(bytes) {
                    *value = self.steps(byte) as f32 * self.scale;
                }
            },
        );
    }

    /// Writes the sums or the products of two rows, each on its own grid. A row of one byte
    /// stands for its repetition.
    pub fn combine(self, rows: [(Self, &[u8]); 2], is_product: bool, output: &mut [u8]) {
        let [(left, a), (right, b)] = if rows[0].1.len() == 1 { [rows[1], rows[0]] } else { rows };
        vectorised(
            #[inline(always)]
            move || {
                let (reach, factor) = (self.reach(), self.scale.recip());
                let one = |a: u8, b: u8| {
                    let (a, b) =
                        (left.steps(a) as f32 * left.scale, right.steps(b) as f32 * right.scale);
                    self.byte(if is_product { a * b } else { a + b } * factor, reach)
                };
                match (a, b) {
                    (&[a], &[b]) => output.fill(one(a, b)),
                    (_, &[b]) => output.iter_mut().zip(a).for_each(|(to, &a)| *to = one(a, b)),
                    _ => {
                        for ((to, &a), &b) in output.iter_mut().zip(a).zip(b) {
                            *to = one(a, b);
                        }
                    }
                }
            },
        );
    }
}

/// Compiles plain loops for the widest vectors that the processor has. They must be inlined.
#[inline(always)]
pub(crate) fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    struct Work<F>(F);

    impl<T, F: FnOnce() -> T> SimdOp for Work<F> {
        type Output = T;

        #[inline(always)]
        fn eval<I: Isa>(self, _: I) -> T {
            self.0()
        }
    }

    Work(work).dispatch()
}
