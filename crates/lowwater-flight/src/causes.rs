//! Tells the stalls that cause a hang from those that only follow from it.

use std::collections::BTreeMap;
use std::time::Duration;

use lowwater::collectives::show_ranks;
use serde::Serialize;

use crate::Error;
use crate::call::{Call, Role};
use crate::cycle;
use crate::job::Job;
use crate::meetings::{self, Meeting};
use crate::messages;
use crate::stall::{Stall, settle};

/// What the dumps show.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// Whether some rank can never go on.
    pub hang: bool,
    /// Who waits for whom.
    pub waits: Vec<Wait>,
    /// Why the job hangs, and the finished calls that gave it wrong data.
    pub causes: Vec<Cause>,
    /// What the dumps leave open.
    pub notes: Vec<String>,
    /// Whether the job would hang if some transfers were no batch, which the dumps cannot tell.
    pub undecided: bool,
    /// How many calls the dumps hold.
    pub calls: usize,
}

/// Ranks that are stuck in one call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Wait {
    /// Those that wait.
    pub ranks: Vec<usize>,
    /// The call, as in `all_reduce #3 of group 0`.
    pub call: String,
    /// Those that they wait for.
    pub waits_for: Vec<usize>,
    /// The same as a sentence.
    pub message: String,
}

/// A fault of the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cause {
    /// `wait_cycle`, `mismatch`, `missing_participant` or `missing_sender`.
    pub kind: &'static str,
    /// The ranks at fault.
    pub ranks: Vec<usize>,
    /// What happened.
    pub message: String,
}

pub fn diagnose(job: &Job, clock_skew: Duration) -> Result<Finding, Error> {
    let mut all = meetings::of_collectives(job, clock_skew)?;
    all.extend(messages::of_transfers(job)?);
    let (past, open): (Vec<_>, Vec<_>) = all.into_iter().partition(Meeting::is_past);
    let (stalls, unhindered) = settle(&open, job.ranks.len(), |call| call.turn);

    let mut is_stalled = vec![false; job.ranks.len()];
    stalls.iter().flat_map(|stall| &stall.waiting).for_each(|&rank| is_stalled[rank] = true);
    let calls = job.ranks.iter().map(|rank| rank.calls.len()).sum();
    let mut finding = Finding { notes: job.notes.clone(), calls, ..Finding::default() };
    for stall in &stalls {
        finding.waits.extend(waits(job, stall));
        finding.causes.extend(mismatch(job, stall.meeting));
    }
    finding.causes.extend(stalls.iter().filter_map(|stall| absence(job, stall, &is_stalled)));
    finding.causes.extend(deadlock(job, &stalls));
    finding.hang = !finding.causes.is_empty();
    finding.causes.extend(wrong_data(job, &past));

    if let Some(rank) = job.ranks.iter().find(|it| it.may_be_filtered && finding.causes.is_empty())
    {
        return Err(rank.lacks_records("and the records that remain show no cause"));
    }
    finding.waits.sort_by_key(|wait| wait.ranks[0]);
    let unbatched = || deadlock(job, &settle(&open, job.ranks.len(), |it| it.unbatched_turn).0);
    if let Some(cycle) = (!finding.hang).then(unbatched).flatten() {
        finding.undecided = true;
        finding.notes.push(format!(
            "these dumps cannot tell a batch of transfers from lone ones, but a pickle's stack frames can. In batch_isend_irecv they are sound. Made one by one, they are a {}",
            cycle.message
        ));
    } else if let Some(meeting) = unhindered.first() {
        finding.notes.push(format!(
            "{} is not marked as finished, but every rank has joined it: it is still running, has finished unmarked, or is held up by a device or the network",
            job.show(meeting.calls[0])
        ));
    }
    Ok(finding)
}

/// The first mismatch that finished in each group. Later ones often only follow from it.
fn wrong_data(job: &Job, past: &[Meeting]) -> Vec<Cause> {
    let of_groups = past.chunk_by(|a, b| a.calls[0].group == b.calls[0].group);
    let firsts = of_groups.filter_map(|group| group.iter().find_map(|it| mismatch(job, it)));
    let finished = |cause: Cause| Cause {
        message: format!("a call finished with wrong data, after a {}", cause.message),
        ..cause
    };
    firsts.map(finished).collect()
}

fn call_of<'a>(stall: &Stall<'a>, rank: usize) -> &'a Call {
    stall.meeting.calls[stall.meeting.calls.partition_point(|call| call.rank < rank)]
}

fn waits(job: &Job, stall: &Stall) -> Vec<Wait> {
    let mut by_call: BTreeMap<String, Vec<usize>> = BTreeMap::new();
    for &rank in &stall.waiting {
        by_call.entry(job.show(call_of(stall, rank))).or_default().push(rank);
    }
    let wait = |(call, ranks): (String, Vec<usize>)| {
        // In a mismatch, those who are there wait for each other.
        let mut waits_for = stall.awaited.clone();
        waits_for.extend(stall.waiting.iter().filter(|rank| ranks.binary_search(rank).is_err()));
        if waits_for.is_empty() {
            waits_for.extend(stall.meeting.calls.iter().map(|call| call.rank));
        }
        waits_for.sort_unstable();
        let verb = if ranks.len() == 1 { "waits" } else { "wait" };
        let message =
            format!("{} {verb} for {} in {call}", show_ranks(&ranks), show_ranks(&waits_for));
        Wait { ranks, call, waits_for, message }
    };
    by_call.into_iter().map(wait).collect()
}

fn mismatch(job: &Job, meeting: &Meeting) -> Option<Cause> {
    let field = meeting.mismatch()?;
    let mut camps: BTreeMap<String, Vec<usize>> = BTreeMap::new();
    for call in &meeting.calls {
        let [sent, awaited] = call.elements;
        let size = match call.size() {
            _ if field == "splits" => format!(" to send {sent} and receive {awaited} elements"),
            size => size.map(|count| format!(" on {count} elements")).unwrap_or_default(),
        };
        let dtype = call.dtype.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        camps.entry(format!("{}{size}{dtype}", call.op)).or_default().push(call.rank);
    }
    let mut camps: Vec<_> = camps.into_iter().collect();
    camps.sort_by_key(|(_, ranks)| ranks[0]);
    let told = camps.iter().map(|(call, ranks)| format!("{} called {call}", show_ranks(ranks)));
    let (first, told) = (meeting.calls[0], told.collect::<Vec<_>>());
    let told = match (field, meeting.totals()) {
        ("splits", [sent, awaited]) => {
            format!("{sent} elements are sent in all, but {awaited} awaited; {}", told.join("; "))
        }
        _ => told.join(", but "),
    };
    let place = match first.role {
        Role::Collective(number) => format!("collective #{number}"),
        _ => "a transfer".into(),
    };
    let group = &job.groups[first.group].label;
    Some(Cause {
        kind: "mismatch",
        ranks: meeting.calls.iter().map(|call| call.rank).collect(),
        message: format!("mismatch of {field} in {place} of group {group}: {told}"),
    })
}

/// An absent rank is to blame only if nothing holds it up in turn.
fn absence(job: &Job, stall: &Stall, is_stalled: &[bool]) -> Option<Cause> {
    let first = call_of(stall, stall.waiting[0]);
    let (call, waiting) = (job.show(first), show_ranks(&stall.waiting));
    let mut ranks = stall.meeting.absent.clone();
    if first.role == Role::Receive(None) && !ranks.is_empty() {
        let message = format!("missing sender: no rank has sent to {waiting}, which is in {call}");
        return Some(Cause { kind: "missing_sender", ranks, message });
    }
    ranks.retain(|&rank| !is_stalled[rank]);
    let example = *ranks.first()?;
    let last = job.ranks[example].calls.last().map_or("none".into(), |call| job.show(call));
    let message = format!(
        "missing participant: {} never joined {waiting} in {call}. The last call of rank {example} was {last}: it skipped this one, has exited, or is held up outside torch.distributed",
        show_ranks(&ranks)
    );
    Some(Cause { kind: "missing_participant", ranks, message })
}

fn deadlock(job: &Job, stalls: &[Stall]) -> Option<Cause> {
    let cycle = cycle::shortest(stalls, job.ranks.len())?;
    let next_ranks = cycle.iter().cycle().skip(1).map(|&(rank, _)| rank);
    let links = cycle.iter().zip(next_ranks).map(|(&(rank, stall), next)| {
        format!("rank {rank} waits for rank {next} in {}", job.show(call_of(stall, rank)))
    });
    let links = links.collect::<Vec<_>>().join("; ");
    Some(Cause {
        kind: "wait_cycle",
        ranks: cycle.iter().map(|&(rank, _)| rank).collect(),
        message: format!("deadlock, in a wait cycle of calls made in different orders: {links}"),
    })
}
