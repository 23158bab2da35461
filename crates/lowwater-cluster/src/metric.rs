//! How the distance between two points is measured.

use std::str::FromStr;

use rayon::prelude::*;

use crate::{Coordinate, Error, Points};

/// A distance between points.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Metric {
    /// The length of the straight line.
    #[default]
    Euclidean,
    /// 1 less the cosine of the angle at the origin.
    Cosine,
    /// The sum of the coordinates' differences.
    Manhattan,
}

impl FromStr for Metric {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_lowercase().as_str() {
            "euclidean" | "l2" => Ok(Self::Euclidean),
            "cosine" => Ok(Self::Cosine),
            "manhattan" | "cityblock" | "l1" => Ok(Self::Manhattan),
            _ => Err("write euclidean, cosine or manhattan"),
        }
    }
}

/// Searches compare *squared distances*: sums, over the scaled coordinates, of the differences'
/// squares, or for the Manhattan metric of their sizes. This turns them into distances.
#[derive(Clone, Copy)]
pub(crate) struct Ruler {
    pub metric: Metric,
    /// The power of two that the coordinates were multiplied by.
    pub scale: f64,
}

impl Ruler {
    #[inline(always)]
    pub fn sums_squares(self) -> bool {
        self.metric != Metric::Manhattan
    }

    /// The distance, in the input's units.
    #[inline]
    pub fn distance(self, squared: f64) -> f64 {
        match self.metric {
            Metric::Euclidean => squared.sqrt() / self.scale,
            Metric::Cosine => squared / self.scale / self.scale / 2.0,
            Metric::Manhattan => squared / self.scale,
        }
    }
}

/// The points at length 1, where the cosine distance is half the squared Euclidean one. Unlike 1
/// less a dot product, that keeps the digits of small angles.
pub(crate) fn directions<T: Coordinate>(points: Points<T>) -> Result<Vec<f64>, Error> {
    let is_zero = |row: &usize| points.row(*row).iter().all(|&value| value.into() == 0.0);
    if let Some(row) = (0..points.count()).find(is_zero) {
        return Err(Error::NoDirection(row));
    }
    let mut all = vec![0.0; points.count() * points.dimensions()];
    let rows = all.par_chunks_exact_mut(points.dimensions()).enumerate();
    rows.for_each(|(row, direction)| write_direction(points.row(row), direction));
    Ok(all)
}

pub(crate) fn write_direction<T: Coordinate>(point: &[T], direction: &mut [f64]) {
    // Dividing by the largest first keeps the squares in range.
    let largest = point.iter().fold(0.0, |most: f64, &value| most.max(value.into().abs()));
    direction.iter_mut().zip(point).for_each(|(own, &value)| *own = value.into() / largest);
    let length = direction.iter().map(|value| value * value).sum::<f64>().sqrt();
    direction.iter_mut().for_each(|value| *value /= length);
}
