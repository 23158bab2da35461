//! Transposed convolutions, in which each input pixel adds to a window of the output.

use crate::{Activation, Factors, Product, WeightOrder, Window, Workers};

/// About the most floats of the workspace.
const MOST_FLOATS: usize = 1 << 18;
/// Input pixels that are multiplied at once, at the least.
const LEAST_ROWS: usize = 48;

/// A transposed convolution. Its weights are `[input channels, columns, taps]`.
#[derive(Clone, Debug)]
pub struct Spread {
    /// That of the convolution which would take the output to the input.
    pub window: Window,
    /// Sets of channels that do not mix.
    pub groups: usize,
    /// Input channels of a group.
    pub channels: usize,
    /// Output channels of a group.
    pub columns: usize,
    /// How the weights lie, as a matrix with a row for each input channel. Groups need `ByRow`.
    pub order: WeightOrder,
}

impl Spread {
    /// Floats that one input pixel adds.
    fn width(&self) -> usize {
        self.groups * self.columns * self.window.taps()
    }

    /// The floats of scratch space that it needs.
    pub fn workspace(&self) -> usize {
        let rows = LEAST_ROWS.max(MOST_FLOATS / self.width().max(1));
        rows.min(self.window.output_pixels()) * self.width()
    }

    /// Panics if a slice is too short.
    pub fn run(
        &self,
        factors: Factors,
        output: &mut [f32],
        workspace: &mut [f32],
        workers: &Workers,
    ) {
        let &Self { window, groups, channels, columns, .. } = self;
        for pixel in output.chunks_exact_mut(groups * columns) {
            match factors.bias {
                Some(bias) => pixel.copy_from_slice(bias),
                None => pixel.fill(0.0),
            }
        }
        let (width, taps, pixels) = (self.width(), window.taps(), window.output_pixels());
        let [_, tall, wide] = window.axes.map(|axis| axis.kernel);
        let height = (self.workspace() / width).max(1);
        for top in (0..pixels).step_by(height) {
            let rows = top..pixels.min(top + height);
            let input =
                &factors.input[rows.start * groups * channels..rows.end * groups * channels];
            let terms = &mut workspace[..rows.len() * width];
            self.multiply(Factors { input, bias: None, ..factors }, terms, workers);
            for (at, terms) in window.pixels(rows).zip(terms.chunks_exact(width)) {
                for tap in 0..taps {
                    let place = [tap / wide / tall, tap / wide % tall, tap % wide];
                    let Some(pixel) = window.source(at, place) else { continue };
                    let sums = &mut output[pixel * groups * columns..][..groups * columns];
                    sums.iter_mut()
                        .zip(terms.chunks_exact(taps))
                        .for_each(|(sum, it)| *sum += it[tap]);
                }
            }
        }
    }

    fn multiply(&self, factors: Factors, terms: &mut [f32], workers: &Workers) {
        let &Self { groups, channels, order, .. } = self;
        let columns = self.width() / groups;
        if groups == 1 {
            let (window, activation) = (Window::pointwise(terms.len() / columns), Activation::NONE);
            let product = Product {
                window,
                groups,
                channels,
                columns,
                order,
                accumulates: false,
                activation,
            };
            return product.run(factors, terms, workers);
        }
        for (index, sums) in terms.chunks_exact_mut(columns).enumerate() {
            let weights =
                factors.weights[index % groups * channels * columns..].chunks_exact(columns);
            sums.fill(0.0);
            for (x, weights) in factors.input[index * channels..][..channels].iter().zip(weights) {
                sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += x * weight);
            }
        }
    }
}
