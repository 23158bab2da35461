//! Plans a lowered model, and binds each step of the plan to its kernel and its bytes.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use lowwater::deploy::{Placed, deploy};
use lowwater::graph::{Graph, GraphSpec};
use lowwater::plan::Placement;
use lowwater_kernels::Packing;
use lowwater_onnx::{Lowering, Model, Node, OnnxError, TensorType, ValueId};

use crate::backend::Kernel;
use crate::memory::{ALIGNMENT, Place, Places};
use crate::partition::Lowered;
use crate::weights::{Constant, Identities, Needs, Weights};
use crate::{Footprint, RuntimeError};

/// A node of the lowered model. It runs once for each of its steps.
pub(crate) struct Operator {
    pub name: String,
    pub kind: String,
    pub backend: &'static str,
    pub has_sub_tensors: bool,
    pub kernel: Kernel,
}

pub(crate) struct Step {
    pub operator: usize,
    pub places: Places,
}

/// An input or output of the model.
pub(crate) struct Port<P> {
    pub name: String,
    pub ty: TensorType,
    pub place: P,
}

pub(crate) struct Program {
    pub operators: Vec<Operator>,
    /// In the plan's order, without native ones that write no byte.
    pub steps: Vec<Step>,
    pub inputs: Vec<Port<Range<usize>>>,
    pub outputs: Vec<Port<Place>>,
    pub constants: Vec<Arc<Constant>>,
    pub arena_bytes: usize,
    pub repeats: usize,
}

impl Program {
    pub fn new(
        Lowered { model, operators, pools, identities }: Lowered,
        weights: &mut Weights,
        options: &lowwater::Options,
    ) -> Result<Self, RuntimeError> {
        let lowering = Lowering { in_place: false, alignment: ALIGNMENT as u64, ..<_>::default() };
        let mut spec = model.to_spec(lowering)?;
        let owners = owners(&model, &spec);
        describe_kernels(&mut spec, &model, &operators, &owners);
        for tensor in &mut spec.tensors {
            tensor.pool = pools.get(&tensor.name).map(|&pool| pool.into());
        }
        let graph = Graph::new(spec).map_err(OnnxError::from)?;
        let placed = deploy(&graph, options)?.placed;

        let mut binder = Binder::new(&model, &identities, owners, &placed);
        let port = |name: &str, id: ValueId| (name.to_string(), model.values[id].ty.clone());
        let inputs = model.inputs.iter().map(|&id| {
            let (name, ty) = port(&model.values[id].name, id);
            Port { name, ty, place: binder.write(None, id) }
        });
        let inputs = inputs.collect();
        let mut steps = Vec::new();
        for (step, &op) in placed.schedule.iter().enumerate() {
            if !graph.ops()[op].writes.is_empty() {
                let operator = op.index();
                let places = binder.step(step, &model.nodes[operator], &operators[operator].kernel);
                steps.push(Step { operator, places });
            }
        }
        steps.retain(|step| {
            let is_native = model.nodes[step.operator].domain.is_empty();
            !is_native || step.places.outputs.iter().flatten().any(|range| !range.is_empty())
        });
        let outputs = model.outputs.iter().map(|(name, id)| {
            let (name, ty) = port(name, *id);
            Port { name, ty, place: binder.read(*id, None) }
        });
        let outputs = outputs.collect();
        let (needs, arena_bytes) = binder.finish();
        let repeats = placed.schedule.len() - operators.len();
        // The weights can then take the memory that planning used.
        drop((graph, placed, identities));
        let constants = weights.supply(needs, model)?;
        Ok(Self { operators, steps, inputs, outputs, constants, arena_bytes, repeats })
    }

    pub fn footprint(&self) -> Footprint {
        let meters = self.operators.iter().filter_map(|op| op.kernel.own_bytes.as_ref());
        let peaks = meters.map(|meter| meter());
        Footprint {
            arena_bytes: self.arena_bytes as u64,
            weight_bytes: self.constants.iter().map(|constant| constant.len() as u64).sum(),
            onnxruntime_bytes: peaks.reduce(|sum, peak| Some(sum? + peak?)).flatten(),
        }
    }
}

/// For each view, the value that owns its bytes.
type Owners = HashMap<ValueId, ValueId>;

fn owners(model: &Model, spec: &GraphSpec) -> Owners {
    let ids: HashMap<_, _> = model.values.iter_enumerated().map(|(id, v)| (&v.name, id)).collect();
    let views = spec.tensors.iter().filter_map(|t| Some((&t.name, &t.view.as_ref()?.parent)));
    views.map(|(view, parent)| (ids[view], ids[parent])).collect()
}

/// Tells the planner of each kernel's workspace, and of the inputs that it may lie over.
fn describe_kernels(spec: &mut GraphSpec, model: &Model, operators: &[Operator], owners: &Owners) {
    let (mut reuses, mut whole) = (HashMap::new(), HashSet::new());
    for ((op, node), Operator { kernel, has_sub_tensors, .. }) in
        spec.ops.iter_mut().zip(&model.nodes).zip(operators)
    {
        op.workspace = kernel.workspace_bytes.next_multiple_of(ALIGNMENT) as u64;
        whole.extend(op.writes.iter().filter(|_| !has_sub_tensors).cloned());
        let Some(output) = node.output(0).filter(|id| !owners.contains_key(id)) else { continue };
        let owner = |position| node.input(position).map(|id| *owners.get(&id).unwrap_or(&id));
        let others = (0..node.inputs.len()).filter(|position| !kernel.in_place.contains(position));
        let mut barred: HashSet<_> = others.filter_map(owner).collect();
        let size = |ty: &TensorType| (ty.elements(), ty.element.bits());
        let output = &model.values[output];
        let offered = kernel.in_place.iter().filter_map(|&position| owner(position));
        let offered = offered.filter(|&id| barred.insert(id)).map(|id| &model.values[id]);
        let fitting = offered.filter(|v| v.constant.is_none() && size(&v.ty) == size(&output.ty));
        reuses.insert(&output.name, fitting.map(|value| value.name.clone()).collect());
    }
    for tensor in &mut spec.tensors {
        tensor.reuses = reuses.remove(&tensor.name).unwrap_or_default();
        if whole.contains(&tensor.name) {
            (tensor.contains, tensor.inside) = Default::default();
        }
    }
}

/// Follows the schedule, and knows where the latest copy of each value is.
struct Binder<'a> {
    model: &'a Model,
    identities: &'a Identities,
    owners: Owners,
    /// By step and tensor, with the pools laid end to end.
    planned: HashMap<(Option<usize>, Option<&'a str>), Range<usize>>,
    latest: HashMap<ValueId, Range<usize>>,
    needs: Needs,
    arena_bytes: usize,
}

impl<'a> Binder<'a> {
    fn new(
        model: &'a Model,
        identities: &'a Identities,
        owners: Owners,
        placed: &'a Placed,
    ) -> Self {
        let mut placements: Vec<_> = placed.plan.placements.iter().flatten().collect();
        placements.sort_by_key(|placement| &placement.pool);
        let (mut planned, mut arena_bytes) = (HashMap::new(), 0usize);
        for pool in placements.chunk_by(|a, b| a.pool == b.pool) {
            let base = arena_bytes.next_multiple_of(ALIGNMENT);
            for Placement { tensor, step, offset, bytes, .. } in pool {
                let range = base + *offset as usize..base + (offset + bytes) as usize;
                arena_bytes = arena_bytes.max(range.end);
                planned.insert((*step, tensor.as_deref()), range);
            }
        }
        let (latest, needs) = Default::default();
        Self { model, identities, owners, planned, latest, needs, arena_bytes }
    }

    fn finish(self) -> (Needs, usize) {
        (self.needs, self.arena_bytes)
    }

    fn step(&mut self, step: usize, node: &Node, kernel: &Kernel) -> Places {
        let inputs = node.inputs.iter().enumerate();
        Places {
            inputs: inputs.map(|(at, id)| id.map(|id| self.read(id, kernel.packing(at)))).collect(),
            outputs: node
                .outputs
                .iter()
                .map(|id| id.map(|id| self.write(Some(step), id)))
                .collect(),
            workspace: self.planned.get(&(Some(step), None)).cloned().unwrap_or_default(),
        }
    }

    fn read(&mut self, id: ValueId, packing: Option<Packing>) -> Place {
        let id = *self.owners.get(&id).unwrap_or(&id);
        match self.model.values[id].constant.as_ref().zip(self.identities.of(id)) {
            Some((data, identity)) => {
                Place::Weights(self.needs.number(id, data, (identity.clone(), packing)))
            }
            None => Place::Arena(self.latest[&id].clone()),
        }
    }

    fn write(&mut self, step: Option<usize>, id: ValueId) -> Range<usize> {
        let value = &self.model.values[id];
        // An input that nothing reads may have no place.
        let range = self.planned.get(&(step, Some(&value.name))).cloned().unwrap_or_default();
        self.latest.insert(id, range.clone());
        range
    }
}

#[cfg(test)]
mod tests {
    use lowwater_onnx::{Attribute, AttributeValue, ElementType, Value};

    use super::*;
    use crate::backend::{Backend, Orders};
    use crate::editor::Editor;
    use crate::native::Native;

    /// The native back end, but for its sub-tensors.
    struct Apart;

    impl Backend for Apart {
        fn name(&self) -> &'static str {
            "apart"
        }

        fn accepts(&self, model: &Model, node: &Node) -> Result<(), String> {
            Native.accepts(model, node)
        }

        fn has_sub_tensors(&self) -> bool {
            false
        }

        fn lower(
            &self,
            editor: &mut Editor,
            nodes: Vec<Node>,
            results: &[ValueId],
        ) -> Result<Vec<Node>, String> {
            Native.lower(editor, nodes, results)
        }

        fn kernel(&self, model: &Model, node: &Node, shared: &Orders) -> Result<Kernel, String> {
            Native.kernel(model, node, shared)
        }
    }

    #[test]
    fn parts_lie_in_the_whole_only_if_the_back_end_allows() {
        let mut model = Model::default();
        let [a, b, y] = [("a", 16), ("b", 16), ("y", 32)].map(|(name, size)| {
            let ty = TensorType { element: ElementType::Float32, shape: vec![size] };
            model.values.push(Value { name: name.into(), ty, constant: None })
        });
        let attributes = vec![Attribute { name: "axis".into(), value: AttributeValue::Int(0) }];
        let mut editor = Editor::new(model);
        let nodes = vec![Node { attributes, ..editor.node("Concat", &[a, b], y) }];
        let model =
            Model { nodes, inputs: vec![a, b], outputs: vec![("y".into(), y)], ..editor.model };
        let arena_bytes = |backend: &dyn Backend| {
            let lowered = crate::partition::lower(model.clone(), backend, backend).unwrap();
            Program::new(lowered, &mut Weights::default(), &<_>::default()).unwrap().arena_bytes
        };
        assert_eq!([arena_bytes(&Native), arena_bytes(&Apart)], [128, 256]);
    }
}
