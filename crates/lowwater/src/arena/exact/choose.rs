//! Picks the next item. This decides how soon the search ends, and never its verdict.
//!
//! No one rule suits every problem, so each restart draws its own. What lasts is the record of
//! where dead ends occur, which steers the search to the hard sections first.

use std::ops::Range;

use super::state::{DONE, DeadEnd, State};
use crate::arena::heuristic::Trait;
use crate::arena::instance::{Bytes, Instance};
use crate::work::random::Random;

/// The dead ends allowed to the shortest runs.
const RESTART_UNIT: u64 = 100;
/// How much more each dead end counts than the one before.
const RECENCY: f64 = 1.01;

/// Which valley to fill, and which of its sections.
#[derive(Clone, Copy)]
enum Focus {
    /// The lowest valley, and the section with the fewest choices.
    Narrowest,
    /// Where the fewest bytes may be wasted.
    Tightest,
    /// Where dead ends have been.
    Troubled,
}

pub(in crate::arena) struct Guide {
    random: Random,
    restarts: u64,
    valley_focus: Focus,
    section_focus: Focus,
    /// Whether to prefer items that reach a valley's walls, and end level with them.
    likes_flush: bool,
    /// Whether to prefer an item at the offset that it had last.
    likes_habit: bool,
    merits: Vec<f64>,
    last_offsets: Vec<Bytes>,
    peak_loads: Vec<Bytes>,
    /// For each section, its dead ends, with recent ones counting more.
    trouble: Vec<f64>,
    next_trouble: f64,
    /// Scratch: the change in the number of choices from one section to the next.
    choice_steps: Vec<i32>,
}

impl Guide {
    pub fn new(instance: &Instance, seed: u64) -> Self {
        Self {
            random: Random::new(seed),
            restarts: 0,
            valley_focus: Focus::Troubled,
            section_focus: Focus::Troubled,
            likes_flush: true,
            likes_habit: false,
            merits: Vec::new(),
            last_offsets: vec![DONE; instance.items.len()],
            peak_loads: instance.peaks().into_iter().map(|(_, load)| load).collect(),
            trouble: vec![1.0; instance.sections],
            next_trouble: 1.0,
            choice_steps: vec![0; instance.sections + 1],
        }
    }

    /// Makes a known packing the habit, since a slightly lower one often resembles it.
    pub fn resemble(&mut self, offsets: &[Bytes]) {
        self.last_offsets.copy_from_slice(offsets);
    }

    /// Draws new rules, and returns how many dead ends they are allowed.
    pub(super) fn restart(&mut self, state: &mut State) -> u64 {
        let random = &mut self.random;
        let foci = [Focus::Narrowest, Focus::Tightest, Focus::Troubled, Focus::Troubled];
        (self.valley_focus, self.section_focus) = (foci[random.below(4)], foci[random.below(4)]);
        (self.likes_flush, self.likes_habit) = (!random.one_in(4), random.one_in(2));
        let favoured = Trait::ALL[random.below(Trait::ALL.len())];
        let noise = 0.25 * (1 + random.below(4)) as f64;
        let merit = |(item, &peak_load)| {
            favoured.merit(item, peak_load, 1.0 + noise * random.below(1024) as f64 / 1024.0)
        };
        self.merits = state.instance.items.iter().zip(&self.peak_loads).map(merit).collect();
        state.work += 4 * self.merits.len();
        self.restarts += 1;
        RESTART_UNIT * luby(self.restarts)
    }

    pub(super) fn learn(&mut self, state: &State, dead_end: DeadEnd) {
        let sections = match dead_end {
            DeadEnd::Section(section) => section..section + 1,
            DeadEnd::Item(item) => state.instance.items[item].span(),
        };
        let share = self.next_trouble / sections.len() as f64;
        self.trouble[sections].iter_mut().for_each(|trouble| *trouble += share);
        self.next_trouble *= RECENCY;
        if self.next_trouble > 1e100 {
            self.trouble.iter_mut().for_each(|trouble| *trouble = *trouble / 1e100 + 1e-100);
            self.next_trouble /= 1e100;
        }
    }

    /// An item that lies on a valley's floor, a denied one first. `None` when all are placed.
    pub(super) fn choose(&mut self, state: &mut State) -> Option<usize> {
        let region = self.region(state)?;
        let valley = self.valley(state, region.clone());
        let level = state.floors[valley.start];
        state.work += state.floors.len() / 2 + region.len();
        self.choice_steps[valley.start..=valley.end].fill(0);
        for section in valley.clone() {
            state.work += 3 + state.conflicts.starts[section].len();
            for &(cell, end) in &state.conflicts.starts[section] {
                if state.lowest[cell.item] + cell.low == level {
                    if state.denied[cell.item].is_some() {
                        return Some(cell.item);
                    }
                    self.choice_steps[section] += 1;
                    self.choice_steps[end] -= 1;
                }
            }
        }
        let cells = &state.conflicts.cells[self.section(state, &valley)];
        state.work += cells.len();
        let choices = cells.iter().filter(|cell| state.lowest[cell.item] + cell.low == level);
        let appeals = choices.map(|cell| (self.appeal(state, cell.item, &valley), cell.item));
        let (_, item) = appeals.max_by(|a, b| a.0.total_cmp(&b.0)).expect("an item sets the floor");
        self.last_offsets[item] = state.lowest[item];
        Some(item)
    }

    /// The sections that unplaced items join to the most troubled one. Finishing one region at a
    /// time keeps a jump back from undoing the work on another.
    fn region(&self, state: &State) -> Option<Range<usize>> {
        let (mut most, mut worst) = (0.0, None);
        for (section, (&floor, &trouble)) in state.floors.iter().zip(&self.trouble).enumerate() {
            if floor < DONE && trouble > most {
                (most, worst) = (trouble, Some(section));
            }
        }
        let (before, after) = state.crossings.split_at(worst?);
        let start = before.iter().rposition(|&count| count == 0).map_or(0, |last| last + 1);
        Some(start..before.len() + after.iter().take_while(|&&count| count > 0).count() + 1)
    }

    fn valley(&self, state: &State, region: Range<usize>) -> Range<usize> {
        let (mut best, mut start, mut before) = ((f64::MAX, 0..0), region.start, DONE);
        for run in state.floors[region.clone()].chunk_by(|a, b| a == b) {
            let (level, sections) = (run[0], start..start + run.len());
            start = sections.end;
            if level < before && (start == region.end || level < state.floors[start]) {
                let score = match self.valley_focus {
                    Focus::Narrowest => level as f64,
                    Focus::Tightest => {
                        let limits = state.highest_floors[sections.clone()].iter();
                        (limits.fold(DONE, |a, &b| a.min(b)) - level) as f64
                    }
                    Focus::Troubled => {
                        -self.trouble[sections.clone()].iter().fold(0.0, |a, &b| b.max(a))
                    }
                };
                if score < best.0 {
                    best = (score, sections);
                }
            }
            before = level;
        }
        best.1
    }

    fn section(&self, state: &State, valley: &Range<usize>) -> usize {
        let (mut items, mut best) = (0, (f64::MAX, valley.start));
        for section in valley.clone() {
            items += self.choice_steps[section];
            let slack = state.highest_floors[section] - state.floors[section];
            // Leaving the floor bare is a choice too, and a poorly constrained one.
            let choices = f64::from(items + if slack > 0 { 2 } else { 0 });
            let score = match self.section_focus {
                Focus::Narrowest => choices,
                Focus::Tightest => slack as f64 + choices / 1024.0,
                Focus::Troubled => choices / self.trouble[section],
            };
            if score < best.0 {
                best = (score, section);
            }
        }
        best.1
    }

    fn appeal(&self, state: &State, index: usize, valley: &Range<usize>) -> f64 {
        let (item, offset) = (&state.instance.items[index], state.lowest[index]);
        let mut doublings = 0;
        if self.likes_flush {
            let top = offset + item.pieces[0].high;
            let flush = |wall: usize| 1 + u32::from(state.floors.get(wall) == Some(&top));
            if item.span().start == valley.start {
                doublings += flush(valley.start.wrapping_sub(1));
            }
            if item.span().end == valley.end {
                doublings += flush(valley.end);
            }
        }
        if self.likes_habit && self.last_offsets[index] == offset {
            doublings += 20;
        }
        self.merits[index] * f64::from(1 << doublings)
    }
}

/// The sequence 1, 1, 2, 1, 1, 2, 4, … of Luby, Sinclair and Zuckerman, counted from 1.
fn luby(mut index: u64) -> u64 {
    while !(index + 1).is_power_of_two() {
        index -= (1 << index.ilog2()) - 1;
    }
    index.div_ceil(2)
}
