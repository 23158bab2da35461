//! The order in which kernels read constant weights. Only integers' has padding.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};

use super::Short;
use crate::integer::{PLACES, QUAD, WIDTH};

/// Columns that one tile computes together: whole vectors, or less than one.
#[derive(Clone, Copy)]
pub(super) struct Panel {
    pub first: usize,
    pub width: usize,
}

struct Lanes;

impl SimdOp for Lanes {
    type Output = usize;

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> usize {
        isa.f32().len()
    }
}

pub(super) fn lanes() -> usize {
    Lanes.dispatch()
}

/// The vectors across a tile. Below AVX-512, x86 has only 16 registers.
pub(super) const fn most_vectors(lanes: usize) -> usize {
    if lanes == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

/// The most columns of a panel, on any processor.
pub(super) const WIDEST: usize = 16 * most_vectors(16);

impl Panel {
    pub fn all(columns: usize) -> impl Iterator<Item = Self> {
        let (lanes, mut next) = (lanes(), 0);
        std::iter::from_fn(move || {
            let (first, left) = (next, columns - next);
            let vectors = (left / lanes).min(most_vectors(lanes));
            let width = if vectors == 0 { left } else { vectors * lanes };
            next += width;
            (width > 0).then_some(Self { first, width })
        })
    }

    /// Whether all panels of so many `columns` have the greatest width.
    pub fn are_full(columns: usize) -> bool {
        columns.is_multiple_of(most_vectors(lanes()) * lanes())
    }

    /// The columns of some adjacent panels.
    pub fn span(panels: impl Iterator<Item = Self>) -> Range<usize> {
        let spans = panels.map(|panel| panel.first..panel.first + panel.width);
        spans.reduce(|all, next| all.start..next.end).unwrap_or_default()
    }
}

/// What the elements of packed weights are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stored {
    /// Of this many bytes, which is 1, 2 or 4, and unchanged.
    Plain(usize),
    /// As `Plain(4)`, but the kernel also takes them as a [`Short`] that holds them all exactly.
    Floats,
    /// Bytes for an [`IntegerProduct`](crate::integer::IntegerProduct), which keeps four rows side
    /// by side. Unsigned ones become 128 less.
    Quads {
        /// Whether the source is of `i8`, or else of `u8`.
        is_signed: bool,
    },
}

/// A rearrangement of weights, which can be done a few rows of the source at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// Output channels of a group.
    pub columns: usize,
    /// Input channels of a group.
    pub channels: usize,
    /// Taps of the kernel.
    pub taps: usize,
    /// Whether the source is `[groups, columns, channels, taps]`, or else `[channels, columns]`.
    pub is_by_column: bool,
    /// Whether the target is cut into the panels of a [`Product`](super::Product), or else is
    /// `[taps, channels, columns]`.
    pub panels: bool,
    /// What it rearranges.
    pub stored: Stored,
}

impl Packing {
    /// The bytes of a row of the source.
    pub fn row_bytes(&self) -> usize {
        let width = match self.stored {
            Stored::Plain(width) => width,
            Stored::Floats => 4,
            Stored::Quads { .. } => 1,
        };
        self.row_length() * width
    }

    fn row_length(&self) -> usize {
        if self.is_by_column { self.channels * self.taps } else { self.columns }
    }

    /// The bytes of the target, given those of the source.
    pub fn packed_bytes(&self, bytes: usize) -> usize {
        let depth = self.channels * self.taps;
        match self.stored {
            Stored::Quads { .. } if bytes > 0 => {
                let groups = bytes / (depth * self.columns);
                groups * self.columns.next_multiple_of(WIDTH) * depth.next_multiple_of(QUAD)
            }
            _ => bytes,
        }
    }

    /// Whether [`read_row`](Self::read_row) serves: for a matrix of floats that was stored by
    /// column and is now in panels.
    pub fn has_rows(&self) -> bool {
        let is_float = matches!(self.stored, Stored::Plain(2 | 4) | Stored::Floats);
        is_float && self.is_by_column && self.panels && self.taps == 1
    }

    /// Copies out a row of the source. `short` is what [`Stored::Floats`] were narrowed to.
    pub fn read_row(&self, packed: &[u8], short: Option<Short>, row: usize, target: &mut [u8]) {
        fn copy<T: Pod>(packed: &[u8], first: usize, step: usize, target: &mut [T]) {
            let lane = cast_slice::<u8, T>(packed)[first..].iter().step_by(step);
            target.iter_mut().zip(lane).for_each(|(to, &x)| *to = x);
        }
        let whole = row - row % (most_vectors(lanes()) * lanes());
        let mut panels = Panel::all(self.columns - whole);
        let holds = |panel: &Panel| whole + panel.first + panel.width > row;
        let Panel { first, width } = panels.find(holds).expect("the row is in the matrix");
        let start = (whole + first) * self.channels + row - whole - first;
        match short {
            Some(short) => {
                let mut bits = [0; 256];
                for (at, floats) in cast_slice_mut(target).chunks_mut(bits.len()).enumerate() {
                    let first = start + at * bits.len() * width;
                    copy(packed, first, width, &mut bits[..floats.len()]);
                    short.widen(&bits[..floats.len()], floats);
                }
            }
            None if self.stored == Stored::Plain(2) => {
                copy::<u16>(packed, start, width, cast_slice_mut(target));
            }
            None => copy::<u32>(packed, start, width, cast_slice_mut(target)),
        }
    }

    /// Puts `rows`, which start at row `first` of the source, in their places in `target`. Both
    /// are aligned, and the target starts as zeros.
    pub fn place(&self, first: usize, rows: &[u8], target: &mut [u8]) {
        match self.stored {
            Stored::Plain(1) => self.place_plain(first, rows, target),
            Stored::Plain(2) => {
                self.place_plain::<u16>(first, cast_slice(rows), cast_slice_mut(target))
            }
            Stored::Plain(_) | Stored::Floats => {
                self.place_plain::<u32>(first, cast_slice(rows), cast_slice_mut(target))
            }
            Stored::Quads { is_signed } => self.place_quads(first, rows, target, is_signed),
        }
    }

    fn place_quads(&self, first: usize, rows: &[u8], target: &mut [u8], is_signed: bool) {
        let height = (self.channels * self.taps).next_multiple_of(QUAD);
        let mut put = |column: usize, row: usize, byte: u8| {
            let panel = column / WIDTH * WIDTH * height;
            let at = panel + row / QUAD * QUAD * WIDTH + column % WIDTH * QUAD + PLACES[row % QUAD];
            target[at] = if is_signed { byte } else { byte ^ 0x80 };
        };
        for (index, row) in (first..).zip(rows.chunks_exact(self.row_length())) {
            if !self.is_by_column {
                row.iter().enumerate().for_each(|(column, &byte)| put(column, index, byte));
                continue;
            }
            let group = index / self.columns * self.columns.next_multiple_of(WIDTH);
            let column = group + index % self.columns;
            for (channel, taps) in row.chunks_exact(self.taps).enumerate() {
                for (tap, &byte) in taps.iter().enumerate() {
                    put(column, tap * self.channels + channel, byte);
                }
            }
        }
    }

    fn place_plain<T: Copy>(&self, first: usize, rows: &[T], target: &mut [T]) {
        let whole = Panel { first: 0, width: self.columns };
        let panels = if self.panels { Panel::all(self.columns).collect() } else { vec![whole] };
        let depth = self.channels * self.taps;
        for (index, row) in (first..).zip(rows.chunks_exact(self.row_length())) {
            if !self.is_by_column {
                for &Panel { first, width } in &panels {
                    target[first * depth + index * width..][..width]
                        .copy_from_slice(&row[first..][..width]);
                }
                continue;
            }
            let column = index % self.columns;
            let panel = panels[panels.partition_point(|panel| panel.first <= column) - 1];
            let lane = column - panel.first;
            let target = &mut target[(index - lane) * depth + lane..];
            for (channel, taps) in row.chunks_exact(self.taps).enumerate() {
                for (tap, &weight) in taps.iter().enumerate() {
                    target[(tap * self.channels + channel) * panel.width] = weight;
                }
            }
        }
    }
}
