//! Replays a valid schedule's transfers: their order, the far place's bytes, and the time lost.

use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};

use index_vec::{IndexVec, index_vec};
use serde::Serialize;

use super::{CheckError, TransferFault};
use crate::graph::{Graph, OpId, TensorId};
use crate::plan::Direction::{self, Offload, Reload};
use crate::plan::{RankPlan, Transfer};
use crate::size::show;

/// What a plan's transfers come to. Times are shares of the graph's cost: 0.1 is 10%.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Traffic {
    /// The bytes that go to the far place.
    pub offloaded_bytes: u64,
    /// The most that it holds at once.
    pub far_peak_bytes: u64,
    /// How long the link is busy.
    pub link: f64,
    /// What operators lose to transfers that are hidden.
    pub overhead: f64,
    /// How long they wait for the link.
    pub waiting: f64,
}

impl Traffic {
    /// Whether operators lose more time waiting for the link than a twentieth of their own.
    fn is_bound_by_link(&self) -> bool {
        self.waiting > 0.05
    }
}

/// One sentence, for people.
impl Display for Traffic {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(
            out,
            "{}; {} sets the time: the link is busy for {:.1}% of the cost, and is waited for {:.1}%",
            show(self.offloaded_bytes),
            if self.is_bound_by_link() { "the link" } else { "compute" },
            100.0 * self.link,
            100.0 * self.waiting,
        )
    }
}

/// The start of a transfer, or the wait for it. They sort in the order that they happen.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Event {
    pub step: usize,
    pub direction: Direction,
    pub is_wait: bool,
    pub index: usize,
}

pub(super) fn events(transfers: &[Transfer]) -> Vec<Event> {
    let both = transfers.iter().enumerate().flat_map(|(index, transfer)| {
        let event = |step, is_wait| Event { step, direction: transfer.direction, is_wait, index };
        [event(transfer.start, false), event(transfer.wait, true)]
    });
    let mut events: Vec<_> = both.collect();
    events.sort_unstable();
    events
}

/// The transfers of a plan, with ids for their tensors.
pub fn resolve_transfers(graph: &Graph, plan: &RankPlan) -> Result<Vec<Transfer>, CheckError> {
    let named = graph.tensors().indices().filter(|_| !plan.transfers.is_empty());
    let ids: HashMap<_, _> = named.map(|id| (&graph.tensor_spec(id).name, id)).collect();
    let find = |(index, transfer): (usize, &Transfer<String>)| {
        let refuse = |fault| CheckError::Transfer { index, tensor: transfer.tensor.clone(), fault };
        if plan.placements.is_some() {
            return Err(refuse(TransferFault::WithPlacements));
        }
        let id = ids.get(&transfer.tensor).ok_or_else(|| refuse(TransferFault::Unknown))?;
        Ok(transfer.of(*id))
    };
    plan.transfers.iter().enumerate().map(find).collect()
}

#[derive(Clone, Default)]
struct State {
    exists: bool,
    is_far: bool,
    /// The transfer that is under way, and when the link will have finished it.
    transit: Option<(usize, u128)>,
    /// The transfers that have yet to be waited for. The far copy lasts until the last of them.
    unfinished: usize,
}

pub(super) fn verify(
    graph: &Graph,
    schedule: &[OpId],
    transfers: &[Transfer],
) -> Result<Option<Traffic>, CheckError> {
    if transfers.is_empty() {
        return Ok(None);
    }
    let refuse = |index: usize, fault| {
        let tensor = graph.tensor_spec(transfers[index].tensor).name.clone();
        Err(CheckError::Transfer { index, tensor, fault })
    };
    let (tensors, far) = (graph.tensors(), graph.spec().far.unwrap_or_default());
    let mut states: IndexVec<TensorId, _> = index_vec![State::default(); tensors.len()];
    tensors.iter().zip(&mut states).for_each(|(tensor, it)| it.exists = tensor.writer.is_none());
    for (index, transfer) in transfers.iter().enumerate() {
        if !tensors[transfer.tensor].may_leave {
            return refuse(index, TransferFault::StaysNear);
        }
        if !(transfer.start.max(1)..schedule.len()).contains(&transfer.wait) {
            return refuse(index, TransferFault::OutOfRange);
        }
        states[transfer.tensor].unfinished += 1;
    }

    let (mut traffic, mut far_bytes) = (Traffic::default(), 0);
    let (mut now, mut link_free, mut busy, mut overhead, mut waiting) = (0, 0, 0, 0, 0);
    let mut events = events(transfers).into_iter().peekable();
    for (step, &id) in schedule.iter().enumerate() {
        while let Some(Event { direction, is_wait, index, .. }) = events.next_if(|e| e.step == step)
        {
            let tensor = transfers[index].tensor;
            let (state, bytes) = (&mut states[tensor], tensors[tensor].bytes);
            if is_wait {
                let done = state.transit.take().map_or(0, |(_, done)| done);
                waiting += u128::saturating_sub(done, now);
                now = now.max(done);
                (state.is_far, state.unfinished) = (true, state.unfinished - 1);
                far_bytes -= if state.unfinished == 0 { bytes } else { 0 };
                continue;
            }
            match direction {
                Reload if !state.is_far => return refuse(index, TransferFault::NotFar),
                _ if !state.exists => return refuse(index, TransferFault::Absent),
                _ if state.transit.is_some() => return refuse(index, TransferFault::Twice),
                Offload if state.is_far => return refuse(index, TransferFault::Twice),
                Offload => {
                    far_bytes += bytes;
                    traffic.offloaded_bytes += bytes;
                    traffic.far_peak_bytes = traffic.far_peak_bytes.max(far_bytes);
                }
                Reload => {}
            }
            if let Some(capacity) = far.capacity.filter(|&capacity| far_bytes > capacity) {
                return refuse(index, TransferFault::PastCapacity(capacity));
            }
            (now, overhead) = (now + far.overhead(bytes), overhead + far.overhead(bytes));
            link_free = now.max(link_free) + far.link_cost(bytes);
            busy += far.link_cost(bytes);
            state.transit = Some((index, link_free));
        }

        let op = &graph.ops()[id];
        for &tensor in op.reads.iter().chain(&op.writes) {
            let is_written = tensors[tensor].writer == Some(id);
            let is_destroyed = tensors[tensor].overwritten_by == Some(id);
            match states[tensor].transit.map(|(index, _)| (index, transfers[index].direction)) {
                Some((index, _)) if is_written || is_destroyed => {
                    return refuse(index, TransferFault::Freed(step));
                }
                Some((index, Reload)) => return refuse(index, TransferFault::ReadEarly(step)),
                _ => states[tensor].exists = !is_destroyed,
            }
        }
        now += u128::from(op.cost);
    }
    let once = graph.ops().iter().map(|op| op.cost).sum::<u64>().max(1) as f64;
    let [link, overhead, waiting] = [busy, overhead, waiting].map(|time| time as f64 / once);
    Ok(Some(Traffic { link, overhead, waiting, ..traffic }))
}
