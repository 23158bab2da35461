//! Packs the buffers of one pool: a first packing of each part, then rounds on the tallest.

use std::collections::BinaryHeap;
use std::sync::Mutex;

use super::budget::Budget;
use super::exact::Conflicts;
use super::instance::{Bytes, Instance};
use super::lane::{Lane, Round};
use super::split::{Part, split};
use super::{Buffer, MOST_BYTES, heuristic};
use crate::work::crew::run_all;

/// The work of preparing one buffer, and of a call with none.
const SETUP_WORK: u64 = 600;
/// A shorter round is not worth starting a thread for.
const THREAD_WORK: u64 = 200_000;

#[derive(Clone, Default)]
pub(super) struct Packing {
    pub offsets: Vec<u64>,
    pub height: u64,
    /// No packing is lower.
    pub bound: u64,
}

/// A part, and the search for its lowest packing.
struct PartSearch {
    part: Part,
    offsets: Vec<Bytes>,
    lanes: Option<[Mutex<Lane>; 2]>,
    round_work: u64,
}

/// Packs as low as it can or, given a `capacity`, until it knows whether that is enough.
pub(super) fn pack(buffers: &[&Buffer], capacity: Option<u64>, budget: &mut Budget) -> Packing {
    budget.spend(SETUP_WORK * (buffers.len() as u64 + 1));
    let whole = Instance::new(buffers.iter().copied());
    let mut offsets: Vec<u64> = buffers.iter().map(|buffer| buffer.offset.unwrap_or(0)).collect();
    let height = |offsets: &[u64]| {
        buffers.iter().zip(offsets).map(|(buffer, offset)| offset + buffer.size).max().unwrap_or(0)
    };
    let mut heights = Heights {
        bound: whole.bound().max(height(&offsets) as Bytes),
        capacity: capacity.map(|capacity| capacity.min(2 * MOST_BYTES) as Bytes),
    };
    let found = match budget.open(|meter| heuristic::hinted(&whole, meter)) {
        Some(hinted) if whole.height(&hinted) <= heights.goal() => hinted,
        hinted => {
            let found = search(&whole, &mut heights, budget);
            hinted.filter(|hinted| whole.height(hinted) <= whole.height(&found)).unwrap_or(found)
        }
    };
    whole.sources.iter().zip(found).for_each(|(&source, offset)| offsets[source] = offset as u64);
    Packing { height: height(&offsets), offsets, bound: heights.bound as u64 }
}

struct Heights {
    bound: Bytes,
    capacity: Option<Bytes>,
}

impl Heights {
    fn goal(&self) -> Bytes {
        self.bound.max(self.capacity.unwrap_or(0))
    }

    fn is_settled_at(&self, height: Bytes) -> bool {
        height <= self.goal() || self.capacity.is_some_and(|capacity| capacity < self.bound)
    }
}

fn search(whole: &Instance, heights: &mut Heights, budget: &mut Budget) -> Vec<Bytes> {
    let (parts, mut offsets) = split(whole);
    heights.bound =
        parts.iter().map(|p| p.base + p.instance.bound()).fold(heights.bound, Bytes::max);
    let mut searches: Vec<PartSearch> = budget.open(|meter| {
        let open = |part: Part| {
            let offsets = heuristic::opening(&part.instance, heights.goal() - part.base, meter);
            PartSearch { part, offsets, lanes: None, round_work: 0 }
        };
        parts.into_iter().map(open).collect()
    });
    let mut tallest: BinaryHeap<_> = searches.iter().map(PartSearch::height).zip(0..).collect();
    // The tables are large, so only those of the latest part are kept.
    let (mut tables_of, mut conflicts) = (None, None);
    while let Some((height, index)) = tallest.pop()
        && !heights.is_settled_at(height)
        && !budget.is_spent()
    {
        let search: &mut PartSearch = &mut searches[index];
        if tables_of.replace(index) != Some(index) {
            conflicts = Conflicts::new(&search.part.instance);
            budget.spend(conflicts.as_ref().map_or(0, |conflicts| conflicts.entries));
        }
        search.run_round(conflicts.as_ref(), heights, budget);
        tallest.push((search.height(), index));
    }
    for PartSearch { part, offsets: own, .. } in searches {
        for (&source, offset) in part.instance.sources.iter().zip(own) {
            offsets[source] = part.base + offset;
        }
    }
    offsets
}

impl PartSearch {
    fn height(&self) -> Bytes {
        self.part.base + self.part.instance.height(&self.offsets)
    }

    fn run_round(
        &mut self,
        conflicts: Option<&Conflicts>,
        heights: &mut Heights,
        budget: &mut Budget,
    ) {
        let Part { instance, base } = &self.part;
        // Rounds grow, so that a proof of any length is reached with a bounded share wasted.
        let least = 2000 * instance.items.len() as u64 + 4 * conflicts.map_or(0, |c| c.entries);
        self.round_work = least.max(self.round_work.saturating_add(self.round_work / 8));
        let round = Round {
            instance,
            conflicts,
            best: &self.offsets,
            goal: heights.goal() - base,
            values_gains: heights.capacity.is_none(),
            work: self.round_work,
        };
        let lanes = self.lanes.get_or_insert_with(|| Lane::pair(instance).map(Mutex::new));
        let threads = if round.work < THREAD_WORK { 1 } else { budget.threads };
        let allowance = budget.left.div_ceil(2);
        let results = run_all(lanes.len(), threads, |index| {
            let mut meter = budget.watch.meter(allowance);
            let mut lane = lanes[index].lock().expect("each lane runs on one thread");
            (lane.run(&round, &mut meter), allowance - meter.left())
        });
        for (found, work) in results {
            budget.spend(work);
            heights.bound = heights.bound.max(base + found.bound);
            if found.height < instance.height(&self.offsets) {
                self.offsets = found.offsets;
            }
        }
    }
}
