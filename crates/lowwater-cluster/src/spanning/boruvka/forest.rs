//! What lasts from round to round: the components, and what each point knows of its aliens.

use std::hint::select_unpredictable;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rayon::prelude::*;

use crate::spanning::coarse::{Coarse, SharedCoarse};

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
        self.floor.set(self.floor.get().max(floor));
        self.target.store(target, Relaxed);
    }
}

pub struct Forest {
    /// The component at each position. They are numbered from 0, about in order of position.
    pub components: Vec<u32>,
    pub outlooks: Vec<Outlook>,
    pub edges: Vec<[u32; 2]>,
    sizes: Vec<u32>,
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
            sizes: Vec::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.components.len() - self.edges.len()
    }

    /// The largest component would search the longest, and need not: all the others take an edge.
    pub fn resting(&self) -> u32 {
        (0..).zip(&self.sizes).max_by_key(|&(_, size)| size).map_or(0, |(component, _)| component)
    }

    /// Adds each component's chosen edge, given by the position that it starts from.
    pub fn merge(&mut self, choices: Vec<u32>) {
        let (resting, edges) = (self.resting() as usize, std::mem::take(&mut self.edges));
        let end = |component: usize| match self.outlooks[choices[component] as usize].target() {
            Target::At(position) => position,
            _ => unreachable!("a chosen edge is known"),
        };
        let link = |component: usize| {
            if component == resting {
                return ([0; 2], AtomicU32::new(component as u32));
            }
            let end = end(component);
            ([choices[component], end as u32], AtomicU32::new(self.components[end]))
        };
        let (old, mut links) = (edges.len(), (edges, Vec::new()));
        links.par_extend((0..choices.len()).into_par_iter().map(link));
        let (mut edges, mut parents): (Vec<[u32; 2]>, Vec<AtomicU32>) = links;
        // The order of edges is total, so the only cycles are of two components with one edge.
        let (mut numbers, mut roots) = (choices, 0);
        for component in 0..parents.len() {
            let parent = *parents[component].get_mut() as usize;
            let is_root =
                (parent >= component) & (*parents[parent].get_mut() as usize == component);
            *parents[component].get_mut() = select_unpredictable(is_root, component, parent) as u32;
            edges[old + component - roots] = edges[old + component];
            numbers[component] = roots as u32;
            roots += usize::from(is_root);
        }
        edges.truncate(edges.len() - roots);
        self.edges = edges;
        let number = |component| numbers[root(&parents, component)];
        let numbers: Vec<u32> = (0..parents.len()).into_par_iter().map(number).collect();
        let mut sizes = vec![0; roots];
        for (component, &number) in numbers.iter().enumerate() {
            sizes[number as usize] += self.sizes.get(component).unwrap_or(&1);
        }
        self.sizes = sizes;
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
