//! Products and convolutions of bytes. Their sums are exact, on any processor.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod bytewise;
mod depthwise;
mod plain;

use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, bytes_of};

use crate::quantise::Grid;
use crate::{Window, Workers};
use plain::{Loops, Plain};

/// Columns of a panel of the weights.
pub(crate) const WIDTH: usize = 16;
/// Rows of a panel that lie side by side, and the place of each among them. The first two are then
/// the low bytes of 16-bit lanes.
pub(crate) const QUAD: usize = 4;
pub(crate) const PLACES: [usize; QUAD] = [0, 2, 1, 3];
/// Rows of a full tile.
const TALL: usize = 6;
/// Inputs that a task keeps on its stack, less their zero and in 16 bits.
const STAGED: usize = 72 << 10;
/// Room after them, for loops that work on whole vectors.
const SLACK: usize = 2 * WIDTH;
/// The most rows that share each pass over the weights.
const BLOCK_ROWS: usize = 24 * TALL;
/// The most products in one sum.
pub const MAX_DEPTH: usize = STAGED / TALL;
/// Multiplications that are worth waking a thread for.
const LEAST_WORK: usize = 1 << 19;

/// A [`Product`](crate::Product) of bytes.
#[derive(Clone, Debug)]
pub struct IntegerProduct {
    /// The input rows that each output row reads.
    pub window: Window,
    /// Sets of channels that do not mix.
    pub groups: usize,
    /// Input channels of a group.
    pub channels: usize,
    /// Output channels of a group.
    pub columns: usize,
}

/// What it reads. A list has one entry for each output channel, or else one for all.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    /// Pixels or rows.
    pub input: &'a [u8],
    /// What those bytes mean.
    pub grid: Grid,
    /// As [`Stored::Quads`](crate::Stored::Quads), or if it is depthwise as `[taps, channels]`.
    pub weights: &'a [u8],
    /// Whether the file has the weights as `i8`.
    pub is_signed: bool,
    /// Of the weights.
    pub scales: &'a [f32],
    /// Of the weights, in the file's type.
    pub zeros: &'a [u8],
    /// Added to the sums.
    pub bias: &'a [i32],
    /// What becomes of them.
    pub finish: Finish<'a>,
}

/// What a product makes of its sums.
#[derive(Clone, Copy)]
pub enum Finish<'a> {
    /// They stay `i32`.
    Sums,
    /// They are scaled to `f32`, and these are added.
    Floats(&'a [f32]),
    /// They are scaled, kept within these bounds, and rounded to this grid.
    Bytes([f32; 2], Grid),
}

/// For each channel of a strip, the weights of two taps.
type Pair = [[i16; 2]; WIDTH];

/// The [`Terms`] of one panel's columns.
#[derive(Clone, Copy)]
struct Columns {
    zeros: [i32; WIDTH],
    bias: [i32; WIDTH],
    factors: [f32; WIDTH],
    shifts: [f32; WIDTH],
    bounds: [f32; 2],
}

impl Terms<'_> {
    fn output_width(&self) -> usize {
        if let Finish::Bytes(..) = self.finish { 1 } else { 4 }
    }

    fn columns(&self, first: usize) -> Columns {
        fn spread<T: Copy + Default>(list: &[T], first: usize) -> [T; WIDTH] {
            let at = |lane| if list.len() == 1 { 0 } else { first + lane };
            std::array::from_fn(|lane| list.get(at(lane)).copied().unwrap_or_default())
        }
        let flip = if self.is_signed { 0 } else { 0x80 };
        let (unit, shifts, bounds) = match self.finish {
            Finish::Sums => (1.0, &[][..], [0.0; 2]),
            Finish::Floats(shifts) => (1.0, shifts, [0.0; 2]),
            Finish::Bytes(bounds, grid) => {
                let [least, most] = grid.reach();
                (grid.scale, &[][..], bounds.map(|it| (it / grid.scale).max(least).min(most)))
            }
        };
        Columns {
            zeros: spread(self.zeros, first).map(|zero| ((zero ^ flip) as i8).into()),
            bias: spread(self.bias, first),
            factors: spread(self.scales, first).map(|scale| self.grid.scale * scale / unit),
            shifts: spread(shifts, first),
            bounds,
        }
    }
}

/// Copies as much of `value` as `target` has room for.
#[inline(always)]
fn put<T: Pod>(value: T, target: &mut [u8]) {
    // Apart, so that the value need not pass through memory on the usual way.
    #[cold]
    #[inline(never)]
    fn put_part<T: Pod>(value: T, target: &mut [u8]) {
        target.copy_from_slice(&bytes_of(&value)[..target.len()]);
    }
    match target.get_mut(..size_of::<T>()) {
        // SAFETY: it has the value's size.
        Some(whole) => unsafe { whole.as_mut_ptr().cast::<T>().write_unaligned(value) },
        None => put_part(value, target),
    }
}

/// The bytes from `start` on. Where they end too soon, `spare` stands for them.
#[inline(always)]
fn lanes<'a>(bytes: &'a [u8], start: usize, spare: &'a mut [u8; WIDTH]) -> &'a [u8; WIDTH] {
    #[cold]
    #[inline(never)]
    fn fill<'a>(bytes: &[u8], spare: &'a mut [u8; WIDTH]) -> &'a [u8; WIDTH] {
        spare[..bytes.len()].copy_from_slice(bytes);
        spare
    }
    match bytes.get(start..start + WIDTH).and_then(<[u8]>::first_chunk) {
        Some(whole) => whole,
        None => fill(&bytes[start..], spare),
    }
}

fn zeroed(room: &mut [MaybeUninit<i16>]) -> &mut [i16] {
    room.fill(MaybeUninit::new(0));
    // SAFETY: all of it has just been written.
    unsafe { room.assume_init_mut() }
}

/// The output, of which each task writes a rectangle that no other touches.
struct Shared(*mut u8);

// SAFETY: as above.
unsafe impl Sync for Shared {}

impl IntegerProduct {
    /// Whether each channel makes one channel, under a window that is not too large.
    pub fn is_depthwise(&self) -> bool {
        self.groups > 1
            && self.channels == 1
            && self.columns == 1
            && self.window.taps() <= depthwise::MAX_TAPS
    }

    /// Products in each sum, up to whole quads.
    fn depth(&self) -> usize {
        (self.window.taps() * self.channels).next_multiple_of(QUAD)
    }

    /// Panics if a slice has the wrong length, or the depth is 0 or over [`MAX_DEPTH`].
    pub fn run(&self, terms: &Terms, output: &mut [u8], workers: &Workers) {
        #[cfg(target_arch = "x86_64")]
        if let Some(loops) = avx2::Avx2::detect() {
            return self.run_with(loops, terms, output, workers);
        }
        self.run_with(Plain, terms, output, workers);
    }

    fn run_with<L: Loops>(&self, loops: L, terms: &Terms, output: &mut [u8], workers: &Workers) {
        let (rows, width) = (self.window.output_pixels(), self.groups * self.columns);
        assert_eq!(terms.input.len(), self.window.input_pixels() * self.groups * self.channels);
        assert_eq!(output.len(), rows * width * terms.output_width());
        if output.is_empty() {
            return;
        }
        if self.is_depthwise() {
            return depthwise::run(loops, self, terms, output, workers);
        }
        let height = BLOCK_ROWS.min(STAGED / self.depth() / TALL * TALL);
        let threads = workers.count().min(rows * width * self.depth() / LEAST_WORK);
        let (threads, panels) = (threads.max(1), self.columns.div_ceil(WIDTH));
        // Each task stages its own rows, so columns are divided only where rows are too few.
        let across = if rows < 4 * TALL * threads { panels.min(threads) } else { 1 };
        let blocks = rows.div_ceil(height).next_multiple_of(threads.div_ceil(across));
        let height = rows.div_ceil(blocks).next_multiple_of(TALL);
        let blocks = rows.div_ceil(height);
        let down = if threads > 1 { blocks.min(4 * threads) } else { 1 };
        let output = &Shared(output.as_mut_ptr());
        workers.for_each(down * across, &|task| {
            let (band, part) = (task / across, task % across);
            let mut room = [const { MaybeUninit::uninit() }; STAGED + SLACK];
            let staged = zeroed(&mut room[..height * self.depth() + SLACK]);
            let mut scratch = L::Scratch::default();
            let chosen = panels * part / across..panels * (part + 1) / across;
            for top in (blocks * band / down..blocks * (band + 1) / down).map(|it| it * height) {
                for group in 0..self.groups {
                    let rows = top.min(rows)..rows.min(top + height);
                    let task = Task { product: self, terms, group, rows, output };
                    loops.enter(
                        #[inline(always)]
                        || task.run(loops, chosen.clone(), staged, &mut scratch),
                    );
                }
            }
        });
    }
}

/// What a task has staged: how far each input lies above its zero.
#[derive(Clone, Copy)]
struct Rows<'a> {
    /// With [`SLACK`] after the rows.
    steps: &'a [i16],
    count: usize,
    depth: usize,
}

impl<'a> Rows<'a> {
    /// The rows of the tile that starts at `top`.
    fn tile(self, top: usize) -> &'a [i16] {
        &self.steps[top * self.depth..self.count.min(top + TALL) * self.depth]
    }
}

/// Some rows of one group.
struct Task<'a> {
    product: &'a IntegerProduct,
    terms: &'a Terms<'a>,
    group: usize,
    rows: Range<usize>,
    output: &'a Shared,
}

impl Task<'_> {
    #[inline(always)]
    fn run<L: Loops>(
        &self,
        loops: L,
        panels: Range<usize>,
        staged: &mut [i16],
        scratch: &mut L::Scratch,
    ) {
        let &IntegerProduct { groups, columns, .. } = self.product;
        let (depth, bytes, finish) =
            (self.product.depth(), self.terms.output_width(), self.terms.finish);
        let has_zeros = !self.terms.is_signed || self.terms.zeros.iter().any(|&zero| zero != 0);
        self.stage(loops, staged);
        let (mut totals, mut sums) = ([None; BLOCK_ROWS], [L::Row::zeroed(); TALL]);
        if has_zeros {
            for (total, row) in totals[..self.rows.len()].iter_mut().zip(staged.chunks(depth)) {
                *total = Some(row.iter().map(|&steps| i32::from(steps)).sum());
            }
        }
        let rows = Rows { steps: staged, count: self.rows.len(), depth };
        loops.prepare(rows, self.terms.grid.zero, panels.len(), scratch);
        for panel in panels {
            let first = self.group * columns + panel * WIDTH;
            let (own, count) = (self.terms.columns(first), WIDTH.min(columns - panel * WIDTH));
            let start = (self.group * columns.div_ceil(WIDTH) + panel) * WIDTH * depth;
            let weights = &self.terms.weights[start..][..WIDTH * depth];
            for top in (0..self.rows.len()).step_by(TALL) {
                let height = TALL.min(self.rows.len() - top);
                loops.multiply(rows, top, weights, scratch, &mut sums);
                for (row, &sums) in (top..).zip(&sums[..height]) {
                    let at = ((self.rows.start + row) * groups * columns + first) * bytes;
                    // SAFETY: this is a row of this task's rectangle.
                    let target = unsafe {
                        std::slice::from_raw_parts_mut(self.output.0.add(at), count * bytes)
                    };
                    loops.store(sums, totals[row], &own, finish, target);
                }
            }
        }
    }

    /// Lays out what each row multiplies, with zeros for padding and to fill the last quad.
    #[inline(always)]
    fn stage(&self, loops: impl Loops, staged: &mut [i16]) {
        let &IntegerProduct { window, groups, channels, .. } = self.product;
        let (depth, [deep, tall, wide]) =
            (self.product.depth(), window.axes.map(|axis| axis.kernel));
        if window.is_pointwise() && groups == 1 && depth == channels {
            return self.convert(loops, self.rows.start * depth, self.rows.len() * depth, staged);
        }
        let (last, are_adjacent) =
            ([deep - 1, tall - 1, wide - 1], groups == 1 && window.axes[2].dilation == 1);
        let [planes, lines, pixels] = window.axes;
        for (row, at) in window.pixels(self.rows.clone()).enumerate() {
            let (corners, mut next) =
                (window.source(at, [0; 3]).zip(window.source(at, last)), row * depth);
            for z in 0..deep {
                for y in 0..tall {
                    let down =
                        (z * planes.dilation * lines.input + y * lines.dilation) * pixels.input;
                    let left = corners.map(|(corner, _)| corner + down);
                    if let Some(left) = left.filter(|_| are_adjacent) {
                        self.convert(loops, left * channels, wide * channels, &mut staged[next..]);
                        next += wide * channels;
                        continue;
                    }
                    for x in 0..wide {
                        let pixel = match left {
                            Some(left) => Some(left + x * pixels.dilation),
                            None => window.source(at, [z, y, x]),
                        };
                        match pixel.map(|pixel| (pixel * groups + self.group) * channels) {
                            Some(start) => {
                                self.convert(loops, start, channels, &mut staged[next..])
                            }
                            None => staged[next..][..channels].fill(0),
                        }
                        next += channels;
                    }
                }
            }
            staged[next..][..QUAD].fill(0);
        }
    }

    /// Stages `count` inputs from `start`. It spoils up to a vector's entries after them.
    #[inline(always)]
    fn convert(&self, loops: impl Loops, start: usize, count: usize, staged: &mut [i16]) {
        let (Terms { input, grid, .. }, mut spare) = (*self.terms, [0; WIDTH]);
        for (at, target) in
            staged[..count.next_multiple_of(WIDTH)].as_chunks_mut().0.iter_mut().enumerate()
        {
            *target = loops.steps(
                *lanes(input, start + at * WIDTH, &mut spare),
                grid.flip,
                grid.zero as i16,
            );
        }
    }
}
