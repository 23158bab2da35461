//! Blocked brute force, for where the tree prunes too little.
//!
//! Distances come from `f32` dot products, with a bound on their error. They only sieve: every
//! distance that reaches a result is measured again, exactly.

mod block;
mod tile;

use fearless_simd::{Simd, dispatch, prelude::*};

use self::block::Block;
use super::bvh::{Bvh, LANES};
use super::job::{Job, Search};
use crate::Error;

/// The most points that search together.
pub const BLOCK: usize = 512;
/// Candidates are packed this many at a time.
const BATCH: usize = 8 * tile::ROWS;

/// What a sweep is for.
pub trait Sieve {
    /// Whether no query needs this point, which comes right after so many equal ones of lower rows.
    fn ignores(&self, position: usize, twins_before: usize) -> bool;

    /// Takes a point and what its squared distance to a query lies between. Returns the squared
    /// distance above which that query now needs nothing.
    fn offer(&mut self, query: usize, position: usize, between: [f64; 2]) -> f64;
}

pub struct Dense<'a> {
    pub bvh: &'a Bvh,
    twins_before: Vec<u32>,
}

impl<'a> Dense<'a> {
    pub fn new(bvh: &'a Bvh) -> Self {
        let mut twins_before = vec![0; bvh.count()];
        for position in 1..bvh.count() {
            if bvh.follows_twin(position) {
                twins_before[position] = twins_before[position - 1] + 1;
            }
        }
        Self { bvh, twins_before }
    }

    /// Offers `sieve` every point that may be within the limit of a query. The queries are rows
    /// of `table`, which is in the tree's units.
    pub fn sweep(
        &self,
        job: &Job,
        table: &[f64],
        queries: &[usize],
        sieve: &mut impl Sieve,
    ) -> Result<(), Error> {
        dispatch!(job.level, simd => self.sweep_for(simd, job, table, queries, sieve))
    }

    #[inline(always)]
    fn sweep_for<S: Simd>(
        &self,
        simd: S,
        job: &Job,
        table: &[f64],
        queries: &[usize],
        sieve: &mut impl Sieve,
    ) -> Result<(), Error> {
        // A tile takes 24 of AVX-512's 32 registers, or 12 of the 16 that others have.
        match S::f32s::LEN {
            16 => self.sweep_by::<S, 4>(simd, job, table, queries, sieve),
            _ => self.sweep_by::<S, 2>(simd, job, table, queries, sieve),
        }
    }

    #[inline(always)]
    fn sweep_by<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        job: &Job,
        table: &[f64],
        queries: &[usize],
        sieve: &mut impl Sieve,
    ) -> Result<(), Error> {
        let dimensions = self.bvh.dimensions;
        let queries: Vec<_> =
            queries.iter().map(|row| &table[row * dimensions..][..dimensions]).collect();
        let mut block = Block::<S, VECTORS>::new(simd, self.bvh, &queries);
        // The queries' own part of the tree comes first, to bring their limits down early.
        let first = self.bvh.around(queries[queries.len() / 2], queries.len()).start;
        for position in (first..self.bvh.count()).chain(0..first) {
            if !sieve.ignores(position, self.twins_before[position] as usize)
                && block.add(position) == BATCH
            {
                block.sift(sieve);
                job.go_on()?;
            }
        }
        block.sift(sieve);
        Ok(())
    }
}

/// Picks the cheaper search for `queries` points, where one sweep does the job of `walks_saved`
/// searches of the tree. `try_tree` walks the tree for `together` of the points, from a given
/// index, and returns the work that it took.
pub fn choose(
    bvh: &Bvh,
    job: &Job,
    queries: usize,
    together: usize,
    walks_saved: usize,
    mut try_tree: impl FnMut(usize) -> usize,
) -> Search {
    const SAMPLES: usize = 24;
    const DIMENSIONS_THAT_ALWAYS_PRUNE: usize = 4;
    // Dot products say nothing of a sum of sizes.
    if !bvh.ruler.sums_squares() {
        return Search::Tree;
    }
    if let Some(search) = job.search {
        return search;
    }
    if bvh.dimensions <= DIMENSIONS_THAT_ALWAYS_PRUNE || queries < SAMPLES * together {
        return Search::Tree;
    }
    // In the units of a walk's work: what a sweep spends on as many queries.
    let allowance = SAMPLES * bvh.count() * (bvh.dimensions + 4) * together / LANES / walks_saved;
    let mut work = 0;
    let fits = (0..SAMPLES).all(|sample| {
        work += try_tree((2 * sample + 1) * queries / (2 * SAMPLES));
        work <= allowance
    });
    if fits { Search::Tree } else { Search::Dense }
}
