//! The integer convolution under which channels do not mix.

use super::{IntegerProduct, Terms, WIDTH};
use crate::Workers;
use crate::quantise::vectorised;

/// The most taps whose weights are readied at once, and of which the places are kept.
const TAPS: usize = 64;

pub(super) fn run(product: &IntegerProduct, terms: &Terms, output: &mut [u8], workers: &Workers) {
    let (window, channels, bytes) = (&product.window, product.groups, terms.output_width());
    let length = window.axes[2].output * channels * bytes;
    workers.for_each_piece(output, length, length * window.taps() / 8, &|top, rows| {
        vectorised(
            #[inline(always)]
            || {
                for first in (0..channels).step_by(WIDTH) {
                    let strip = Strip::new(product, terms, first);
                    for (row, output) in (top..).zip(rows.chunks_exact_mut(length)) {
                        strip.row(row, output);
                    }
                }
            },
        );
    });
}

/// Some adjacent channels.
struct Strip<'a> {
    product: &'a IntegerProduct,
    terms: &'a Terms<'a>,
    first: usize,
    count: usize,
    columns: super::Columns,
    /// Less their zeros, by tap.
    weights: [[i16; WIDTH]; TAPS],
    /// The bytes from a window's first tap to each.
    offsets: [usize; TAPS],
    /// What the input's zero adds to a window that has no padding.
    excess: [i32; WIDTH],
}

impl<'a> Strip<'a> {
    #[inline(always)]
    fn new(product: &'a IntegerProduct, terms: &'a Terms, first: usize) -> Self {
        let (count, columns) = (WIDTH.min(product.groups - first), terms.columns(first));
        let (weights, offsets, excess) = ([[0; WIDTH]; TAPS], [0; TAPS], [0; WIDTH]);
        let mut strip = Self { product, terms, first, count, columns, weights, offsets, excess };
        let [_, height, width] = product.window.axes.map(|axis| axis.kernel);
        for tap in 0..TAPS.min(product.window.taps()) {
            let at = [tap / width / height, tap / width % height, tap % width];
            let axes = product.window.axes.iter().zip(at);
            let pixels =
                axes.fold(0, |pixels, (axis, at)| pixels * axis.input + at * axis.dilation);
            (strip.weights[tap], strip.offsets[tap]) =
                (strip.weights_of(tap), pixels * product.groups);
            for (excess, weight) in strip.excess.iter_mut().zip(strip.weights[tap]) {
                *excess += terms.grid.zero * i32::from(weight);
            }
        }
        strip
    }

    /// The strip's bytes at `start`. Lanes past its end hold anything.
    #[inline(always)]
    fn lanes(&self, bytes: &[u8], start: usize) -> [u8; WIDTH] {
        bytes[start..].first_chunk().copied().unwrap_or_else(|| {
            let mut lanes = [0; WIDTH];
            lanes[..self.count].copy_from_slice(&bytes[start..][..self.count]);
            lanes
        })
    }

    #[inline(always)]
    fn weights_of(&self, tap: usize) -> [i16; WIDTH] {
        let flip = if self.terms.is_signed { 0 } else { 0x80 };
        let bytes = self.lanes(self.terms.weights, tap * self.product.groups + self.first);
        std::array::from_fn(|at| {
            i16::from((bytes[at] ^ flip) as i8) - self.columns.zeros[at] as i16
        })
    }

    #[inline(always)]
    fn row(&self, row: usize, output: &mut [u8]) {
        let (window, channels) = (&self.product.window, self.product.groups);
        let (Terms { input, grid, .. }, taps) = (*self.terms, window.taps());
        let ([depth, height, width], bytes) = (window.axes, self.terms.output_width());
        let [image, z, y, _] = window.locate(row * width.output);
        let (planes, lines) = (depth.taps_inside(z), height.taps_inside(y));
        let is_inside = taps <= TAPS && planes.len() * lines.len() == depth.kernel * height.kernel;
        let start_of = |plane, line, x, column| {
            let top = (image * depth.input + depth.source(z, plane)) * height.input;
            let pixel = (top + height.source(y, line)) * width.input + width.source(x, column);
            pixel * channels + self.first
        };
        for x in 0..width.output {
            let (mut sums, columns) = ([0; WIDTH], width.taps_inside(x));
            if is_inside && columns.len() == width.kernel {
                let start = start_of(0, 0, x, 0);
                for (weights, offset) in self.weights[..taps].iter().zip(&self.offsets) {
                    let bytes = self.lanes(input, start + offset);
                    for lane in 0..WIDTH {
                        sums[lane] += i32::from(bytes[lane] ^ grid.flip) * i32::from(weights[lane]);
                    }
                }
                sums.iter_mut().zip(self.excess).for_each(|(sum, excess)| *sum -= excess);
            } else {
                for plane in planes.clone() {
                    for line in lines.clone() {
                        for column in columns.clone() {
                            let tap = (plane * height.kernel + line) * width.kernel + column;
                            let weights =
                                if tap < TAPS { self.weights[tap] } else { self.weights_of(tap) };
                            let bytes = self.lanes(input, start_of(plane, line, x, column));
                            for lane in 0..WIDTH {
                                sums[lane] += grid.steps(bytes[lane]) * i32::from(weights[lane]);
                            }
                        }
                    }
                }
            }
            let target = &mut output[(x * channels + self.first) * bytes..][..self.count * bytes];
            self.terms.store(sums, &self.columns, target);
        }
    }
}
