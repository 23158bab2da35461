//! Borůvka's algorithm: in each round, every component takes its least edge to another.
//!
//! A point in another component is an *alien*. Most points find their least edge to an alien in
//! their list of neighbours, or are known to have none that could win; only the rest search.

mod forest;
mod interior;
mod lists;
mod round;
mod sweep;
mod walk;

use std::ops::Range;

use self::forest::Forest;
use self::round::Round;
use super::bvh::Bvh;
use super::coarse::Coarse;
use super::job::Job;
use super::neighbours::{Neighbours, SHARE_OF_WORK};
use crate::Error;

/// An edge in the total order that makes the tree unique: by squared weight, squared length, and then
/// the rows of the ends. No part of it depends on the hierarchy, so a GPU can build its own.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Rank {
    weight: f64,
    length: f64,
    rows: [u32; 2],
    /// The position of the far end.
    target: u32,
}

impl Rank {
    const NO_EDGE: Self =
        Self { weight: f64::INFINITY, length: f64::INFINITY, rows: [0; 2], target: 0 };
}

/// The least of each below a node.
#[derive(Clone, Copy, Default)]
struct Least {
    core: Coarse,
    row: u32,
}

/// About how much of the whole job is done when so many components are left.
pub fn share_done(components: usize, points: usize) -> f64 {
    1.0 - (components as f64).ln() / (points as f64).ln() * (1.0 - SHARE_OF_WORK)
}

/// The tree's edges, as pairs of positions.
pub fn span(bvh: &Bvh, neighbours: &Neighbours, job: &Job) -> Result<Vec<[u32; 2]>, Error> {
    let mut forest = Forest::new(&neighbours.cores);
    let join = |a: Least, b: Least| Least { core: a.core.min(b.core), row: a.row.min(b.row) };
    let of_point = |at: usize| Least { core: Coarse::of(neighbours.cores[at]), row: bvh.rows[at] };
    let of_leaf = |leaf: Range<usize>| leaf.map(of_point).reduce(join).unwrap_or_default();
    let least = bvh.summarise(of_leaf, join);
    let cells = bvh.subtrees(lists::CELL);
    while forest.count() > 1 {
        let round = Round::new(bvh, neighbours, &forest, &least);
        let awake = cells.iter().filter(|&&cell| !round.rests(cell));
        let (inner, outer): (Vec<_>, _) =
            awake.partition(|&&cell| interior::is_inner(&round, cell));
        let mut contenders = Vec::new();
        // The cells on the components' borders bring the radii down for the others.
        for cells in [outer, inner] {
            let found = lists::contenders(&round, &cells);
            round.search(job, &found)?;
            contenders.extend(found);
        }
        let choices = round.choices(contenders);
        forest.merge(choices);
        job.report(share_done(forest.count(), bvh.count()))?;
    }
    Ok(forest.edges)
}
