//! Matrix products and convolutions, as one kernel. Its left operand is read where it lies, a
//! run of channels at a time, so there is no unfolded copy of an image and no scratch space.

mod dots;
mod narrow;
mod packing;
mod tile;

use std::ops::Range;

use rten_simd::SimdOp;

use crate::activation::Clamp;
use crate::{Activation, Window, Workers};
use dots::{Dots, STREAMS, Streams};
pub use narrow::{Blocks, Narrow};
pub use packing::{Packing, Stored};
use packing::{Panel, WIDEST};
use tile::{Block, Place, Run, TALL};

/// The most rows of the weights that one pass uses, so that they stay in the second-level cache.
const BLOCK_DEPTH: usize = 1024;
/// The most weights that a pass rearranges or widens first.
const STAGED_FLOATS: usize = 96 * WIDEST;
/// The most runs in one pass.
const BLOCK_RUNS: usize = 64;
/// Output rows that share each pass.
const BLOCK_ROWS: usize = 32 * TALL;
/// Multiplications that are worth waking a thread for.
const LEAST_WORK: usize = 1 << 18;

/// `output = activation(input * weights + bias + output?)`, with a row for each pixel.
#[derive(Clone, Debug)]
pub struct Product {
    /// The input rows that each output row reads.
    pub window: Window,
    /// Sets of channels that do not mix.
    pub groups: usize,
    /// Input channels of a group.
    pub channels: usize,
    /// Output channels of a group.
    pub columns: usize,
    /// How the weights lie.
    pub order: WeightOrder,
    /// Whether the output already holds something to add.
    pub accumulates: bool,
    /// Applied last.
    pub activation: Activation,
}

/// How the weights of a [`Product`] lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightOrder {
    /// As [`Packing::panels`] has them, which is the fastest.
    Panels,
    /// `[taps, channels, columns]`, with the columns of all groups side by side.
    ByRow,
    /// `[groups, columns, channels, taps]`. Each pass rearranges its part on the stack.
    ByColumn,
}

/// What a kernel with weights reads.
#[derive(Clone, Copy, Default)]
pub struct Factors<'a> {
    /// Pixels or rows.
    pub input: &'a [f32],
    /// In the order that the kernel asks for.
    pub weights: &'a [f32],
    /// What a product reads in place of `weights`.
    pub narrow: Option<Narrow<'a>>,
    /// One for each output channel.
    pub bias: Option<&'a [f32]>,
}

/// The output, of which each task writes a rectangle that no other touches.
struct Shared(*mut f32);

// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Product {
    /// The lengths of the input, the weights and the output.
    pub fn sizes(&self) -> [usize; 3] {
        let (window, width) = (&self.window, self.groups * self.columns);
        let input = window.input_pixels() * self.groups * self.channels;
        [input, window.taps() * self.channels * width, window.output_pixels() * width]
    }

    /// Panics if a slice has the wrong length.
    pub fn run(&self, factors: Factors, output: &mut [f32], workers: &Workers) {
        let [inputs, weights, outputs] = self.sizes();
        assert_eq!([factors.input.len(), output.len()], [inputs, outputs]);
        assert!(factors.narrow.is_some() || factors.weights.len() == weights);
        assert!(factors.bias.is_none_or(|bias| bias.len() == self.groups * self.columns));
        if output.is_empty() {
            return;
        }
        let is_one_row = self.window == Window::pointwise(1) && self.groups == 1;
        if is_one_row && self.order != WeightOrder::ByRow && factors.narrow.is_none() {
            return self.dots(factors, output, workers);
        }
        let work = output.len() * self.window.taps() * self.channels;
        let threads = workers.count().min(work / LEAST_WORK);
        let wanted = if threads > 1 { 4 * threads } else { 1 };
        let rows = self.window.output_pixels();
        let panels = Panel::all(self.columns).count();
        // Dividing the columns first lets each thread read only its own weights.
        let across = panels.min(wanted.div_ceil(rows.div_ceil(BLOCK_ROWS) * self.groups));
        let down = rows.div_ceil(BLOCK_ROWS).max(wanted.div_ceil(across * self.groups));
        let height = rows.div_ceil(down).next_multiple_of(TALL);
        let output = &Shared(output.as_mut_ptr());
        workers.for_each(rows.div_ceil(height) * self.groups * across, &|task| {
            let (part, group) = (task % across, task / across % self.groups);
            let top = task / across / self.groups * height;
            let chosen = panels * part / across..panels * (part + 1) / across;
            self.rectangle(factors, output, group, top..rows.min(top + height), chosen);
        });
    }

    fn dots(&self, factors: Factors, output: &mut [f32], workers: &Workers) {
        let unit = STREAMS * WIDEST;
        workers.for_each_piece(output, unit, unit * self.channels / 4, &|piece, sums| {
            let first = piece * unit;
            if !self.accumulates {
                sums.fill(0.0);
            }
            let columns = &factors.weights[first * self.channels..];
            let dots = Dots { row: factors.input, columns, sums };
            if self.order == WeightOrder::Panels {
                Streams(dots).dispatch()
            } else {
                dots.dispatch()
            }
            let bias = factors.bias.map_or(&[][..], |bias| &bias[first..]);
            sums.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
            self.activation.apply(sums);
        });
    }

    fn rectangle(
        &self,
        factors: Factors,
        output: &Shared,
        group: usize,
        rows: Range<usize>,
        panels: Range<usize>,
    ) {
        let (clamp, remaining) = self.activation.split();
        let (width, depth) = (self.groups * self.columns, self.window.taps() * self.channels);
        let mut places = [Place::Inside(0); BLOCK_ROWS];
        let last_tap = self.window.axes.map(|axis| axis.kernel - 1);
        for (place, at) in places.iter_mut().zip(self.window.pixels(rows.clone())) {
            let corners = self.window.source(at, [0; 3]).zip(self.window.source(at, last_tap));
            let inside = |(first, _)| Place::Inside(first * self.groups * self.channels);
            *place = corners.map_or(Place::Border(at), inside);
        }
        let mut runs = [Run::default(); BLOCK_RUNS];
        let mut staged = None;
        for panel in Panel::all(self.columns).take(panels.end).skip(panels.start) {
            let column = group * self.columns + panel.first;
            let is_staged = factors.narrow.is_some() || self.order == WeightOrder::ByColumn;
            let most = if is_staged { STAGED_FLOATS / panel.width } else { usize::MAX };
            let mut done = 0;
            loop {
                let (count, end) = self.next_runs(done, most.min(BLOCK_DEPTH), &mut runs);
                let from = |start| factors.weights.get(start..).unwrap_or_default();
                let (weights, weight_stride) = match self.order {
                    _ if is_staged => {
                        #[expect(clippy::unnecessary_lazy_evaluations, reason = "it is large")]
                        let staged = staged.get_or_insert_with(|| [0.0; STAGED_FLOATS]);
                        let staged = &mut staged[..(end - done) * panel.width];
                        let (panel, rows) = (Panel { first: column, ..panel }, done..end);
                        match factors.narrow {
                            Some(narrow) => narrow.stage(self, panel, rows, staged),
                            None => self.gather(factors.weights, panel, rows, staged, |x| x),
                        }
                        (&*staged, panel.width)
                    }
                    WeightOrder::Panels => (from(column * depth + done * panel.width), panel.width),
                    _ => (from(column + done * width), width),
                };
                let block = Block {
                    window: &self.window,
                    places: &places[..rows.len()],
                    rows: rows.clone(),
                    runs: &runs[..count],
                    input: factors.input.get(group * self.channels..).unwrap_or_default(),
                    input_stride: self.groups * self.channels,
                    weights,
                    weight_stride,
                    width: panel.width,
                    bias: factors.bias.filter(|_| done == 0).map(|bias| &bias[column..]),
                    accumulates: self.accumulates || done > 0,
                    clamp: if end == depth { clamp } else { Clamp::NONE },
                    output: output.0.wrapping_add(column),
                    output_stride: width,
                };
                block.dispatch();
                done = end;
                if done == depth {
                    break;
                }
            }
            for row in rows.clone().filter(|_| remaining != Activation::NONE) {
                let first = output.0.wrapping_add(row * width + column);
                // SAFETY: this is a row of this task's rectangle.
                remaining.apply(unsafe { std::slice::from_raw_parts_mut(first, panel.width) });
            }
        }
    }

    /// Gathers some rows of a panel from weights that lie by column.
    fn gather<T: Copy>(
        &self,
        weights: &[T],
        panel: Panel,
        rows: Range<usize>,
        staged: &mut [f32],
        widen: impl Fn(T) -> f32,
    ) {
        let (taps, depth) = (self.window.taps(), self.window.taps() * self.channels);
        for (row, target) in rows.zip(staged.chunks_exact_mut(panel.width)) {
            let first = panel.first * depth + row % self.channels * taps + row / self.channels;
            let weights = weights[first..].iter().step_by(depth);
            target.iter_mut().zip(weights).for_each(|(target, &weight)| *target = widen(weight));
        }
    }

    /// Lists one pass's runs from row `start` of the weights. Returns their count and their end.
    fn next_runs(&self, start: usize, most: usize, runs: &mut [Run; BLOCK_RUNS]) -> (usize, usize) {
        let [_, height, width] = self.window.axes.map(|axis| axis.kernel);
        let end = (self.window.taps() * self.channels).min(start + most);
        let (mut count, mut at) = (0, start);
        while at < end && count < BLOCK_RUNS {
            let (tap, channel) = (at / self.channels, at % self.channels);
            let length = (self.channels - channel).min(end - at);
            let tap = [tap / width / height, tap / width % height, tap % width];
            let axes = self.window.axes.iter().zip(tap);
            let pixels =
                axes.fold(0, |pixels, (axis, tap)| pixels * axis.input + tap * axis.dilation);
            let offset = pixels * self.groups * self.channels + channel;
            runs[count] = Run { tap, channel, length, offset };
            (count, at) = (count + 1, at + length);
        }
        (count, at)
    }
}
