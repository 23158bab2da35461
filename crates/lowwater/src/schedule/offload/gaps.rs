//! For a fixed schedule: which copies to offload between two uses, and when to move them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use index_vec::{IndexVec, index_vec};

use super::levels::Levels;
use crate::graph::{Graph, OpId, TensorId};
use crate::plan::{Direction, Transfer};

/// A stretch between two uses of a copy.
#[derive(Clone)]
pub(super) struct Gap {
    pub tensor: TensorId,
    pub bytes: i64,
    /// The copy exists before this step.
    since: usize,
    /// Whether a repeat made it.
    pub is_remade: bool,
    /// The step of the first use.
    used: usize,
    /// The steps that would hold less without it. They begin at `used` if that may write over it.
    steps: Range<usize>,
    /// What the first of them would gain.
    first_bytes: i64,
}

impl Gap {
    /// Its steps before `end`, in two parts, each with the bytes that it stands for there.
    fn parts(&self, end: usize) -> [(Range<usize>, i64); 2] {
        let second = end.min(self.steps.start + 1);
        [(self.steps.start..second, self.first_bytes), (second..end, self.bytes)]
    }

    /// The first step before `end` that has no room for the copy.
    fn first_without_room(&self, levels: &Levels, end: usize, budget: i64) -> Option<usize> {
        self.parts(end).iter().find_map(|(steps, bytes)| levels.first_over(steps, budget - bytes))
    }

    /// Has the steps before `end` hold `copies` more of it.
    fn add(&self, levels: &mut Levels, end: usize, copies: i64) {
        self.parts(end).iter().for_each(|(steps, bytes)| levels.add(steps, copies * bytes));
    }
}

/// Of the gaps that span a crowded step, the one with the highest key is offloaded first.
pub(super) type Preference = fn(&Gap) -> i64;

/// Belady's rule comes first. The others matter where few tensors differ much in size.
pub(super) const PREFERENCES: [Preference; 4] =
    [|gap| gap.steps.end as i64, |gap| gap.steps.len() as i64, |gap| -gap.bytes, |gap| gap.bytes];

/// A schedule with nothing offloaded.
pub(super) struct Gaps<'g> {
    graph: &'g Graph,
    levels: Vec<i64>,
    /// In the order that they begin.
    gaps: Vec<Gap>,
}

/// The gaps to spend far, in the order that they begin, and what the steps then hold at least.
pub(super) struct Choice {
    pub gaps: Vec<Gap>,
    pub levels: Levels,
}

impl<'g> Gaps<'g> {
    pub fn new(graph: &'g Graph, schedule: &[OpId]) -> Self {
        let (tensors, count) = (graph.tensors(), schedule.len());
        let bytes = |tensor: TensorId| tensors[tensor].bytes as i64;
        // Going backwards: each tensor's next read, and the gaps of its copy that were met.
        let mut next: IndexVec<TensorId, _> = tensors
            .iter()
            .map(|tensor| tensor.is_output.then(|| count.saturating_sub(1)))
            .collect();
        let mut of_copy: IndexVec<TensorId, Vec<Gap>> = index_vec![Vec::new(); tensors.len()];
        let mut live: i64 = tensors.indices().filter(|&t| next[t].is_some()).map(bytes).sum();
        let (mut levels, mut gaps) = (vec![0; count], Vec::new());
        let mut first_run: IndexVec<OpId, usize> = index_vec![0; graph.ops().len()];
        schedule.iter().enumerate().rev().for_each(|(step, &op)| first_run[op] = step);
        let gap = |tensor: TensorId, used: usize, steps: Range<usize>| {
            let (bytes, first_bytes) = (bytes(tensor), bytes(tensor));
            let gap = Gap { tensor, bytes, since: 0, is_remade: false, used, steps, first_bytes };
            (tensors[tensor].may_leave && !gap.steps.is_empty() && gap.steps.end > used)
                .then_some(gap)
        };

        for (step, &id) in schedule.iter().enumerate().rev() {
            let op = &graph.ops()[id];
            let (mut own, mut lenders) = (op.workspace as i64, Vec::new());
            for &write in &op.writes {
                if let Some(until) = next[write].take() {
                    live -= bytes(write);
                    of_copy[write].extend(gap(write, step, step + 1..until));
                }
                let (since, is_remade) = (step + 1, first_run[id] < step);
                gaps.extend(of_copy[write].drain(..).map(|gap| Gap { since, is_remade, ..gap }));
                let offered = &tensors[write].reuses;
                if offered.iter().all(|&input| next[input].is_some()) {
                    own += bytes(write);
                    let lender = offered.iter().find(|&&input| tensors[input].may_leave);
                    lenders.extend(lender.filter(|_| step > 0).map(|&input| (input, bytes(write))));
                }
            }
            for &read in &op.reads {
                let lent = lenders.iter().find(|lender| lender.0 == read).map(|lender| lender.1);
                let Some(until) = next[read].replace(step) else {
                    live += bytes(read);
                    continue;
                };
                let found = gap(read, step, step + usize::from(lent.is_none())..until);
                of_copy[read]
                    .extend(found.map(|it| Gap { first_bytes: lent.unwrap_or(it.bytes), ..it }));
            }
            levels[step] = live + own;
        }
        // What is left are inputs, which the first step holds whether or not it reads them.
        for (input, until) in next.iter_enumerated().filter_map(|(t, &it)| Some((t, it?))) {
            gaps.extend(gap(input, 0, 1..until).into_iter().chain(of_copy[input].drain(..)));
        }
        gaps.sort_by_key(|gap| (gap.steps.start, gap.since, gap.tensor));
        Self { graph, levels, gaps }
    }

    /// Enough gaps to bring every step within `budget`, or as near to that as offloading can.
    pub fn choose(&self, budget: i64, preference: Preference) -> Choice {
        let mut choice = self.sweep(budget, preference);
        let budget = budget.max(choice.levels.peak());
        // A later and larger choice may have made an earlier one needless.
        choice.gaps.sort_by_key(|gap| (preference(gap), Reverse(gap.steps.start)));
        choice.gaps.retain(|gap| {
            let is_needed = gap.first_without_room(&choice.levels, gap.steps.end, budget).is_some();
            gap.add(&mut choice.levels, gap.steps.end, (!is_needed).into());
            is_needed
        });
        choice.gaps.sort_by_key(|gap| (gap.steps.start, gap.since, gap.tensor));
        choice
    }

    fn sweep(&self, budget: i64, preference: Preference) -> Choice {
        let mut room = self.graph.spec().far.and_then(|far| far.capacity).unwrap_or(u64::MAX);
        let mut is_far: IndexVec<TensorId, bool> = index_vec![false; self.graph.tensors().len()];
        let mut choice = Choice { gaps: Vec::new(), levels: Levels::new(&self.levels) };
        let (mut open, mut coming) = (BinaryHeap::new(), self.gaps.iter().enumerate().peekable());
        let mut rest = 0..self.levels.len();
        while let Some(step) = choice.levels.first_over(&rest, budget) {
            while let Some((index, gap)) = coming.next_if(|(_, gap)| gap.steps.start <= step) {
                open.push((preference(gap), Reverse(index)));
            }
            let Some(gap) = open.pop().map(|(_, Reverse(index))| &self.gaps[index]) else {
                rest.start = step + 1;
                continue;
            };
            let sent = if is_far[gap.tensor] { 0 } else { gap.bytes as u64 };
            if gap.steps.end > step && sent <= room {
                (room, is_far[gap.tensor]) = (room - sent, true);
                gap.add(&mut choice.levels, gap.steps.end, -1);
                choice.gaps.push(gap.clone());
            }
        }
        choice
    }
}

impl Choice {
    /// Each reload starts as early, and each offload is waited for as late, as `budget` allows.
    pub fn transfers(self, budget: i64) -> Vec<Transfer> {
        let Self { gaps, mut levels } = self;
        let budget = budget.max(levels.peak());
        let mut by_need: Vec<_> = (0..gaps.len()).collect();
        by_need.sort_by_key(|&index| gaps[index].steps.end);
        let (mut reloads, mut starts, mut start) = (Vec::new(), vec![0; gaps.len()], 0);
        for index in by_need {
            let Gap { tensor, bytes, used, ref steps, .. } = gaps[index];
            // The link works in order, so none may start before one that is needed sooner.
            let allowed = start.max(used + 1)..steps.end;
            start = levels.last_over(&allowed, budget - bytes).map_or(allowed.start, |it| it + 1);
            levels.add(&(start..steps.end), bytes);
            starts[index] = start;
            reloads.push(Transfer { tensor, direction: Direction::Reload, start, wait: steps.end });
        }

        // A tensor's value never changes, so its first offload serves all its later gaps.
        let mut seen = std::collections::HashSet::new();
        let firsts = gaps.iter().zip(starts).filter(|(gap, _)| seen.insert(gap.tensor));
        let mut offloads = Vec::new();
        for (gap, reload) in Vec::from_iter(firsts).into_iter().rev() {
            let wait = gap.first_without_room(&levels, reload, budget).unwrap_or(reload);
            gap.add(&mut levels, wait, 1);
            let (tensor, start) = (gap.tensor, gap.since);
            offloads.push(Transfer { tensor, direction: Direction::Offload, start, wait });
        }
        offloads.sort_by_key(|offload| (offload.start, offload.wait));
        [offloads, reloads].concat()
    }
}
