//! The centres of clusters, with each point weighted by its probability.

use std::cmp::Ordering;
use std::sync::atomic::AtomicBool;

use super::Clustering;
use super::medoid::Cloud;
use crate::error::heed;
use crate::metric::write_direction;
use crate::{Coordinate, Error, Metric};

/// The points of each cluster, in an order that does not depend on that of the rows.
pub struct Members<'a, T> {
    coordinates: &'a [T],
    dimensions: usize,
    metric: Metric,
    /// For each label, a row for each distinct point, with the weight of all its copies.
    clusters: Vec<Vec<(usize, f64)>>,
}

impl<'a, T: Coordinate> Members<'a, T> {
    /// `clustering` is what [`hdbscan`](super::hdbscan) gave for these coordinates.
    pub fn new(coordinates: &'a [T], dimensions: usize, clustering: &Clustering) -> Self {
        let mut clusters = vec![Vec::new(); clustering.chosen.len()];
        for (row, &label) in clustering.labels.iter().enumerate() {
            if let Ok(label) = usize::try_from(label) {
                clusters[label].push((row, clustering.probabilities[row]));
            }
        }
        let mut members =
            Self { coordinates, dimensions, metric: Metric::Euclidean, clusters: Vec::new() };
        let compare = |a, b| members.row(a).partial_cmp(members.row(b)).unwrap_or(Ordering::Equal);
        for cluster in &mut clusters {
            cluster.sort_unstable_by(|a, b| compare(a.0, b.0));
            cluster.dedup_by(|copy, kept| {
                let is_copy = compare(copy.0, kept.0).is_eq();
                kept.1 += if is_copy { copy.1 } else { 0.0 };
                is_copy
            });
        }
        members.clusters = clusters;
        members
    }

    /// Sets the metric of the medoids, which is Euclidean by default.
    pub fn with_metric(self, metric: Metric) -> Self {
        Self { metric, ..self }
    }

    /// Each cluster's weighted mean, row after row.
    pub fn centroids(&self) -> Vec<f64> {
        self.clusters.iter().flat_map(|cluster| self.centroid(cluster)).collect()
    }

    /// Each cluster's point with the least weighted sum of distances to the others, row after row.
    pub fn medoids(&self, cancel: Option<&AtomicBool>) -> Result<Vec<f64>, Error> {
        let mut medoids = Vec::new();
        for cluster in &self.clusters {
            heed(cancel)?;
            let medoid = match self.metric {
                Metric::Euclidean => self.cloud(cluster).medoid(cancel)?,
                Metric::Cosine => least(self.cosine_sums(cluster)),
                Metric::Manhattan => least(self.manhattan_sums(cluster)),
            };
            medoids.extend(self.row(cluster[medoid].0));
        }
        Ok(medoids)
    }

    fn cloud(&self, cluster: &[(usize, f64)]) -> Cloud {
        let centre = self.centroid(cluster);
        let offsets = |&(row, _): &(usize, f64)| self.row(row).zip(&centre).map(|(x, c)| x - c);
        let weights = cluster.iter().map(|&(_, weight)| weight).collect();
        Cloud::new(cluster.iter().flat_map(offsets).collect(), weights)
    }

    /// A direction's sum of cosine distances rises with its distance from the mean direction.
    fn cosine_sums(&self, cluster: &[(usize, f64)]) -> Vec<f64> {
        let direction = |row: usize| {
            let mut direction = vec![0.0; self.dimensions];
            write_direction(
                &self.coordinates[row * self.dimensions..][..self.dimensions],
                &mut direction,
            );
            direction
        };
        let total: f64 = cluster.iter().map(|&(_, weight)| weight).sum();
        let mut mean = vec![0.0; self.dimensions];
        for &(row, weight) in cluster {
            mean.iter_mut().zip(direction(row)).for_each(|(mean, x)| *mean += weight / total * x);
        }
        let squared = |row| direction(row).iter().zip(&mean).map(|(x, m)| (x - m) * (x - m)).sum();
        cluster.iter().map(|&(row, _)| squared(row)).collect()
    }

    /// Along each axis, a step to the next point adds its length for each point that is behind.
    fn manhattan_sums(&self, cluster: &[(usize, f64)]) -> Vec<f64> {
        let mut sums = vec![0.0; cluster.len()];
        for axis in 0..self.dimensions {
            let value = |at: usize| self.coordinates[cluster[at].0 * self.dimensions + axis].into();
            let mut order: Vec<usize> = (0..cluster.len()).collect();
            order.sort_by(|&a, &b| f64::total_cmp(&value(a), &value(b)));
            for _ in 0..2 {
                let (mut behind, mut sum) = (0.0, 0.0);
                for pair in order.windows(2) {
                    behind += cluster[pair[0]].1;
                    sum += behind * f64::abs(value(pair[1]) - value(pair[0]));
                    sums[pair[1]] += sum;
                }
                order.reverse();
            }
        }
        sums
    }

    fn row(&self, row: usize) -> impl Iterator<Item = f64> + use<'a, T> {
        self.coordinates[row * self.dimensions..][..self.dimensions].iter().map(|&x| x.into())
    }

    /// Sums offsets from one of the points, which keeps the digits of a cluster far from 0.
    fn centroid(&self, cluster: &[(usize, f64)]) -> Vec<f64> {
        let total: f64 = cluster.iter().map(|&(_, weight)| weight).sum();
        let origin: Vec<f64> = self.row(cluster[0].0).collect();
        let mut mean = vec![0.0; self.dimensions];
        for &(row, weight) in cluster {
            for ((mean, x), origin) in mean.iter_mut().zip(self.row(row)).zip(&origin) {
                *mean += weight / total * (x - origin);
            }
        }
        mean.iter().zip(origin).map(|(mean, origin)| origin + mean).collect()
    }
}

fn least(sums: Vec<f64>) -> usize {
    (0..sums.len()).min_by(|&a, &b| sums[a].total_cmp(&sums[b])).unwrap_or(0)
}
