//! Kernels that replace one row, given statistics of the whole of it.

use std::f32::consts::LOG2_E;

use rten_simd::functional::simd_map;
use rten_simd::ops::{BitOps, IntOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};
use rten_vecmath::LogSoftmax;

/// The softmax of `row`, or its logarithm.
pub fn softmax(row: &mut [f32], is_logarithm: bool) {
    if is_logarithm {
        LogSoftmax::new_mut(row).dispatch();
    } else {
        masked_softmax(row, 1.0, &[0.0]);
    }
}

/// The softmax of `row * scale + mask`. A mask of one element stands for its repetition.
pub fn masked_softmax(row: &mut [f32], scale: f32, mask: &[f32]) {
    Softmax { row, scale, mask }.dispatch();
}

/// The one in `rten_vecmath` can be left with a call for each vector of its maximum.
struct Softmax<'a> {
    row: &'a mut [f32],
    scale: f32,
    mask: &'a [f32],
}

impl SimdOp for Softmax<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (Self { row, scale, mask }, ops) = (self, isa.f32());
        match *mask {
            [0.0] if scale == 1.0 => {}
            [shift] => {
                for x in row.iter_mut() {
                    *x = *x * scale + shift;
                }
            }
            _ => {
                for (x, shift) in row.iter_mut().zip(mask) {
                    *x = *x * scale + shift;
                }
            }
        }
        let most = ops.splat(extreme::<I, true>(isa, row, f32::NEG_INFINITY));
        let row = simd_map(
            ops,
            row,
            #[inline(always)]
            |x| decay(isa, ops.sub(x, most)),
        );
        let factor = total(isa, row).recip();
        for x in row {
            *x *= factor;
        }
    }
}

/// The exponential of a number that is not positive. What would be subnormal is 0.
#[inline(always)]
fn decay<I: Isa>(isa: I, x: I::F32) -> I::F32 {
    // Adding this leaves the nearest integer in the low bits, with the bias of an exponent.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // ln 2, in a part whose multiples are exact and the rest.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let ops = isa.f32();
    let rounded = ops.mul_add(x, ops.splat(LOG2_E), ops.splat(ROUNDER));
    let doublings = ops.sub(rounded, ops.splat(ROUNDER));
    let rest = ops.mul_add(doublings, ops.splat(-LN_2[0]), x);
    let rest = ops.mul_add(doublings, ops.splat(-LN_2[1]), rest);
    let mut series = ops.splat(1.0 / 720.0);
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = ops.mul_add(series, rest, ops.splat(1.0 / factorial));
    }
    let power = isa.i32().shift_left::<23>(rounded.reinterpret_cast());
    let result = ops.mul(series, power.reinterpret_cast());
    ops.select(ops.zero(), result, ops.lt(x, ops.splat(-87.0)))
}

/// Combines a `term` of each element. Four partial results keep the processor from waiting.
macro_rules! fold {
    ($isa:expr, $row:expr, $start:expr, |$x:ident| $term:expr, $combine:ident, $scalar:expr) => {{
        let (ops, row): (_, &[f32]) = ($isa.f32(), $row);
        let (lanes, start) = (ops.len(), ops.splat($start));
        let (mut parts, mut blocks) = ([start; 4], row.chunks_exact(4 * lanes));
        for block in &mut blocks {
            for (at, part) in parts.iter_mut().enumerate() {
                let $x = ops.load(&block[at * lanes..]);
                *part = ops.$combine(*part, $term);
            }
        }
        let mut all =
            ops.$combine(ops.$combine(parts[0], parts[1]), ops.$combine(parts[2], parts[3]));
        let mut rest = blocks.remainder().chunks_exact(lanes);
        for vector in &mut rest {
            let $x = ops.load(vector);
            all = ops.$combine(all, $term);
        }
        if !rest.remainder().is_empty() {
            let ($x, mask) = ops.load_pad(rest.remainder());
            all = ops.$combine(all, ops.select($term, start, mask));
        }
        let (all, mut four) = (all.to_array(), [$start; 4]);
        for (lane, &x) in all.as_ref().iter().enumerate() {
            four[lane % 4] = if lane < 4 { x } else { $scalar(four[lane % 4], x) };
        }
        $scalar($scalar(four[0], four[2]), $scalar(four[1], four[3]))
    }};
}

/// The greatest or the least of `start` and `row`. A NaN may hide other elements.
#[inline(always)]
pub(crate) fn extreme<I: Isa, const IS_GREATEST: bool>(isa: I, row: &[f32], start: f32) -> f32 {
    if IS_GREATEST {
        fold!(isa, row, start, |x| x, max, |a: f32, b: f32| if a > b { a } else { b })
    } else {
        fold!(isa, row, start, |x| x, min, |a: f32, b: f32| if a < b { a } else { b })
    }
}

#[inline(always)]
pub(crate) fn total<I: Isa>(isa: I, row: &[f32]) -> f32 {
    sum::<I, false>(isa, row, [0.0; 2])
}

/// The sum of the elements or of their squares, once both `offsets` are taken from each.
#[inline(always)]
fn sum<I: Isa, const ARE_SQUARED: bool>(isa: I, row: &[f32], offsets: [f32; 2]) -> f32 {
    let (ops, mut total) = (isa.f32(), 0.0);
    let (first, second) = (ops.splat(offsets[0]), ops.splat(offsets[1]));
    // A long row is summed in blocks, which keeps the error small.
    for block in row.chunks(1 << 13) {
        total += fold!(
            isa,
            block,
            0.0,
            |x| {
                let x = ops.sub(ops.sub(x, first), second);
                if ARE_SQUARED { ops.mul(x, x) } else { x }
            },
            add,
            |a: f32, b: f32| a + b
        );
    }
    total
}

/// Divides `row` by the root of its mean square, and then scales each element.
pub fn normalize_by_root(row: &mut [f32], epsilon: f32, scale: &[f32]) {
    Normalization { row, epsilon, is_centred: false, scale, shift: &[] }.dispatch();
}

/// Gives `row` a mean of 0 and a variance of 1, and then scales and shifts each of as many equal
/// parts as there are scales. Returns the mean that it had, and the reciprocal of its deviation.
pub fn normalize(row: &mut [f32], epsilon: f32, scale: &[f32], shift: Option<&[f32]>) -> [f32; 2] {
    let shift = shift.unwrap_or_default();
    Normalization { row, epsilon, is_centred: true, scale, shift }.dispatch()
}

struct Normalization<'a> {
    row: &'a mut [f32],
    epsilon: f32,
    is_centred: bool,
    scale: &'a [f32],
    shift: &'a [f32],
}

impl SimdOp for Normalization<'_> {
    type Output = [f32; 2];

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> [f32; 2] {
        let Self { row, epsilon, scale, shift, .. } = self;
        let (count, [mut first, mut mean]) = (row.len() as f32, [0.0; 2]);
        if self.is_centred {
            // Or else the rounding of a large mean would pass for a deviation.
            first = row.first().copied().unwrap_or_default();
            mean = sum::<I, false>(isa, row, [first, 0.0]) / count;
        }
        let factor = (sum::<I, true>(isa, row, [first, mean]) / count + epsilon).sqrt().recip();
        let normal = |x: f32| (x - first - mean) * factor;
        if scale.len() < row.len() {
            for (at, part) in row.chunks_exact_mut(row.len() / scale.len()).enumerate() {
                let (scale, shift) = (scale[at], shift.get(at).copied().unwrap_or_default());
                for x in part {
                    *x = normal(*x) * scale + shift;
                }
            }
        } else if shift.is_empty() {
            for (x, scale) in row.iter_mut().zip(scale) {
                *x = normal(*x) * scale;
            }
        } else {
            for ((x, scale), shift) in row.iter_mut().zip(scale).zip(shift) {
                *x = normal(*x) * scale + shift;
            }
        }
        [first + mean, factor]
    }
}
