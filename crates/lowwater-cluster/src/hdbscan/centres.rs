//! The centres of clusters, with each point weighted by its probability.

use std::cmp::Ordering;
use std::sync::atomic::AtomicBool;

use super::Clustering;
use super::medoid::Cloud;
use crate::error::heed;
use crate::{Coordinate, Error};

/// The points of each cluster, in an order that does not depend on that of the rows.
pub struct Members<'a, T> {
    coordinates: &'a [T],
    dimensions: usize,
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
        let mut members = Self { coordinates, dimensions, clusters: Vec::new() };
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

    /// Each cluster's weighted mean, row after row.
    pub fn centroids(&self) -> Vec<f64> {
        self.clusters.iter().flat_map(|cluster| self.centroid(cluster)).collect()
    }

    /// Each cluster's point with the least weighted sum of distances to the others, row after row.
    pub fn medoids(&self, cancel: Option<&AtomicBool>) -> Result<Vec<f64>, Error> {
        let mut medoids = Vec::new();
        for cluster in &self.clusters {
            heed(cancel)?;
            let centre = self.centroid(cluster);
            let offsets = |&(row, _): &(usize, f64)| self.row(row).zip(&centre).map(|(x, c)| x - c);
            let weights = cluster.iter().map(|&(_, weight)| weight).collect();
            let cloud = Cloud::new(cluster.iter().flat_map(offsets).collect(), weights);
            medoids.extend(self.row(cluster[cloud.medoid(cancel)?].0));
        }
        Ok(medoids)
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
