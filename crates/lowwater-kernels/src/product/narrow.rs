//! Weights that stay narrow in memory. Each pass of a product widens its part on the stack.

use std::ops::Range;

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use rten_simd::SimdOp;

use super::Product;
use super::blocks::{Blocks, Unpack};
use super::dots::{Brains, Halves, Streams};
use super::packing::Panel;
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
                    bits.iter_mut()
                        .zip(floats)
                        .for_each(|(to, x)| *to = (x.to_bits() >> 16) as u16);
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
