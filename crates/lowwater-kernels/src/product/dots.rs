//! One row times a matrix. Each weight is used once, so all depends on how they are read.
#![expect(clippy::needless_range_loop, reason = "indexed loops over arrays unroll into registers")]

use rten_simd::ops::{BitOps, Extend, IntOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

use super::packing::{Panel, most_vectors};

/// Panels that are read side by side. Memory gives four streams half as much again as one.
pub(super) const STREAMS: usize = 4;

/// Adds to each of `sums` the product of `row` and its own column, of weights that lie by column.
pub(super) struct Dots<'a> {
    pub row: &'a [f32],
    pub columns: &'a [f32],
    pub sums: &'a mut [f32],
}

impl SimdOp for Dots<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let ops = isa.f32();
        let (lanes, depth) = (ops.len(), self.row.len());
        let whole = depth - depth % (4 * lanes);
        for (sum, column) in self.sums.iter_mut().zip(self.columns.chunks_exact(depth.max(1))) {
            let mut parts = [ops.zero(); 4];
            for (a, b) in self.row.chunks_exact(4 * lanes).zip(column.chunks_exact(4 * lanes)) {
                for (at, part) in parts.iter_mut().enumerate() {
                    let (left, right) = (ops.load(&a[at * lanes..]), ops.load(&b[at * lanes..]));
                    *part = ops.mul_add(left, right, *part);
                }
            }
            let all = ops.add(ops.add(parts[0], parts[1]), ops.add(parts[2], parts[3]));
            let rest = self.row[whole..].iter().zip(&column[whole..]).map(|(a, b)| a * b);
            *sum += all.to_array().as_ref().iter().sum::<f32>() + rest.sum::<f32>();
        }
    }
}

/// How weights are held.
pub(super) trait Encoding {
    type Bits: Copy;
    /// Whether a pair has the even columns and then the odd ones.
    const IS_INTERLEAVED: bool = false;

    fn one(bits: Self::Bits) -> f32;

    /// # Safety
    ///
    /// There are two vectors' worth of weights at `first`.
    unsafe fn pair<I: Isa>(isa: I, first: *const Self::Bits) -> [I::F32; 2];
}

pub(super) struct Floats;
pub(super) struct Halves;
pub(super) struct Brains;

impl Encoding for Floats {
    type Bits = f32;

    fn one(bits: f32) -> f32 {
        bits
    }

    #[inline(always)]
    unsafe fn pair<I: Isa>(isa: I, first: *const f32) -> [I::F32; 2] {
        // SAFETY: by this function's contract.
        unsafe { [isa.f32().load_ptr(first), isa.f32().load_ptr(first.add(isa.f32().len()))] }
    }
}

impl Encoding for Halves {
    type Bits = u16;

    fn one(bits: u16) -> f32 {
        half::f16::from_bits(bits).to_f32()
    }

    #[inline(always)]
    unsafe fn pair<I: Isa>(isa: I, first: *const u16) -> [I::F32; 2] {
        // SAFETY: by this function's contract.
        let both = unsafe { isa.f16().load_ptr(first.cast()) };
        [isa.f16().extend_low(both), isa.f16().extend_high(both)]
    }
}

impl Encoding for Brains {
    type Bits = u16;
    const IS_INTERLEAVED: bool = true;

    fn one(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }

    #[inline(always)]
    unsafe fn pair<I: Isa>(isa: I, first: *const u16) -> [I::F32; 2] {
        // SAFETY: by this function's contract.
        let both: I::I32 = unsafe { isa.u16().load_ptr(first) }.reinterpret_cast();
        let ops = isa.i32();
        let (even, odd) = (ops.shift_left::<16>(both), ops.and(both, ops.splat(-1 << 16)));
        [even.reinterpret_cast(), odd.reinterpret_cast()]
    }
}

/// As [`Dots`], for weights in panels, from the start of one.
pub(super) struct Streams<'a, E: Encoding> {
    pub row: &'a [f32],
    pub columns: &'a [E::Bits],
    pub sums: &'a mut [f32],
}

impl<E: Encoding> SimdOp for Streams<'_, E> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self { row, mut columns, mut sums } = self;
        let lanes = isa.f32().len();
        let width = most_vectors(lanes) * lanes;
        while sums.len() >= width {
            let done = match (most_vectors(lanes), sums.len() >= STREAMS * width) {
                (2, true) => stream::<I, E, STREAMS, 1>(isa, row, columns, sums),
                (2, false) => stream::<I, E, 1, 1>(isa, row, columns, sums),
                (_, true) => stream::<I, E, STREAMS, 2>(isa, row, columns, sums),
                (_, false) => stream::<I, E, 1, 2>(isa, row, columns, sums),
            };
            (columns, sums) = (&columns[done * row.len()..], &mut sums[done..]);
        }
        for Panel { first, width } in Panel::all(sums.len()) {
            for (x, weights) in row.iter().zip(columns[first * row.len()..].chunks_exact(width)) {
                let pairs = sums[first..].iter_mut().zip(weights);
                pairs.for_each(|(sum, &weight)| *sum += x * E::one(weight));
            }
        }
    }
}

/// Returns how many columns it has done.
#[inline(always)]
fn stream<I: Isa, E: Encoding, const PANELS: usize, const PAIRS: usize>(
    isa: I,
    row: &[f32],
    weights: &[E::Bits],
    sums: &mut [f32],
) -> usize {
    let (ops, lanes) = (isa.f32(), isa.f32().len());
    let (width, mut totals) = (2 * PAIRS * lanes, [[[ops.zero(); 2]; PAIRS]; PANELS]);
    assert!(weights.len() >= PANELS * width * row.len());
    for (at, &x) in row.iter().enumerate() {
        for panel in 0..PANELS {
            for pair in 0..PAIRS {
                let start = (panel * row.len() + at) * width + 2 * pair * lanes;
                // SAFETY: the panels are within the weights, as was just checked.
                let both = unsafe { E::pair(isa, weights.as_ptr().add(start)) };
                for half in 0..2 {
                    let total = &mut totals[panel][pair][half];
                    *total = ops.mul_add(ops.splat(x), both[half], *total);
                }
            }
        }
    }
    for (pair, sums) in totals.as_flattened().iter().zip(sums.chunks_exact_mut(2 * lanes)) {
        for half in 0..2 {
            for (lane, total) in pair[half].to_array().as_ref().iter().enumerate() {
                sums[if E::IS_INTERLEAVED { 2 * lane + half } else { half * lanes + lane }] +=
                    total;
            }
        }
    }
    PANELS * width
}
