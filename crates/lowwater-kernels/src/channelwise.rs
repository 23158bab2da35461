//! Windows under which channels do not mix: depthwise convolution and pooling.
#![expect(clippy::needless_range_loop, reason = "indexed loops over arrays unroll into registers")]

use std::ops::Range;

use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdOp, SimdUnaryOp};

use crate::{Activation, Axis, Factors, Window, Workers};

/// Pixels of a row that share each load of the weights.
const SPAN: usize = 16;

/// How the pixels under a window become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    /// By weights of shape `[taps, channels]`.
    Weighted,
    /// The greatest.
    Max,
    /// The mean of those in the image.
    Mean,
    /// The mean, with the padding as zeros.
    PaddedMean,
}

/// A depthwise convolution or a pool.
#[derive(Clone, Debug)]
pub struct Channelwise {
    /// The input pixels that each output pixel reads.
    pub window: Window,
    /// Channels of the input and of the output.
    pub channels: usize,
    /// What is done with them.
    pub combine: Combine,
    /// Applied last.
    pub activation: Activation,
}

impl Channelwise {
    /// Panics if a slice has the wrong length.
    pub fn run(&self, factors: Factors, output: &mut [f32], workers: &Workers) {
        let Self { window, channels, .. } = self;
        assert_eq!(factors.input.len(), window.input_pixels() * channels);
        assert_eq!(output.len(), window.output_pixels() * channels);
        assert!(factors.bias.is_none_or(|bias| bias.len() == *channels));
        let is_weighted = self.combine == Combine::Weighted;
        assert!(!is_weighted || factors.weights.len() == window.taps() * channels);
        let length = window.axes[2].output * channels;
        workers.for_each_piece(output, length, length * window.taps() / 4, &|first, rows| {
            for (row, output) in (first..).zip(rows.chunks_exact_mut(length)) {
                let at = window.locate(row * window.axes[2].output);
                Row { kernel: self, factors, at, output }.dispatch();
                self.activation.split().1.apply(output);
            }
        });
    }
}

/// One row of one output image.
struct Row<'a> {
    kernel: &'a Channelwise,
    factors: Factors<'a>,
    at: [usize; 4],
    output: &'a mut [f32],
}

impl SimdOp for Row<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        let (lanes, channels) = (isa.f32().len(), self.kernel.channels);
        let (mut first, inner) = (0, self.inner(isa));
        while first < channels {
            first += match (channels - first) / lanes {
                0 => self.strip::<I, 1, true>(isa, first, 0..0),
                1 => self.strip::<I, 1, false>(isa, first, inner.clone()),
                2..6 => self.strip::<I, 2, false>(isa, first, inner.clone()),
                _ => self.strip::<I, 6, false>(isa, first, inner.clone()),
            };
        }
    }
}

impl Row<'_> {
    /// Where a 3 × 3 convolution lies wholly in the image, computes every whole vector of channels
    /// with its weights in registers. Returns those pixels.
    #[inline(always)]
    fn inner<I: Isa>(&mut self, isa: I) -> Range<usize> {
        let &Channelwise { window, channels, combine, activation } = self.kernel;
        let (Factors { input, weights, bias, .. }, [image, _, y, _]) = (self.factors, self.at);
        let (ops, [depth, height, width]) = (isa.f32(), window.axes);
        let is_square = depth == Axis::pointwise(1) && [height.kernel, width.kernel] == [3; 2];
        let is_whole = |x: &usize| width.taps_inside(*x).len() == 3;
        let (Some(start), Some(last)) =
            ((0..width.output).find(is_whole), (0..width.output).rfind(is_whole))
        else {
            return 0..0;
        };
        if combine != Combine::Weighted || !is_square || height.taps_inside(y).len() < 3 {
            return 0..0;
        }
        let (clamp, across) = (activation.split().0, width.dilation * channels);
        let down = height.dilation * width.input * channels;
        // A few pixels at a time, so that their inputs stay in the first-level cache.
        for left in (start..=last).step_by(SPAN) {
            let corner =
                (image * height.input + height.source(y, 0)) * width.input + width.source(left, 0);
            for first in (0..channels / ops.len()).map(|vector| vector * ops.len()) {
                let mut taps = [ops.zero(); 9];
                for tap in 0..9 {
                    taps[tap] = ops.load(&weights[tap * channels + first..]);
                }
                let bias =
                    if let Some(bias) = bias { ops.load(&bias[first..]) } else { ops.zero() };
                let mut source = input.as_ptr().wrapping_add(corner * channels + first);
                for x in left..(left + SPAN).min(last + 1) {
                    let mut sum = bias;
                    for tap in 0..9 {
                        // SAFETY: the window is in the image, whose length `run` checked.
                        let value =
                            unsafe { ops.load_ptr(source.add(tap / 3 * down + tap % 3 * across)) };
                        sum = ops.mul_add(value, taps[tap], sum);
                    }
                    ops.store(clamp.eval(isa, sum), &mut self.output[x * channels + first..]);
                    source = source.wrapping_add(width.stride * channels);
                }
            }
        }
        start..last + 1
    }

    /// Computes some channels, from `first`, of each pixel that is not `done`. Returns how many.
    #[inline(always)]
    fn strip<I: Isa, const VECTORS: usize, const IS_PARTIAL: bool>(
        &mut self,
        isa: I,
        first: usize,
        done: Range<usize>,
    ) -> usize {
        let ops = isa.f32();
        let &Channelwise { window, channels, combine, activation } = self.kernel;
        let (Factors { input, weights, bias, .. }, [image, z, y, _]) = (self.factors, self.at);
        let (lanes, [depth, height, width]) = (ops.len(), window.axes);
        let mask = ops.first_n_mask(lanes.min(channels - first));
        macro_rules! load {
            ($slice:expr, $pixel:expr, $vector:expr) => {{
                let at = $slice.as_ptr().wrapping_add($pixel * channels + first + $vector * lanes);
                // SAFETY: the strip lies within the channels, only taps inside the image are
                // visited, and `run` checked the lengths.
                unsafe { if IS_PARTIAL { ops.load_ptr_mask(at, mask) } else { ops.load_ptr(at) } }
            }};
        }
        let blank = ops.splat(if combine == Combine::Max { f32::NEG_INFINITY } else { 0.0 });
        let mut start = [blank; VECTORS];
        if let Some(bias) = bias {
            for vector in 0..VECTORS {
                start[vector] = load!(bias, 0, vector);
            }
        }
        let (clamp, planes, rows) =
            (activation.split().0, depth.taps_inside(z), height.taps_inside(y));
        for x in (0..done.start).chain(done.end..width.output) {
            let (mut results, columns) = (start, width.taps_inside(x));
            for plane in planes.clone() {
                let top = (image * depth.input + depth.source(z, plane)) * height.input;
                for row in rows.clone() {
                    let left = (top + height.source(y, row)) * width.input;
                    for column in columns.clone() {
                        let pixel = left + width.source(x, column);
                        let tap = (plane * height.kernel + row) * width.kernel + column;
                        for vector in 0..VECTORS {
                            let (value, so_far) = (load!(input, pixel, vector), results[vector]);
                            results[vector] = match combine {
                                Combine::Weighted => {
                                    ops.mul_add(value, load!(weights, tap, vector), so_far)
                                }
                                Combine::Max => ops.select(value, so_far, ops.gt(value, so_far)),
                                _ => ops.add(value, so_far),
                            };
                        }
                    }
                }
            }
            let count = match combine {
                Combine::Mean => planes.len() * rows.len() * columns.len(),
                Combine::PaddedMean => window.taps(),
                _ => 1,
            };
            for vector in 0..VECTORS {
                let mut result = results[vector];
                if count > 1 {
                    result = ops.div(result, ops.splat(count as f32));
                }
                let result = clamp.eval(isa, result);
                let target = &mut self.output[x * channels + first + vector * lanes..];
                if IS_PARTIAL {
                    // SAFETY: the mask covers the channels that this pixel has left.
                    unsafe { ops.store_ptr_mask(result, target.as_mut_ptr(), mask) };
                } else {
                    ops.store(result, target);
                }
            }
        }
        VECTORS * lanes
    }
}
