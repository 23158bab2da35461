//! One row times a matrix. Each weight is used once, so all depends on how they are read.
#![expect(clippy::needless_range_loop, reason = "indexed loops over arrays unroll into registers")]

use rten_simd::ops::{BitOps, NumOps};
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

/// The same for weights in panels, from the start of one.
pub(super) struct Streams<'a>(pub Dots<'a>);

impl SimdOp for Streams<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Dots { row, mut columns, mut sums } = self.0;
        let lanes = isa.f32().len();
        let width = most_vectors(lanes) * lanes;
        while sums.len() >= width {
            let done = match (most_vectors(lanes), sums.len() >= STREAMS * width) {
                (2, true) => stream::<I, STREAMS, 2>(isa, row, columns, sums),
                (2, false) => stream::<I, 1, 2>(isa, row, columns, sums),
                (_, true) => stream::<I, STREAMS, 4>(isa, row, columns, sums),
                (_, false) => stream::<I, 1, 4>(isa, row, columns, sums),
            };
            (columns, sums) = (&columns[done * row.len()..], &mut sums[done..]);
        }
        for Panel { first, width } in Panel::all(sums.len()) {
            for (x, weights) in row.iter().zip(columns[first * row.len()..].chunks_exact(width)) {
                sums[first..].iter_mut().zip(weights).for_each(|(sum, weight)| *sum += x * weight);
            }
        }
    }
}

/// Returns how many columns it has done.
#[inline(always)]
fn stream<I: Isa, const PANELS: usize, const VECTORS: usize>(
    isa: I,
    row: &[f32],
    weights: &[f32],
    sums: &mut [f32],
) -> usize {
    let (ops, lanes) = (isa.f32(), isa.f32().len());
    let (width, mut totals) = (VECTORS * lanes, [[ops.zero(); VECTORS]; PANELS]);
    assert!(weights.len() >= PANELS * width * row.len());
    for (at, &x) in row.iter().enumerate() {
        for panel in 0..PANELS {
            for vector in 0..VECTORS {
                let start = (panel * row.len() + at) * width + vector * lanes;
                // SAFETY: the panels are within the weights, as was just checked.
                let weight = unsafe { ops.load_ptr(weights.as_ptr().add(start)) };
                totals[panel][vector] = ops.mul_add(ops.splat(x), weight, totals[panel][vector]);
            }
        }
    }
    for (total, sums) in totals.as_flattened().iter().zip(sums.chunks_exact_mut(lanes)) {
        ops.store(ops.add(*total, ops.load(sums)), sums);
    }
    PANELS * width
}
