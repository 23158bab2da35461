//! Other safe orders, for when the first misses a budget. None of them depends on the budget.

use index_vec::{IndexVec, index_vec};

use super::merged::{KeyId, Merged};
use super::sort::{Sorted, sort};
use crate::graph::OpId;
use crate::work::random::Random;

/// The turn of a rank's last collective. Turns are spread below it so that ranks weigh the same.
const LAST_TURN: u64 = 1 << 32;

/// Every safe order, unless there are more than `limit`.
pub(super) fn all(job: &Merged, limit: usize) -> Option<Vec<Sorted>> {
    let turns: IndexVec<KeyId, _> = index_vec![0; job.members.len()];
    let (mut orders, mut skips) = (Vec::new(), Vec::new());
    loop {
        let sorted = sort(job, &turns, &skips);
        // Each choice that was passed over starts at least one more order.
        if orders.len() + sorted.choices.iter().max().unwrap_or(&1) > limit {
            return None;
        }
        skips.resize(sorted.choices.len(), 0);
        let last_open = skips.iter().zip(&sorted.choices).rposition(|(skip, &of)| skip + 1 < of);
        orders.push(sorted);
        let Some(step) = last_open else { return Some(orders) };
        skips.truncate(step + 1);
        skips[step] += 1;
    }
}

/// The safe order nearest to these ranks' schedules. One rank gets its way if any order allows it.
pub(super) fn following<'a>(
    job: &Merged,
    schedules: impl IntoIterator<Item = (usize, &'a [OpId])>,
) -> Sorted {
    let mut votes: IndexVec<KeyId, (u64, u64)> = index_vec![(0, 0); job.members.len()];
    for (rank, schedule) in schedules {
        let keys: Vec<_> =
            schedule.iter().filter_map(|&op| job.key_of[job.node(rank, op)]).collect();
        for (turn, &key) in (1..).zip(&keys) {
            votes[key].0 += turn * LAST_TURN / keys.len() as u64;
            votes[key].1 += 1;
        }
    }
    // A collective without a vote goes first, since one with a vote may be waiting for it.
    let turns: IndexVec<KeyId, _> = votes.iter().map(|(sum, count)| sum / count.max(&1)).collect();
    sort(job, &turns, &[])
}

/// `from`, with one collective of `rank` moved to another's turn, or as near as is safe.
pub(super) fn nearby(job: &Merged, from: &Sorted, rank: usize, random: &mut Random) -> Sorted {
    let mut turns: IndexVec<KeyId, u64> = index_vec![0; job.members.len()];
    (1..).zip(&from.sequence).for_each(|(turn, &key)| turns[key] = 2 * turn);
    // Only a collective at an end of an added edge is free to move.
    let ends = from.order.edges[rank].as_flattened();
    let mut pick = || random.pick(ends).and_then(|op| job.key_of[job.node(rank, op)]);
    if let (Some(moved), Some(target)) = (pick(), pick()) {
        turns[moved] =
            if turns[target] < turns[moved] { turns[target] - 1 } else { turns[target] + 1 };
    }
    sort(job, &turns, &[])
}
