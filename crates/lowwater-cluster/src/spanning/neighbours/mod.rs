//! Each point's core distance and a short list of its nearest points.

mod nearest;
mod sorted;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fearless_simd::{Simd, dispatch};
use rayon::prelude::*;

pub use self::nearest::NearestToEach;
pub use self::sorted::SortedLanes;
use super::bvh::{Bvh, LANES};
use super::dense::{self, Dense};
use super::job::{Job, Search};
use super::packet::{Packet, lanes_of};
use crate::Error;

/// The share of the whole job that this phase is shown as.
pub const SHARE_OF_WORK: f64 = 0.6;
/// Above this, inserting into sorted lanes costs more than selecting from a buffer.
pub const MOST_SORTED: usize = 160;
const POINTS_PER_TASK: usize = 2048;
const COORDINATES_PER_TASK: usize = 8192;
/// With a large `k`, this bounds a thread's memory and how long a cancellation waits.
const NEIGHBOURS_PER_TASK: usize = 1 << 20;

pub struct Neighbours {
    /// The squared core distance at each position.
    pub cores: Vec<f64>,
    /// Whether `k` is above 1, so that they are not all 0.
    pub has_cores: bool,
    width: usize,
    lists: Vec<u32>,
}

impl Neighbours {
    /// There must be at least two points, and at least `k`.
    pub fn find(bvh: &Bvh, job: &Job) -> Result<Self, Error> {
        let (count, k) = (bvh.count(), job.options.k);
        let width = list_width(bvh.dimensions, k).min(count - 1);
        let wanted = Wanted { width, k, count: width.max(k).min(count - 1) };
        let search = dense::choose(bvh, job, count, LANES, 1, |sample| {
            let run = bvh.runs(bvh.leaf_at(sample)).next().unwrap_or_default();
            let (mut cores, mut lists) = wanted.space(run.len());
            let found = Found { start: run.start, cores: &mut cores, lists: &mut lists };
            dispatch!(job.level, simd => by_tree(simd, bvh, [run].into_iter(), wanted, found))
        });
        let dense = (search == Search::Dense).then(|| Dense::new(bvh));

        let (mut cores, mut lists) = wanted.space(count);
        let (mut cores_left, mut lists_left) = (&mut cores[..], &mut lists[..]);
        let most = points_per_task(bvh, search, wanted.count);
        let tasks = bvh.subtrees(most).into_iter().map(|subtree| {
            let positions = bvh.nodes[subtree].positions();
            let cores = cores_left.split_off_mut(..positions.len());
            let lists = lists_left.split_off_mut(..positions.len() * width);
            let (cores, lists) = cores.zip(lists).expect("the subtrees share out the points");
            (subtree, Found { start: positions.start, cores, lists })
        });
        let done = AtomicUsize::new(0);
        tasks.collect::<Vec<_>>().into_par_iter().try_for_each(|(subtree, found)| {
            let points = found.cores.len();
            if let Some(dense) = &dense {
                by_sweep(dense, job, wanted, found)?;
            } else {
                dispatch!(job.level, simd => by_tree(simd, bvh, bvh.runs(subtree), wanted, found));
            }
            let done = done.fetch_add(points, Relaxed) + points;
            job.report(SHARE_OF_WORK * done as f64 / count as f64)
        })?;
        Ok(Self { cores, has_cores: k > 1, width, lists })
    }

    pub fn into_cores(self) -> Vec<f64> {
        self.cores
    }

    /// Other points, by rising [`Coarse`](super::coarse::Coarse) squared distance. By that measure,
    /// none that is left out is nearer than the last.
    #[inline]
    pub fn list(&self, position: usize) -> &[u32] {
        &self.lists[position * self.width..][..self.width]
    }
}

/// How many points should find `count` neighbours each between two looks at the caller's flag.
pub fn points_per_task(bvh: &Bvh, search: Search, count: usize) -> usize {
    let most = match search {
        Search::Dense => dense::BLOCK,
        Search::Tree => POINTS_PER_TASK.min(COORDINATES_PER_TASK / bvh.dimensions),
    };
    most.min(NEIGHBOURS_PER_TASK / count).max(1)
}

/// Longer lists cost time and memory here, and save searches in Borůvka's rounds.
fn list_width(dimensions: usize, k: usize) -> usize {
    match dimensions {
        ..=3 => (k + 5).clamp(8, 12),
        4..=8 => (k + 2).clamp(10, 16),
        _ => 16,
    }
}

#[derive(Clone, Copy)]
struct Wanted {
    /// The length of a list.
    width: usize,
    k: usize,
    /// How many other points to find: enough for the list, and one past the core distance.
    count: usize,
}

impl Wanted {
    fn space(self, points: usize) -> (Vec<f64>, Vec<u32>) {
        (vec![0.0; points], vec![0; points * self.width])
    }

    /// Which of the other points, from 0, sets the core distance.
    fn core_rank(self) -> Option<usize> {
        self.k.checked_sub(2)
    }
}

/// Where the results for a run of positions go.
struct Found<'a> {
    start: usize,
    cores: &'a mut [f64],
    lists: &'a mut [u32],
}

impl Found<'_> {
    fn of(&mut self, position: usize, wanted: Wanted) -> (&mut f64, &mut [u32]) {
        let index = position - self.start;
        (&mut self.cores[index], &mut self.lists[index * wanted.width..][..wanted.width])
    }

    fn take(&mut self, positions: Range<usize>, wanted: Wanted, exact: &mut NearestToEach) {
        for (index, position) in positions.enumerate() {
            let (core, list) = self.of(position, wanted);
            exact.finish(index, wanted.core_rank(), core, list);
        }
    }
}

/// Returns the work done.
#[inline(always)]
fn by_tree<S: Simd>(
    simd: S,
    bvh: &Bvh,
    runs: impl Iterator<Item = Range<usize>>,
    wanted: Wanted,
    mut found: Found,
) -> usize {
    let mut packet = Packet::new(simd, bvh);
    let mut sorted = SortedLanes::new(simd, wanted.count.min(MOST_SORTED));
    let mut exact = NearestToEach::new(bvh, &bvh.coordinates, wanted.count);
    for run in runs {
        let mut limits = [f64::INFINITY; LANES];
        if wanted.count <= MOST_SORTED {
            sorted.start(run.clone());
            packet.walk(lanes_of(&run), &mut sorted);
            if sorted.finish(bvh, wanted, &mut found) {
                continue;
            }
            limits = sorted.ceilings();
        }
        exact.start(run.clone(), |lane| limits[lane]);
        packet.walk(lanes_of(&run), &mut exact);
        found.take(run, wanted, &mut exact);
    }
    packet.work
}

fn by_sweep(dense: &Dense, job: &Job, wanted: Wanted, mut found: Found) -> Result<(), Error> {
    let positions = found.start..found.start + found.cores.len();
    let mut exact = NearestToEach::new(dense.bvh, &dense.bvh.coordinates, wanted.count);
    exact.start(positions.clone(), |_| f64::INFINITY);
    dense.sweep(job, &dense.bvh.coordinates, &Vec::from_iter(positions.clone()), &mut exact)?;
    found.take(positions, wanted, &mut exact);
    Ok(())
}
