//! HDBSCAN: the most stable clusters in the hierarchy of mutual reachability.

mod centres;
mod condense;
mod medoid;
mod select;
#[cfg(test)]
mod tests;

pub use centres::Members;
pub use condense::{Cluster, CondensedTree};

use crate::dendrogram::number_groups;
use crate::error::heed;
use crate::{Coordinate, Dendrogram, Edge, Error, Options, Points, spanning_tree};

/// The label of a row with an infinite coordinate, and no NaN.
pub const INFINITE: i32 = -2;
/// The label of a row with a NaN.
pub const MISSING: i32 = -3;

/// How clusters are chosen from the condensed tree.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selection {
    /// Those with the greatest total stability.
    ExcessOfMass,
    /// Those that never split.
    Leaf,
}

/// What counts as a cluster. The defaults are scikit-learn's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    /// The fewest points in a cluster, 2 or more.
    pub min_cluster_size: usize,
    /// Excess of mass passes over larger clusters. `epsilon` may still bring one back.
    pub max_cluster_size: Option<usize>,
    /// Splits at a distance below this are undone.
    pub epsilon: f64,
    /// How clusters are chosen.
    pub selection: Selection,
    /// Whether the root may be chosen.
    pub allow_single_cluster: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            min_cluster_size: 5,
            max_cluster_size: None,
            epsilon: 0.0,
            selection: Selection::ExcessOfMass,
            allow_single_cluster: false,
        }
    }
}

/// A flat clustering, and the trees that it came from.
#[derive(Clone, Debug, PartialEq)]
pub struct Clustering {
    /// For each row, [`NOISE`](crate::NOISE), [`INFINITE`], [`MISSING`], or its cluster. Clusters
    /// count from 0 in the order of their first rows.
    pub labels: Vec<i32>,
    /// For each row, how firmly it is in its cluster, from 0 to 1. NaN if it is missing.
    pub probabilities: Vec<f64>,
    /// For each row, its GLOSH score, from 0 to 1. It is 1 if infinite, and NaN if missing.
    pub outlier_scores: Vec<f64>,
    /// For each label from 0, its index among the condensed tree's clusters.
    pub chosen: Vec<u32>,
    /// The condensed tree. Its points are the finite rows, in order.
    pub condensed: CondensedTree,
    /// The spanning tree of those points.
    pub edges: Vec<Edge>,
}

impl Clustering {
    /// How many rows have each label from 0.
    pub fn sizes(&self) -> Vec<usize> {
        let mut sizes = vec![0; self.chosen.len()];
        let labels = self.labels.iter().filter_map(|&label| usize::try_from(label).ok());
        labels.for_each(|label| sizes[label] += 1);
        sizes
    }
}

/// Clusters the rows of `dimensions` coordinates each. `options.k` is scikit-learn's `min_samples`.
///
/// The partition and the scores do not depend on the order of the rows or on the threads.
pub fn hdbscan<T: Coordinate>(
    coordinates: &[T],
    dimensions: usize,
    settings: &Settings,
    options: &Options,
) -> Result<Clustering, Error> {
    if settings.min_cluster_size < 2 {
        return Err(Error::ClusterSize(settings.min_cluster_size));
    }
    if settings.epsilon.is_nan() || settings.epsilon < 0.0 {
        return Err(Error::Epsilon(settings.epsilon));
    }
    match Points::new(coordinates, dimensions) {
        Err(Error::NotFinite { .. }) => {}
        points => return cluster(points?, settings, options),
    }
    let rows = coordinates.chunks_exact(dimensions);
    let faults: Vec<Option<Fault>> = rows.clone().map(Fault::of).collect();
    let finite = rows.zip(&faults).filter(|(_, fault)| fault.is_none());
    let finite: Vec<T> = finite.flat_map(|(row, _)| row).copied().collect();
    if finite.is_empty() {
        return Err(Error::NoneFinite);
    }
    let found = cluster(Points::new(&finite, dimensions)?, settings, options);
    let found = found.map_err(|error| in_all_rows(error, &faults))?;
    Ok(Clustering {
        labels: spread(found.labels, &faults, INFINITE, MISSING),
        probabilities: spread(found.probabilities, &faults, 0.0, f64::NAN),
        outlier_scores: spread(found.outlier_scores, &faults, 1.0, f64::NAN),
        ..found
    })
}

fn cluster<T: Coordinate>(
    points: Points<T>,
    settings: &Settings,
    options: &Options,
) -> Result<Clustering, Error> {
    let edges = spanning_tree(points, options)?.edges;
    let dendrogram = Dendrogram::new(&edges);
    heed(options.cancel)?;
    let condensed = CondensedTree::new(&dendrogram, settings.min_cluster_size);
    drop(dendrogram);
    heed(options.cancel)?;

    let clusters = &condensed.clusters;
    let owners = select::choose(clusters, settings);
    // The root holds every point, so without a limit it would leave no noise.
    let root_limit = if settings.epsilon > 0.0 { settings.epsilon } else { clusters[0].death };
    let owner = |(&home, &exit): (&u32, &f64)| {
        owners[home as usize].filter(|&owner| owner != 0 || exit <= root_limit)
    };
    let rows = condensed.homes.iter().zip(&condensed.exits);
    let (labels, chosen) = number_groups(rows.map(owner), clusters.len());
    let probability = |(&label, &exit)| match usize::try_from(label) {
        Ok(label) => condense::relative_density(exit, clusters[chosen[label] as usize].death),
        Err(_) => 0.0,
    };
    let probabilities = labels.iter().zip(&condensed.exits).map(probability).collect();
    let outlier_scores = condensed.outlier_scores();
    Ok(Clustering { labels, probabilities, outlier_scores, chosen, condensed, edges })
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

/// An error about the finite rows, as one about all the rows.
fn in_all_rows(error: Error, faults: &[Option<Fault>]) -> Error {
    let rows: Vec<usize> = (0..faults.len()).filter(|&row| faults[row].is_none()).collect();
    match error {
        Error::TooFar(ends) => Error::TooFar(ends.map(|end| rows[end as usize] as u32)),
        Error::TooLarge { row, value } => Error::TooLarge { row: rows[row], value },
        Error::Neighbours { k, points } if k > 0 => Error::FewFinite { k, points },
        other => other,
    }
}

/// From a value for each finite row to one for each row.
fn spread<V: Copy>(values: Vec<V>, faults: &[Option<Fault>], infinite: V, missing: V) -> Vec<V> {
    let mut values = values.into_iter();
    let value = |fault: &Option<Fault>| match fault {
        None => values.next(),
        Some(Fault::Infinite) => Some(infinite),
        Some(Fault::Missing) => Some(missing),
    };
    faults.iter().filter_map(value).collect()
}
