//! What can go wrong.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::Points;

/// Why there is no result. Rows and columns count from 0.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There are no rows, or no columns.
    #[error("there are no points")]
    Empty,
    /// The coordinates do not fill a whole number of rows.
    #[error("{coordinates} coordinates do not make whole rows of {dimensions}")]
    Ragged {
        /// How many were given.
        coordinates: usize,
        /// How many make a row.
        dimensions: usize,
    },
    /// There are more than [`Points::MOST`] rows.
    #[error("there are {0} points, and the limit is {limit}", limit = Points::<f64>::MOST)]
    TooMany(usize),
    /// A coordinate is NaN or infinite.
    #[error("row {row} has {value} in column {column}")]
    NotFinite {
        /// The first such row.
        row: usize,
        /// Its first such column.
        column: usize,
        /// What is there.
        value: f64,
    },
    /// `k` is 0, or above the number of points.
    #[error("k is {k}, but must be from 1 to the number of points, {points}")]
    Neighbours {
        /// What was asked for.
        k: usize,
        /// How many points there are.
        points: usize,
    },
    /// The tree needs an edge that is too long for an `f64`.
    #[error("the distance between rows {} and {} is too large for a float", .0[0], .0[1])]
    TooFar([u32; 2]),
    /// One coordinate is so large that, on its scale, the squares of other distances vanish.
    #[error(
        "row {row} has {value:e}, which is too large to measure the other rows' distances beside it; \
         if it stands for a missing value, take it out"
    )]
    TooLarge {
        /// The row with the largest coordinate.
        row: usize,
        /// That coordinate.
        value: f64,
    },
    /// Under the cosine metric, this row is all zeros.
    #[error("row {0} is all zeros, so it has no cosine distance to any other")]
    NoDirection(usize),
    /// A matrix of distances has another shape than `n` by `n`.
    #[error("the distances must be a square matrix, but have {rows} rows and {columns} columns")]
    NotSquare {
        /// How many rows it has.
        rows: usize,
        /// How many columns.
        columns: usize,
    },
    /// The columns of this row of a sparse matrix do not rise, or lie outside the matrix.
    #[error("row {0} of the sparse distances has columns that are out of order or out of range")]
    SparseRow(usize),
    /// An entry is NaN, negative, or on the diagonal and not 0.
    #[error(
        "row {row} has {value:?} in column {column}, but a distance is 0 or more, and 0 on the diagonal"
    )]
    NotDistance {
        /// The first such row.
        row: usize,
        /// Its first such column.
        column: usize,
        /// What is there.
        value: f64,
    },
    /// An entry differs from its mirror image by more than rounding.
    #[error(
        "the distances are not symmetric: row {row} has {value:?} in column {column}, but row \
         {column} has {} in column {row}",
        mirrored.map_or("nothing".into(), |value| format!("{value:?}"))
    )]
    Asymmetric {
        /// The first such row.
        row: usize,
        /// Its first such column.
        column: usize,
        /// What is there.
        value: f64,
        /// What is stored with the row and the column swapped.
        mirrored: Option<f64>,
    },
    /// A clustering was given with points that it did not come from.
    #[error("there are {given} finite rows, but the clustering is of {fitted}")]
    OtherPoints {
        /// How many were given.
        given: usize,
        /// How many the clustering has.
        fitted: usize,
    },
    /// The system refused so many bytes for the result.
    #[error("the result needs {0} bytes, which is more than the system gives")]
    Memory(usize),
    /// The GPU cannot do the job, for this reason.
    #[error("cannot use the GPU: {0}")]
    Gpu(String),
    /// The system refused a thread.
    #[error("could not start the threads: {0}")]
    Threads(String),
    /// No row is left to cluster.
    #[error("every row has a missing or infinite coordinate")]
    NoneFinite,
    /// Some rows are left, but fewer than `k`.
    #[error("min_samples is {k}, above the number of finite rows, {points}")]
    FewFinite {
        /// What was asked for.
        k: usize,
        /// How many rows are finite.
        points: usize,
    },
    /// A cluster would need fewer than two points.
    #[error("the least cluster size is {0}, but must be 2 or more")]
    ClusterSize(usize),
    /// Epsilon is negative or NaN.
    #[error("epsilon is {0}, but must be 0 or more")]
    Epsilon(f64),
    /// The caller's flag was set.
    #[error("cancelled")]
    Cancelled,
}

/// Fails if the caller has set its flag.
pub(crate) fn heed(cancel: Option<&AtomicBool>) -> Result<(), Error> {
    match cancel {
        Some(cancel) if cancel.load(Relaxed) => Err(Error::Cancelled),
        _ => Ok(()),
    }
}
