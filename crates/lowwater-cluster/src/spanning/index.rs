//! Searches the hierarchy from points that are not in it.

use fearless_simd::{dispatch, prelude::*};
use rayon::prelude::*;

use super::bvh::{Bvh, LANES};
use super::dense::{self, Dense};
use super::job::{Job, Search};
use super::neighbours::{NearestToEach, points_per_task};
use super::packet::{Lanes, Packet, lanes_of};
use crate::{Error, Metric, Options, Points};

/// Scaled coordinates are clamped to this, so that sums of squares stay finite. It is more than ten
/// million times the largest in the index.
const FURTHEST: f64 = 1e149;

/// Points to search among. Queries are coordinates in its units, row after row.
pub struct Index {
    bvh: Bvh,
    positions: Vec<u32>,
}

/// A point of an index, and how far it is from a query.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Near {
    pub distance: f64,
    pub point: u32,
}

impl Index {
    pub fn new(points: Points<f64>, metric: Metric) -> Self {
        let bvh = Bvh::new(points, metric);
        let mut positions = vec![0; bvh.count()];
        bvh.rows.iter().zip(0..).for_each(|(&row, position)| positions[row as usize] = position);
        Self { bvh, positions }
    }

    /// Makes queries of coordinates in the units that the points came in.
    pub fn scaled(&self, mut coordinates: Vec<f64>) -> Vec<f64> {
        let scale = self.bvh.ruler.scale;
        coordinates.iter_mut().for_each(|x| *x = (*x * scale).clamp(-FURTHEST, FURTHEST));
        coordinates
    }

    /// Makes queries of its own points.
    pub fn points(&self, points: &[u32]) -> Vec<f64> {
        let point = |&point: &u32| self.bvh.point(self.positions[point as usize] as usize);
        points.iter().flat_map(point).copied().collect()
    }

    /// What `read` makes of each query's `count` nearest points, which rise. Where it makes nothing,
    /// it is given more points, and it must make something of all.
    pub fn nearest<R: Clone + Default + Send>(
        &self,
        queries: &[f64],
        mut count: usize,
        options: &Options,
        read: impl Fn(&[Near]) -> Option<R> + Sync,
    ) -> Result<Vec<R>, Error> {
        let (bvh, job) = (&self.bvh, &Job::new(options));
        let mut results = vec![R::default(); queries.len() / bvh.dimensions];
        let query = |index: usize| &queries[index * bvh.dimensions..][..bvh.dimensions];
        let mut open: Vec<usize> = (0..results.len()).collect();
        while !open.is_empty() {
            count = count.min(bvh.count());
            // Queries that are near each other search together.
            open.par_sort_by_cached_key(|&index| bvh.around(query(index), 1).start);
            let gather = |indices: &[usize]| -> Vec<f64> {
                indices.iter().flat_map(|&index| query(index)).copied().collect()
            };
            let search = dense::choose(bvh, job, open.len(), 1, |sample| {
                let queries = gather(&open[sample..open.len().min(sample + LANES)]);
                dispatch!(job.level, simd => self.by_tree(simd, &queries, count, &mut |_| {}))
            });
            let dense = (search == Search::Dense).then(|| Dense::new(bvh));
            let task = |indices: &[usize]| {
                let (queries, mut found) = (gather(indices), Vec::new());
                let mut take = |near: &[Near]| found.push(read(near));
                if let Some(dense) = &dense {
                    let mut exact = NearestToEach::new(bvh, &queries, count);
                    exact.start(0..indices.len(), |_| f64::INFINITY);
                    dense.sweep(job, &queries, &Vec::from_iter(0..indices.len()), &mut exact)?;
                    self.hand_over(&mut exact, &mut take);
                } else {
                    dispatch!(job.level, simd => self.by_tree(simd, &queries, count, &mut take));
                }
                job.go_on().map(|()| found)
            };
            let tasks = open.par_chunks(points_per_task(bvh, search, count).min(dense::BLOCK));
            let found: Vec<Vec<Option<R>>> = tasks.map(task).collect::<Result<_, _>>()?;
            let mut found = found.into_iter().flatten();
            open.retain(|&index| found.next().flatten().map(|own| results[index] = own).is_none());
            count *= 4;
        }
        Ok(results)
    }

    /// Returns the work done.
    #[inline(always)]
    fn by_tree<S: Simd>(
        &self,
        simd: S,
        queries: &[f64],
        count: usize,
        take: &mut dyn FnMut(&[Near]),
    ) -> usize {
        let (bvh, total) = (&self.bvh, queries.len() / self.bvh.dimensions);
        let mut packet = Packet::new(simd, bvh);
        let mut exact = NearestToEach::new(bvh, queries, count);
        for start in (0..total).step_by(LANES) {
            let run = start..total.min(start + LANES);
            // The walk follows one lane, so each needs a limit from its own part of the tree.
            exact.start(run.clone(), |lane| {
                let query = &queries[(start + lane) * bvh.dimensions..][..bvh.dimensions];
                let length = |position| bvh.between(query, bvh.point(position));
                let mut lengths: Vec<f64> = bvh.around(query, count).map(length).collect();
                lengths
                    .select_nth_unstable_by(count - 1, f64::total_cmp)
                    .1
                    .max(f64::MIN_POSITIVE)
                    .next_up()
            });
            packet.load(queries, lanes_of(&run));
            packet.walk_from(0, &mut exact);
            self.hand_over(&mut exact, take);
        }
        packet.work
    }

    fn hand_over(&self, exact: &mut NearestToEach, take: &mut dyn FnMut(&[Near])) {
        let mut near = Vec::new();
        for query in 0..exact.count() {
            near.clear();
            near.extend(exact.found(query).map(|(position, squared)| Near {
                distance: self.bvh.ruler.distance(squared),
                point: self.bvh.rows[position],
            }));
            near.sort_unstable_by_key(|near| (near.distance.to_bits(), near.point));
            take(&near);
        }
    }

    /// For each query and each group of points, the distance to the group's nearest.
    pub fn distances_to_groups(
        &self,
        queries: &[f64],
        groups: &[Vec<u32>],
        options: &Options,
    ) -> Result<Vec<f64>, Error> {
        let (dimensions, job) = (self.bvh.dimensions, Job::new(options));
        let count = (queries.len() / dimensions).saturating_mul(groups.len());
        let mut distances = Vec::new();
        distances.try_reserve_exact(count).map_err(|_| Error::Memory(count.saturating_mul(8)))?;
        distances.resize(count, 0.0);
        // Repeating points fills each group's last run.
        let whole_runs = |group: &Vec<u32>| {
            let filled = group.iter().cycle().take(group.len().next_multiple_of(LANES));
            self.points(&filled.copied().collect::<Vec<_>>())
        };
        let groups: Vec<Vec<f64>> = groups.iter().map(whole_runs).collect();
        let packets = distances.par_chunks_mut(LANES * groups.len().max(1));
        packets.zip(queries.par_chunks(LANES * dimensions)).try_for_each(|(distances, queries)| {
            dispatch!(job.level, simd => self.measure_groups(simd, queries, &groups, distances));
            job.go_on()
        })?;
        Ok(distances)
    }

    #[inline(always)]
    fn measure_groups<S: Simd>(
        &self,
        simd: S,
        queries: &[f64],
        groups: &[Vec<f64>],
        distances: &mut [f64],
    ) {
        let mut packet = Packet::new(simd, &self.bvh);
        packet.load(queries, lanes_of(&(0..queries.len() / self.bvh.dimensions)));
        for (index, group) in groups.iter().enumerate() {
            let mut least = Lanes::splat(simd, f64::INFINITY);
            for run in group.chunks_exact(LANES * self.bvh.dimensions) {
                for lengths in packet.distances(run) {
                    least = least.min(lengths);
                }
            }
            for (lane, row) in distances.chunks_exact_mut(groups.len()).enumerate() {
                row[index] = self.bvh.ruler.distance(least[lane]);
            }
        }
    }
}
