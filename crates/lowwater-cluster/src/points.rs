//! The input: a borrowed table of finite coordinates.

use crate::Error;

/// `f32` or `f64`. Distances are computed in `f64` for both.
pub trait Coordinate: Copy + Send + Sync + Into<f64> + sealed::Sealed {}

impl Coordinate for f32 {}
impl Coordinate for f64 {}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
    impl Sealed for f32 {}
    impl Sealed for f64 {}
}

/// At least one point, stored row after row, with every coordinate finite.
#[derive(Clone, Copy, Debug)]
pub struct Points<'a, T> {
    coordinates: &'a [T],
    dimensions: usize,
}

impl<'a, T: Coordinate> Points<'a, T> {
    /// The most points, so that a dendrogram's nodes have 32-bit numbers.
    pub const MOST: usize = 2_000_000_000;

    /// Checks `coordinates`, of which each `dimensions` in a row are one point.
    pub fn new(coordinates: &'a [T], dimensions: usize) -> Result<Self, Error> {
        if coordinates.is_empty() || dimensions == 0 {
            return Err(Error::Empty);
        }
        if !coordinates.len().is_multiple_of(dimensions) {
            return Err(Error::Ragged { coordinates: coordinates.len(), dimensions });
        }
        let points = Self { coordinates, dimensions };
        if points.count() > Self::MOST {
            return Err(Error::TooMany(points.count()));
        }
        match coordinates.iter().position(|&value| !value.into().is_finite()) {
            Some(at) => Err(Error::NotFinite {
                row: at / dimensions,
                column: at % dimensions,
                value: coordinates[at].into(),
            }),
            None => Ok(points),
        }
    }

    /// How many points there are.
    pub fn count(&self) -> usize {
        self.coordinates.len() / self.dimensions
    }

    /// How many coordinates each has.
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// The row of the coordinate that is furthest from 0, and that coordinate.
    pub(crate) fn largest(&self) -> (usize, f64) {
        let values = self.coordinates.iter().map(|&value| value.into()).enumerate();
        let further = |a: (usize, f64), b: (usize, f64)| if b.1.abs() > a.1.abs() { b } else { a };
        let (at, value) = values.fold((0, 0.0), further);
        (at / self.dimensions, value)
    }

    /// All the coordinates, row after row.
    pub fn coordinates(&self) -> &'a [T] {
        self.coordinates
    }

    /// One point's coordinates.
    pub fn row(&self, index: usize) -> &'a [T] {
        &self.coordinates[index * self.dimensions..][..self.dimensions]
    }
}
