//! The stages of a tree on the card, as launches of the kernels.

use std::sync::Arc;

use super::card::Program;
use super::launch::{Launch, Launcher};
use super::layout::{DIGITS, Layout, STRETCHES};
use crate::Error;
use crate::spanning::boruvka::share_done;
use crate::spanning::job::Search;
use crate::spanning::neighbours::SHARE_OF_WORK;

/// The files of one program, in one text.
macro_rules! source {
    ($($file:literal),*) => { concat!($(include_str!(concat!("kernels/", $file, ".wgsl"))),*) };
}

pub struct Stages<'a> {
    pub launcher: Launcher<'a>,
    layout: &'a Layout,
    sort: Arc<Program>,
    build: Arc<Program>,
    neighbours: Arc<Program>,
    boruvka: Arc<Program>,
}

impl<'a> Stages<'a> {
    pub fn new(launcher: Launcher<'a>, sums_squares: bool) -> Result<Self, Error> {
        let Launcher { card, layout, .. } = launcher;
        let plain = |source: &str| card.program(source.to_owned() + &Layout::constants());
        let measuring =
            |source: &str| plain(&(source.to_owned() + &layout.point_constants(sums_squares)));
        Ok(Self {
            launcher,
            layout,
            sort: plain(source!("common", "sort"))?,
            build: measuring(source!("common", "space", "build"))?,
            neighbours: measuring(source!("common", "space", "search", "neighbours"))?,
            boruvka: measuring(source!("common", "space", "search", "forest", "least"))?,
        })
    }

    /// Sorts `keys` by so many of their lowest bits, and `values` with them.
    pub fn sort(&mut self, bits: usize) -> Result<(), Error> {
        let points = self.layout.points;
        let stride = points.div_ceil(STRETCHES).next_multiple_of(4 * DIGITS);
        let stretches = points.div_ceil(stride);
        for bit in (0..bits as u32).step_by(DIGITS.ilog2() as usize) {
            let launch = Launch { at: bit, stride: stride as u32, ..self.layout.launch() };
            self.launcher.run_groups(&self.sort, "count_digits", launch, [stretches, 1]);
            self.launcher.run_groups(&self.sort, "sum_counts", launch, [1, 1]);
            self.launcher.run_groups(&self.sort, "move_keys", launch, [stretches, 1]);
            self.launcher.swap("keys", "sorted_keys");
            self.launcher.swap("values", "sorted_values");
            self.launcher.status()?;
        }
        Ok(())
    }

    /// Orders the points by Morton codes of so many bits, and prepares both ways of searching.
    pub fn build(&mut self, bits: usize) -> Result<(), Error> {
        let launch = self.layout.launch();
        self.launcher.run(&self.build, "encode", Launch { at: bits as u32, ..launch });
        self.sort(bits)?;
        let coordinates = Launch { threads: launch.points * launch.dimensions, ..launch };
        self.launcher.run(&self.build, "place", coordinates);
        if self.layout.may_walk() {
            self.launcher.run_levels(&self.build, "bound_level");
        }
        if self.layout.may_sweep() {
            self.launcher.run(&self.build, "make_narrow", coordinates);
        }
        Ok(())
    }

    /// Tries the hierarchy on a sample, where either way may be the better.
    pub fn choose_search(&mut self) -> Result<Search, Error> {
        const SAMPLES: usize = 256;
        /// About how many points a sweep sieves in the time that a walk takes for one node.
        const POINTS_PER_NODE: usize = 128;
        let layout = self.layout;
        match (layout.may_walk(), layout.may_sweep(), self.launcher.job.search) {
            (false, ..) => return Ok(Search::Dense),
            (_, false, _) => return Ok(Search::Tree),
            (.., Some(search)) => return Ok(search),
            _ => {}
        }
        let (samples, fuel) = (SAMPLES.min(layout.batch), layout.walk_fuel());
        let stride = (layout.points / samples) as u32;
        let launch =
            Launch { threads: samples as u32, stride, fuel: fuel as u32, ..layout.launch() };
        for _ in 0..layout.points / POINTS_PER_NODE / fuel {
            self.launcher.run(&self.neighbours, "walk", launch);
            if self.launcher.status()?.unfinished <= launch.threads / 4 {
                return Ok(Search::Tree);
            }
        }
        Ok(Search::Dense)
    }

    /// Finds each point's core distance and list.
    pub fn find_neighbours(&mut self, search: Search) -> Result<(), Error> {
        let (layout, program) = (self.layout, self.neighbours.clone());
        let least_size = if layout.k > 1 { layout.width.min(layout.k - 1) } else { layout.width };
        for launch in batches(layout, layout.points) {
            self.launcher.clear("heap_lengths");
            self.search(&program, search, launch)?;
            for size in (least_size..=layout.wanted).rev().step_by(layout.drain_fuel()) {
                let fuel = layout.drain_fuel().min(size + 1 - least_size) as u32;
                self.launcher.run(&program, "drain", Launch { at: size as u32, fuel, ..launch });
            }
            let done = f64::from(launch.first + launch.threads) / layout.points as f64;
            self.launcher.job.report(SHARE_OF_WORK * done)?;
        }
        Ok(())
    }

    /// Runs Borůvka's rounds, which leave the edges in `keys` and `values`, and one spare.
    pub fn span(&mut self, search: Search) -> Result<(), Error> {
        const CLIMB_FUEL: u32 = 64;
        let (layout, program, launch) = (self.layout, self.boruvka.clone(), self.layout.launch());
        self.launcher.run(&program, "plant", launch);
        let mut components = layout.points;
        while components > 1 {
            self.launcher.clear("radii");
            self.launcher.clear("choices");
            self.launcher.run(&program, "read_lists", launch);
            self.launcher.run(&program, "enlist", launch);
            let searchers = self.launcher.status()?.searchers as usize;
            if search == Search::Tree && searchers > 0 {
                self.launcher.run_levels(&program, "summarise_level");
            }
            for launch in batches(layout, searchers) {
                self.launcher.clear("skips");
                self.search(&program, search, launch)?;
            }
            self.launcher.run(&program, "choose", launch);
            self.launcher.run(&program, "hook", launch);
            let edges = self
                .launcher
                .finish(&program, "climb", Launch { fuel: CLIMB_FUEL, ..launch })?
                .edges;
            self.launcher.run(&program, "merge", launch);
            self.launcher.run(&program, "rest", launch);
            let left = layout.points.saturating_sub(edges as usize);
            if !(1..components).contains(&left) {
                return Err(self.launcher.card.failure("the driver ran the kernels wrongly"));
            }
            components = left;
            self.launcher.job.report(share_done(components, layout.points))?;
        }
        Ok(())
    }

    /// Each row's squared core distance. This overwrites `values`.
    pub fn cores(&mut self) -> Result<Vec<f64>, Error> {
        self.launcher.run(&self.boruvka, "cores_by_row", self.layout.launch());
        self.launcher.read("values")
    }

    fn search(&mut self, program: &Program, search: Search, launch: Launch) -> Result<(), Error> {
        if search == Search::Tree {
            self.launcher.clear("cursors");
            let launch = Launch { fuel: self.layout.walk_fuel() as u32, ..launch };
            return self.launcher.finish(program, "walk", launch).map(drop);
        }
        let fuel = self.layout.sweep_fuel();
        (0..self.layout.tiles() as u32).step_by(fuel).try_for_each(|at| {
            self.launcher.run(program, "sweep", Launch { at, fuel: fuel as u32, ..launch });
            self.launcher.status().map(drop)
        })
    }
}

fn batches(layout: &Layout, count: usize) -> impl Iterator<Item = Launch> {
    (0..count).step_by(layout.batch).map(move |first| Launch {
        first: first as u32,
        threads: layout.batch.min(count - first) as u32,
        ..layout.launch()
    })
}
