//! One row times weights that lie by column, which are then best read as they lie.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

/// Adds to each of `sums` the product of `row` and its own column.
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
