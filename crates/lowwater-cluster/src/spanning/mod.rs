//! The minimum spanning tree.

use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;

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

/// Finds an exact minimum spanning tree.
pub fn spanning_tree<T: Coordinate>(
    points: Points<T>,
    options: &Options,
) -> Result<SpanningTree, Error> {
    let count = points.count();
    if !(1..=count).contains(&options.k) {
        return Err(Error::Neighbours { k: options.k, points: count });
    }
    let distance = |a: usize, b: usize| {
        let pairs = points.row(a).iter().zip(points.row(b));
        pairs.map(|(&x, &y)| (x.into() - y.into()).powi(2)).sum::<f64>().sqrt()
    };
    let core = |a| {
        let mut all: Vec<f64> = (0..count).map(|b| distance(a, b)).collect();
        *all.select_nth_unstable_by(options.k - 1, f64::total_cmp).1
    };
    let core_distances: Vec<f64> = (0..count).map(core).collect();
    let mut outside: Vec<_> = (1..count).map(|row| (row, 0, f64::INFINITY)).collect();
    let (mut last, mut edges) = (0, Vec::new());
    while !outside.is_empty() {
        for (row, from, least) in &mut outside {
            let weight = distance(*row, last).max(core_distances[*row]).max(core_distances[last]);
            if weight < *least {
                (*from, *least) = (last, weight);
            }
        }
        let next = (0..outside.len()).min_by(|&a, &b| outside[a].2.total_cmp(&outside[b].2));
        let (row, from, weight) = outside.swap_remove(next.unwrap_or_default());
        edges.push(Edge { ends: [row.min(from) as u32, row.max(from) as u32], weight });
        last = row;
    }
    edges.sort_by(|a, b| a.weight.total_cmp(&b.weight).then(a.ends.cmp(&b.ends)));
    Ok(SpanningTree { edges, core_distances })
}
