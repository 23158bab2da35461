//! Searches regions and grids for the tilings that trade memory against work.
//!
//! Every run of operators that could help gets a rough look. The best combinations of what is
//! known then say which runs deserve a close one, until no new run turns up.

mod combine;
mod grids;
mod loops;
mod runs;

use std::collections::BTreeSet;

use crate::estimate::Profile;
use crate::{Network, Region, Target};
use combine::{cheapest, combine};
use grids::Explorer;

/// The instructions that may be priced at an effort of 1.
const INSTRUCTIONS: f64 = 4e6;

/// The most runs that are tried as loops.
const MAX_LOOPS: usize = 2000;

/// The most rounds of close looks.
const ROUNDS: usize = 6;

/// Regions that do not overlap, and estimates of what they give.
#[derive(Clone, Debug)]
pub struct Tiling {
    /// In the network's order.
    pub regions: Vec<Region>,
    /// The most that tensors and workspaces hold at once.
    pub peak_bytes: u64,
    /// What the regions add to the operators' lasting bytes.
    pub lasting_bytes: u64,
    /// What they add to the operators' work.
    pub work: u64,
}

impl Tiling {
    /// The peak and the added lasting bytes.
    pub fn bytes(&self) -> u64 {
        self.peak_bytes + self.lasting_bytes
    }
}

/// The first tiling has no region. Each later one takes fewer bytes and more work.
///
/// `effort` multiplies the work of the search, on which alone the result depends.
pub fn search(network: &Network, target: &mut impl Target, effort: f64) -> Vec<Tiling> {
    let profile = Profile::new(network);
    let (runs, floor_bytes) = runs::promising(network, &profile, None);
    let instructions = (INSTRUCTIONS * effort) as i64;
    let mut explorer = Explorer::new(network, &profile, target, floor_bytes);
    explorer.instructions_left = instructions / 2;
    runs.iter().for_each(|run| explorer.look_roughly(run));
    explorer.instructions_left += instructions / 2;

    let mut studied = BTreeSet::new();
    let mut tilings = combine(network, &profile, &explorer.choices);
    for round in 0..ROUNDS {
        let known = explorer.choices.len();
        // The smallest come first, since nothing else can stand in for them.
        let used: Vec<_> = tilings.iter().rev().flat_map(|tiling| &tiling.regions).collect();
        used.iter().for_each(|region| explorer.balance(region));
        for reach in 0..=round.min(2) {
            for region in &used {
                let is_near = |run: &&std::ops::Range<usize>| {
                    run.start.abs_diff(region.ops.start) + run.end.abs_diff(region.ops.end) == reach
                };
                for run in runs.iter().filter(is_near) {
                    if studied.insert((run.start, run.end)) {
                        explorer.look_closely(run);
                    }
                }
            }
        }
        if explorer.choices.len() > known {
            tilings = combine(network, &profile, &explorer.choices);
        }
    }
    tilings
}

/// For a runtime that loops over tiles and writes each into its place: the regions that bring the
/// peak within `cap` for the least work. An operator that no region can hold is left as it is.
pub fn search_loops(network: &Network, target: &mut impl Target, cap: u64) -> Vec<Region> {
    let mut profile = Profile::new(network);
    let runs = runs::promising(network, &profile, Some(cap)).0.into_iter().take(MAX_LOOPS);
    let choices: Vec<_> =
        runs.filter_map(|run| loops::coarsest(network, &profile, target, &run, cap)).collect();
    for (op, bytes) in profile.during.iter_mut().enumerate() {
        if !choices.iter().any(|choice| choice.region.ops.contains(&op)) {
            *bytes = cap.min(*bytes);
        }
    }
    cheapest(&profile, &choices, cap).unwrap_or_default()
}
