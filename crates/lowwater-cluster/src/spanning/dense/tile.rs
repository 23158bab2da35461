//! The innermost loop of a sweep, which keeps a tile of dot products in registers.

use fearless_simd::prelude::*;

/// Candidates in a tile.
pub const ROWS: usize = 6;

/// For each of `rows` and each query of `panel`, the row's entry in `starts` plus their dot product.
#[inline(always)]
pub fn products<S: Simd, const VECTORS: usize>(
    simd: S,
    panel: &[[S::f32s; VECTORS]],
    rows: &[f32],
    starts: &[f32],
) -> [[S::f32s; VECTORS]; ROWS] {
    let dimensions = panel.len();
    let rows: [&[f32]; ROWS] = std::array::from_fn(|row| &rows[row * dimensions..][..dimensions]);
    let mut sums = [[S::f32s::splat(simd, 0.0); VECTORS]; ROWS];
    for (sums, &start) in sums.iter_mut().zip(&starts[..ROWS]) {
        *sums = [S::f32s::splat(simd, start); VECTORS];
    }
    for (axis, queries) in panel.iter().enumerate() {
        for (sums, row) in sums.iter_mut().zip(rows) {
            let value = S::f32s::splat(simd, row[axis]);
            for (sum, &queries) in sums.iter_mut().zip(queries) {
                *sum = queries.mul_add(value, *sum);
            }
        }
    }
    sums
}
