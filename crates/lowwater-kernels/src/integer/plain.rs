//! The innermost loops of integer products, for any processor.

use bytemuck::Pod;

use super::{Columns, Finish, PLACES, Pair, QUAD, Rows, TALL, WIDTH, put};

pub(super) trait Loops: Copy + Sync {
    /// A sum for each column of a panel.
    type Row: Pod;
    /// What a task keeps from one call to the next.
    type Scratch: Default;

    /// Compiles `work`, which must be inlined, with the instructions that these loops use.
    fn enter(self, work: impl FnOnce());

    /// Readies `rows`, whose levels have this `zero`, to be multiplied by so many `panels`.
    fn prepare(self, _rows: Rows, _zero: i32, _panels: usize, _scratch: &mut Self::Scratch) {}

    /// Sets the first few `sums` to the products of a tile with a panel. The tiles of one panel
    /// come in order.
    fn multiply(
        self,
        rows: Rows,
        top: usize,
        panel: &[u8],
        scratch: &mut Self::Scratch,
        sums: &mut [Self::Row; TALL],
    );

    /// Adds the levels under two taps, each times its own weight.
    fn weigh(self, sums: Self::Row, bytes: [[u8; WIDTH]; 2], flip: u8, weights: &Pair)
    -> Self::Row;

    /// How far the level of each byte lies above `zero`.
    fn steps(self, bytes: [u8; WIDTH], flip: u8, zero: i16) -> [i16; WIDTH];

    /// Writes as many results as `target` has room for. Where the weights have zeros, `total` is
    /// the sum of what they were multiplied by.
    fn store(
        self,
        sums: Self::Row,
        total: Option<i32>,
        own: &Columns,
        finish: Finish,
        target: &mut [u8],
    );
}

#[derive(Clone, Copy)]
pub(super) struct Plain;

impl Loops for Plain {
    type Row = [i32; WIDTH];
    type Scratch = ();

    fn enter(self, work: impl FnOnce()) {
        work();
    }

    fn multiply(
        self,
        rows: Rows,
        top: usize,
        panel: &[u8],
        (): &mut (),
        sums: &mut [Self::Row; TALL],
    ) {
        for (row, sums) in rows.tile(top).chunks_exact(rows.depth).zip(sums) {
            *sums = [0; WIDTH];
            for (steps, weights) in row.as_chunks::<QUAD>().0.iter().zip(panel.chunks(QUAD * WIDTH))
            {
                // The order is its own inverse.
                let steps = PLACES.map(|place| i32::from(steps[place]));
                for (sum, quad) in sums.iter_mut().zip(weights.as_chunks::<QUAD>().0) {
                    *sum += (0..QUAD).map(|at| steps[at] * i32::from(quad[at] as i8)).sum::<i32>();
                }
            }
        }
    }

    fn weigh(
        self,
        sums: Self::Row,
        bytes: [[u8; WIDTH]; 2],
        flip: u8,
        weights: &Pair,
    ) -> Self::Row {
        let term = |tap: usize, lane: usize| {
            i32::from(bytes[tap][lane] ^ flip) * i32::from(weights[lane][tap])
        };
        std::array::from_fn(|lane| sums[lane] + term(0, lane) + term(1, lane))
    }

    fn steps(self, bytes: [u8; WIDTH], flip: u8, zero: i16) -> [i16; WIDTH] {
        bytes.map(|byte| i16::from(byte ^ flip) - zero)
    }

    fn store(
        self,
        sums: Self::Row,
        total: Option<i32>,
        own: &Columns,
        finish: Finish,
        target: &mut [u8],
    ) {
        let excess = |lane: usize| own.zeros[lane].wrapping_mul(total.unwrap_or(0));
        let sums: Self::Row =
            std::array::from_fn(|at| sums[at].wrapping_sub(excess(at)).wrapping_add(own.bias[at]));
        let mut floats: [f32; WIDTH] = std::array::from_fn(|at| sums[at] as f32 * own.factors[at]);
        match finish {
            Finish::Sums => put(sums, target),
            Finish::Floats(_) => {
                floats.iter_mut().zip(&own.shifts).for_each(|(x, shift)| *x += shift);
                put(floats, target);
            }
            Finish::Bytes(_, grid) => put(floats.map(|x| grid.byte(x, own.bounds)), target),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{IntegerProduct, Terms};
    use super::*;
    use crate::quantise::Grid;
    use crate::{Axis, Window, Workers};

    /// Only this reaches the plain loops on a processor that has faster ones.
    #[test]
    fn they_agree_with_the_fastest() {
        let noise =
            |count: usize| Vec::from_iter((0..count).map(|at| (at * at / 7 + at * 37) as u8));
        let axis = Axis { kernel: 3, pad_before: 1, pad_after: 1, ..Axis::pointwise(9) };
        let window = Window { images: 1, axes: [Axis::pointwise(1), axis, axis] };
        let (workers, grid) = (Workers::new(1).unwrap(), Grid::new(0.5, 200, true));
        let finishes = [Finish::Sums, Finish::Floats(&[0.25]), Finish::Bytes([-40.0, 99.0], grid)];
        for (groups, channels, columns, weights) in [(1, 5, 20, 32 * 48), (20, 1, 1, 20 * 9)] {
            let product = IntegerProduct { window, groups, channels, columns };
            let (input, weights) = (&noise(81 * groups * channels), &noise(weights));
            for finish in finishes {
                let (scales, zeros, bias) = (&[0.002], &[100], &[-77]);
                let terms =
                    Terms { input, grid, weights, is_signed: false, scales, zeros, bias, finish };
                let [mut fast, mut plain] = [0; 2].map(|_| vec![0; 81 * 20 * terms.output_width()]);
                product.run(&terms, &mut fast, &workers);
                product.run_with(Plain, &terms, &mut plain, &workers);
                assert!(fast == plain && plain.iter().any(|&byte| byte != plain[0]));
            }
        }
    }
}
