//! Finds the shortest cycle of ranks that each wait for the next.

use std::collections::{HashMap, VecDeque};

use crate::call::Role;
use crate::stall::Stall;

/// Links to follow before settling for the shortest cycle so far.
const MAX_WORK: usize = 20_000_000;

/// Each rank of the cycle, lowest first, with the stall in which it waits for the next.
pub fn shortest<'a>(
    stalls: &'a [Stall<'a>],
    rank_count: usize,
) -> Option<Vec<(usize, &'a Stall<'a>)>> {
    let mut stalls_of = vec![Vec::new(); rank_count];
    for (index, stall) in stalls.iter().enumerate() {
        // A receive from any rank needs no particular one.
        if stall.meeting.calls.len() > 1 || stall.meeting.calls[0].role != Role::Receive(None) {
            stall.waiting.iter().for_each(|&rank| stalls_of[rank].push(index));
        }
    }
    let mut search = Search { stalls, stalls_of, work: 0 };
    let mut best: Option<Vec<_>> = None;
    for start in 0..stalls.len() {
        if best.is_some() && search.work > MAX_WORK {
            break;
        }
        best = search.cycle_through(start, best.as_ref().map_or(usize::MAX, Vec::len)).or(best);
    }
    let mut cycle: Vec<_> = best?.into_iter().map(|(rank, index)| (rank, &stalls[index])).collect();
    let lowest = (0..cycle.len()).min_by_key(|&place| cycle[place].0)?;
    cycle.rotate_left(lowest);
    Some(cycle)
}

struct Search<'a> {
    stalls: &'a [Stall<'a>],
    /// The stalls that each rank waits in.
    stalls_of: Vec<Vec<usize>>,
    work: usize,
}

impl Search<'_> {
    /// Breadth first, for fewer than `limit` pairs of a rank and its stall.
    fn cycle_through(&mut self, start: usize, limit: usize) -> Option<Vec<(usize, usize)>> {
        // For each stall, the one that led to it and the rank that links them.
        let mut reached: HashMap<usize, (usize, usize)> = HashMap::new();
        let mut queue = VecDeque::from([(start, 1)]);
        while !reached.contains_key(&start) {
            let (index, length) = queue.pop_front().filter(|&(_, length)| length < limit)?;
            for &rank in &self.stalls[index].awaited {
                self.work += self.stalls_of[rank].len();
                for &next in &self.stalls_of[rank] {
                    reached.entry(next).or_insert_with(|| {
                        queue.push_back((next, length + 1));
                        (index, rank)
                    });
                }
            }
        }
        let previous = |index: &usize| Some(reached[index].0).filter(|&earlier| earlier != start);
        let backwards = std::iter::successors(Some(start), previous);
        let mut cycle: Vec<_> = backwards.map(|index| (reached[&index].1, index)).collect();
        cycle.reverse();
        Some(cycle)
    }
}
