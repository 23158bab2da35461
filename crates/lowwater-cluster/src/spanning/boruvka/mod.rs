//! Borůvka's algorithm: in each round, every component takes its least edge to another.
//!
//! A point in another component is an *alien*. Most points find their least edge to an alien in
//! their list of neighbours, or are known to have none that could win; only the rest search.

mod forest;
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

/// The total order of edges, which makes the tree unique: by squared weight, squared length, and
/// then the positions of the ends.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Rank {
    weight: f64,
    length: f64,
    ends: [u32; 2],
}

impl Rank {
    const NO_EDGE: Self = Self { weight: f64::INFINITY, length: f64::INFINITY, ends: [0; 2] };

    #[inline]
    fn new(cores: &[f64], a: usize, b: usize, length: f64) -> Self {
        // These sort as their bits do, and integers need no check for NaN.
        let weight =
            f64::from_bits(length.to_bits().max(cores[a].to_bits()).max(cores[b].to_bits()));
        Self { weight, length, ends: [a.min(b) as u32, a.max(b) as u32] }
    }

    #[inline]
    fn other_end(&self, position: usize) -> usize {
        (self.ends[0] ^ self.ends[1]) as usize ^ position
    }
}

/// The tree's edges, as pairs of positions.
pub fn span(bvh: &Bvh, neighbours: &Neighbours, job: &Job) -> Result<Vec<[u32; 2]>, Error> {
    let mut forest = Forest::new(&neighbours.cores);
    let least_core = |leaf: Range<usize>| {
        neighbours.cores[leaf].iter().map(|&core| Coarse::of(core)).fold(Coarse::FAR, Ord::min)
    };
    let least_cores = bvh.summarise(least_core, Ord::min);
    while forest.count() > 1 {
        let round = Round::new(bvh, neighbours, &forest, &least_cores);
        let contenders = lists::contenders(&round);
        round.search(job, &contenders)?;
        let choices = round.choices(contenders);
        forest.merge(choices);
        let left = (forest.count() as f64).ln() / (bvh.count() as f64).ln();
        job.report(1.0 - left * (1.0 - SHARE_OF_WORK))?;
    }
    Ok(forest.edges)
}
