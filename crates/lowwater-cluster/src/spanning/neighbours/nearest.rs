//! The exact way to any number of neighbours: gather candidates, and thin them now and then.

use std::ops::Range;

use fearless_simd::{Level, dispatch, prelude::*};

use crate::spanning::bvh::{Bvh, LANES};
use crate::spanning::dense::Sieve;
use crate::spanning::packet::{Lanes, Visitor, set_bits};

/// A point, and what its squared distance lies between.
#[derive(Clone, Copy)]
struct Candidate {
    position: usize,
    least: f64,
    most: f64,
}

/// The points nearest to one.
#[derive(Clone, Default)]
struct Nearest<'a> {
    point: &'a [f64],
    /// Its own position, if it is in the tree.
    home: Option<usize>,
    wanted: usize,
    candidates: Vec<Candidate>,
    /// Enough of the candidates are no further than this.
    limit: f64,
}

impl Nearest<'_> {
    #[inline]
    fn offer(&mut self, bvh: &Bvh, candidate: Candidate) {
        if candidate.least < self.limit && Some(candidate.position) != self.home {
            self.candidates.push(candidate);
            if self.candidates.len() > 2 * self.wanted {
                self.thin();
                if self.candidates.len() > self.wanted + self.wanted / 2 {
                    self.measure(bvh);
                }
            }
        }
    }

    /// Drops the candidates that cannot be nearer than the wanted number of others.
    fn thin(&mut self) {
        let (_, last, _) =
            self.candidates.select_nth_unstable_by_key(self.wanted - 1, |near| near.most.to_bits());
        self.limit = last.most;
        let is_far = |candidate: &mut Candidate| candidate.least >= self.limit;
        self.candidates.extract_if(self.wanted.., is_far).for_each(drop);
    }

    /// Makes the distances exact, which leaves just the wanted number.
    fn measure(&mut self, bvh: &Bvh) {
        let mut rough = self.candidates.iter_mut().filter(|near| near.least < near.most).fuse();
        while let group @ [Some(_), ..] = std::array::from_fn::<_, LANES, _>(|_| rough.next()) {
            let points = group
                .each_ref()
                .map(|near| near.as_ref().map_or(self.point, |near| bvh.point(near.position)));
            let exact = dispatch!(Level::new(), simd => bvh.between_each(simd, self.point, points));
            for (near, exact) in group.into_iter().flatten().zip(exact) {
                (near.least, near.most) = (exact, exact);
            }
        }
        self.thin();
    }

    fn finish(&mut self, bvh: &Bvh, core_rank: Option<usize>, core: &mut f64, list: &mut [u32]) {
        self.thin();
        self.measure(bvh);
        let distance = |candidate: &Candidate| candidate.least.to_bits();
        if let Some(rank) = core_rank {
            *core = self.candidates.select_nth_unstable_by_key(rank, distance).1.least;
        }
        self.candidates.select_nth_unstable_by_key(list.len() - 1, distance);
        self.candidates[..list.len()].sort_unstable_by_key(distance);
        for (entry, candidate) in list.iter_mut().zip(&self.candidates) {
            *entry = candidate.position as u32;
        }
    }
}

/// The points nearest to each of a run.
pub struct NearestToEach<'a> {
    bvh: &'a Bvh,
    queries: &'a [f64],
    wanted: usize,
    each: Vec<Nearest<'a>>,
    /// Those of the first lanes, for a walk of the tree.
    limits: [f64; LANES],
}

impl<'a> NearestToEach<'a> {
    /// If `queries` are the tree's own coordinates, no point finds itself.
    pub fn new(bvh: &'a Bvh, queries: &'a [f64], wanted: usize) -> Self {
        Self { bvh, queries, wanted, each: Vec::new(), limits: [0.0; LANES] }
    }

    /// `limit` gives, by index, a squared distance that enough points are known to be below.
    pub fn start(&mut self, rows: Range<usize>, limit: impl Fn(usize) -> f64) {
        let (queries, dimensions) = (self.queries, self.bvh.dimensions);
        let are_own = std::ptr::eq(queries, &self.bvh.coordinates[..]);
        self.each.resize(rows.len(), Nearest::default());
        for (index, (nearest, row)) in self.each.iter_mut().zip(rows).enumerate() {
            nearest.point = &queries[row * dimensions..][..dimensions];
            nearest.home = are_own.then_some(row);
            (nearest.wanted, nearest.limit) = (self.wanted, limit(index));
            nearest.candidates.clear();
        }
        self.limits = std::array::from_fn(|lane| self.each.get(lane).map_or(0.0, |own| own.limit));
    }

    /// The positions that are nearest to the query at `index`, and their squared distances.
    pub fn found(&mut self, index: usize) -> impl Iterator<Item = (usize, f64)> {
        let nearest = &mut self.each[index];
        nearest.thin();
        nearest.measure(self.bvh);
        nearest.candidates.iter().map(|near| (near.position, near.least))
    }

    /// Writes the core distance and the list of the query at `index`.
    pub fn finish(
        &mut self,
        index: usize,
        core_rank: Option<usize>,
        core: &mut f64,
        list: &mut [u32],
    ) {
        self.each[index].finish(self.bvh, core_rank, core, list);
    }
}

impl<S: Simd> Visitor<S> for NearestToEach<'_> {
    #[inline(always)]
    fn enters(&mut self, _node: usize, gaps: Lanes<S>) -> bool {
        gaps.simd_lt(self.limits).any_true()
    }

    #[inline(always)]
    fn scan(&mut self, run: Range<usize>, distances: &[Lanes<S>; LANES]) {
        for (position, distances) in run.zip(distances) {
            for lane in set_bits(distances.simd_lt(self.limits).to_bitmask()) {
                let exact = distances[lane];
                self.each[lane].offer(self.bvh, Candidate { position, least: exact, most: exact });
            }
        }
        for (limit, nearest) in self.limits.iter_mut().zip(&self.each) {
            *limit = nearest.limit;
        }
    }
}

impl Sieve for NearestToEach<'_> {
    fn ignores(&self, _position: usize, twins_before: usize) -> bool {
        twins_before > self.wanted
    }

    #[inline]
    fn offer(&mut self, query: usize, position: usize, [least, most]: [f64; 2]) -> f64 {
        self.each[query].offer(self.bvh, Candidate { position, least, most });
        self.each[query].limit
    }
}
