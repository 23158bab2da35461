//! The minimum spanning tree.

mod boruvka;
mod bvh;
mod coarse;
mod dense;
mod job;
mod neighbours;
mod packet;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;

use fearless_simd::Level;
use rayon::prelude::*;

use self::bvh::Bvh;
use self::job::Job;
use self::neighbours::Neighbours;
use crate::{Coordinate, Error, Points};

/// The options of [`spanning_tree`]. Only `k` changes the result.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// A point's core distance is that to its `k`-th nearest point, counting itself. An edge weighs
    /// the most of its length and its ends' core distances, so 1 gives the Euclidean tree.
    pub k: usize,
    /// The most threads to use. By default, as many as there are cores.
    pub threads: Option<NonZeroUsize>,
    /// Setting this flag ends the call with [`Error::Cancelled`].
    pub cancel: Option<&'a AtomicBool>,
    /// Called often, from any thread, with about the share of the work that is done.
    pub progress: Option<&'a (dyn Fn(f64) + Sync)>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self { k: 1, threads: None, cancel: None, progress: None }
    }
}

/// An edge between two rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Edge {
    /// The rows, the lower first.
    pub ends: [u32; 2],
    /// Their mutual reachability distance.
    pub weight: f64,
}

/// A minimum spanning tree.
#[derive(Clone, Debug, PartialEq)]
pub struct SpanningTree {
    /// One fewer than there are points, by rising weight and then by their ends.
    pub edges: Vec<Edge>,
    /// Each row's distance to its `k`-th nearest point.
    pub core_distances: Vec<f64>,
}

/// Finds an exact minimum spanning tree. Of edges with equal weights it prefers the shorter.
///
/// ```
/// use lowwater_cluster::{Options, Points, spanning_tree};
///
/// let points = Points::new(&[0.0, 0.0, 3.0, 4.0, 3.0, 5.0], 2)?;
/// let tree = spanning_tree(points, &Options::default())?;
/// let edges: Vec<_> = tree.edges.iter().map(|edge| (edge.ends, edge.weight)).collect();
/// assert_eq!(edges, [([1, 2], 1.0), ([0, 1], 5.0)]);
/// # Ok::<(), lowwater_cluster::Error>(())
/// ```
pub fn spanning_tree<T: Coordinate>(
    points: Points<T>,
    options: &Options,
) -> Result<SpanningTree, Error> {
    const COORDINATES_PER_THREAD: usize = 2048;
    if !(1..=points.count()).contains(&options.k) {
        return Err(Error::Neighbours { k: options.k, points: points.count() });
    }
    let cores = || std::thread::available_parallelism().ok();
    let useful = (points.count() * points.dimensions()).div_ceil(COORDINATES_PER_THREAD);
    let threads = options.threads.or_else(cores).map_or(1, NonZeroUsize::get).min(useful);
    // A pool of its own leaves no thread behind, so a process may fork afterwards.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    let pool = pool.map_err(|error| Error::Threads(error.to_string()))?;
    pool.install(|| span(points, &Job { options, level: Level::new(), search: None }))
}

fn span<T: Coordinate>(points: Points<T>, job: &Job) -> Result<SpanningTree, Error> {
    if points.count() == 1 {
        return Ok(SpanningTree { edges: Vec::new(), core_distances: vec![0.0] });
    }
    let bvh = Bvh::new(points);
    let neighbours = Neighbours::find(&bvh, job)?;
    let pairs = boruvka::span(&bvh, &neighbours, job)?;
    let cores = neighbours.into_cores();

    let edge = |pair: [u32; 2]| {
        let [a, b] = pair.map(|position| position as usize);
        let weight = bvh.unscaled(bvh.squared_distance(a, b).max(cores[a]).max(cores[b]));
        Edge { ends: [bvh.rows[a].min(bvh.rows[b]), bvh.rows[a].max(bvh.rows[b])], weight }
    };
    let mut edges: Vec<Edge> = pairs.into_par_iter().map(edge).collect();
    edges.par_sort_unstable_by_key(|edge| {
        u128::from(edge.weight.to_bits()) << 64
            | u128::from(edge.ends[0]) << 32
            | u128::from(edge.ends[1])
    });
    if let Some(edge) = edges.last().filter(|edge| edge.weight.is_infinite()) {
        return Err(Error::TooFar(edge.ends));
    }
    check_underflow(points, &bvh, &edges)?;
    let mut core_distances = vec![0.0; points.count()];
    if job.options.k > 1 {
        for (&row, &core) in bvh.rows.iter().zip(&cores) {
            core_distances[row as usize] = bvh.unscaled(core);
        }
    }
    Ok(SpanningTree { edges, core_distances })
}

/// Scaling down for a huge coordinate, such as the `f64::MAX` that stands for "no data", can make
/// ordinary distances vanish. Scaling up loses only what plain arithmetic would lose too.
fn check_underflow<T: Coordinate>(
    points: Points<T>,
    bvh: &Bvh,
    edges: &[Edge],
) -> Result<(), Error> {
    let least_exact = bvh.unscaled(f64::MIN_POSITIVE);
    let coordinates = |row: u32| points.row(row as usize).iter().map(|&value| value.into());
    let mut light = edges.iter().take_while(|edge| edge.weight < least_exact);
    if bvh.scale < 1.0 && light.any(|edge| coordinates(edge.ends[0]).ne(coordinates(edge.ends[1])))
    {
        let (row, value) = points.largest();
        return Err(Error::TooLarge { row, value });
    }
    Ok(())
}
