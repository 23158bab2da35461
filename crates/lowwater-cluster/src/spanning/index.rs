//! Searches the hierarchy from points that are not in it.

use fearless_simd::{dispatch, prelude::*};
use rayon::prelude::*;

use super::bvh::{Bvh, LANES, Sketch};
use super::dense::{self, Dense};
use super::job::{Job, Search};
use super::neighbours::{MOST_SORTED, NearestToEach, SortedLanes, points_per_task};
use super::packet::{Lanes, Packet, lanes_of};
use super::solo::Solo;
use crate::{Error, Metric, Options, Points};

/// Scaled coordinates are clamped to this, so that sums of squares stay finite. It is more than ten
/// million times the largest in the index.
const FURTHEST: f64 = 1e149;

/// Sorted lanes leave their points to be measured again, which costs too much above this.
const MOST_SORTED_DIMENSIONS: usize = 16;

/// Points to search among. Queries are coordinates in its units, row after row.
pub struct Index {
    bvh: Bvh,
    positions: Vec<u32>,
    /// With this, each query walks the tree alone.
    solo_sketch: Option<Sketch>,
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
        let solo_sketch = Sketch::new(&bvh, Sketch::FOR_PACKETS.end() + 1..=usize::MAX);
        Self { bvh, positions, solo_sketch }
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
        let together = if self.solo_sketch.is_some() { 1 } else { LANES };
        while !open.is_empty() {
            count = count.min(bvh.count());
            // Queries that are near each other search together.
            open.par_sort_by_cached_key(|&index| bvh.around(query(index), 1).start);
            let gather = |indices: &[usize]| -> Vec<f64> {
                indices.iter().map(|&index| query(index)).collect::<Vec<_>>().concat()
            };
            let search = dense::choose(bvh, job, open.len(), together, 1, |sample| {
                let queries = gather(&open[sample..open.len().min(sample + together)]);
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
                    let mut near = Vec::new();
                    (0..indices.len())
                        .for_each(|query| take(self.rising(exact.found(query), &mut near)));
                } else {
                    dispatch!(job.level, simd => self.by_tree(simd, &queries, count, &mut take));
                }
                job.go_on().map(|()| found)
            };
            let tasks = open.par_chunks(points_per_task(bvh, search, count).min(dense::BLOCK));
            let found: Vec<Vec<Option<R>>> = tasks.map(task).collect::<Result<_, _>>()?;
            let mut found = found.into_iter().flatten();
            open.retain(|&index| found.next().flatten().map(|own| results[index] = own).is_none());
            count *= 2;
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
        let Some(sketch) = &self.solo_sketch else {
            return self.by_packets(simd, queries, count, take);
        };
        let (mut solo, mut near) = (Solo::new(simd, &self.bvh, sketch), Vec::with_capacity(count));
        let mut exact = NearestToEach::new(&self.bvh, queries, count);
        for (row, query) in queries.chunks_exact(self.bvh.dimensions).enumerate() {
            exact.start(row..row + 1, |_| f64::INFINITY);
            solo.walk(query, &mut exact);
            take(self.rising(exact.found(0), &mut near));
        }
        solo.work
    }

    #[inline(always)]
    fn by_packets<S: Simd>(
        &self,
        simd: S,
        queries: &[f64],
        count: usize,
        take: &mut dyn FnMut(&[Near]),
    ) -> usize {
        let (bvh, total) = (&self.bvh, queries.len() / self.bvh.dimensions);
        let mut packet = Packet::new(simd, bvh);
        let mut exact = NearestToEach::new(bvh, queries, count);
        let sorts = count < MOST_SORTED && bvh.dimensions <= MOST_SORTED_DIMENSIONS;
        let mut sorted = SortedLanes::new(simd, if sorts { count + 1 } else { 0 });
        let mut near = Vec::with_capacity(count);
        for start in (0..total).step_by(LANES) {
            let run = start..total.min(start + LANES);
            let query = |index: usize| &queries[index * bvh.dimensions..][..bvh.dimensions];
            packet.load(queries, lanes_of(&run));
            let bounds = self.bounds(simd, &packet, run.clone().map(query), count);
            if sorts {
                sorted.start_within(bounds);
                packet.walk_from(0, &mut sorted);
            }
            if sorted.last_is_further() {
                for (lane, query) in run.map(query).enumerate() {
                    let measure = |position| (position, bvh.between(query, bvh.point(position)));
                    take(self.rising(sorted.positions(lane).map(measure), &mut near));
                }
            } else {
                exact.start(run.clone(), |lane| bounds[lane].max(f64::MIN_POSITIVE).next_up());
                packet.walk_from(0, &mut exact);
                (0..run.len()).for_each(|lane| take(self.rising(exact.found(lane), &mut near)));
            }
        }
        packet.work
    }

    /// For each lane, a squared distance that `count` points are within. A walk follows only one
    /// lane, so without this another could find better points all the way across the tree.
    #[inline(always)]
    fn bounds<'a, S: Simd>(
        &self,
        simd: S,
        packet: &Packet<S>,
        queries: impl Iterator<Item = &'a [f64]>,
        count: usize,
    ) -> Lanes<S> {
        let (mut bounds, mut last) = (Lanes::splat(simd, f64::INFINITY), None);
        for query in queries {
            let first = self.bvh.around(query, count).start;
            if last.replace(first) != Some(first) {
                let mut most = Lanes::splat(simd, 0.0);
                for start in (first..first + count).step_by(LANES) {
                    let run =
                        packet.distances(&self.bvh.coordinates[start * self.bvh.dimensions..]);
                    for &lengths in run.iter().take(first + count - start) {
                        most = most.max(lengths);
                    }
                }
                bounds = bounds.min(most);
            }
        }
        bounds
    }

    /// Puts positions and their squared distances into `near`, in order.
    #[inline(always)]
    fn rising<'a>(
        &self,
        found: impl Iterator<Item = (usize, f64)>,
        near: &'a mut Vec<Near>,
    ) -> &'a [Near] {
        near.clear();
        near.extend(found.map(|(position, squared)| Near {
            distance: self.bvh.ruler.distance(squared),
            point: self.bvh.rows[position],
        }));
        near.sort_unstable_by_key(|near| (near.distance.to_bits(), near.point));
        near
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
