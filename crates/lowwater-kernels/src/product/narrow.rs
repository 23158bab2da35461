//! Weights that stay narrow in memory. Each pass of a product widens its part on the stack.

use std::ops::Range;

use half::f16;
use rten_simd::{Isa, SimdOp};

use super::packing::{Panel, WIDEST};
use super::{Product, WeightOrder};
use crate::loops::widen;

/// Weights of fewer than 32 bits.
#[derive(Clone, Copy)]
pub enum Narrow<'a> {
    /// The bits of float16 numbers, in any [`WeightOrder`].
    Halves(&'a [u16]),
    /// For a matrix only.
    Blocks(Blocks<'a>),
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
        let depth = product.window.taps() * product.channels;
        let halves = match self {
            Self::Halves(halves) => halves,
            Self::Blocks(blocks) => {
                return Unpack { blocks, depth, panel, rows, staged }.dispatch();
            }
        };
        match product.order {
            WeightOrder::Panels => {
                let start = panel.first * depth + rows.start * panel.width;
                widen(&halves[start..][..staged.len()], staged);
            }
            WeightOrder::ByRow => {
                for (row, target) in rows.zip(staged.chunks_exact_mut(panel.width)) {
                    let start = row * product.groups * product.columns + panel.first;
                    widen(&halves[start..][..panel.width], target);
                }
            }
            WeightOrder::ByColumn => {
                product.gather(halves, panel, rows, staged, |bits| f16::from_bits(bits).to_f32());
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
