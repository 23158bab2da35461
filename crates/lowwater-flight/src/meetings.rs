//! Matches the ranks' records of each collective, and keeps those that may be unfinished.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use crate::Error;
use crate::call::{Call, GroupId, Progress, Role};
use crate::job::{Group, Job};

/// The root of a broadcast may leave before others enter, but not by twice the default time-out.
const LONGEST_LEAD: Duration = Duration::from_secs(3600);

/// Calls that can only finish together.
pub struct Meeting<'a> {
    /// At least one, in order of rank.
    pub calls: Vec<&'a Call>,
    /// The ranks that have not made theirs.
    pub absent: Vec<usize>,
    /// Whether these are known to be the calls of a whole group.
    pub is_whole: bool,
}

impl<'a> Meeting<'a> {
    /// A send, a receive or both.
    pub fn of_transfer(calls: Vec<&'a Call>, absent: Vec<usize>) -> Self {
        Self { calls, absent, is_whole: false }
    }

    /// The elements that all ranks send, and those that all await.
    pub fn totals(&self) -> [u128; 2] {
        [0, 1].map(|side| self.calls.iter().map(|call| u128::from(call.elements[side])).sum())
    }

    /// The field on which the calls disagree, if any.
    pub fn mismatch(&self) -> Option<&'static str> {
        fn vary<T: PartialEq>(mut values: impl Iterator<Item = T>) -> bool {
            values.next().is_some_and(|first| values.any(|value| value != first))
        }
        let calls = || self.calls.iter();
        let is_collective = matches!(self.calls[0].role, Role::Collective(_));
        if is_collective && vary(calls().map(|call| &call.op)) {
            Some("operation")
        } else if vary(calls().filter_map(|call| call.size())) {
            Some("size")
        } else if self.is_whole && self.calls[0].is_all_to_all() && vary(self.totals().into_iter())
        {
            Some("splits")
        } else {
            // A barrier's tensor is the back end's own.
            let has_data = !self.calls[0].op.contains("barrier");
            (has_data && vary(calls().filter_map(|call| call.dtype.as_ref()))).then_some("type")
        }
    }

    /// Whether it is over, or holds nobody up.
    pub fn is_past(&self) -> bool {
        let mut progress = self.calls.iter().map(|call| call.progress);
        if self.absent.is_empty() && self.mismatch().is_none() {
            // One rank's time-out frees nobody else.
            progress.clone().any(|it| it >= Progress::Ended)
                || progress.all(|it| it == Progress::Retired)
        } else if self.absent.is_empty() {
            // A rank may dump before its own record is marked, though it has gone on since.
            progress.clone().any(|it| it == Progress::Finished)
                && progress.all(|it| it >= Progress::Ended)
        } else {
            progress.all(|it| it == Progress::Finished)
        }
    }
}

/// Every collective that any dump records, in order of group and number.
pub fn of_collectives(job: &Job, clock_skew: Duration) -> Result<Vec<Meeting<'_>>, Error> {
    let mut recorded: BTreeMap<(GroupId, u64), Vec<&Call>> = BTreeMap::new();
    let mut latest = HashMap::new();
    for call in job.ranks.iter().flat_map(|rank| &rank.calls) {
        let Role::Collective(number) = call.role else { continue };
        if latest.insert((call.rank, call.group), number) >= Some(number) {
            let cause =
                format!("{} is out of sequence: the dump holds more than one job", job.show(call));
            return Err(Error::in_file(&job.ranks[call.rank].path, cause));
        }
        if job.groups[call.group].is_numbered_alike {
            recorded.entry((call.group, number)).or_default().push(call);
        }
    }
    let mut meetings = Vec::new();
    for ((group, number), calls) in recorded {
        require_same_time(job, &calls, clock_skew)?;
        let (mut absent, mut unknown) = (Vec::new(), None);
        for &member in &job.groups[group].members {
            if calls.binary_search_by_key(&member, |call| call.rank).is_ok() {
                continue;
            }
            let rank = &job.ranks[member];
            let is_behind =
                latest.get(&(member, group)).map_or(!rank.has_wrapped, |&it| it < number);
            if is_behind && !rank.may_be_filtered {
                absent.push(member);
            } else {
                unknown = Some(member);
            }
        }
        let Group { is_listed, members, .. } = &job.groups[group];
        let meeting =
            Meeting { is_whole: *is_listed && calls.len() == members.len(), calls, absent };
        require_same_moment(job, &meeting)?;
        if let Some(member) = unknown.filter(|_| !meeting.is_past()) {
            return Err(lost_record(job, member, meeting.calls[0]));
        }
        meetings.push(meeting);
    }
    Ok(meetings)
}

/// The verdict would rest on whether `rank` made its side of `call`.
pub fn lost_record(job: &Job, rank: usize, call: &Call) -> Error {
    let (other, call) = (call.rank, job.show(call));
    let effect = format!("so it is unknown whether rank {rank} joined rank {other} in {call}");
    job.ranks[rank].lacks_records(&effect)
}

/// No rank leaves a barrier before the last has entered it.
fn require_same_time(job: &Job, calls: &[&Call], clock_skew: Duration) -> Result<(), Error> {
    let left = calls.iter().filter(|call| call.progress == Progress::Finished);
    let first_out = left.filter_map(|call| Some((call.completed_ns?, call))).min_by_key(|it| it.0);
    let last_in = calls.iter().max_by_key(|call| call.created_ns);
    let Some(((left_ns, early), late)) = first_out.zip(last_in) else { return Ok(()) };
    let gap = Duration::from_nanos(late.created_ns.saturating_sub(left_ns));
    let lead = if early.synchronises() { Duration::ZERO } else { LONGEST_LEAD };
    if gap <= clock_skew.saturating_add(lead) {
        return Ok(());
    }
    let cause = format!(
        "rank {} finished {} {gap:.2?} before rank {} began it. If their clocks differ that much, raise --clock-skew",
        early.rank,
        job.show(early),
        late.rank
    );
    Err(Error::different_jobs([early, late].map(|call| &*job.ranks[call.rank].path), cause))
}

fn require_same_moment(job: &Job, meeting: &Meeting) -> Result<(), Error> {
    let finished =
        meeting.calls.iter().find(|it| it.progress == Progress::Finished && it.synchronises());
    let Some((call, &absent)) = finished.zip(meeting.absent.first()) else { return Ok(()) };
    if job.ranks[absent].calls.is_empty() {
        let effect = format!("though rank {} finished {}", call.rank, job.show(call));
        return Err(job.ranks[absent].lacks_records(&effect));
    }
    let cause = format!(
        "rank {} finished {}, which rank {absent} never began. If they are of one job, it was still running between the dumps",
        call.rank,
        job.show(call)
    );
    Err(Error::different_jobs([call.rank, absent].map(|rank| &*job.ranks[rank].path), cause))
}
