//! The innermost loops of a product, which keep a tile of the output in registers.
#![expect(clippy::needless_range_loop, reason = "indexed loops over arrays unroll into registers")]

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp, SimdUnaryOp};

use super::packing::most_vectors;
use super::{BLOCK_DEPTH, BLOCK_RUNS};
use crate::Window;
use crate::activation::Clamp;

/// Rows of a full tile.
pub(super) const TALL: usize = 6;
/// Rows of the tiles that finish a block.
const SHORT: usize = 2;

/// What a tap in the padding reads.
static ZEROS: [f32; BLOCK_DEPTH] = [0.0; BLOCK_DEPTH];

/// Consecutive channels under one tap.
#[derive(Clone, Copy, Default)]
pub(super) struct Run {
    pub tap: [usize; 3],
    pub channel: usize,
    pub length: usize,
    /// Floats of the input from the window's first tap to the run.
    pub offset: usize,
}

impl Run {
    /// Makes one of those `runs` that lie end to end.
    pub fn join<'a>(runs: &[Self], room: &'a mut [Self; BLOCK_RUNS]) -> &'a [Self] {
        let groups = runs.chunk_by(|run, next| run.offset + run.length == next.offset);
        let mut count = 0;
        for (joined, group) in room.iter_mut().zip(groups) {
            *joined = Self { length: group.iter().map(|run| run.length).sum(), ..group[0] };
            count += 1;
        }
        &room[..count]
    }
}

/// Where an output row's window lies.
#[derive(Clone, Copy)]
pub(super) enum Place {
    /// Wholly in the image, with its first tap at this float of the input.
    Inside(usize),
    /// Partly in the padding, at this output pixel.
    Border([usize; 4]),
}

/// For each run, what each row of a tile multiplies.
type Sources = [[*const f32; TALL]; BLOCK_RUNS];

/// One pass over one panel of some rows of the output.
pub(super) struct Block<'a> {
    pub window: &'a Window,
    /// One for each of `rows`, or none where each reads the input's row of the same number. There is
    /// then at most one run.
    pub places: &'a [Place],
    pub rows: Range<usize>,
    pub runs: &'a [Run],
    /// The same for windows that are wholly in the image, where adjacent taps are one run.
    pub joined: &'a [Run],
    pub input: &'a [f32],
    pub input_stride: usize,
    pub weights: &'a [f32],
    pub weight_stride: usize,
    pub width: usize,
    pub bias: Option<&'a [f32]>,
    pub accumulates: bool,
    pub clamp: Clamp,
    /// The panel's first column, in row 0. The block alone may use `width` columns of its `rows`.
    pub output: *mut f32,
    pub output_stride: usize,
}

impl SimdOp for Block<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let depth: usize = self.runs.iter().map(|run| run.length).sum();
        assert!(depth == 0 || (depth - 1) * self.weight_stride + self.width <= self.weights.len());
        assert!(self.bias.is_none_or(|bias| bias.len() >= self.width));
        let lanes = isa.f32().len();
        match self.width / lanes {
            0 => self.panel::<I, 1, true>(isa),
            1 => self.panel::<I, 1, false>(isa),
            3 if most_vectors(lanes) > 2 => self.panel::<I, 3, false>(isa),
            4 if most_vectors(lanes) > 2 => self.panel::<I, 4, false>(isa),
            _ => self.panel::<I, 2, false>(isa),
        }
    }
}

impl Block<'_> {
    #[inline(always)]
    fn panel<I: Isa, const VECTORS: usize, const IS_PARTIAL: bool>(&self, isa: I) {
        let (mut top, mut all) = (self.rows.start, None);
        let mut only = [[ZEROS.as_ptr(); TALL]];
        while top < self.rows.end {
            let (runs, sources) = if self.places.is_empty() {
                for (run, sources) in self.runs.iter().zip(&mut only) {
                    for row in 0..TALL {
                        let first = (top + row).min(self.rows.end - 1) * self.input_stride;
                        sources[row] = self.input[first + run.offset..][..run.length].as_ptr();
                    }
                }
                (self.runs, &only[..])
            } else {
                #[expect(clippy::unnecessary_lazy_evaluations, reason = "it is large")]
                let all = all.get_or_insert_with(|| [[ZEROS.as_ptr(); TALL]; BLOCK_RUNS]);
                (self.find_sources(top, all), &all[..])
            };
            if self.rows.end - top > 2 * SHORT {
                self.tile::<I, TALL, VECTORS, IS_PARTIAL>(isa, top, runs, sources);
                top += TALL;
            } else {
                self.tile::<I, SHORT, VECTORS, IS_PARTIAL>(isa, top, runs, sources);
                top += SHORT;
            }
        }
    }

    /// Done before the tile, so that no check or call comes between its sums and their registers.
    /// Returns the runs that the sources are for.
    #[inline(never)]
    fn find_sources(&self, top: usize, sources: &mut Sources) -> &[Run] {
        let places: [_; TALL] = std::array::from_fn(|row| {
            &self.places[(top + row).min(self.rows.end - 1) - self.rows.start]
        });
        let firsts =
            places.map(|place| if let Place::Inside(first) = *place { first } else { usize::MAX });
        if let Some(last) = firsts.into_iter().max().filter(|&last| last < usize::MAX) {
            for (run, sources) in self.joined.iter().zip(sources) {
                assert!(last + run.offset + run.length <= self.input.len());
                *sources = firsts.map(|first| self.input.as_ptr().wrapping_add(first + run.offset));
            }
            return self.joined;
        }
        for row in 0..TALL {
            for (run, sources) in self.runs.iter().zip(&mut *sources) {
                let start = match *places[row] {
                    Place::Inside(first) => Some(first + run.offset),
                    Place::Border(at) => {
                        let pixel = self.window.source(at, run.tap);
                        pixel.map(|pixel| pixel * self.input_stride + run.channel)
                    }
                };
                let floats = start.map_or(&ZEROS[..], |start| &self.input[start..]);
                sources[row] = floats[..run.length].as_ptr();
            }
        }
        self.runs
    }

    /// A tile that passes the block's end repeats the last row, and stores the same values again.
    #[inline(always)]
    fn tile<I: Isa, const ROWS: usize, const VECTORS: usize, const IS_PARTIAL: bool>(
        &self,
        isa: I,
        top: usize,
        runs: &[Run],
        sources: &[[*const f32; TALL]],
    ) {
        let ops = isa.f32();
        let (lanes, last) = (ops.len(), self.rows.end - 1);
        let mask = ops.first_n_mask(self.width.min(lanes));
        // SAFETY: each access covers `width` floats of the bias, of a row of the weights or of a
        // row of the block's output, or is within a run. `eval` checked the first two, and
        // `find_sources` checked the last.
        unsafe {
            macro_rules! load {
                ($row:expr, $vector:expr) => {{
                    let at = $row.add($vector * lanes);
                    if IS_PARTIAL { ops.load_ptr_mask(at, mask) } else { ops.load_ptr(at) }
                }};
            }
            let target = |row: usize| self.output.add((top + row).min(last) * self.output_stride);
            let mut sums = [[ops.zero(); VECTORS]; ROWS];
            let mut weights = self.weights.as_ptr();
            for (run, sources) in runs.iter().zip(sources) {
                for channel in 0..run.length {
                    let mut right = [ops.zero(); VECTORS];
                    for vector in 0..VECTORS {
                        right[vector] = load!(weights, vector);
                    }
                    for row in 0..ROWS {
                        let left = ops.splat(*sources[row].add(channel));
                        for vector in 0..VECTORS {
                            sums[row][vector] = ops.mul_add(left, right[vector], sums[row][vector]);
                        }
                    }
                    weights = weights.wrapping_add(self.weight_stride);
                }
            }
            // Added last, a large bias or residual does not swamp the small products.
            if let Some(bias) = self.bias {
                for vector in 0..VECTORS {
                    let bias = load!(bias.as_ptr(), vector);
                    for row in 0..ROWS {
                        sums[row][vector] = ops.add(sums[row][vector], bias);
                    }
                }
            }
            if self.accumulates {
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        sums[row][vector] = ops.add(sums[row][vector], load!(target(row), vector));
                    }
                }
            }
            if self.clamp != Clamp::NONE {
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        sums[row][vector] = self.clamp.eval(isa, sums[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let result = sums[row][vector];
                    if IS_PARTIAL {
                        ops.store_ptr_mask(result, target(row), mask);
                    } else {
                        ops.store_ptr(result, target(row).add(vector * lanes));
                    }
                }
            }
        }
    }
}
