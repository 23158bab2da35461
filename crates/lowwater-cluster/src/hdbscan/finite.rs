//! Sets aside the rows that are no points, and gives them their own results.

use std::borrow::Cow;

use crate::{Coordinate, Error, Points};

/// The rows that have no NaN or infinity.
pub struct Finite<'a, T: Coordinate> {
    coordinates: Cow<'a, [T]>,
    dimensions: usize,
    pub faults: Faults,
}

impl<'a, T: Coordinate> Finite<'a, T> {
    pub fn new(all: &'a [T], dimensions: usize) -> Result<Self, Error> {
        let points = Points::new(all, dimensions);
        if let Err(Error::NotFinite { .. }) = points {
            let rows = all.chunks_exact(dimensions);
            let faults: Vec<Option<Fault>> = rows.clone().map(Fault::of).collect();
            let finite = rows.zip(&faults).filter(|(_, fault)| fault.is_none());
            let coordinates = finite.flat_map(|(row, _)| row).copied().collect();
            return Ok(Self { coordinates, dimensions, faults: Faults(Some(faults)) });
        }
        points?;
        Ok(Self { coordinates: all.into(), dimensions, faults: Faults(None) })
    }

    /// Runs `work` on the points, if there are any. Its errors count the rows that were set aside.
    pub fn with<R>(
        &self,
        work: impl FnOnce(Points<T>) -> Result<R, Error>,
    ) -> Result<Option<R>, Error> {
        let run = || work(Points::new(&self.coordinates, self.dimensions)?);
        let result = (!self.coordinates.is_empty()).then(run).transpose();
        result.map_err(|error| self.faults.in_all_rows(error))
    }
}

/// Why a row is no point.
#[derive(Clone, Copy)]
enum Fault {
    Infinite,
    Missing,
}

impl Fault {
    fn of<T: Coordinate>(row: &[T]) -> Option<Self> {
        let has = |test: fn(f64) -> bool| row.iter().any(|&value| test(value.into()));
        has(f64::is_nan)
            .then_some(Self::Missing)
            .or(has(f64::is_infinite).then_some(Self::Infinite))
    }
}

/// Each row's fault, unless no row has one.
pub struct Faults(Option<Vec<Option<Fault>>>);

impl Faults {
    /// From `width` values for each finite row to as many for each row.
    pub fn spread<V: Copy>(&self, values: Vec<V>, width: usize, infinite: V, missing: V) -> Vec<V> {
        let Some(faults) = &self.0 else { return values };
        let mut values = values.into_iter();
        let value = |fault: &Option<Fault>| match fault {
            None => values.next(),
            Some(Fault::Infinite) => Some(infinite),
            Some(Fault::Missing) => Some(missing),
        };
        faults
            .iter()
            .flat_map(|fault| std::iter::repeat_n(fault, width))
            .filter_map(value)
            .collect()
    }

    fn in_all_rows(&self, error: Error) -> Error {
        let Some(faults) = &self.0 else { return error };
        let rows: Vec<usize> = (0..faults.len()).filter(|&row| faults[row].is_none()).collect();
        match error {
            Error::TooFar(ends) => Error::TooFar(ends.map(|end| rows[end as usize] as u32)),
            Error::TooLarge { row, value } => Error::TooLarge { row: rows[row], value },
            Error::NoDirection(row) => Error::NoDirection(rows[row]),
            Error::Neighbours { k, points } if k > 0 => Error::FewFinite { k, points },
            other => other,
        }
    }
}
