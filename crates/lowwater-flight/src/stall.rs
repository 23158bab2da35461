//! Lets every unfinished call run that can, and finds where that leaves each rank.

use std::collections::{BTreeMap, HashSet};

use crate::call::{Call, Progress, Role};
use crate::meetings::Meeting;

/// A meeting that never happens, and that some rank has come to.
pub struct Stall<'a> {
    pub meeting: &'a Meeting<'a>,
    /// The ranks that are in it, ascending.
    pub waiting: Vec<usize>,
    /// Those that have not called it, or have queued it behind another stall.
    pub awaited: Vec<usize>,
}

/// Returns the stalls, and the meetings that nothing holds up.
pub fn settle<'a>(
    meetings: &'a [Meeting<'a>],
    rank_count: usize,
    turn_of: fn(&Call) -> usize,
) -> (Vec<Stall<'a>>, Vec<&'a Meeting<'a>>) {
    // For each rank and turn, the meetings that have not happened.
    let mut queues = vec![BTreeMap::<usize, Vec<usize>>::new(); rank_count];
    let mut to_come = Vec::new();
    for (index, meeting) in meetings.iter().enumerate() {
        let open = meeting.calls.iter().filter(|call| call.progress < Progress::Finished);
        open.clone()
            .for_each(|call| queues[call.rank].entry(turn_of(call)).or_default().push(index));
        let is_possible = meeting.absent.is_empty() && meeting.mismatch().is_none();
        to_come.push(open.count() + usize::from(!is_possible));
    }
    let mut present = vec![Vec::new(); meetings.len()];
    let mut unfinished = vec![0; rank_count];
    let mut free: Vec<_> = (0..rank_count).collect();
    while let Some(rank) = free.pop() {
        let Some((_, turn)) = queues[rank].pop_first() else { continue };
        unfinished[rank] = turn.len();
        for index in turn {
            present[index].push(rank);
            to_come[index] -= 1;
            for &member in present[index].iter().filter(|_| to_come[index] == 0) {
                unfinished[member] -= 1;
                free.extend((unfinished[member] == 0).then_some(member));
            }
        }
    }

    let (mut stalls, mut unhindered, mut stalled_groups) = (Vec::new(), Vec::new(), HashSet::new());
    for ((meeting, mut waiting), to_come) in meetings.iter().zip(present).zip(to_come) {
        let first = meeting.calls[0];
        if to_come == 0 {
            unhindered.push(meeting);
            continue;
        }
        // After a group's first stall, a rank's later calls in it only repeat the story.
        let lane =
            if let Role::Collective(_) = first.role { Role::Collective(0) } else { first.role };
        waiting.retain(|&rank| stalled_groups.insert((rank, first.group, lane)));
        if waiting.is_empty() {
            continue;
        }
        waiting.sort_unstable();
        let open = meeting.calls.iter().filter(|call| call.progress < Progress::Finished);
        let queued = open.map(|call| call.rank).filter(|rank| waiting.binary_search(rank).is_err());
        let mut awaited: Vec<_> = queued.chain(meeting.absent.iter().copied()).collect();
        awaited.sort_unstable();
        stalls.push(Stall { meeting, waiting, awaited });
    }
    (stalls, unhindered)
}
