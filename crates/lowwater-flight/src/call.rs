//! What a rank's records mean: one call for each collective, send and receive that it made.

use std::collections::{HashMap, HashSet};

use crate::dump::{Caller, Dump, Entry, State};
use crate::numbering::Counter;

/// A group's position in [`Job::groups`](crate::job::Job::groups).
pub type GroupId = usize;

pub struct Call {
    pub rank: usize,
    pub group: GroupId,
    pub role: Role,
    pub progress: Progress,
    /// The batches of transfers that the rank had counted as collectives of the group by then.
    pub miscounted: u64,
    /// Such as `all_reduce`.
    pub op: String,
    /// The calls of one turn run together, and only once those of earlier turns are done.
    pub turn: usize,
    /// Its turn if the transfers that may or may not be a batch were made one by one.
    pub unbatched_turn: usize,
    /// The elements of all inputs, and of all outputs.
    pub elements: [u64; 2],
    pub dtype: Option<String>,
    pub created_ns: u64,
    pub completed_ns: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    /// With its number in the group.
    Collective(u64),
    /// With the peer's rank in the job.
    Send(usize),
    /// The same, unless any peer will do.
    Receive(Option<usize>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    /// Nothing says that it ended.
    Open,
    /// It left the queue without completing, perhaps by timing out.
    Retired,
    /// It is over, though its record is not final.
    Ended,
    /// It succeeded.
    Finished,
}

impl Call {
    /// Whether it cannot finish on one rank before every other has entered it.
    pub fn synchronises(&self) -> bool {
        let op = self.plain_op();
        let mixes_all =
            ["allreduce", "allgather", "reducescatter"].iter().any(|it| op.contains(it));
        op.contains("barrier") || mixes_all && self.elements.iter().all(|&count| count > 0)
    }

    /// The count of elements that every rank must agree on. Some calls may be uneven.
    pub fn size(&self) -> Option<u64> {
        let [inputs, outputs] = self.elements;
        let size = match (self.role, self.plain_op().as_str()) {
            (Role::Send(_), _) => inputs,
            (Role::Receive(_), _) => outputs,
            (_, "allreduce" | "allreducecoalesced" | "broadcast" | "reduce" | "gather") => inputs,
            (_, op) if op.starts_with("reducescatter") => inputs,
            (_, op) if op.starts_with("allgather") || op == "scatter" => outputs,
            _ => return None,
        };
        self.dtype.is_some().then_some(size)
    }

    pub fn is_all_to_all(&self) -> bool {
        self.plain_op().starts_with("alltoall")
    }

    /// Back ends differ in case and underscores.
    pub fn plain_op(&self) -> String {
        self.op.to_lowercase().replace('_', "")
    }
}

/// `groups` has the group of each entry, and its members by position. An error names the record.
pub fn calls_of(
    rank: usize,
    dump: &Dump,
    groups: &[(GroupId, &[usize])],
) -> Result<Vec<Call>, String> {
    let (mut calls, mut first) = (Vec::new(), 0);
    let mut counters: HashMap<GroupId, Counter> = HashMap::new();
    // Where no record closes a batch, transfers in a row run together unless their frames deny it.
    let (marks_batches, mut last_caller) = (dump.marks_batches(), None);
    let (mut turn, mut unbatched_turn) = (0, 0);
    for batch in dump.entries.chunk_by(is_same_batch) {
        let (group, members) = groups[first];
        first += batch.len();
        // Only the record that closes a batch has its state.
        let last = &batch[batch.len() - 1];
        let is_coalesced = split_name(last).1.contains("coalesced");
        let transfers: Vec<_> = batch.iter().filter(|entry| is_transfer(entry)).collect();
        let is_collective = transfers.is_empty() && !last.is_p2p;
        let counter = counters.entry(group).or_insert(Counter::new(dump.overwritten() > 0));
        let miscounted = counter.miscounted(last.collective_seq_id, is_coalesced && !is_collective);
        let number = last.collective_seq_id.saturating_sub(miscounted);
        // Gloo runs calls on threads. The other back ends queue them on a device.
        let is_queued = split_name(last).0 != "gloo";
        let caller = (is_transfer(last) && !marks_batches).then_some((group, last.caller));
        let follows = std::mem::replace(&mut last_caller, caller) == caller;
        let joins = |kind| follows && caller == Some((group, kind));
        turn += usize::from(is_queued && !joins(Caller::Batch) && !joins(Caller::Unknown));
        unbatched_turn += usize::from(is_queued && !joins(Caller::Batch));
        let call = |entry: &Entry, role| {
            let outcome = if is_coalesced { last } else { entry };
            Call {
                rank,
                group,
                role,
                turn: if is_queued { turn } else { 0 },
                unbatched_turn: if is_queued { unbatched_turn } else { 0 },
                miscounted,
                progress: progress(outcome),
                op: split_name(entry).1.into(),
                elements: [&entry.input_sizes, &entry.output_sizes].map(|it| count_elements(it)),
                dtype: entry.input_dtypes.first().or(entry.output_dtypes.first()).cloned(),
                created_ns: entry.time_created_ns,
                completed_ns: outcome.time_discovered_completed_ns.filter(|&time| time > 0),
            }
        };
        if is_collective {
            calls.push(call(last, Role::Collective(number)));
        }
        for entry in transfers {
            let refuse =
                |cause| format!("record {}, {:?}: {cause}", entry.record_id, entry.profiling_name);
            calls.push(call(entry, transfer_role(entry, rank, members).map_err(refuse)?));
        }
    }
    end_overtaken(&mut calls);
    Ok(calls)
}

/// The back end, the operation, and what follows it.
pub fn split_name(entry: &Entry) -> (&str, &str, &str) {
    let name = entry.profiling_name.as_str();
    let (backend, rest) = name.rsplit_once(':').unwrap_or(("", name));
    let (op, peers) = rest.split_once(' ').unwrap_or((rest, ""));
    (backend, op, peers)
}

fn is_transfer(entry: &Entry) -> bool {
    matches!(split_name(entry).1, "send" | "recv")
}

fn is_same_batch(a: &Entry, b: &Entry) -> bool {
    let place = |entry: &Entry| (entry.collective_seq_id, entry.p2p_seq_id);
    let follows_in_kind = is_transfer(a) == is_transfer(b) || split_name(b).1 == "coalesced";
    a.process_group == b.process_group && place(a) == place(b) && follows_in_kind
}

fn progress(entry: &Entry) -> Progress {
    match (entry.state == State::Completed, entry.retired) {
        (true, true) => Progress::Finished,
        (false, false) => Progress::Open,
        (false, true) => Progress::Retired,
        (true, false) => Progress::Ended,
    }
}

fn count_elements(shapes: &[Vec<u64>]) -> u64 {
    let counts = shapes.iter().map(|shape| shape.iter().copied().fold(1, u64::saturating_mul));
    counts.fold(0, u64::saturating_add)
}

/// Names are `send SELF->PEER` and `recv SELF<-PEER`, with positions in the group.
fn transfer_role(entry: &Entry, rank: usize, members: &[usize]) -> Result<Role, String> {
    let (_, op, peers) = split_name(entry);
    let ends = peers.split_once(if op == "send" { "->" } else { "<-" });
    let (own, peer) = ends.ok_or("does not name its peer")?;
    let member = |position: &str| {
        let found = position.parse().ok().and_then(|position: usize| members.get(position));
        found.copied().ok_or(format!("no member {position} of its group is known"))
    };
    match member(own)? {
        own if own != rank => {
            Err(format!("rank {own} wrote this, but the file is taken for rank {rank}"))
        }
        _ if op == "send" => Ok(Role::Send(member(peer)?)),
        _ if peer == "?" => Ok(Role::Receive(None)),
        _ => Ok(Role::Receive(Some(member(peer)?))),
    }
}

/// A finished collective can still read "scheduled", but a later one of its group gives it away.
fn end_overtaken(calls: &mut [Call]) {
    let mut moved_on = HashSet::new();
    for call in calls.iter_mut().rev().filter(|call| matches!(call.role, Role::Collective(_))) {
        if call.progress == Progress::Finished {
            moved_on.insert(call.group);
        } else if moved_on.contains(&call.group) {
            call.progress = Progress::Ended;
        }
    }
}
