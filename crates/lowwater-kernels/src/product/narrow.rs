//! Weights that stay narrow in memory. Each pass of a product widens its part on the stack.

use std::ops::Range;

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use rten_simd::{Isa, SimdOp};

use super::Product;
use super::dots::{Brains, Halves, Streams};
use super::packing::{Panel, WIDEST};
use crate::loops::widen;
use crate::quantise::vectorised;

/// Weights of fewer than 32 bits.
#[derive(Clone, Copy)]
pub enum Narrow<'a> {
    /// The bits of floats, in any [`WeightOrder`](super::WeightOrder).
    Shorts(Short, &'a [u16]),
    /// For a matrix only.
    Blocks(Blocks<'a>),
}

/// A float of 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Short {
    /// float16.
    Half,
    /// bfloat16, the upper half of a float32.
    Brain,
}

impl Short {
    /// Converts `bits` to floats.
    pub fn widen(self, bits: &[u16], floats: &mut [f32]) {
        match self {
            Self::Half => widen(bits, floats),
            Self::Brain => vectorised(
                #[inline(always)]
                || {
                    for (float, &bits) in floats.iter_mut().zip(bits) {
                        *float = f32::from_bits(u32::from(bits) << 16);
                    }
                },
            ),
        }
    }

    /// Converts `floats` to bits, and returns whether all of them can be had back exactly.
    pub fn narrow(self, floats: &[f32], bits: &mut [u16]) -> bool {
        let mut again = [0.0; 1024];
        floats.chunks(again.len()).zip(bits.chunks_mut(again.len())).all(|(floats, bits)| {
            match self {
                Self::Half => bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(floats),
                Self::Brain => {
                    bits.iter_mut().zip(floats).for_each(|(to, x)| *to = (x.to_bits() >> 16) as u16);
                }
            }
            let again = &mut again[..floats.len()];
            self.widen(bits, again);
            bytemuck::cast_slice::<f32, u8>(again) == bytemuck::cast_slice::<f32, u8>(floats)
        })
    }

    pub(super) fn stream(self, row: &[f32], columns: &[u16], sums: &mut [f32]) {
        match self {
            Self::Half => Streams::<Halves> { row, columns, sums }.dispatch(),
            Self::Brain => Streams::<Brains> { row, columns, sums }.dispatch(),
        }
    }
}

/// Integers of 4 bits, with a scale and a zero for each block of a column.
#[derive(Clone, Copy)]
pub struct Blocks<'a> {
    /// In panels. A byte holds two rows, the earlier in its low bits. Each column has whole blocks.
    pub nibbles: &'a [u8],
    /// Rows in a block, which is even.
    pub length: usize,
    /// `[columns, blocks]`.
    pub scales: &'a [f32],
    /// The same, two to a byte, and each column starts a byte. Without them, zero is 8.
    pub zeros: Option<&'a [u8]>,
}

impl Narrow<'_> {
    /// Fills `staged` with some `rows` of a panel, which counts its columns over all groups.
    pub(super) fn stage(
        self,
        product: &Product,
        panel: Panel,
        rows: Range<usize>,
        staged: &mut [f32],
    ) {
        match self {
            Self::Shorts(short, bits) => {
                product.stage(bits, panel, rows, staged, |bits, floats| short.widen(bits, floats));
            }
            Self::Blocks(blocks) => {
                Unpack { blocks, depth: product.channels, panel, rows, staged }.dispatch();
            }
        }
    }
}

struct Unpack<'a> {
    blocks: Blocks<'a>,
    depth: usize,
    panel: Panel,
    rows: Range<usize>,
    staged: &'a mut [f32],
}

impl SimdOp for Unpack<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) {
        // A constant width lets the loops become whole vectors.
        match self.panel.width {
            16 => self.run(16),
            WIDEST => self.run(WIDEST),
            width => self.run(width),
        }
    }
}

impl Unpack<'_> {
    #[inline(always)]
    fn run(self, width: usize) {
        let Self { blocks: Blocks { nibbles, length, scales, zeros }, panel, rows, .. } = self;
        let count = self.depth.div_ceil(length);
        let bytes = &nibbles[panel.first * count * length / 2..];
        let (mut scale, mut zero) = ([0.0; WIDEST], [8; WIDEST]);
        let (scale, zero) = (&mut scale[..width], &mut zero[..width]);
        let mut targets = self.staged.chunks_exact_mut(width);
        for block in rows.start / length..rows.end.div_ceil(length) {
            for (lane, column) in (panel.first..panel.first + width).enumerate() {
                scale[lane] = scales[column * count + block];
                if let Some(zeros) = zeros {
                    let pair = zeros[column * count.div_ceil(2) + block / 2];
                    zero[lane] = i32::from(pair >> (block % 2 * 4) & 15);
                }
            }
            for row in rows.start.max(block * length)..rows.end.min((block + 1) * length) {
                let (pairs, shift) = (&bytes[row / 2 * width..][..width], row % 2 * 4);
                let Some(target) = targets.next() else { return };
                for lane in 0..width {
                    let level = i32::from(pairs[lane]) >> shift & 15;
                    target[lane] = (level - zero[lane]) as f32 * scale[lane];
                }
            }
        }
    }
}
