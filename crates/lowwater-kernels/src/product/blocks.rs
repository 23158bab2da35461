//! Weights of 4 bits.

use std::ops::Range;

use rten_simd::ops::{BitOps, IntOps, NumOps, ToFloat};
use rten_simd::{Isa, SimdOp};

use super::packing::{Panel, most_vectors};

/// The most floats in a vector.
const LANES: usize = 16;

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

impl Blocks<'_> {
    /// The scales and zeros of one of `count` blocks, for a vector of `columns`.
    #[inline(always)]
    fn grid<I: Isa>(
        &self,
        isa: I,
        columns: Range<usize>,
        block: usize,
        count: usize,
    ) -> [I::F32; 2] {
        let (mut scales, mut zeros) = ([0.0; LANES], [8.0; LANES]);
        let own = &self.scales[columns.start * count..columns.end * count];
        for lane in 0..columns.len() {
            scales[lane] = own[lane * count + block];
        }
        if let Some(all) = self.zeros {
            for (zero, column) in zeros.iter_mut().zip(columns) {
                *zero =
                    f32::from(all[column * count.div_ceil(2) + block / 2] >> (block % 2 * 4) & 15);
            }
        }
        [isa.f32().load(&scales), isa.f32().load(&zeros)]
    }
}

/// A vector of `bytes`, or all of them if they are fewer.
#[inline(always)]
fn load<I: Isa>(isa: I, bytes: &[u8]) -> I::I32 {
    let (lanes, mut wide) = (isa.i32().len(), [0; LANES]);
    if bytes.len() >= lanes {
        for lane in 0..lanes {
            wide[lane] = bytes[lane].into();
        }
        return isa.i32().load(&wide);
    }
    let mut part = [0; LANES];
    part.iter_mut().zip(bytes).for_each(|(wide, &byte)| *wide = byte.into());
    isa.i32().load(&part)
}

/// Fills `staged` with some `rows` of a panel of a matrix that has `depth` of them.
pub(super) struct Unpack<'a> {
    pub blocks: Blocks<'a>,
    pub depth: usize,
    pub panel: Panel,
    pub rows: Range<usize>,
    pub staged: &'a mut [f32],
}

impl SimdOp for Unpack<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self { blocks, panel: Panel { first, width }, rows, staged, .. } = self;
        let (ops, ints, length) = (isa.f32(), isa.i32(), blocks.length);
        let (count, lanes) = (self.depth.div_ceil(length), width.min(ops.len()));
        let bytes = &blocks.nibbles[first * count * length / 2..];
        for block in rows.start / length..rows.end.div_ceil(length) {
            for lane in (0..width).step_by(lanes) {
                let [scale, zero] =
                    blocks.grid(isa, first + lane..first + lane + lanes, block, count);
                for row in rows.start.max(block * length)..rows.end.min((block + 1) * length) {
                    let pairs = load(isa, &bytes[row / 2 * width + lane..]);
                    let levels = if row % 2 == 0 {
                        ints.and(pairs, ints.splat(15))
                    } else {
                        ints.shift_right::<4>(pairs)
                    };
                    let weights = ops.mul(ops.sub(ints.to_float(levels), zero), scale);
                    let target = &mut staged[(row - rows.start) * width + lane..];
                    if lanes == ops.len() {
                        ops.store(weights, target);
                    } else {
                        target[..lanes]
                            .copy_from_slice(&rten_simd::Simd::to_array(weights).as_ref()[..lanes]);
                    }
                }
            }
        }
    }
}

/// Adds to `sums` the products of one `row` and the columns from `first`, which starts a panel.
/// The row has whole blocks, and the sums are whole panels of the greatest width.
pub(super) struct BlockDots<'a> {
    pub blocks: Blocks<'a>,
    pub row: &'a [f32],
    pub first: usize,
    pub sums: &'a mut [f32],
}

impl SimdOp for BlockDots<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        if most_vectors(isa.f32().len()) == 2 {
            self.run::<I, 2>(isa)
        } else {
            self.run::<I, 4>(isa)
        }
    }
}

impl BlockDots<'_> {
    /// A block's levels are summed first, and scaled once.
    #[inline(always)]
    fn run<I: Isa, const VECTORS: usize>(self, isa: I) {
        let (Self { blocks, row, first, sums }, ops, ints) = (self, isa.f32(), isa.i32());
        let (lanes, count) = (ops.len(), row.len() / blocks.length);
        let (width, middle) = (VECTORS * lanes, ints.splat(8));
        for (first, sums) in (first..).step_by(width).zip(sums.chunks_exact_mut(width)) {
            let mut bytes = blocks.nibbles[first * row.len() / 2..].chunks_exact(width);
            let mut totals = [ops.zero(); VECTORS];
            for (block, inputs) in row.chunks_exact(blocks.length).enumerate() {
                let (mut low, mut high) = ([ops.zero(); VECTORS], [ops.zero(); VECTORS]);
                for (&[a, b], bytes) in inputs.as_chunks().0.iter().zip(&mut bytes) {
                    for vector in 0..VECTORS {
                        let pairs = load(isa, &bytes[vector * lanes..][..lanes]);
                        let first = ints.sub(ints.and(pairs, ints.splat(15)), middle);
                        let second = ints.sub(ints.shift_right::<4>(pairs), middle);
                        low[vector] = ops.mul_add(ops.splat(a), ints.to_float(first), low[vector]);
                        high[vector] =
                            ops.mul_add(ops.splat(b), ints.to_float(second), high[vector]);
                    }
                }
                let total =
                    if blocks.zeros.is_some() { crate::rows::total(isa, inputs) } else { 0.0 };
                for vector in 0..VECTORS {
                    let start = first + vector * lanes;
                    let [scale, zero] = blocks.grid(isa, start..start + lanes, block, count);
                    let shift = ops.sub(ops.splat(8.0), zero);
                    let sum =
                        ops.mul_add(shift, ops.splat(total), ops.add(low[vector], high[vector]));
                    totals[vector] = ops.mul_add(sum, scale, totals[vector]);
                }
            }
            for (total, sums) in totals.into_iter().zip(sums.chunks_exact_mut(lanes)) {
                ops.store(ops.add(total, ops.load(sums)), sums);
            }
        }
    }
}
