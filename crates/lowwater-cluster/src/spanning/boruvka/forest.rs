//! What lasts from round to round: the components, and what each point knows of its aliens.

use std::hint::select_unpredictable;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rayon::prelude::*;

use crate::spanning::coarse::{Coarse, SharedCoarse};

const COMPONENTS_PER_TASK: usize = 4096;

/// About how many points are asked which component is the largest.
const SAMPLE: usize = 1024;

/// What is known of a point's least edge to an alien.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// It ended here when it was found, so it still does if this is still an alien.
    At(usize),
    /// Not known, and the point's list may hold an alien.
    Listed,
    /// Not known, and the list holds none.
    Unlisted,
}

impl Target {
    pub const LISTED: u32 = u32::MAX;
    pub const UNLISTED: u32 = u32::MAX - 1;
}

pub struct Outlook {
    /// No edge from the point to an alien has a lower squared weight, now or later.
    pub floor: SharedCoarse,
    target: AtomicU32,
}

impl Outlook {
    #[inline]
    pub fn target(&self) -> Target {
        match self.target.load(Relaxed) {
            Target::LISTED => Target::Listed,
            Target::UNLISTED => Target::Unlisted,
            position => Target::At(position as usize),
        }
    }

    /// With no branch: the target's position or else `own`, and whether it is [`Target::Unlisted`].
    #[inline(always)]
    pub fn end_or(&self, own: usize) -> (usize, bool) {
        let target = self.target.load(Relaxed);
        (
            select_unpredictable(target < Target::UNLISTED, target as usize, own),
            target == Target::UNLISTED,
        )
    }

    #[inline]
    pub fn set(&self, floor: f64, target: Target) {
        let target = match target {
            Target::At(position) => position as u32,
            Target::Listed => Target::LISTED,
            Target::Unlisted => Target::UNLISTED,
        };
        self.store(Coarse::of(floor), target);
    }

    /// `target` is a position, or one of [`Target`]'s constants.
    #[inline(always)]
    pub fn store(&self, floor: Coarse, target: u32) {
        self.floor.raise_to(floor);
        self.target.store(target, Relaxed);
    }
}

pub struct Forest {
    /// The component at each position. They are numbered from 0, about in order of position.
    pub components: Vec<u32>,
    pub outlooks: Vec<Outlook>,
    pub edges: Vec<[u32; 2]>,
}

impl Forest {
    pub fn new(cores: &[f64]) -> Self {
        let outlook = |&core: &f64| Outlook {
            floor: SharedCoarse::new(Coarse::of(core)),
            target: AtomicU32::new(Target::LISTED),
        };
        Self {
            components: (0..cores.len() as u32).into_par_iter().collect(),
            outlooks: cores.par_iter().map(outlook).collect(),
            edges: Vec::with_capacity(cores.len()),
        }
    }

    pub fn count(&self) -> usize {
        self.components.len() - self.edges.len()
    }

    /// The largest component would search the longest, and need not: all the others take an edge.
    pub fn resting(&self) -> u32 {
        let step = self.components.len().div_ceil(SAMPLE);
        let mut sample: Vec<u32> = self.components.iter().step_by(step).copied().collect();
        sample.sort_unstable();
        sample.chunk_by(u32::eq).max_by_key(|same| same.len()).map_or(0, |same| same[0])
    }

    /// Adds each component's chosen edge, given by the position that it starts from.
    pub fn merge(&mut self, choices: Vec<u32>) {
        let resting = self.resting() as usize;
        let (outlooks, components) = (&self.outlooks[..], &self.components[..]);
        let end = |component: usize| match outlooks[choices[component] as usize].target() {
            Target::At(position) => position,
            _ => unreachable!("a chosen edge is known"),
        };
        let next = |own: usize| if own == resting { own } else { components[end(own)] as usize };
        // The order of edges is total, so the only cycles are of two components with one edge.
        let parent = |own: usize| {
            let other = next(own);
            let is_root = (other >= own) & (next(other) == own);
            AtomicU32::new(select_unpredictable(is_root, own, other) as u32)
        };
        let parents: Vec<AtomicU32> = (0..choices.len()).into_par_iter().map(parent).collect();

        // Each task keeps its edges, and turns its roots' choices into their numbers among its own.
        let mut numbers = choices;
        let tasks = numbers.par_chunks_mut(COMPONENTS_PER_TASK).enumerate().map(|(task, own)| {
            let (mut edges, mut roots) = (vec![[0; 2]; own.len()], 0);
            for (index, choice) in own.iter_mut().enumerate() {
                let (start, component) = (*choice as usize, task * COMPONENTS_PER_TASK + index);
                edges[index - roots] = [start, outlooks[start].end_or(start).0].map(|it| it as u32);
                *choice = roots as u32;
                roots += usize::from(parents[component].load(Relaxed) as usize == component);
            }
            edges.truncate(own.len() - roots);
            (edges, roots as u32)
        });
        let (mut firsts, mut count) = (Vec::new(), 0);
        for (edges, roots) in tasks.collect::<Vec<_>>() {
            self.edges.extend_from_slice(&edges);
            firsts.push(count);
            count += roots;
        }
        let number = |component| {
            let root = root(&parents, component);
            firsts[root / COMPONENTS_PER_TASK] + numbers[root]
        };
        let numbers: Vec<u32> = (0..parents.len()).into_par_iter().map(number).collect();
        self.components
            .par_iter_mut()
            .for_each(|component| *component = numbers[*component as usize]);
    }
}

/// Halves the path on the way. Whatever another thread has stored meanwhile is an ancestor too.
fn root(parents: &[AtomicU32], mut component: usize) -> usize {
    let parent = |component: usize| parents[component].load(Relaxed) as usize;
    loop {
        // Most paths are short, so a long stride makes the branch easy to predict.
        let ancestor = parent(parent(parent(component)));
        if parent(ancestor) == ancestor {
            return ancestor;
        }
        parents[component].store(ancestor as u32, Relaxed);
        component = ancestor;
    }
}
