//! The minimum spanning tree.

mod boruvka;
mod bvh;
mod coarse;
mod dense;
#[cfg(feature = "gpu")]
mod gpu;
mod index;
mod job;
mod neighbours;
mod packet;
mod prefetch;
mod solo;
#[cfg(test)]
mod tests;

use rayon::prelude::*;

use self::bvh::Bvh;
pub(crate) use self::index::{Index, Near};
use self::job::Job;
use self::neighbours::Neighbours;
use crate::metric::{Ruler, directions};
use crate::{Coordinate, Device, Error, Metric, Options, Points};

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

impl SpanningTree {
    fn of_one_point() -> Self {
        Self { edges: Vec::new(), core_distances: vec![0.0] }
    }
}

/// Finds an exact minimum spanning tree. Of edges with equal weights it prefers the shorter, and
/// then that between the lower rows.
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
    options.check_k(points.count())?;
    let job = Job::new(options);
    options.on_threads(points.coordinates().len(), || match options.metric {
        Metric::Cosine => span(Points::new(&directions(points)?, points.dimensions())?, &job),
        Metric::Euclidean | Metric::Manhattan => span(points, &job),
    })
}

fn span<T: Coordinate>(points: Points<T>, job: &Job) -> Result<SpanningTree, Error> {
    let (tree, ruler) = match job.options.device {
        Device::Cpu => span_on_cpu(points, job)?,
        #[cfg(feature = "gpu")]
        Device::Gpu => gpu::span(&*gpu::Card::shared()?, points, job)?,
        #[cfg(not(feature = "gpu"))]
        Device::Gpu => {
            return Err(Error::Gpu("this build lacks the `gpu` feature; see the README".into()));
        }
    };
    if let Some(edge) = tree.edges.last().filter(|edge| edge.weight.is_infinite()) {
        return Err(Error::TooFar(edge.ends));
    }
    check_underflow(points, ruler, &tree.edges)?;
    Ok(tree)
}

fn span_on_cpu<T: Coordinate>(
    points: Points<T>,
    job: &Job,
) -> Result<(SpanningTree, Ruler), Error> {
    let bvh = Bvh::new(points, job.options.metric);
    if points.count() == 1 {
        return Ok((SpanningTree::of_one_point(), bvh.ruler));
    }
    let neighbours = Neighbours::find(&bvh, job)?;
    let pairs = boruvka::span(&bvh, &neighbours, job)?;
    let cores = neighbours.into_cores();

    let edge = |pair: [u32; 2]| {
        let [a, b] = pair.map(|position| position as usize);
        let weight = bvh.ruler.distance(bvh.squared_distance(a, b).max(cores[a]).max(cores[b]));
        Edge { ends: [bvh.rows[a].min(bvh.rows[b]), bvh.rows[a].max(bvh.rows[b])], weight }
    };
    let mut edges: Vec<Edge> = pairs.into_par_iter().map(edge).collect();
    sort_edges(&mut edges);
    let mut core_distances = vec![0.0; points.count()];
    if job.options.k > 1 {
        for (&row, &core) in bvh.rows.iter().zip(&cores) {
            core_distances[row as usize] = bvh.ruler.distance(core);
        }
    }
    Ok((SpanningTree { edges, core_distances }, bvh.ruler))
}

/// Puts edges in the order of a [`SpanningTree`].
pub(crate) fn sort_edges(edges: &mut [Edge]) {
    sort_by_key(edges, rayon::current_num_threads(), &|edge| edge.weight.to_bits());
    order_ties(edges);
}

/// Does the same for edges whose weights already rise.
fn order_ties(edges: &mut [Edge]) {
    let ends = |edge: &Edge| u64::from(edge.ends[0]) << 32 | u64::from(edge.ends[1]);
    let ties = edges.par_chunk_by_mut(|a, b| a.weight == b.weight).filter(|tied| tied.len() > 1);
    ties.for_each(|tied| sort_by_key(tied, rayon::current_num_threads(), &ends));
}

/// The standard library's sort takes half the time of rayon's, so each thread gets a part for it.
fn sort_by_key(edges: &mut [Edge], threads: usize, key: &(impl Fn(&Edge) -> u64 + Sync)) {
    const EDGES_FOR_ONE_THREAD: usize = 4096;
    if threads == 1 || edges.len() <= EDGES_FOR_ONE_THREAD {
        return edges.sort_unstable_by_key(key);
    }
    let half = threads / 2;
    let (low, _, high) = edges.select_nth_unstable_by_key(edges.len() / threads * half, key);
    rayon::join(|| sort_by_key(low, half, key), || sort_by_key(high, threads - half, key));
}

/// Scaling down for a huge coordinate, such as the `f64::MAX` that stands for "no data", can make
/// ordinary distances vanish. Scaling up loses only what plain arithmetic would lose too.
fn check_underflow<T: Coordinate>(
    points: Points<T>,
    ruler: Ruler,
    edges: &[Edge],
) -> Result<(), Error> {
    let least_exact = ruler.distance(f64::MIN_POSITIVE);
    let coordinates = |row: u32| points.row(row as usize).iter().map(|&value| value.into());
    let mut light = edges.iter().take_while(|edge| edge.weight < least_exact);
    if ruler.scale < 1.0
        && light.any(|edge| coordinates(edge.ends[0]).ne(coordinates(edge.ends[1])))
    {
        let (row, value) = points.largest();
        return Err(Error::TooLarge { row, value });
    }
    Ok(())
}
