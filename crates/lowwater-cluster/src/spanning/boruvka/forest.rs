//! What lasts from round to round: the components, and what each point knows of its aliens.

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
    const LISTED: u32 = u32::MAX;
    const UNLISTED: u32 = u32::MAX - 1;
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

    #[inline]
    pub fn set(&self, floor: f64, target: Target) {
        self.floor.set(self.floor.get().max(Coarse::of(floor)));
        let target = match target {
            Target::At(position) => position as u32,
            Target::Listed => Target::LISTED,
            Target::Unlisted => Target::UNLISTED,
        };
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
            edges: Vec::with_capacity(cores.len() - 1),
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
        let resting = self.resting() as usize;
        let end = |component: usize| match self.outlooks[choices[component] as usize].target() {
            Target::At(position) => position,
            _ => unreachable!("a chosen edge is known"),
        };
        let parent = |component| match component == resting {
            true => component as u32,
            false => self.components[end(component)],
        };
        let mut parents: Vec<u32> = (0..choices.len()).into_par_iter().map(parent).collect();
        // The order of edges is total, so the only cycles are of two components with one edge.
        let mut numbers = Vec::with_capacity(parents.len());
        let mut roots = 0;
        for component in 0..parents.len() {
            numbers.push(roots);
            let parent = parents[component] as usize;
            if parent >= component && parents[parent] as usize == component {
                parents[component] = component as u32;
                roots += 1;
            } else {
                self.edges.push([choices[component], end(component) as u32]);
            }
        }
        let mut sizes = vec![0; roots as usize];
        for component in 0..parents.len() {
            numbers[component] = numbers[root(&mut parents, component)];
            sizes[numbers[component] as usize] += self.sizes.get(component).unwrap_or(&1);
        }
        self.sizes = sizes;
        self.components
            .par_iter_mut()
            .for_each(|component| *component = numbers[*component as usize]);
    }
}

fn root(parents: &mut [u32], mut component: usize) -> usize {
    while parents[component] as usize != component {
        parents[component] = parents[parents[component] as usize];
        component = parents[component] as usize;
    }
    component
}
