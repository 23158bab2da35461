//! Searches by brute force for least edges. Each point's is found even if it cannot win now, since
//! that costs little more and may save a sweep in a later round.

use rayon::prelude::*;

use super::Rank;
use super::round::Round;
use crate::Error;
use crate::spanning::dense::{BLOCK, Dense, Sieve};
use crate::spanning::job::Job;

/// A component with this many searchers gets blocks of its own, which skip its points.
const SEARCHERS_FOR_OWN_BLOCK: usize = 32;

pub fn search(round: &Round, job: &Job, searchers: Vec<u32>) -> Result<(), Error> {
    let component = |position: usize| round.components[position];
    let mut searchers: Vec<usize> = searchers.into_iter().map(|at| at as usize).collect();
    searchers.retain(|&position| round.must_search(position));
    searchers.sort_by_key(|&position| component(position));
    let (large, small): (Vec<_>, Vec<_>) = searchers
        .chunk_by(|&a, &b| component(a) == component(b))
        .partition(|group| group.len() >= SEARCHERS_FOR_OWN_BLOCK);
    let mut pooled = small.concat();
    pooled.sort_unstable();
    let own = large.iter().flat_map(|group| group.chunks(BLOCK));
    let own = own.map(|queries| (queries, Some(component(queries[0]))));
    let blocks: Vec<_> = own.chain(pooled.chunks(BLOCK).map(|queries| (queries, None))).collect();

    let dense = Dense::new(round.bvh);
    blocks.into_par_iter().try_for_each(|(queries, component)| {
        let least = vec![Rank::NO_EDGE; queries.len()];
        let mut sieve = LeastEdges { round, queries, component, least };
        dense.sweep(job, &round.bvh.coordinates, queries, &mut sieve)?;
        queries.iter().zip(&sieve.least).for_each(|(&query, least)| round.settle(query, least));
        Ok(())
    })
}

struct LeastEdges<'a> {
    round: &'a Round<'a>,
    queries: &'a [usize],
    /// That of all the queries, if they share one.
    component: Option<u32>,
    least: Vec<Rank>,
}

impl Sieve for LeastEdges<'_> {
    fn ignores(&self, position: usize, twins_before: usize) -> bool {
        let components = self.round.components;
        // Of equal points the first wins, unless it is in the query's own component.
        let is_outranked = twins_before >= 2
            || twins_before == 1 && components[position - 1] == components[position];
        Some(components[position]) == self.component || is_outranked
    }

    #[inline]
    fn offer(&mut self, query: usize, position: usize, [shortest, _]: [f64; 2]) -> f64 {
        let (round, home, least) = (self.round, self.queries[query], &mut self.least[query]);
        if round.components[position] != round.components[home]
            && round.rank_at(home, position, shortest) < *least
        {
            let rank = round.rank(home, position);
            if rank < *least {
                *least = rank;
            }
        }
        least.weight
    }
}
