//! Kernels that replace one row, given statistics of the whole of it.

use rten_simd::functional::simd_map;
use rten_simd::{Isa, SimdOp, SimdUnaryOp};
use rten_vecmath::{Exp, LogSoftmax, Sum, SumSquareSub};

/// The softmax of `row`, or its logarithm.
pub fn softmax(row: &mut [f32], is_logarithm: bool) {
    if is_logarithm {
        LogSoftmax::new_mut(row).dispatch();
    } else {
        Softmax(row).dispatch();
    }
}

/// The one in `rten_vecmath` can be left with a call for each vector of its maximum.
struct Softmax<'a>(&'a mut [f32]);

impl SimdOp for Softmax<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let row = self.0;
        let most = fold(row, f32::NEG_INFINITY, |most, x| if x > most { x } else { most });
        for x in row.iter_mut() {
            *x -= most;
        }
        let row = simd_map(
            isa.f32(),
            row,
            #[inline(always)]
            |x| Exp::apply(isa, x),
        );
        let factor = fold(row, 0.0, |sum, x| sum + x).recip();
        for x in row {
            *x *= factor;
        }
    }
}

/// Keeps many partial results, so that the compiler can put them in a vector.
#[inline(always)]
pub(crate) fn fold(row: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = row.as_chunks::<16>();
    let mut partial = [start; 16];
    for chunk in chunks {
        for (partial, &x) in partial.iter_mut().zip(chunk) {
            *partial = combine(*partial, x);
        }
    }
    partial.iter().chain(rest).fold(start, |all, &x| combine(all, x))
}

/// Divides `row` by the root of its mean square, and then scales each element.
pub fn normalize_by_root(row: &mut [f32], epsilon: f32, scale: &[f32]) {
    let square = SumSquareSub::new(row, 0.0).dispatch() / row.len() as f32;
    let factor = (square + epsilon).sqrt().recip();
    row.iter_mut().zip(scale).for_each(|(x, scale)| *x = *x * factor * scale);
}

/// Gives `row` a mean of 0 and a variance of 1, and then scales and shifts each of its equal parts.
pub fn normalize_parts(row: &mut [f32], epsilon: f32, scale: &[f32], shift: &[f32]) {
    let [_, mean, factor] = statistics(row, epsilon);
    let parts = row.chunks_exact_mut(row.len() / scale.len());
    for ((part, scale), shift) in parts.zip(scale).zip(shift) {
        part.iter_mut().for_each(|x| *x = (*x - mean) * factor * scale + shift);
    }
}

/// Takes the first element from all, or else the rounding of a large mean would pass for a
/// deviation. Returns that element, the mean that is left, and the reciprocal of the deviation.
fn statistics(row: &mut [f32], epsilon: f32) -> [f32; 3] {
    let (count, first) = (row.len() as f32, row.first().copied().unwrap_or_default());
    row.iter_mut().for_each(|x| *x -= first);
    let mean = Sum::new(row).dispatch() / count;
    [first, mean, (SumSquareSub::new(row, mean).dispatch() / count + epsilon).sqrt().recip()]
}

/// Gives `row` a mean of 0 and a variance of 1, and then scales and shifts each element.
/// Returns the mean that it had, and the reciprocal of its standard deviation.
pub fn normalize(row: &mut [f32], epsilon: f32, scale: &[f32], shift: Option<&[f32]>) -> [f32; 2] {
    let [first, mean, factor] = statistics(row, epsilon);
    row.iter_mut().zip(scale).for_each(|(x, scale)| *x = (*x - mean) * factor * scale);
    row.iter_mut().zip(shift.unwrap_or_default()).for_each(|(x, shift)| *x += shift);
    [first + mean, factor]
}
