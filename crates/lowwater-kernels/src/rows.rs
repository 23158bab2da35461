//! Kernels that replace one row, given statistics of the whole of it.

use rten_simd::functional::simd_map;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp, SimdUnaryOp};
use rten_vecmath::{Exp, LogSoftmax};

use crate::quantise::vectorised;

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
        let larger = |most, x| if x > most { x } else { most };
        let most = ops.splat(fold(row, f32::NEG_INFINITY, |x| x, larger));
        let row = simd_map(
            ops,
            row,
            #[inline(always)]
            |x| Exp::apply(isa, ops.sub(x, most)),
        );
        let factor = sum(row, |x| x).recip();
        for x in row {
            *x *= factor;
        }
    }
}

/// Keeps many partial results, so that the compiler can put them in vectors.
#[inline(always)]
pub(crate) fn fold(
    row: &[f32],
    start: f32,
    term: impl Fn(f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (chunks, rest) = row.as_chunks::<32>();
    let mut partial = [start; 32];
    for chunk in chunks {
        for (partial, &x) in partial.iter_mut().zip(chunk) {
            *partial = combine(*partial, term(x));
        }
    }
    // Or else the compiler narrows the vectors above to suit the steps below.
    let mut partial = std::hint::black_box(partial);
    for half in [16, 8, 4, 2, 1] {
        for at in 0..half {
            partial[at] = combine(partial[at], partial[at + half]);
        }
    }
    rest.iter().fold(partial[0], |all, &x| combine(all, term(x)))
}

/// A long row is summed in blocks, which keeps the error small.
#[inline(always)]
fn sum(row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut total = 0.0;
    for block in row.chunks(1 << 13) {
        total += f64::from(fold(block, 0.0, &term, |sum, x| sum + x));
    }
    total as f32
}

/// Divides `row` by the root of its mean square, and then scales each element.
pub fn normalize_by_root(row: &mut [f32], epsilon: f32, scale: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            let factor = (sum(row, |x| x * x) / row.len() as f32 + epsilon).sqrt().recip();
            for (x, scale) in row.iter_mut().zip(scale) {
                *x = *x * factor * scale;
            }
        },
    );
}

/// Gives `row` a mean of 0 and a variance of 1, and then scales and shifts each of its equal parts.
pub fn normalize_parts(row: &mut [f32], epsilon: f32, scale: &[f32], shift: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            let [first, mean, factor] = statistics(row, epsilon);
            let parts = row.chunks_exact_mut(row.len() / scale.len());
            for ((part, scale), shift) in parts.zip(scale).zip(shift) {
                for x in part {
                    *x = (*x - first - mean) * factor * scale + shift;
                }
            }
        },
    );
}

/// Measures from the first element, or else the rounding of a large mean would pass for a
/// deviation. Returns that element, the mean that is left, and the reciprocal of the deviation.
#[inline(always)]
fn statistics(row: &[f32], epsilon: f32) -> [f32; 3] {
    let (count, first) = (row.len() as f32, row.first().copied().unwrap_or_default());
    let mean = sum(row, |x| x - first) / count;
    let variance = sum(row, |x| (x - first - mean) * (x - first - mean)) / count;
    [first, mean, (variance + epsilon).sqrt().recip()]
}

/// Gives `row` a mean of 0 and a variance of 1, and then scales and shifts each element.
/// Returns the mean that it had, and the reciprocal of its standard deviation.
pub fn normalize(row: &mut [f32], epsilon: f32, scale: &[f32], shift: Option<&[f32]>) -> [f32; 2] {
    vectorised(
        #[inline(always)]
        || {
            let [first, mean, factor] = statistics(row, epsilon);
            for (x, scale) in row.iter_mut().zip(scale) {
                *x = (*x - first - mean) * factor * scale;
            }
            for (x, shift) in row.iter_mut().zip(shift.unwrap_or_default()) {
                *x += shift;
            }
            [first + mean, factor]
        },
    )
}
