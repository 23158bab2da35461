//! When each copy of a tensor, and each workspace, needs its bytes under a schedule.

use std::cmp::Reverse;

use index_vec::{IndexVec, index_vec};

use crate::graph::{Graph, OpId, Share, TensorId};
use crate::plan::{Direction, Transfer};

/// One copy of a tensor, or one step's workspace. Views and resident tensors have none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// A workspace has none.
    pub tensor: Option<TensorId>,
    /// Never 0.
    pub bytes: u64,
    /// The step that writes it. A graph input has none, and is there before the first.
    pub first: Option<usize>,
    /// The last step that needs it. A graph output's is the schedule's length. An input that
    /// nothing reads has none.
    pub last: Option<usize>,
    /// Whether a reload makes it, just before its first step.
    pub is_reloaded: bool,
    /// The lifetimes that end as this one starts and that it may lie over, by index.
    pub shares: Vec<(usize, Share)>,
}

/// The lifetimes under a valid `schedule` and its `transfers`, in the order that they start.
pub fn lifetimes(graph: &Graph, schedule: &[OpId], transfers: &[Transfer]) -> Vec<Lifetime> {
    let tensors = graph.tensors();
    let mut lifetimes = Vec::new();
    let mut latest: IndexVec<TensorId, Option<usize>> = index_vec![None; tensors.len()];
    for (id, tensor) in tensors.iter_enumerated().filter(|(_, tensor)| tensor.writer.is_none()) {
        latest[id] = start(&mut lifetimes, Some(id), tensor.bytes, None);
    }
    // An offload matters here at its wait, and a reload at its start.
    let moment =
        |it: &Transfer| if it.direction == Direction::Offload { it.wait } else { it.start };
    let mut transfers = transfers.to_vec();
    transfers.sort_by_key(|it| Reverse((moment(it), it.direction)));
    for (step, &op) in schedule.iter().enumerate() {
        while let Some(Transfer { tensor, direction, wait, .. }) =
            transfers.pop_if(|it| moment(it) == step)
        {
            if direction == Direction::Reload {
                let bytes = tensors[tensor].bytes;
                latest[tensor] = start(&mut lifetimes, Some(tensor), bytes, Some(step));
            }
            if let Some(copy) = latest[tensor] {
                lifetimes[copy].last = Some(wait - 1);
                lifetimes[copy].is_reloaded |= direction == Direction::Reload;
            }
        }
        let op = &graph.ops()[op];
        for copy in op.reads.iter().filter_map(|&read| latest[read]) {
            lifetimes[copy].last = Some(step);
        }
        for &write in &op.writes {
            latest[write] = start(&mut lifetimes, Some(write), tensors[write].bytes, Some(step));
            if let Some(copy) = latest[write] {
                let offers = tensors[write].shares.iter();
                lifetimes[copy].shares =
                    offers.filter_map(|&s| Some((latest[s.input]?, s))).collect();
            }
        }
        start(&mut lifetimes, None, op.workspace, Some(step));
    }
    for copy in tensors.indices().filter(|&id| tensors[id].is_output).filter_map(|id| latest[id]) {
        lifetimes[copy].last = Some(schedule.len());
    }
    let lasts: Vec<_> = lifetimes.iter().map(|lifetime| lifetime.last).collect();
    for Lifetime { first, shares, .. } in &mut lifetimes {
        shares.retain(|&(input, _)| lasts[input] == *first);
    }
    lifetimes
}

fn start(
    lifetimes: &mut Vec<Lifetime>,
    tensor: Option<TensorId>,
    bytes: u64,
    step: Option<usize>,
) -> Option<usize> {
    (bytes > 0).then(|| {
        let (first, last, shares) = (step, step, Vec::new());
        lifetimes.push(Lifetime { tensor, bytes, first, last, is_reloaded: false, shares });
        lifetimes.len() - 1
    })
}
