//! Plans a lowered model: the order of its steps, and where each tensor lies in the arena.

use std::collections::{HashMap, HashSet};

use index_vec::IndexVec;
use lowwater::deploy::{Placed, deploy, place};
use lowwater::graph::{Graph, GraphSpec, OpId};
use lowwater::{Goal, Options};
use lowwater_onnx::{Lowering, OnnxError, TensorType, ValueId};

use crate::RuntimeError;
use crate::lowered::{Lowered, Operator};
use crate::memory::ALIGNMENT;

/// Where a model's inputs and outputs lie.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ports {
    InArena,
    /// In the caller's own memory. Inputs are only read.
    Lent,
}

/// The bytes that a plan sets aside. It serves all sizes that stay within them.
#[derive(Clone)]
pub(crate) struct Rooms {
    pub values: IndexVec<ValueId, usize>,
    pub workspaces: Vec<usize>,
    /// The operators whose parts may lie in their whole, which they do at one size only.
    pub has_parts: Vec<bool>,
}

impl Rooms {
    pub fn exact(Lowered { model, operators, .. }: &Lowered) -> Self {
        Self {
            values: model.values.iter().map(|value| value.ty.bytes()).collect(),
            workspaces: operators.iter().map(|it| it.kernel.workspace_bytes).collect(),
            has_parts: operators.iter().map(|it| it.has_sub_tensors).collect(),
        }
    }
}

pub(crate) struct Layout {
    pub schedule: Vec<OpId>,
    /// By step and value. An input has no step, and a workspace no value.
    pub offsets: HashMap<(Option<usize>, Option<ValueId>), usize>,
    pub arena_bytes: usize,
    pub rooms: Rooms,
}

impl Layout {
    /// The best plan that the search finds.
    pub fn search(
        lowered: &mut Lowered,
        ports: Ports,
        options: &Options,
    ) -> Result<Self, RuntimeError> {
        let mut rooms = Rooms::exact(lowered);
        let graph = graph(lowered, ports, &mut rooms)?;
        Ok(Self::new(lowered, deploy(&graph, options)?.placed, rooms))
    }

    /// The same order with other rooms, placed without a search, if that meets the goal.
    pub fn stretch(
        &self,
        lowered: &mut Lowered,
        ports: Ports,
        mut rooms: Rooms,
        options: &Options,
    ) -> Result<Option<Self>, RuntimeError> {
        let most_bytes = match options.goal {
            Goal::WithinForward => u64::MAX,
            Goal::Budget(bytes) => bytes,
            Goal::Percent(_) | Goal::LeastPeak => return Ok(None),
        };
        let graph = graph(lowered, ports, &mut rooms)?;
        let placed = place(&graph, &self.schedule, &options.limits.scaled(0.0).into())?;
        Ok((placed.arena_bytes <= most_bytes).then(|| Self::new(lowered, placed, rooms)))
    }

    fn new(lowered: &Lowered, placed: Placed, rooms: Rooms) -> Self {
        let ids = ids_by_name(lowered);
        let (mut offsets, mut arena_bytes) = (HashMap::new(), 0);
        for placement in placed.plan.placements.iter().flatten() {
            let id = placement.tensor.as_deref().map(|name| ids[name]);
            offsets.insert((placement.step, id), placement.offset as usize);
            arena_bytes = arena_bytes.max((placement.offset + placement.bytes) as usize);
        }
        Self { schedule: placed.schedule, offsets, arena_bytes, rooms }
    }
}

fn ids_by_name(lowered: &Lowered) -> HashMap<&str, ValueId> {
    lowered.model.values.iter_enumerated().map(|(id, value)| (value.name.as_str(), id)).collect()
}

/// The graph to plan. Also notes the views, and which operators really have parts.
fn graph(lowered: &mut Lowered, ports: Ports, rooms: &mut Rooms) -> Result<Graph, OnnxError> {
    let lowering = Lowering { in_place: false, alignment: ALIGNMENT as u64, ..<_>::default() };
    let mut spec = lowered.model.to_spec(lowering)?;
    let ids = ids_by_name(lowered);
    let views = spec.tensors.iter().filter_map(|t| Some((&t.name, &t.view.as_ref()?.parent)));
    lowered.owners = views.map(|(view, parent)| (ids[&view[..]], ids[&parent[..]])).collect();

    let (model, ids) = (&lowered.model, ids_by_name(lowered));
    let results = model.outputs.iter().map(|&(_, id)| lowered.owner(id));
    let ends = model.inputs.iter().copied().chain(results);
    let lent: HashSet<_> = ends.filter(|_| ports == Ports::Lent).collect();
    lent.iter().for_each(|&id| rooms.values[id] = usize::MAX);
    let mut reuses = describe_kernels(&mut spec, lowered, rooms, &lent);
    let writers: HashMap<_, _> = (model.nodes.iter().enumerate())
        .flat_map(|(index, node)| node.outputs.iter().flatten().map(move |&id| (id, index)))
        .collect();
    let may_have_parts = std::mem::replace(&mut rooms.has_parts, vec![false; model.nodes.len()]);
    for tensor in &mut spec.tensors {
        let id = ids[&tensor.name[..]];
        if lent.contains(&lowered.owner(id)) {
            (tensor.bytes, tensor.shape) = (0, None);
        } else if tensor.view.is_none() && !tensor.resident {
            tensor.bytes = rooms.values[id] as u64;
        }
        tensor.reuses = reuses.remove(&id).unwrap_or_default();
        let Some(&writer) = writers.get(&id) else { continue };
        let is_exact = |id: ValueId| rooms.values[id] == model.values[id].ty.bytes();
        let may_share =
            |input: &str| may_have_parts[writer] && is_exact(id) && is_exact(ids[input]);
        tensor.contains.retain(|part| may_share(&part.input));
        tensor.inside.take_if(|part| !may_share(&part.input));
        rooms.has_parts[writer] |= !tensor.contains.is_empty() || tensor.inside.is_some();
    }
    Ok(Graph::new(spec)?)
}

/// Tells the planner of each kernel's workspace. Returns the inputs that each output may lie over.
fn describe_kernels(
    spec: &mut GraphSpec,
    lowered: &Lowered,
    rooms: &Rooms,
    lent: &HashSet<ValueId>,
) -> HashMap<ValueId, Vec<String>> {
    let (values, mut reuses) = (&lowered.model.values, HashMap::new());
    for (index, (op, node)) in spec.ops.iter_mut().zip(&lowered.model.nodes).enumerate() {
        let Operator { kernel, .. } = &lowered.operators[index];
        op.workspace = rooms.workspaces[index].next_multiple_of(ALIGNMENT) as u64;
        let is_placed = |id: &ValueId| lowered.owner(*id) == *id && !lent.contains(id);
        let Some(output) = node.output(0).filter(is_placed) else { continue };
        let owner = |position| node.input(position).map(|id| lowered.owner(id));
        let others = (0..node.inputs.len()).filter(|position| !kernel.in_place.contains(position));
        let mut barred: HashSet<_> = others.filter_map(owner).collect();
        let size = |id: ValueId| {
            let ty: &TensorType = &values[id].ty;
            (ty.elements(), ty.element.bits(), rooms.values[id])
        };
        let offered = kernel.in_place.iter().filter_map(|&position| owner(position));
        let offered = offered.filter(|&id| barred.insert(id) && values[id].constant.is_none());
        let fitting = offered.filter(|&id| size(id) == size(output));
        reuses.insert(output, fitting.map(|id| values[id].name.clone()).collect());
    }
    reuses
}
