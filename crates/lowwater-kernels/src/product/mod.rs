//! Matrix products and convolutions, as one kernel. Its left operand is read where it lies, a
//! run of channels at a time, so there is no unfolded copy of an image and no scratch space.

mod blocks;
mod dots;
mod narrow;
mod packing;
mod tile;
mod winograd;

use std::ops::Range;

use rten_simd::SimdOp;

use crate::activation::Clamp;
use crate::{Activation, Window, Workers};
use blocks::BlockDots;
pub use blocks::Blocks;
use dots::{Dots, Floats, STREAMS, Streams};
pub use narrow::{Narrow, Short};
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

#[repr(align(64))]
struct Aligned<const FLOATS: usize>([f32; FLOATS]);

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

    fn check(&self, factors: Factors, output: &[f32]) {
        let [inputs, weights, outputs] = self.sizes();
        assert_eq!([factors.input.len(), output.len()], [inputs, outputs]);
        assert!(factors.narrow.is_some() || factors.weights.len() == weights);
        assert!(factors.bias.is_none_or(|bias| bias.len() == self.groups * self.columns));
    }

    /// Panics if a slice has the wrong length.
    pub fn run(&self, factors: Factors, output: &mut [f32], workers: &Workers) {
        self.check(factors, output);
        if output.is_empty() {
            return;
        }
        let is_one_row = self.window == Window::pointwise(1) && self.groups == 1;
        let can_stream = match self.order {
            WeightOrder::Panels => match factors.narrow {
                Some(Narrow::Blocks(blocks)) => {
                    self.channels.is_multiple_of(blocks.length) && Panel::are_full(self.columns)
                }
                _ => true,
            },
            WeightOrder::ByColumn => factors.narrow.is_none(),
            WeightOrder::ByRow => false,
        };
        if is_one_row && can_stream {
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
            let (row, start) = (factors.input, first * self.channels);
            match factors.narrow {
                Some(Narrow::Shorts(short, bits)) => short.stream(row, &bits[start..], sums),
                Some(Narrow::Blocks(blocks)) => BlockDots { blocks, row, first, sums }.dispatch(),
                _ if self.order == WeightOrder::Panels => {
                    Streams::<Floats> { row, columns: &factors.weights[start..], sums }.dispatch();
                }
                _ => Dots { row, columns: &factors.weights[start..], sums }.dispatch(),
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
        let clamp = self.activation.split().0;
        let (width, depth) = (self.groups * self.columns, self.window.taps() * self.channels);
        let mut places;
        let places = if self.window.is_pointwise() {
            &[][..]
        } else {
            places = [Place::Inside(0); BLOCK_ROWS];
            let last = self.window.axes.map(|axis| axis.kernel - 1);
            for (place, at) in places.iter_mut().zip(self.window.pixels(rows.clone())) {
                let corners = self.window.source(at, [0; 3]).zip(self.window.source(at, last));
                let inside = |(first, _)| Place::Inside(first * self.groups * self.channels);
                *place = corners.map_or(Place::Border(at), inside);
            }
            &places[..rows.len()]
        };
        let [mut runs, mut joined] = [[Run::default(); BLOCK_RUNS]; 2];
        let mut staged = None;
        let panels = || Panel::all(self.columns).take(panels.end).skip(panels.start);
        // Rows that lie far apart would compete for the same few sets of the cache.
        let is_spread = self.order == WeightOrder::ByRow && width > 2 * WIDEST;
        for panel in panels() {
            let column = group * self.columns + panel.first;
            let is_staged = factors.narrow.is_some() || self.order == WeightOrder::ByColumn;
            let most =
                if is_staged || is_spread { STAGED_FLOATS / panel.width } else { usize::MAX };
            let mut done = 0;
            loop {
                let (count, end) = self.next_runs(done, most.min(BLOCK_DEPTH), &mut runs);
                let from = |start| factors.weights.get(start..).unwrap_or_default();
                let (weights, weight_stride) = match self.order {
                    _ if is_staged || is_spread && rows.len() > 2 * TALL => {
                        #[expect(clippy::unnecessary_lazy_evaluations, reason = "it is large")]
                        let staged = staged.get_or_insert_with(|| Aligned([0.0; STAGED_FLOATS]));
                        let staged = &mut staged.0[..(end - done) * panel.width];
                        let (panel, rows) = (Panel { first: column, ..panel }, done..end);
                        match factors.narrow {
                            Some(narrow) => narrow.stage(self, panel, rows, staged),
                            None => self.stage(factors.weights, panel, rows, staged, copy),
                        }
                        (&*staged, panel.width)
                    }
                    WeightOrder::Panels => (from(column * depth + done * panel.width), panel.width),
                    _ => (from(column + done * width), width),
                };
                let block = Block {
                    window: &self.window,
                    places,
                    rows: rows.clone(),
                    runs: &runs[..count],
                    joined: Run::join(&runs[..count], &mut joined),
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
        }
        let (Range { start, end }, first) = (Panel::span(panels()), group * self.columns);
        // SAFETY: this is the task's rectangle.
        unsafe { self.activate(output, rows, first + start..first + end) };
    }

    /// Applies the part of the activation that the tiles have not.
    ///
    /// # Safety
    ///
    /// Nothing else uses this rectangle of the output meanwhile.
    #[inline]
    unsafe fn activate(&self, output: &Shared, rows: Range<usize>, columns: Range<usize>) {
        let (remaining, width) = (self.activation.split().1, self.groups * self.columns);
        let step = if columns.len() == width { rows.len() } else { 1 };
        for row in rows.step_by(step).take_while(|_| remaining != Activation::NONE) {
            let first = output.0.wrapping_add(row * width + columns.start);
            // SAFETY: by this function's contract.
            remaining.apply(unsafe { std::slice::from_raw_parts_mut(first, step * columns.len()) });
        }
    }

    /// Fills `staged` with some `rows` of a panel, which counts its columns over all groups.
    #[inline(always)]
    fn stage<T>(
        &self,
        weights: &[T],
        panel: Panel,
        rows: Range<usize>,
        staged: &mut [f32],
        widen: impl Fn(&[T], &mut [f32]),
    ) {
        let (taps, depth) = (self.window.taps(), self.window.taps() * self.channels);
        if self.order == WeightOrder::Panels {
            let start = panel.first * depth + rows.start * panel.width;
            return widen(&weights[start..][..staged.len()], staged);
        }
        for (row, target) in rows.zip(staged.chunks_exact_mut(panel.width)) {
            if self.order == WeightOrder::ByRow {
                let start = row * self.groups * self.columns + panel.first;
                widen(&weights[start..][..panel.width], target);
                continue;
            }
            let first = panel.first * depth + row % self.channels * taps + row / self.channels;
            for (target, weight) in target.chunks_mut(1).zip(weights[first..].chunks(depth)) {
                widen(&weight[..1], target);
            }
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

/// A panel's row is too short to be worth a call.
#[inline(always)]
fn copy(source: &[f32], target: &mut [f32]) {
    let ((blocks, rest), (targets, last)) = (source.as_chunks::<8>(), target.as_chunks_mut());
    targets.iter_mut().zip(blocks).for_each(|(target, block)| *target = *block);
    last.iter_mut().zip(rest).for_each(|(target, x)| *target = *x);
}
