//! Gives each collective a number that is the same on every rank.
//!
//! Some releases of NCCL count a batch of transfers as a collective, although the other members
//! need not take part. Such batches are subtracted, as far as their records are left.

use std::collections::{BTreeMap, HashMap};

use crate::Error;
use crate::call::{Call, GroupId, Progress, Role};
use crate::job::Job;

/// Numbers one rank's collectives in one group.
pub struct Counter {
    /// Unknown until the first record of a dump that has lost some.
    latest: Option<u64>,
    miscounted: u64,
}

impl Counter {
    pub fn new(has_wrapped: bool) -> Self {
        Self { latest: (!has_wrapped).then_some(0), miscounted: 0 }
    }

    /// How many batches were counted up to the record that has the number `recorded`.
    pub fn miscounted(&mut self, recorded: u64, is_batch: bool) -> u64 {
        let has_risen = self.latest.replace(recorded).is_some_and(|latest| recorded > latest);
        self.miscounted += u64::from(is_batch && has_risen);
        self.miscounted
    }
}

/// Finds new common ground in each group whose lost records may hold counted batches.
pub fn realign(job: &mut Job) -> Result<(), Error> {
    let mut by_group: BTreeMap<GroupId, Vec<&Call>> = BTreeMap::new();
    for call in job.ranks.iter().flat_map(|rank| &rank.calls) {
        by_group.entry(call.group).or_default().push(call);
    }
    let (mut shifts, mut unmatched) = (HashMap::new(), Vec::new());
    for (group, mut calls) in by_group {
        let members = &job.groups[group].members;
        let wrapped = members.iter().map(|&rank| &job.ranks[rank]).find(|rank| rank.has_wrapped);
        let Some(wrapped) = wrapped.filter(|_| calls.iter().any(|it| it.miscounted > 0)) else {
            continue;
        };
        calls.retain(|call| matches!(call.role, Role::Collective(_)));
        if let Some(anchors) = anchors(&calls, members.len()) {
            shifts.extend(anchors.iter().map(|call| ((call.rank, group), call.miscounted)));
        } else if let Some(open) = calls.iter().find(|call| call.progress < Progress::Ended) {
            let cause = format!(
                "the ring buffer has wrapped, and batches of transfers count as collectives, so it is unknown who joined rank {} in {}: raise TORCH_FR_BUFFER_SIZE",
                open.rank,
                job.show(open)
            );
            return Err(Error::in_file(&wrapped.path, cause));
        } else {
            unmatched.push(group);
        }
    }
    for call in job.ranks.iter_mut().flat_map(|rank| &mut rank.calls) {
        if let (Role::Collective(number), Some(&shift)) =
            (&mut call.role, shifts.get(&(call.rank, call.group)))
        {
            *number = number.saturating_add(shift);
        }
    }
    unmatched.into_iter().for_each(|group| job.groups[group].is_numbered_alike = false);
    Ok(())
}

/// Each member's last finished call that all must have entered, if all gave it the same number.
fn anchors<'a>(calls: &[&'a Call], member_count: usize) -> Option<Vec<&'a Call>> {
    let is_anchor = |call: &&&Call| call.progress == Progress::Finished && call.synchronises();
    let of_ranks = calls.chunk_by(|a, b| a.rank == b.rank);
    let anchors: Vec<_> = of_ranks.filter_map(|own| own.iter().rfind(is_anchor).copied()).collect();
    let recorded = |call: &Call| match call.role {
        Role::Collective(number) => number.checked_add(call.miscounted),
        _ => None,
    };
    let agree = anchors.array_windows().all(|[a, b]| recorded(a) == recorded(b));
    (agree && anchors.len() == member_count).then_some(anchors)
}
