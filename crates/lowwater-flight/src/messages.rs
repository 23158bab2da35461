//! Matches sends with receives. They carry no shared number, so they pair up in order.

use std::collections::{BTreeMap, VecDeque};

use crate::Error;
use crate::call::{Call, GroupId, Progress, Role};
use crate::job::Job;
use crate::meetings::{Meeting, lost_record};

/// What one rank receives in one group, by source. `None` is any source.
type Inbox<'a> = BTreeMap<Option<usize>, Channel<'a>>;

#[derive(Default)]
struct Channel<'a> {
    sends: Vec<&'a Call>,
    receives: Vec<&'a Call>,
}

/// The transfers that are not known to have finished.
pub fn of_transfers(job: &Job) -> Result<Vec<Meeting<'_>>, Error> {
    let mut inboxes: BTreeMap<(GroupId, usize), Inbox> = BTreeMap::new();
    for call in job.ranks.iter().flat_map(|rank| &rank.calls) {
        let (source, destination) = match call.role {
            Role::Collective(_) => continue,
            Role::Send(peer) => (Some(call.rank), peer),
            Role::Receive(peer) => (peer, call.rank),
        };
        let channel =
            inboxes.entry((call.group, destination)).or_default().entry(source).or_default();
        let is_send = matches!(call.role, Role::Send(_));
        if is_send { &mut channel.sends } else { &mut channel.receives }.push(call);
    }
    let mut meetings = Vec::new();
    for ((_, destination), inbox) in inboxes {
        match_inbox(job, destination, inbox, &mut meetings)?;
    }
    Ok(meetings)
}

fn match_inbox<'a>(
    job: &Job,
    destination: usize,
    mut inbox: Inbox<'a>,
    meetings: &mut Vec<Meeting<'a>>,
) -> Result<(), Error> {
    let of_any_source = inbox.remove(&None).unwrap_or_default().receives;
    let (mut from_any, anonymous) = unfinished(&of_any_source, Progress::Ended);
    let is_whole = |rank: usize| !job.ranks[rank].has_wrapped && !job.ranks[rank].may_be_filtered;
    for (source, channel) in inbox.into_iter().filter_map(|(source, it)| Some((source?, it))) {
        // Counts expose a call that ended by failing, but only if every record is there to count.
        let can_count = anonymous == 0 && is_whole(source) && is_whole(destination);
        let over = if can_count { Progress::Finished } else { Progress::Ended };
        let (mut sends, sent) = unfinished(&channel.sends, over);
        let (mut receives, received) = unfinished(&channel.receives, over);
        if can_count {
            sends.drain(..received.saturating_sub(sent).min(sends.len()));
            receives.drain(..sent.saturating_sub(received).min(receives.len()));
        }
        let mut alone = Vec::new();
        for send in sends {
            match receives.pop_front().or_else(|| from_any.pop_front()) {
                Some(receive) => {
                    let mut calls = vec![send, receive];
                    calls.sort_by_key(|call| call.rank);
                    meetings.push(Meeting::of_transfer(calls, Vec::new()));
                }
                None => alone.push((send, destination)),
            }
        }
        for (call, peer) in alone.into_iter().chain(receives.into_iter().map(|it| (it, source))) {
            let rank = &job.ranks[peer];
            let (ours, theirs) = match call.role {
                Role::Send(_) => (&channel.sends, [&channel.receives[..], &of_any_source[..]]),
                _ => (&channel.receives, [&channel.sends[..], &[]]),
            };
            if !can_count && theirs.iter().any(|calls| may_be_answered(call, ours, calls)) {
                if is_whole(source) && is_whole(destination) {
                    continue;
                }
                return Err(lost_record(job, peer, call));
            }
            let is_before_records =
                rank.calls.first().is_none_or(|it| call.created_ns < it.created_ns);
            if rank.may_be_filtered || rank.has_wrapped && is_before_records {
                return Err(lost_record(job, peer, call));
            }
            meetings.push(Meeting::of_transfer(vec![call], vec![peer]));
        }
    }
    for call in from_any {
        let mut absent = job.groups[call.group].members.clone();
        absent.retain(|&member| member != destination);
        meetings.push(Meeting::of_transfer(vec![call], absent));
    }
    Ok(())
}

/// Whether the last finished call of `theirs` could be `call`'s, and not an earlier one's of `ours`.
fn may_be_answered(call: &Call, ours: &[&Call], theirs: &[&Call]) -> bool {
    let last_finished = |calls: &[&Call]| {
        let last = calls.iter().rfind(|it| it.progress >= Progress::Ended)?;
        Some((last.created_ns, last.completed_ns.unwrap_or(u64::MAX)))
    };
    last_finished(theirs).is_some_and(|(began, ended)| {
        call.created_ns <= ended && last_finished(ours).is_none_or(|(_, own_end)| own_end < began)
    })
}

/// The calls whose progress is short of `over`, and the number of the others.
fn unfinished<'a>(calls: &[&'a Call], over: Progress) -> (VecDeque<&'a Call>, usize) {
    let open: VecDeque<_> = calls.iter().copied().filter(|call| call.progress < over).collect();
    let finished = calls.len() - open.len();
    (open, finished)
}
