//! The arithmetic of the operators that do nearly all of a model's.

use super::{Call, product};

/// What starting an operator is taken to cost, in multiplications.
const START_WORK: u64 = 500;

impl Call<'_> {
    /// Those of convolutions and matrix products. A tap in the padding counts too.
    pub fn multiplications(self) -> u64 {
        let count = || {
            let (outputs, weights) = (self.output()?.elements(), self.input(1)?.elements());
            Some(match self.operator.builtin() {
                "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED" => {
                    outputs * weights.checked_div(self.channels()?)?
                }
                "TRANSPOSE_CONV" => {
                    self.input(2)?.elements() * weights.checked_div(self.size(1, 3)?)?
                }
                "BATCH_MATMUL" => {
                    let is_transposed = self.operator.options?.byte(0).ok()? != 0;
                    let depth = self.input(0)?.shape.iter().rev().nth(is_transposed.into())?;
                    product(&[outputs, *depth])
                }
                _ => 0,
            })
        };
        count().unwrap_or(0)
    }

    /// Its start, its multiplications, and one for each element that it writes or that a pool reads.
    pub fn work(self) -> u64 {
        let pool = self.slide().filter(|_| self.operator.inputs.len() == 1);
        let written = self.output().map_or(0, |output| output.elements());
        START_WORK + self.multiplications() + written * pool.map_or(1, |pool| pool.taps())
    }
}
