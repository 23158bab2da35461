//! The order in which kernels read constant weights. It has no padding, so it takes no more room.

use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};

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

/// The vectors across a tile. Below AVX-512, x86 has only 16 registers.
pub(super) const fn most_vectors(lanes: usize) -> usize {
    if lanes == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

/// The most columns of a panel, on any processor.
pub(super) const WIDEST: usize = 16 * most_vectors(16);

impl Panel {
    pub fn all(columns: usize) -> impl Iterator<Item = Self> {
        let (lanes, mut next) = (Lanes.dispatch(), 0);
        std::iter::from_fn(move || {
            let (first, left) = (next, columns - next);
            let vectors = (left / lanes).min(most_vectors(lanes));
            let width = if vectors == 0 { left } else { vectors * lanes };
            next += width;
            (width > 0).then_some(Self { first, width })
        })
    }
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
}

impl Packing {
    /// The length of a row of the source.
    pub fn row_length(&self) -> usize {
        if self.is_by_column { self.channels * self.taps } else { self.columns }
    }

    /// For a matrix that was stored by column and is now in panels: a function that copies out a
    /// row of the source, given the packed floats and the row's number.
    pub fn row_reader(self) -> Option<impl Fn(&[f32], usize, &mut [f32]) + Send + Sync> {
        let panels: Vec<_> = Panel::all(self.columns).collect();
        let read = move |packed: &[f32], row: usize, target: &mut [f32]| {
            let panel = panels[panels.partition_point(|panel| panel.first <= row) - 1];
            let lane = &packed[panel.first * self.channels + row - panel.first..];
            target.iter_mut().zip(lane.iter().step_by(panel.width)).for_each(|(to, &x)| *to = x);
        };
        (self.is_by_column && self.panels && self.taps == 1).then_some(read)
    }

    /// Puts `rows`, which start at row `first` of the source, in their places in `target`.
    pub fn place(&self, first: usize, rows: &[f32], target: &mut [f32]) {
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
