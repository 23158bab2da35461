//! One round: the components' shared radii, the search, and each component's choice.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rayon::prelude::*;

use super::forest::{Forest, Outlook, Target};
use super::{Least, Rank, sweep, walk};
use crate::Error;
use crate::spanning::bvh::{Bvh, LANES};
use crate::spanning::coarse::{Coarse, SharedCoarse};
use crate::spanning::dense;
use crate::spanning::job::{Job, Search};
use crate::spanning::neighbours::{Neighbours, points_per_task};

/// The label of a node whose points are in several components.
pub const MIXED: u32 = u32::MAX;

const POINTS_PER_TASK: usize = 4096;
const SEARCHERS_PER_TASK: usize = 256;
/// A sweep finds edges that cannot win yet, and later rounds use them.
const ROUNDS_SERVED_BY_A_SWEEP: usize = 3;

pub struct Round<'a> {
    pub bvh: &'a Bvh,
    pub neighbours: &'a Neighbours,
    pub components: &'a [u32],
    /// The component of each node, or [`MIXED`].
    pub labels: Vec<u32>,
    pub outlooks: &'a [Outlook],
    pub least: &'a [Least],
    /// The least squared weight of any edge yet seen to leave each component. Which thread lowers
    /// it first changes the work, but not the edge that wins.
    pub radii: Vec<SharedCoarse>,
    resting: u32,
}

impl<'a> Round<'a> {
    pub fn new(
        bvh: &'a Bvh,
        neighbours: &'a Neighbours,
        forest: &'a Forest,
        least: &'a [Least],
    ) -> Self {
        let radii = (0..forest.count()).map(|_| SharedCoarse::new(Coarse::FAR)).collect();
        let Forest { components, outlooks, .. } = forest;
        let of_leaf = |leaf| {
            let own: &[u32] = &components[leaf];
            let differences = own.iter().fold(0, |bits, &other| bits | other ^ own[0]);
            if differences == 0 { own[0] } else { MIXED }
        };
        let labels = bvh.summarise(of_leaf, |a, b| if a == b { a } else { MIXED });
        let resting = forest.resting();
        Self { bvh, neighbours, components, labels, outlooks, least, radii, resting }
    }

    /// Whether each point is still a component of its own.
    pub fn is_first(&self) -> bool {
        self.radii.len() == self.components.len()
    }

    /// Whether all the points below `node` are of the component that takes no edge.
    pub fn rests(&self, node: usize) -> bool {
        self.labels[node] == self.resting
    }

    #[inline]
    pub fn must_search(&self, position: usize) -> bool {
        let outlook = &self.outlooks[position];
        may_win(&self.radii, self.resting, self.components[position], outlook)
            & !matches!(outlook.target(), Target::At(_))
    }

    /// Rules a point out for good if its component has an equal one whose edges come first.
    fn retires(&self, position: usize) -> bool {
        let is_outranked = self.bvh.follows_twin(position)
            && self.components[position - 1] == self.components[position];
        if is_outranked {
            self.outlooks[position].set(f64::INFINITY, Target::Unlisted);
        }
        is_outranked
    }

    /// Drops the points that can no longer win.
    pub fn narrow(&self, positions: &mut Vec<u32>) {
        // Beside atomic loads, the compiler would read these anew for each point.
        let Self { components, outlooks, resting, .. } = *self;
        let radii = &self.radii[..];
        keep(positions, |at| may_win(radii, resting, components[at], &outlooks[at]));
    }

    /// Notes a point's least edge.
    #[inline]
    pub fn settle(&self, position: usize, least: &Rank) {
        self.outlooks[position].set(least.weight, Target::At(least.target as usize));
        self.radii[self.components[position] as usize].lower_to(Coarse::of(least.weight));
    }

    #[inline(always)]
    pub fn rank(&self, a: usize, b: usize) -> Rank {
        self.rank_at(a, b, self.bvh.squared_distance(a, b))
    }

    /// The rank that the edge from `a` to `b` would have at this squared length.
    #[inline(always)]
    pub fn rank_at(&self, a: usize, b: usize, length: f64) -> Rank {
        let (cores, rows) = (&self.neighbours.cores, [self.bvh.rows[a], self.bvh.rows[b]]);
        // These sort as their bits do, and integers need no check for NaN.
        let weight =
            f64::from_bits(length.to_bits().max(cores[a].to_bits()).max(cores[b].to_bits()));
        Rank {
            weight,
            length,
            rows: [rows[0].min(rows[1]), rows[0].max(rows[1])],
            target: b as u32,
        }
    }

    /// Finds the least edges that the lists could not.
    pub fn search(&self, job: &Job, contenders: &[Vec<u32>]) -> Result<(), Error> {
        if contenders.is_empty() {
            return Ok(());
        }
        self.seed_radii();
        let searchers_among = |contenders: &Vec<u32>| {
            let mut searchers = contenders.clone();
            keep(&mut searchers, |position| self.must_search(position));
            keep(&mut searchers, |position| !self.retires(position));
            searchers.shrink_to_fit();
            searchers
        };
        let searchers = contenders.par_iter().map(searchers_among).collect::<Vec<_>>().concat();
        if searchers.is_empty() {
            return Ok(());
        }
        let try_tree = |sample: usize| {
            walk::search(self, job, &searchers[sample..][..LANES.min(searchers.len() - sample)])
        };
        match dense::choose(
            self.bvh,
            job,
            searchers.len(),
            LANES,
            ROUNDS_SERVED_BY_A_SWEEP,
            try_tree,
        ) {
            Search::Dense => sweep::search(self, job, searchers),
            Search::Tree => searchers
                .par_chunks(SEARCHERS_PER_TASK.min(points_per_task(self.bvh, Search::Tree, 1)))
                .try_for_each(|searchers| {
                    walk::search(self, job, searchers);
                    job.go_on()
                }),
        }
    }

    /// Gives each component that has no radius one, from its neighbours in tree order.
    fn seed_radii(&self) {
        let lacks_radius = |component: u32| {
            component != self.resting && self.radii[component as usize].get() == Coarse::FAR
        };
        if !(0..self.radii.len() as u32).any(lacks_radius) {
            return;
        }
        let pairs = self.components.par_windows(2).enumerate().with_min_len(POINTS_PER_TASK);
        let borders =
            pairs.filter(|(_, pair)| pair[0] != pair[1] && pair.iter().any(|&c| lacks_radius(c)));
        borders.for_each(|(position, pair)| {
            let weight = Coarse::of(self.rank(position, position + 1).weight);
            pair.iter().for_each(|&component| self.radii[component as usize].lower_to(weight));
        });
    }

    /// The position from which each component's least edge starts. The resting one's means nothing.
    pub fn choices(self, mut contenders: Vec<Vec<u32>>) -> Vec<u32> {
        let choices: Vec<_> = self.radii.iter().map(|_| AtomicU32::new(0)).collect();
        let choice = |position: u32| &choices[self.components[position as usize] as usize];
        let least_edge = |position: u32| match self.outlooks[position as usize].target() {
            Target::At(target) => self.rank(position as usize, target),
            _ => Rank::NO_EDGE,
        };
        // Most components have one contender left, which then needs no lock.
        contenders.par_iter_mut().for_each(|own| {
            self.narrow(own);
            own.iter().for_each(|&own| choice(own).store(own, Relaxed));
        });
        contenders.into_par_iter().flatten_iter().for_each(|own| {
            let beats =
                |rival| (rival != own && least_edge(own) < least_edge(rival)).then_some(own);
            // An error only says that the rival stays.
            let _ = choice(own).fetch_update(Relaxed, Relaxed, beats);
        });
        choices.into_iter().map(AtomicU32::into_inner).collect()
    }
}

#[inline(always)]
fn may_win(radii: &[SharedCoarse], resting: u32, component: u32, outlook: &Outlook) -> bool {
    (component != resting) & (outlook.floor.get() <= radii[component as usize].get())
}

/// `Vec::retain`, with no branch to mispredict.
#[inline(always)]
pub fn keep(positions: &mut Vec<u32>, mut test: impl FnMut(usize) -> bool) {
    let (all, mut kept) = (&mut positions[..], 0);
    for index in 0..all.len() {
        let position = all[index];
        all[kept] = position;
        kept += usize::from(test(position as usize));
    }
    positions.truncate(kept);
}
