//! Binds each step of a plan to its kernel and its bytes, and keeps them in step with new sizes.

use std::collections::HashMap;
use std::sync::Arc;

use index_vec::IndexVec;
use lowwater::deploy::DeployError;
use lowwater::{Goal, Options};
use lowwater_onnx::{Model, ValueId};

use crate::backend::Backends;
use crate::layout::{Layout, Ports, Rooms};
use crate::lowered::{Lowered, Origins};
use crate::memory::{Place, Places, Span};
use crate::native::tiling;
use crate::weights::{Constant, Weights};
use crate::{RuntimeError, partition};

/// What making a program draws on.
pub(crate) struct Means<'a> {
    pub backends: Backends<'a>,
    pub weights: &'a mut Weights,
    pub options: Options<'a>,
}

pub(crate) struct Step {
    pub operator: usize,
    pub places: Places,
}

pub(crate) struct Program {
    pub lowered: Lowered,
    pub layout: Layout,
    ports: Ports,
    /// In the plan's order, without native ones that write no byte.
    pub steps: Vec<Step>,
    /// Lent ones are the blocks from 1 on.
    pub inputs: Vec<Span>,
    pub outputs: Vec<Place>,
    /// The values of the blocks after the inputs, which it writes.
    pub results: Vec<ValueId>,
    /// The values and the operators that have changed since it was made.
    varied: (IndexVec<ValueId, bool>, Vec<bool>),
}

impl Program {
    pub fn new(model: Model, ports: Ports, means: &mut Means) -> Result<Self, RuntimeError> {
        let mut lowered = partition::lower(model, means.backends, means.weights)?;
        let (lowered, layout) =
            match (Layout::search(&mut lowered, ports, &means.options), means.options.goal) {
                (
                    Err(RuntimeError::Plan(DeployError::OverBudget(over))),
                    Goal::Budget(_) | Goal::Percent(_),
                ) => {
                    let tiled = tiling::plan(
                        &lowered,
                        ports,
                        [over.budget_bytes, over.least.arena_bytes],
                        means,
                    )?;
                    tiled.ok_or(DeployError::OverBudget(over))?
                }
                (layout, _) => (lowered, layout?),
            };
        Self::bound(lowered, layout, ports, means.weights)
    }

    pub fn bound(
        lowered: Lowered,
        layout: Layout,
        ports: Ports,
        weights: &mut Weights,
    ) -> Result<Self, RuntimeError> {
        let values = lowered.model.values.iter().map(|_| false).collect();
        let varied = (values, vec![false; lowered.operators.len()]);
        let (steps, inputs, outputs, results) = Default::default();
        let mut program = Self { lowered, layout, ports, steps, inputs, outputs, results, varied };
        program.bind(weights)?;
        Ok(program)
    }

    /// Follows the schedule, and gives each step the latest copy of what it reads.
    fn bind(&mut self, weights: &mut Weights) -> Result<(), RuntimeError> {
        let Self { lowered, layout, .. } = self;
        let model = &lowered.model;
        let mut blocks: HashMap<ValueId, usize> = HashMap::new();
        self.results.clear();
        if self.ports == Ports::Lent {
            blocks.extend(model.inputs.iter().copied().zip(1..));
            for id in model.outputs.iter().map(|&(_, id)| lowered.owner(id)) {
                if model.values[id].constant.is_none() && !blocks.contains_key(&id) {
                    blocks.insert(id, blocks.len() + 1);
                    self.results.push(id);
                }
            }
        }
        let span = |step, id: ValueId| {
            let bytes = model.values[id].ty.bytes();
            match (blocks.get(&id), layout.offsets.get(&(step, Some(id)))) {
                (Some(&block), _) => Span { block, range: 0..bytes },
                (None, Some(&start)) => Span { block: 0, range: start..start + bytes },
                // An input that nothing reads may have no place.
                (None, None) => Span::default(),
            }
        };
        let mut read = |latest: &HashMap<_, Span>, id, packing| {
            let id = lowered.owner(id);
            match latest.get(&id) {
                Some(span) => Ok(Place::Variable(span.clone())),
                None => weights.supply(model, id, packing).map(Place::Constant),
            }
        };
        self.inputs = model.inputs.iter().map(|&id| span(None, id)).collect();
        let mut latest: HashMap<_, _> =
            model.inputs.iter().copied().zip(self.inputs.clone()).collect();
        // The old steps stay until the end, and so do their weights.
        let mut steps = Vec::new();
        for (step, operator) in layout.schedule.iter().map(|op| op.index()).enumerate() {
            let (node, kernel) = (&model.nodes[operator], &lowered.operators[operator].kernel);
            if node.outputs.iter().flatten().all(|&id| lowered.owner(id) != id) {
                continue;
            }
            let inputs = node
                .inputs
                .iter()
                .enumerate()
                .map(|(at, id)| (at, id.filter(|_| kernel.unread != Some(at))));
            let inputs = inputs.map(|(at, id)| id.map(|id| read(&latest, id, kernel.packing(at))));
            let inputs = inputs.map(Option::transpose).collect::<Result<_, _>>()?;
            let mut write = |id| latest.entry(id).insert_entry(span(Some(step), id)).get().clone();
            let outputs: Vec<_> = node.outputs.iter().map(|id| id.map(&mut write)).collect();
            let start = layout.offsets.get(&(Some(step), None)).copied().unwrap_or(0);
            let workspace = Span { block: 0, range: start..start + kernel.workspace_bytes };
            if outputs.iter().flatten().any(|span| !span.range.is_empty()) {
                steps.push(Step { operator, places: Places { inputs, outputs, workspace } });
            }
        }
        let outputs = model.outputs.iter().map(|&(_, id)| read(&latest, id, None));
        (self.outputs, self.steps) = (outputs.collect::<Result<_, _>>()?, steps);
        Ok(())
    }

    /// Takes on the sizes of a model that its lowering suits. After an error it must not be used.
    pub fn resize(
        &mut self,
        whole: &Model,
        origins: &Origins,
        means: &mut Means,
    ) -> Result<(), RuntimeError> {
        let (changed, renewed) = self.lowered.resize(whole, origins, means.backends)?;
        let (Lowered { model, operators, .. }, rooms) = (&self.lowered, &self.layout.rooms);
        let mut fits = !self.is_over(means.options.goal);
        for (id, _) in changed.iter_enumerated().filter(|&(_, &is_changed)| is_changed) {
            let value = &model.values[id];
            self.varied.0[id] = true;
            fits &= value.ty.bytes() <= rooms.values[id]
                || value.constant.is_some()
                || self.lowered.owner(id) != id;
        }
        for index in (0..renewed.len()).filter(|&index| renewed[index]) {
            self.varied.1[index] = true;
            fits &= operators[index].kernel.workspace_bytes <= rooms.workspaces[index]
                && !rooms.has_parts[index];
        }
        if fits {
            return self.trim(&renewed, means.weights);
        }
        let (options, mut found) = (&means.options, None);
        for rooms in [self.generous_rooms(options.goal), Rooms::exact(&self.lowered)] {
            if found.is_none() {
                found = self.layout.stretch(&mut self.lowered, self.ports, rooms, options)?;
            }
        }
        self.layout = match found {
            Some(layout) => layout,
            None => Layout::search(&mut self.lowered, self.ports, options)?,
        };
        self.bind(means.weights)
    }

    pub fn is_over(&self, goal: Goal) -> bool {
        matches!(goal, Goal::Budget(bytes) if self.layout.arena_bytes as u64 > bytes)
    }

    /// What has varied gets half as much again, so a growing length is seldom placed anew. Without
    /// a budget, what is small gets far more.
    fn generous_rooms(&self, goal: Goal) -> Rooms {
        let mut rooms = Rooms::exact(&self.lowered);
        let small_bytes = if goal == Goal::default() { 1 << 20 } else { 0 };
        let grow = |(room, &has_varied): (&mut usize, &bool)| {
            *room += if has_varied { (*room / 2).max(small_bytes.min(*room * 7)) } else { 0 };
        };
        rooms.values.iter_mut().zip(&self.varied.0).for_each(grow);
        rooms.workspaces.iter_mut().zip(&self.varied.1).for_each(grow);
        rooms.has_parts.iter_mut().zip(&self.varied.1).for_each(|(has, varied)| *has &= !varied);
        rooms
    }

    /// Gives the tensors of the `renewed` operators their new lengths, where they lie.
    fn trim(&mut self, renewed: &[bool], weights: &mut Weights) -> Result<(), RuntimeError> {
        let (lowered, model) = (&self.lowered, &self.lowered.model);
        let cut = |span: &mut Span, bytes| span.range.end = span.range.start + bytes;
        let mut fit = |place: &mut Place, id: ValueId, packing| {
            match place {
                Place::Variable(span) => cut(span, model.values[id].ty.bytes()),
                Place::Constant(held) => {
                    let id = lowered.owner(id);
                    if model.varying.contains(&id) || held.packing != packing {
                        *held = weights.supply(model, id, packing)?;
                    }
                }
            }
            Ok::<_, RuntimeError>(())
        };
        for Step { operator, places } in self.steps.iter_mut().filter(|it| renewed[it.operator]) {
            let (node, kernel) = (&model.nodes[*operator], &lowered.operators[*operator].kernel);
            for (at, (place, id)) in places.inputs.iter_mut().zip(&node.inputs).enumerate() {
                if let Some((place, id)) = place.as_mut().zip(*id) {
                    fit(place, id, kernel.packing(at))?;
                }
            }
            for (span, &id) in
                places.outputs.iter_mut().flatten().zip(node.outputs.iter().flatten())
            {
                cut(span, model.values[id].ty.bytes());
            }
            cut(&mut places.workspace, kernel.workspace_bytes);
        }
        let mut outputs = self.outputs.iter_mut().zip(&model.outputs);
        outputs.try_for_each(|(place, &(_, id))| fit(place, id, None))
    }

    pub fn constants(&self) -> impl Iterator<Item = &Arc<Constant>> {
        let read = self.steps.iter().flat_map(|step| step.places.inputs.iter().flatten());
        let operands = read.chain(&self.outputs).filter_map(|place| match place {
            Place::Constant(constant) => Some(constant),
            Place::Variable(_) => None,
        });
        operands.chain(self.lowered.operators.iter().flat_map(|it| &it.kernel.constants))
    }

    pub fn has_guests(&self) -> bool {
        self.lowered.operators.iter().any(|operator| operator.is_guest)
    }

    /// How many steps are recomputations.
    pub fn repeats(&self) -> usize {
        self.layout.schedule.len() - self.lowered.operators.len()
    }
}

#[cfg(test)]
mod tests {
    use lowwater_onnx::{Attribute, AttributeValue, ElementType, Node, TensorType, Value};

    use super::*;
    use crate::backend::{Backend, Kernel, Orders};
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
            let (backends, weights) =
                (Backends { host: backend, guest: backend }, &mut <_>::default());
            let mut means = Means { backends, weights, options: <_>::default() };
            Program::new(model.clone(), Ports::InArena, &mut means).unwrap().layout.arena_bytes
        };
        assert_eq!([arena_bytes(&Native), arena_bytes(&Apart)], [128, 256]);
    }
}
