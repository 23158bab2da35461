//! What TFLite Micro's kernels do that the file does not say.

mod cmsis_nn;
mod esp_nn;
mod multiplications;
mod overlap;
mod records;
mod registry;
mod resize;
mod scratch;
mod window;

use crate::model::{Operator, Subgraph, Tensor};
pub(crate) use overlap::{ELEMENTWISE, Overlap};
pub(crate) use registry::{Kernel, MOST_JOINED, refuse_missing_kernels};

/// An operator and its tensors.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub operator: &'a Operator<'a>,
    pub tensors: &'a [Tensor<'a>],
}

impl Subgraph<'_> {
    pub fn calls(&self) -> impl Iterator<Item = Call<'_>> {
        self.operators.iter().map(|operator| Call { operator, tensors: &self.tensors })
    }
}

impl<'a> Call<'a> {
    pub fn input(self, position: usize) -> Option<&'a Tensor<'a>> {
        Some(&self.tensors[self.operator.input(position)?])
    }

    pub fn output(self) -> Option<&'a Tensor<'a>> {
        Some(&self.tensors[*self.operator.outputs.first()?])
    }

    /// The size of one dimension of an input.
    fn size(self, position: usize, axis: usize) -> Option<u64> {
        self.input(position)?.shape.get(axis).copied()
    }

    /// The size of the output's last dimension.
    fn channels(self) -> Option<u64> {
        self.output()?.shape.last().copied()
    }
}

fn product(sizes: &[u64]) -> u64 {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size))
}
