//! What the host works out about the points before the card sees them. Only the scale bears on the
//! result; the rest comes from a sample, and only makes the searches short.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::layout::MORTON_BITS;
use crate::spanning::bvh::build::{bounds_of_all, scale_for};
use crate::spanning::bvh::morton::widest_first;
use crate::{Coordinate, Error, Points};

const SAMPLES: usize = 1023;
const MOST_BITS_PER_AXIS: usize = 48;
/// The Morton grid reaches at most so many widths beyond the sample's middle nine tenths, so that
/// an outlier does not leave all the other points with one code.
const MARGIN: f64 = 64.0;
/// A typical point is this far from the centre in `f32`, which leaves room on both sides.
const NARROW_SIZE: f64 = (1 << 20) as f64;
/// The square of any difference between scaled coordinates of this size or more is a normal float.
const LEAST_SCALED: f64 = 1e-138;

pub struct Frame {
    pub scale: f64,
    /// Whether a card, which may read subnormal floats as zero, cannot scale the points itself.
    pub has_subnormals: bool,
    /// The bits of a Morton code, from the highest.
    pub bits: Vec<Bit>,
    narrow_scale: f64,
    centre: Vec<f64>,
}

/// The lowest bit of the number of a point's slice of one axis.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Bit {
    axis: f64,
    low: f64,
    high: f64,
    slices_per_unit: f64,
}

impl Frame {
    pub fn new<T: Coordinate>(points: Points<T>) -> Result<Self, Error> {
        let is_single = size_of::<T>() == size_of::<f32>();
        let whole = bounds_of_all(points);
        // The squares of `f32`s stay in range, and a power of two changes none of their digits.
        let scale = if is_single { 1.0 } else { scale_for(&whole) };
        let sizes = points.coordinates().par_iter().map(|&value| f64::abs(value.into()));
        let least = sizes.filter(|&size| size > 0.0).reduce(|| f64::INFINITY, f64::min);
        if least * scale < LEAST_SCALED {
            let (row, value) = points.largest();
            return Err(Error::Gpu(format!(
                "row {row} has {value:e}, which is too large to measure beside {least:e} there"
            )));
        }
        let least_normal = if is_single { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE };

        let count = SAMPLES.min(points.count());
        let sample = (0..count).map(|index| points.row(index * points.count() / count));
        let (mut centre, mut grid) = (Vec::new(), Vec::new());
        for (axis, [least, most]) in whole.into_iter().enumerate() {
            let values = sorted(sample.clone().map(|point| point[axis].into() * scale));
            let (low, high) = (values[count / 20], values[count - 1 - count / 20]);
            let margin = if low < high { MARGIN * (high - low) } else { f64::INFINITY };
            grid.push([(low - margin).max(least * scale), (high + margin).min(most * scale)]);
            centre.push(values[count / 2]);
        }
        let offset = |point: &[T]| {
            let pairs = point.iter().zip(&centre);
            pairs.map(|(&value, centre)| (value.into() * scale - centre).abs()).fold(0.0, f64::max)
        };
        let offsets = sorted(sample.map(offset).filter(|&offset| offset > 0.0));
        let narrow_scale = offsets.get(offsets.len() / 2).map_or(1.0, |size| NARROW_SIZE / size);
        Ok(Self {
            scale,
            has_subnormals: least < least_normal,
            bits: bits(&grid),
            narrow_scale,
            centre,
        })
    }

    /// The `Frame` of the kernels.
    pub fn for_kernels(&self) -> Vec<f64> {
        let scale = if self.has_subnormals { 1.0 } else { self.scale };
        [scale, self.narrow_scale].iter().chain(&self.centre).copied().collect()
    }
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_unstable_by(f64::total_cmp);
    values
}

fn bits(grid: &[[f64; 2]]) -> Vec<Bit> {
    // Starting just under 1 keeps the highest point in the last slice.
    let mut slices = vec![1.0 - 4.0 * f64::EPSILON; grid.len()];
    let bit = |axis: usize| {
        let [low, high] = grid[axis];
        slices[axis] *= 2.0;
        Bit { axis: axis as f64, low, high, slices_per_unit: slices[axis] / (high - low) }
    };
    widest_first(grid, MORTON_BITS, MOST_BITS_PER_AXIS).into_iter().map(bit).collect()
}
