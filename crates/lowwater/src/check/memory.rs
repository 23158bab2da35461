//! Replays a valid schedule on its placements: no write may land on bytes that are still needed.

use std::collections::{BTreeMap, HashMap};

use index_vec::{IndexVec, index_vec};

use super::{CheckError, PlacementFault};
use crate::graph::{Graph, OpId, Share, TensorId};
use crate::plan::Placement;

/// Returns the bytes used of each pool.
pub(super) fn verify(
    graph: &Graph,
    schedule: &[OpId],
    placements: &[Placement],
) -> Result<BTreeMap<String, u64>, CheckError> {
    let mut memory = Memory { graph, unused: HashMap::new(), live: Disjoint::default() };
    for placement in placements {
        if memory.unused.insert((placement.tensor.as_deref(), placement.step), placement).is_some()
        {
            return Err(refuse(placement, PlacementFault::Surplus));
        }
    }
    let tensors = graph.tensors();
    let mut latest: IndexVec<TensorId, Option<&Placement>> = index_vec![None; tensors.len()];
    // The caller writes every input, even one that nothing reads.
    for id in tensors.indices().filter(|&id| tensors[id].writer.is_none()) {
        latest[id] = memory.allocate_tensor(id, None)?;
    }
    let (last_uses, is_needed_at_start) = last_uses(graph, schedule);
    for id in tensors.indices().filter(|&id| !is_needed_at_start[id]) {
        memory.release(latest[id]);
    }
    for (step, (&op, last)) in schedule.iter().zip(last_uses).enumerate() {
        let op = &graph.ops()[op];
        let workspace = memory.allocate(None, Some(step), op.workspace, graph.workspace_pool())?;
        // Dying inputs are set apart, since an output may have leave to lie over them.
        let mut dying = Disjoint::default();
        for (id, input) in last.reads.iter().filter_map(|&id| Some((id, latest[id]?))) {
            memory.release(Some(input));
            dying.insert(Some(id), input);
        }
        for &write in &op.writes {
            latest[write] = memory.allocate_tensor(write, Some(step))?;
            if let Some(output) = latest[write] {
                verify_sharing(graph, (write, output), &dying)?;
            }
        }
        memory.release(workspace);
        last.writes.iter().for_each(|&write| memory.release(latest[write]));
    }
    let is_unused = |p: &&Placement| memory.unused.contains_key(&(p.tensor.as_deref(), p.step));
    if let Some(surplus) = placements.iter().find(is_unused) {
        return Err(refuse(surplus, PlacementFault::Surplus));
    }
    let mut pool_bytes = BTreeMap::new();
    for placement in placements {
        let used = pool_bytes.entry(placement.pool.clone()).or_insert(0);
        *used = end(placement).max(*used);
    }
    Ok(pool_bytes)
}

/// The copies that a step is the last to touch.
#[derive(Clone, Default)]
struct LastUses {
    reads: Vec<TensorId>,
    writes: Vec<TensorId>,
}

/// Those of each step, and which tensors are awaited before the first.
fn last_uses(graph: &Graph, schedule: &[OpId]) -> (Vec<LastUses>, IndexVec<TensorId, bool>) {
    let mut needed_later: IndexVec<TensorId, _> =
        graph.tensors().iter().map(|t| t.is_output).collect();
    let mut last_uses = vec![LastUses::default(); schedule.len()];
    for (&op, last) in schedule.iter().zip(&mut last_uses).rev() {
        let op = &graph.ops()[op];
        last.writes
            .extend(op.writes.iter().filter(|&&t| !std::mem::replace(&mut needed_later[t], false)));
        last.reads
            .extend(op.reads.iter().filter(|&&t| !std::mem::replace(&mut needed_later[t], true)));
    }
    (last_uses, needed_later)
}

/// An output is apart from each input that dies as it is written, or they lie as the graph allows.
fn verify_sharing(
    graph: &Graph,
    (write, output): (TensorId, &Placement),
    dying: &Disjoint,
) -> Result<(), CheckError> {
    if let Some(old) = &graph.tensor_spec(write).overwrites {
        let is_old = |read: TensorId| graph.tensor_spec(read).name == *old;
        let is_beneath =
            |(read, input): Held| read.is_some_and(is_old) && input.offset == output.offset;
        if !dying.meeting(output).any(is_beneath) {
            return Err(refuse(output, PlacementFault::Moved(old.clone())));
        }
    }
    let mut shares: HashMap<_, Vec<&Share>> = HashMap::new();
    for share in &graph.tensors()[write].shares {
        shares.entry(Some(share.input)).or_default().push(share);
    }
    for (read, input) in dying.meeting(output) {
        let shift = i128::from(output.offset) - i128::from(input.offset);
        let allows = |s: &&Share| shift == s.shift.into() || s.or_lower && shift < s.shift.into();
        if !shares.get(&read).is_some_and(|offers| offers.iter().any(allows)) {
            return Err(refuse(output, PlacementFault::Collides(describe(input))));
        }
    }
    Ok(())
}

/// A placement and, where that matters, its tensor.
type Held<'a> = (Option<TensorId>, &'a Placement);

/// Placements of which no two intersect, by pool and then by offset.
#[derive(Default)]
struct Disjoint<'a>(BTreeMap<&'a str, BTreeMap<u64, Held<'a>>>);

impl<'a> Disjoint<'a> {
    fn insert(&mut self, tensor: Option<TensorId>, placement: &'a Placement) {
        self.0.entry(&placement.pool).or_default().insert(placement.offset, (tensor, placement));
    }

    fn remove(&mut self, placement: &Placement) {
        if let Some(pool) = self.0.get_mut(placement.pool.as_str()) {
            pool.remove(&placement.offset);
        }
    }

    /// Those that have a byte in common with `placement`, the highest first.
    fn meeting(&self, placement: &Placement) -> impl Iterator<Item = Held<'a>> {
        let pool = self.0.get(placement.pool.as_str()).into_iter();
        let below_end = pool.flat_map(|pool| pool.range(..end(placement)).rev());
        below_end.map(|(_, &held)| held).take_while(|(_, other)| end(other) > placement.offset)
    }
}

struct Memory<'a> {
    graph: &'a Graph,
    /// By tensor and step.
    unused: HashMap<(Option<&'a str>, Option<usize>), &'a Placement>,
    live: Disjoint<'a>,
}

impl<'a> Memory<'a> {
    fn allocate_tensor(
        &mut self,
        id: TensorId,
        step: Option<usize>,
    ) -> Result<Option<&'a Placement>, CheckError> {
        let (declared, tensor) = (self.graph.tensor_spec(id), &self.graph.tensors()[id]);
        let placement = self.allocate(Some(&declared.name), step, tensor.bytes, tensor.pool)?;
        match placement.zip(declared.alignment) {
            Some((placement, alignment)) if placement.offset % alignment != 0 => {
                Err(refuse(placement, PlacementFault::Misaligned(alignment)))
            }
            _ => Ok(placement),
        }
    }

    fn allocate(
        &mut self,
        tensor: Option<&'a str>,
        step: Option<usize>,
        bytes: u64,
        pool: Option<usize>,
    ) -> Result<Option<&'a Placement>, CheckError> {
        if bytes == 0 {
            return Ok(None);
        }
        let Some(placement) = self.unused.remove(&(tensor, step)) else {
            let wanted =
                Placement { tensor: tensor.map(String::from), step, ..Placement::default() };
            return Err(refuse(&wanted, PlacementFault::Missing));
        };
        let fail = |fault| Err(refuse(placement, fault));
        if placement.bytes != bytes {
            return fail(PlacementFault::Size(bytes));
        }
        let pools = self.graph.pools();
        let allowed = pool.map_or(pools, |index| &pools[index..=index]);
        let Some(home) = allowed.iter().find(|pool| pool.name == placement.pool) else {
            return fail(PlacementFault::WrongPool(placement.pool.clone()));
        };
        let capacity = home.capacity.unwrap_or(u64::MAX);
        if placement.offset.checked_add(bytes).is_none_or(|end| end > capacity) {
            return fail(PlacementFault::PastCapacity(capacity));
        }
        if let Some((_, other)) = self.live.meeting(placement).next() {
            return fail(PlacementFault::Collides(describe(other)));
        }
        self.live.insert(None, placement);
        Ok(Some(placement))
    }

    fn release(&mut self, placement: Option<&'a Placement>) {
        if let Some(placement) = placement {
            self.live.remove(placement);
        }
    }
}

fn end(placement: &Placement) -> u64 {
    placement.offset + placement.bytes
}

fn describe(placement: &Placement) -> String {
    match (&placement.tensor, placement.step) {
        (Some(tensor), Some(step)) => format!("tensor {tensor:?} of step {step}"),
        (Some(tensor), None) => format!("input {tensor:?}"),
        (None, Some(step)) => format!("the workspace of step {step}"),
        (None, None) => "a workspace of no step".into(),
    }
}

fn refuse(placement: &Placement, fault: PlacementFault) -> CheckError {
    CheckError::Placement { what: describe(placement), fault }
}
