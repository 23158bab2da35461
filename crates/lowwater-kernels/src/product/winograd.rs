//! A 3 × 3 convolution in 16 multiplications for each square of 2 × 2 outputs, and not 36: Lavin
//! and Gray's F(2 × 2, 3 × 3). The weights are transformed on the stack, and so take no more memory.
#![expect(clippy::needless_range_loop, reason = "indexed loops over arrays unroll into registers")]

use std::mem::MaybeUninit;
use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp, SimdUnaryOp};

use super::packing::{Panel, lanes};
use super::tile::TALL;
use super::{Aligned, Factors, LEAST_WORK, Product, Shared, WeightOrder};
use crate::{Window, Workers};

/// The points of a transformed square.
const POINTS: usize = 16;
/// The most channels in one pass, and the least that repay the transforms.
const DEPTH: usize = 64;
const LEAST_CHANNELS: usize = 16;
/// The most squares that share each transform of the weights.
const BLOCK_SQUARES: usize = 32 * TALL;
/// Floats of transformed input, which stay in the second-level cache.
const STAGED: usize = 10 * TALL * POINTS * DEPTH;
/// The most columns of a strip, which is one or two vectors.
const STRIP: usize = 32;
/// From one point's weights to the next's. The gap keeps them in different sets of the cache.
const fn point_stride(depth: usize, width: usize) -> usize {
    depth * width + 16
}

static ZEROS: [f32; DEPTH] = [0.0; DEPTH];

impl Window {
    /// Whether it is 3 × 3 without gaps, over images large enough to be worth cutting into squares.
    pub fn suits_squares(&self) -> bool {
        self.is_three_by_three() && self.axes[1..].iter().all(|axis| axis.output >= 4)
    }

    fn is_three_by_three(&self) -> bool {
        let [deep, rest @ ..] = self.axes;
        deep == crate::Axis::pointwise(1)
            && rest.iter().all(|it| (it.kernel, it.stride, it.dilation) == (3, 1, 1))
    }
}

impl Product {
    /// As [`run`](Self::run), in squares if that is quicker. The first square starts `phase` pixels
    /// before the first output, which lets a part of an image round just as the whole does.
    pub fn run_in_squares(
        &self,
        phase: [usize; 2],
        factors: Factors,
        output: &mut [f32],
        workers: &Workers,
    ) {
        let fills = |count: usize| count >= LEAST_CHANNELS && count.is_multiple_of(lanes());
        let is_plain = self.groups == 1 && self.order == WeightOrder::Panels;
        let suits = is_plain && fills(self.channels) && fills(self.columns);
        if !(suits && self.window.is_three_by_three() && factors.narrow.is_none()) {
            return self.run(factors, output, workers);
        }
        self.check(factors, output);
        let counts =
            [1, 2].map(|axis| (self.window.axes[axis].output + phase[axis - 1]).div_ceil(2));
        let squares = self.window.images * counts[0] * counts[1];
        if squares == 0 {
            return;
        }
        let most = BLOCK_SQUARES.min(STAGED / POINTS / self.channels.min(DEPTH) / TALL * TALL);
        let threads = workers.count().min(output.len() * self.channels / LEAST_WORK).max(1);
        // Each task transforms its own input, so columns are divided only where squares are few.
        let (blocks, panels) = (squares.div_ceil(most), Panel::all(self.columns).count());
        let across = if blocks < 2 * threads { panels.min(threads) } else { 1 };
        let blocks = if across < threads { blocks.next_multiple_of(threads) } else { blocks };
        let height = squares.div_ceil(blocks).next_multiple_of(TALL);
        let output = &Shared(output.as_mut_ptr());
        workers.for_each(squares.div_ceil(height) * across, &|task| {
            let (top, part) = (task / across * height, task % across);
            let squares = top..squares.min(top + height);
            let panels = panels * part / across..panels * (part + 1) / across;
            // Here, the stack has these once and not for each set of instructions.
            let mut staged = MaybeUninit::<Aligned<STAGED>>::uninit();
            let mut weights =
                MaybeUninit::<Aligned<{ POINTS * point_stride(DEPTH, STRIP) }>>::uninit();
            let (staged, weights) = (staged.as_mut_ptr().cast(), weights.as_mut_ptr().cast());
            Task {
                product: self,
                factors,
                output,
                phase,
                counts,
                squares,
                panels,
                staged,
                weights,
            }
            .dispatch();
        });
    }
}

struct Task<'a> {
    product: &'a Product,
    factors: Factors<'a>,
    output: &'a Shared,
    phase: [usize; 2],
    /// Squares down and across an image.
    counts: [usize; 2],
    squares: Range<usize>,
    panels: Range<usize>,
    /// Room for the input, as `[tile, point, vector of channels, square, lane]`.
    staged: *mut f32,
    /// Room for a strip of the weights, as `[point, channel, column]`.
    weights: *mut f32,
}

/// The first output pixel of a square, which may lie before the image: its image, row and column.
type Corner = [usize; 3];

/// Some channels of the input, and some columns of one panel.
struct Pass<'a> {
    channels: Range<usize>,
    panel: Panel,
    column: usize,
    corners: &'a [Corner],
}

impl SimdOp for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (product, lanes, [down, across]) = (self.product, isa.f32().len(), self.counts);
        let mut corners = [[0; 3]; BLOCK_SQUARES];
        for (corner, square) in corners.iter_mut().zip(self.squares.clone()) {
            let (row, [top, left]) = (square / across, self.phase);
            let (y, x) = (row % down * 2, square % across * 2);
            *corner = [row / down, y.wrapping_sub(top), x.wrapping_sub(left)];
        }
        let corners = &corners[..self.squares.len()];
        let panels = || Panel::all(product.columns).take(self.panels.end).skip(self.panels.start);
        for first in (0..product.channels).step_by(DEPTH) {
            let channels = first..product.channels.min(first + DEPTH);
            assert!(corners.len().next_multiple_of(TALL) * POINTS * channels.len() <= STAGED);
            // SAFETY: there is room for every tile, as was just checked.
            unsafe { self.stage_input(isa, corners, channels.clone()) };
            for panel in panels() {
                for column in (0..panel.width).step_by(2 * lanes) {
                    let pass = Pass { channels: channels.clone(), panel, column, corners };
                    if panel.width - column > lanes {
                        self.strip::<I, 2>(isa, &pass);
                    } else {
                        self.strip::<I, 1>(isa, &pass);
                    }
                }
            }
        }
        let columns = Panel::span(panels());
        for &corner in corners {
            for pixel in self.pixels(corner).into_iter().flatten() {
                // SAFETY: these are this task's columns of its own pixel.
                unsafe { product.activate(self.output, pixel..pixel + 1, columns.clone()) };
            }
        }
    }
}

/// Applies a transform along both axes of a square.
macro_rules! both_ways {
    ($square:expr, $transform:ident, $ops:expr, $from:expr => $to:expr) => {{
        let (square, mut half) = ($square, [[$ops.zero(); $from]; $to]);
        for x in 0..$from {
            let mut column = [$ops.zero(); $from];
            for y in 0..$from {
                column[y] = square[y][x];
            }
            let column = $transform($ops, column);
            for y in 0..$to {
                half[y][x] = column[y];
            }
        }
        let mut whole = [[$ops.zero(); $to]; $to];
        for y in 0..$to {
            whole[y] = $transform($ops, half[y]);
        }
        whole
    }};
}

#[inline(always)]
fn of_input<O: NumOps<f32>>(ops: O, [a, b, c, d]: [O::Simd; 4]) -> [O::Simd; 4] {
    [ops.sub(a, c), ops.add(b, c), ops.sub(c, b), ops.sub(b, d)]
}

#[inline(always)]
fn of_weights<O: NumOps<f32>>(ops: O, [a, b, c]: [O::Simd; 3]) -> [O::Simd; 4] {
    let (ends, half) = (ops.add(a, c), ops.splat(0.5));
    [a, ops.mul(ops.add(ends, b), half), ops.mul(ops.sub(ends, b), half), c]
}

#[inline(always)]
fn of_sums<O: NumOps<f32>>(ops: O, [a, b, c, d]: [O::Simd; 4]) -> [O::Simd; 2] {
    [ops.add(ops.add(a, b), c), ops.sub(ops.sub(b, c), d)]
}

impl Task<'_> {
    /// Those of a square that lie in the output.
    #[inline(always)]
    fn pixels(&self, [image, top, left]: Corner) -> [Option<usize>; 4] {
        let [_, height, width] = self.product.window.axes.map(|axis| axis.output);
        let mut pixels = [None; 4];
        for at in 0..4 {
            let (y, x) = (top.wrapping_add(at / 2), left.wrapping_add(at % 2));
            pixels[at] = (y < height && x < width).then(|| (image * height + y) * width + x);
        }
        pixels
    }

    /// The last tile is filled up with copies of the last square.
    ///
    /// # Safety
    ///
    /// `staged` has room for the points of these channels of every tile.
    #[inline(always)]
    unsafe fn stage_input<I: Isa>(&self, isa: I, corners: &[Corner], channels: Range<usize>) {
        let (ops, depth, [_, down, across]) = (isa.f32(), channels.len(), self.product.window.axes);
        for index in 0..corners.len().next_multiple_of(TALL) {
            let [image, top, left] = corners[index.min(corners.len() - 1)];
            let mut sources = [[ZEROS.as_ptr(); 4]; 4];
            for row in 0..4 {
                for column in 0..4 {
                    let y = top.wrapping_add(row).wrapping_sub(down.pad_before);
                    let x = left.wrapping_add(column).wrapping_sub(across.pad_before);
                    if y < down.input && x < across.input {
                        let pixel = (image * down.input + y) * across.input + x;
                        let first = pixel * self.product.channels + channels.start;
                        sources[row][column] = self.factors.input.as_ptr().wrapping_add(first);
                    }
                }
            }
            let own = index / TALL * TALL * POINTS * depth + index % TALL * ops.len();
            for channel in (0..depth).step_by(ops.len()) {
                let mut square = [[ops.zero(); 4]; 4];
                for at in 0..POINTS {
                    // SAFETY: it is a pixel of the input, whose length `check` saw, or the zeros.
                    square[at / 4][at % 4] =
                        unsafe { ops.load_ptr(sources[at / 4][at % 4].add(channel)) };
                }
                let points = both_ways!(square, of_input, ops, 4 => 4);
                for point in 0..POINTS {
                    let at = own + (point * depth + channel) * TALL;
                    // SAFETY: by this function's contract.
                    unsafe { ops.store_ptr(points[point / 4][point % 4], self.staged.add(at)) };
                }
            }
        }
    }

    /// Adds what the pass's channels give to its columns of every square.
    #[inline(always)]
    fn strip<I: Isa, const VECTORS: usize>(&self, isa: I, pass: &Pass) {
        let (ops, lanes, depth) = (isa.f32(), isa.f32().len(), pass.channels.len());
        let (Panel { first, width }, channels) = (pass.panel, self.product.channels);
        let stride = point_stride(depth, VECTORS * lanes);
        let weights = self.weights;
        let panel = &self.factors.weights[first * 9 * channels..][..width * 9 * channels];
        assert!(VECTORS * lanes <= STRIP && pass.column + VECTORS * lanes <= width);
        // SAFETY: a strip of at most `DEPTH` channels is within the panel and fits in `weights`.
        // The products read only what was written here and by `stage_input`.
        unsafe {
            for (row, channel) in pass.channels.clone().enumerate() {
                for vector in 0..VECTORS {
                    let mut taps = [[ops.zero(); 3]; 3];
                    for tap in 0..9 {
                        let at = (tap * channels + channel) * width + pass.column + vector * lanes;
                        taps[tap / 3][tap % 3] = ops.load_ptr(panel.as_ptr().add(at));
                    }
                    let points = both_ways!(taps, of_weights, ops, 3 => 4);
                    for point in 0..POINTS {
                        let at = point * stride + (row * VECTORS + vector) * lanes;
                        ops.store_ptr(points[point / 4][point % 4], weights.add(at));
                    }
                }
            }
            let mut sums = [[[ops.zero(); VECTORS]; TALL]; POINTS];
            for (tile, corners) in pass.corners.chunks(TALL).enumerate() {
                for point in 0..POINTS {
                    let left = self.staged.add((tile * POINTS + point) * TALL * depth);
                    sums[point] = multiply(isa, left, weights.add(point * stride), depth);
                }
                for (square, &corner) in corners.iter().enumerate() {
                    self.store(isa, pass, &sums, square, corner);
                }
            }
        }
    }

    #[inline(always)]
    fn store<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        pass: &Pass,
        sums: &[[[I::F32; VECTORS]; TALL]; POINTS],
        square: usize,
        corner: Corner,
    ) {
        let (ops, product, pixels) = (isa.f32(), self.product, self.pixels(corner));
        let (is_first, is_last) = (pass.channels.start == 0, pass.channels.end == product.channels);
        let clamp = product.activation.split().0;
        for vector in 0..VECTORS {
            let column = pass.panel.first + pass.column + vector * ops.len();
            let mut points = [[ops.zero(); 4]; 4];
            for point in 0..POINTS {
                points[point / 4][point % 4] = sums[point][square][vector];
            }
            let results = both_ways!(points, of_sums, ops, 4 => 2);
            let bias = match self.factors.bias {
                Some(bias) if is_first => ops.load(&bias[column..]),
                _ => ops.zero(),
            };
            for at in 0..4 {
                let Some(pixel) = pixels[at] else { continue };
                let mut result = ops.add(results[at / 2][at % 2], bias);
                // SAFETY: these are this task's columns of its own pixel.
                unsafe {
                    let target = self.output.0.add(pixel * product.columns + column);
                    if product.accumulates || !is_first {
                        result = ops.add(result, ops.load_ptr(target));
                    }
                    ops.store_ptr(if is_last { clamp.eval(isa, result) } else { result }, target);
                }
            }
        }
    }
}

/// One point of a tile of squares.
///
/// # Safety
///
/// Both operands have `depth` channels, which is whole vectors.
#[inline(always)]
unsafe fn multiply<I: Isa, const VECTORS: usize>(
    isa: I,
    mut left: *const f32,
    mut right: *const f32,
    depth: usize,
) -> [[I::F32; VECTORS]; TALL] {
    let (ops, lanes) = (isa.f32(), isa.f32().len());
    let mut sums = [[ops.zero(); VECTORS]; TALL];
    // SAFETY: by this function's contract.
    unsafe {
        for _ in 0..depth / lanes {
            for lane in 0..lanes {
                let mut weights = [ops.zero(); VECTORS];
                for vector in 0..VECTORS {
                    weights[vector] = ops.load_ptr(right.add(vector * lanes));
                }
                for row in 0..TALL {
                    let x = ops.splat(*left.add(row * lanes + lane));
                    for vector in 0..VECTORS {
                        sums[row][vector] = ops.mul_add(x, weights[vector], sums[row][vector]);
                    }
                }
                right = right.add(VECTORS * lanes);
            }
            left = left.add(TALL * lanes);
        }
    }
    sums
}
