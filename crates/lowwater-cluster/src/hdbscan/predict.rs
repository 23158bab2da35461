//! Places new points in a fitted hierarchy, by the rules of the `hdbscan` package.

use std::cmp::Ordering;

use rayon::prelude::*;

use super::condense::relative_density;
use super::finite::{Faults, Finite};
use super::membership::{Blend, Skeleton};
use super::{Cluster, Clustering, INFINITE, MISSING};
use crate::metric::directions;
use crate::spanning::{Index, Near};
use crate::{Coordinate, Error, Metric, NOISE, Options, Points};

/// Labels new points, and shares any points among the clusters. It never changes the clusters.
///
/// ```
/// use lowwater_cluster::{NOISE, Options, Predictor, Settings, hdbscan};
///
/// let line = [0.0, 1.0, 2.0, 8.0, 9.0, 10.0];
/// let settings = Settings { min_cluster_size: 3, ..Settings::default() };
/// let options = Options { k: 2, ..Options::default() };
/// let found = hdbscan(&line, 1, &settings, &options)?;
/// let predictor = Predictor::new(&line, 1, &found, &options)?;
/// assert_eq!(predictor.predict(&[9.5, 50.0], &options)?.labels, [1, NOISE]);
/// # Ok::<(), lowwater_cluster::Error>(())
/// ```
pub struct Predictor {
    /// The distinct points in the order of their coordinates, which is free of the rows' order.
    index: Index,
    sites: Vec<Site>,
    site_of_point: Vec<u32>,
    faults: Faults,
    dimensions: usize,
    k: usize,
    metric: Metric,
    clusters: Vec<Cluster>,
    /// For each cluster, the label of the chosen one that it is or lies within.
    labels: Vec<Option<usize>>,
    chosen: Vec<u32>,
    root_limit: f64,
    /// For each label, its exemplars' sites, rising.
    exemplars: Vec<Vec<u32>>,
    skeleton: Skeleton,
}

/// What [`Predictor::predict`] finds for each row, with the meanings of [`Clustering`]'s fields.
#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    /// The row's cluster, or why it has none.
    pub labels: Vec<i32>,
    /// How firmly it is there.
    pub probabilities: Vec<f64>,
}

/// A distinct point.
#[derive(Clone, Copy)]
struct Site {
    copies: usize,
    /// The distance to its `k - 1`-th nearest point: a new point close by would be the `k`-th.
    core: f64,
    home: u32,
    exit: f64,
}

/// Where a new point joins the tree.
#[derive(Clone, Copy, Default)]
struct Link {
    site: u32,
    weight: f64,
}

impl Predictor {
    /// `clustering` is what these coordinates gave, with the same `k` and metric.
    pub fn new<T: Coordinate>(
        coordinates: &[T],
        dimensions: usize,
        clustering: &Clustering,
        options: &Options,
    ) -> Result<Self, Error> {
        let tree = &clustering.condensed;
        let finite = Finite::new(coordinates, dimensions)?;
        let survey = |points: Points<T>| {
            if points.count() != tree.homes.len() {
                return Err(Error::OtherPoints { given: points.count(), fitted: tree.homes.len() });
            }
            options.check_k(points.count())?;
            options.on_threads(coordinates.len(), || survey(points, clustering, options))
        };
        let (index, sites, site_of_point) = finite.with(survey)?.ok_or(Error::NoneFinite)?;
        let mut exemplars = clustering.exemplars();
        for own in &mut exemplars {
            own.iter_mut().for_each(|point| *point = site_of_point[*point as usize]);
            own.sort_unstable();
            own.dedup();
        }
        Ok(Self {
            index,
            sites,
            site_of_point,
            faults: finite.faults,
            dimensions,
            k: options.k,
            metric: options.metric,
            clusters: tree.clusters.clone(),
            labels: clustering.labels_of_clusters(),
            chosen: clustering.chosen.clone(),
            root_limit: clustering.root_limit,
            skeleton: Skeleton::new(&tree.clusters, &clustering.chosen, &exemplars),
            exemplars,
        })
    }

    /// The cluster that each row would join. Of the options, only the threads and the flag count.
    pub fn predict<T: Coordinate>(
        &self,
        coordinates: &[T],
        options: &Options,
    ) -> Result<Prediction, Error> {
        let (found, faults) = self.on_points(coordinates, options, |points| {
            Ok(self.links(points, options)?.into_iter().map(|link| self.label(link)).collect())
        })?;
        let (labels, probabilities) = found.into_iter().unzip();
        Ok(Prediction {
            labels: faults.spread(labels, 1, INFINITE, MISSING),
            probabilities: faults.spread(probabilities, 1, 0.0, f64::NAN),
        })
    }

    /// For each row and each label, the chance that the row is in that cluster.
    pub fn memberships<T: Coordinate>(
        &self,
        coordinates: &[T],
        options: &Options,
    ) -> Result<Vec<f64>, Error> {
        let (shares, faults) = self.on_points(coordinates, options, |points| {
            let links = self.links(points, options)?;
            self.share(points, Blend::New, options, |row| {
                let site = &self.sites[links[row].site as usize];
                (site.home, site.exit.max(links[row].weight))
            })
        })?;
        Ok(faults.spread(shares, self.chosen.len(), 0.0, f64::NAN))
    }

    /// The same for the fitted rows, from their own places in the tree.
    pub fn own_memberships(&self, options: &Options) -> Result<Vec<f64>, Error> {
        let shares = options.on_threads(self.site_of_point.len() * self.dimensions, || {
            self.share(&self.index.points(&self.site_of_point), Blend::Fitted, options, |row| {
                let site = &self.sites[self.site_of_point[row] as usize];
                (site.home, site.exit)
            })
        })?;
        Ok(self.faults.spread(shares, self.chosen.len(), 0.0, f64::NAN))
    }

    /// Runs `work` on the finite rows, in the index's units.
    fn on_points<T: Coordinate, R: Send>(
        &self,
        coordinates: &[T],
        options: &Options,
        work: impl FnOnce(&[f64]) -> Result<Vec<R>, Error> + Send,
    ) -> Result<(Vec<R>, Faults), Error> {
        let finite = Finite::new(coordinates, self.dimensions)?;
        let found = finite.with(|points| {
            let work = || work(&self.index.scaled(measurable(points, self.metric)?));
            options.on_threads(coordinates.len(), work)
        })?;
        Ok((found.unwrap_or_default(), finite.faults))
    }

    /// Each point's least edge to one of its `2 (k - 1)` nearest, or to any as near as the last.
    fn links(&self, points: &[f64], options: &Options) -> Result<Vec<Link>, Error> {
        let wanted = (2 * (self.k - 1)).clamp(self.k, self.site_of_point.len());
        // No edge is lighter than it is long, so the nearest few seldom leave a doubt.
        self.index.nearest(points, self.k + 1, options, |near| {
            let (core, reach) = (kth(near, &self.sites, self.k), kth(near, &self.sites, wanted));
            // Every point that is nearer than this is here.
            let known = near[near.len() - 1].distance;
            let link = |near: &Near| Link {
                site: near.point,
                weight: near.distance.max(core).max(self.sites[near.point as usize].core),
            };
            let links = near.iter().take_while(|near| near.distance <= reach).map(link);
            let least = links.min_by(|a, b| a.weight.total_cmp(&b.weight))?;
            (near.len() == self.sites.len() || reach.min(least.weight) < known).then_some(least)
        })
    }

    fn label(&self, Link { site, weight }: Link) -> (i32, f64) {
        let Some(label) = self.labels[self.sites[site as usize].home as usize] else {
            return (NOISE, 0.0);
        };
        let cluster = &self.clusters[self.chosen[label] as usize];
        let is_inside =
            cluster.parent.map_or(weight <= self.root_limit, |_| weight < cluster.birth);
        if is_inside {
            (label as i32, relative_density(weight, cluster.death))
        } else {
            (NOISE, 0.0)
        }
    }

    /// `place` gives a point's last cluster, and the distance at which it leaves.
    fn share(
        &self,
        points: &[f64],
        blend: Blend,
        options: &Options,
        place: impl Fn(usize) -> (u32, f64) + Sync,
    ) -> Result<Vec<f64>, Error> {
        let mut shares = self.index.distances_to_groups(points, &self.exemplars, options)?;
        let rows = shares.par_chunks_exact_mut(self.chosen.len().max(1)).enumerate();
        rows.try_for_each_init(Default::default, |space, (row, shares)| {
            self.skeleton.share(&self.clusters, place(row), blend, shares, space);
            crate::error::heed(options.cancel)
        })?;
        Ok(shares)
    }
}

/// The coordinates that the metric measures between.
fn measurable<T: Coordinate>(points: Points<T>, metric: Metric) -> Result<Vec<f64>, Error> {
    match metric {
        Metric::Cosine => directions(points),
        _ => Ok(points.coordinates().iter().map(|&value| value.into()).collect()),
    }
}

/// The distinct points, what is known of each, and which of them each point is.
fn survey<T: Coordinate>(
    points: Points<T>,
    clustering: &Clustering,
    options: &Options,
) -> Result<(Index, Vec<Site>, Vec<u32>), Error> {
    let all = measurable(points, options.metric)?;
    let point = |row: usize| &all[row * points.dimensions()..][..points.dimensions()];
    let mut order: Vec<usize> = (0..points.count()).collect();
    order.par_sort_unstable_by(|&a, &b| point(a).partial_cmp(point(b)).unwrap_or(Ordering::Equal));
    let (mut distinct, mut sites, mut site_of_point) =
        (Vec::new(), Vec::new(), vec![0; order.len()]);
    for copies in order.chunk_by(|&a, &b| point(a) == point(b)) {
        copies.iter().for_each(|&row| site_of_point[row] = sites.len() as u32);
        let (row, tree) = (copies[0], &clustering.condensed);
        distinct.extend_from_slice(point(row));
        sites.push(Site {
            copies: copies.len(),
            core: 0.0,
            home: tree.homes[row],
            exit: tree.exits[row],
        });
    }
    drop(all);
    let index = Index::new(Points::new(&distinct, points.dimensions())?, options.metric);
    if let rank @ 2.. = options.k - 1 {
        let core = |near: &[Near]| Some(kth(near, &sites, rank));
        let cores = index.nearest(&index.scaled(distinct), rank, options, core)?;
        sites.iter_mut().zip(cores).for_each(|(site, core)| site.core = core);
    }
    Ok((index, sites, site_of_point))
}

/// The distance to the `rank`-th nearest point, from 1, counting copies.
fn kth(near: &[Near], sites: &[Site], rank: usize) -> f64 {
    let mut seen = 0;
    let last = near.iter().find(|near| {
        seen += sites[near.point as usize].copies;
        seen >= rank
    });
    last.map_or(f64::INFINITY, |near| near.distance)
}
