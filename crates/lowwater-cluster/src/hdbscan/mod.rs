//! HDBSCAN: the most stable clusters in the hierarchy of mutual reachability.

mod centres;
mod condense;
mod finite;
mod medoid;
mod membership;
mod predict;
mod select;
#[cfg(test)]
mod tests;

pub use centres::Members;
pub use condense::{Cluster, CondensedTree};
pub use predict::{Prediction, Predictor};

use self::finite::Finite;
use crate::dendrogram::number_groups;
use crate::error::heed;
use crate::{Coordinate, Dendrogram, Edge, Error, Options, spanning_tree};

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

/// Reads scikit-learn's names, `eom` and `leaf`, in any letter case.
impl std::str::FromStr for Selection {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_lowercase().as_str() {
            "eom" => Ok(Self::ExcessOfMass),
            "leaf" => Ok(Self::Leaf),
            _ => Err("write eom or leaf"),
        }
    }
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

impl Settings {
    /// Fails if they make no sense.
    pub fn check(&self) -> Result<(), Error> {
        if self.min_cluster_size < 2 {
            return Err(Error::ClusterSize(self.min_cluster_size));
        }
        (self.epsilon >= 0.0).then_some(()).ok_or(Error::Epsilon(self.epsilon))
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
    /// A chosen root holds only the points that are still in it at this distance.
    pub root_limit: f64,
}

impl Clustering {
    /// Clusters the points of a [`SpanningTree`](crate::SpanningTree), given its edges in its order.
    pub fn of_tree(
        edges: Vec<Edge>,
        settings: &Settings,
        options: &Options,
    ) -> Result<Self, Error> {
        settings.check()?;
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
        Ok(Self { labels, probabilities, outlier_scores, chosen, condensed, edges, root_limit })
    }

    /// For each label, its stability as a share of what it would be if all its points lasted from
    /// density 0 to the highest in the tree. All are 1 if that is infinite.
    pub fn persistence(&self) -> Vec<f64> {
        let clusters = &self.condensed.clusters;
        let least = clusters.iter().map(|cluster| cluster.death).fold(f64::INFINITY, f64::min);
        let share = |(&cluster, size): (&u32, usize)| match least.is_normal() {
            true => clusters[cluster as usize].stability * least / size as f64,
            false => 1.0,
        };
        self.chosen.iter().zip(self.sizes()).map(share).collect()
    }

    /// For each label, the condensed tree's points that last to the end of a leaf within it.
    pub fn exemplars(&self) -> Vec<Vec<u32>> {
        let CondensedTree { clusters, homes, exits } = &self.condensed;
        let mut labels = self.labels_of_clusters();
        clusters.iter().filter_map(|own| own.parent).for_each(|up| labels[up as usize] = None);
        let mut exemplars = vec![Vec::new(); self.chosen.len()];
        for ((point, &home), &exit) in (0..).zip(homes).zip(exits) {
            if let Some(label) = labels[home as usize]
                && exit == clusters[home as usize].death
            {
                exemplars[label].push(point);
            }
        }
        exemplars
    }

    /// For each cluster, the label of the chosen one that it is or lies within.
    fn labels_of_clusters(&self) -> Vec<Option<usize>> {
        let mut labels = vec![None; self.condensed.clusters.len()];
        self.chosen.iter().enumerate().for_each(|(label, &own)| labels[own as usize] = Some(label));
        for (index, cluster) in self.condensed.clusters.iter().enumerate() {
            labels[index] = labels[index].or(cluster.parent.and_then(|up| labels[up as usize]));
        }
        labels
    }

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
    settings.check()?;
    let finite = Finite::new(coordinates, dimensions)?;
    let tree = finite.with(|points| spanning_tree(points, options))?;
    let edges = tree.ok_or(Error::NoneFinite)?.edges;
    let found = Clustering::of_tree(edges, settings, options)?;
    Ok(Clustering {
        labels: finite.faults.spread(found.labels, 1, INFINITE, MISSING),
        probabilities: finite.faults.spread(found.probabilities, 1, 0.0, f64::NAN),
        outlier_scores: finite.faults.spread(found.outlier_scores, 1, 1.0, f64::NAN),
        ..found
    })
}
