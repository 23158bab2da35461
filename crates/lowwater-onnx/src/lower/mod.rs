//! Lowers a model to a graph: one operator for each node and one tensor for each value, by name.

mod cost;
mod sharing;

use std::collections::{HashMap, HashSet};

use lowwater::check::replay;
use lowwater::graph::{Dim, Graph, GraphSpec, OpSpec, PartSpec, TensorSpec, ViewSpec};

use crate::infer::elementwise;
use crate::{Body, Model, Node, OnnxError, ValueId};

/// What the kernels that will run the plan can do.
#[derive(Clone, Copy, Debug)]
pub struct Lowering {
    /// A reshape's output is a view of its input. Its operator stays, and writes nothing.
    pub views: bool,
    /// An elementwise output may take the storage of an input that dies there.
    pub in_place: bool,
    /// The inputs of a concatenation and the outputs of a split may lie inside the whole.
    pub sub_tensors: bool,
    /// A power of two that every tensor's offset is a multiple of.
    pub alignment: u64,
}

impl Default for Lowering {
    fn default() -> Self {
        Self { views: true, in_place: true, sub_tensors: true, alignment: 16 }
    }
}

impl Model {
    /// The graph to plan. Its operators are [`Model::nodes`], in that order.
    pub fn to_graph(&self, lowering: Lowering) -> Result<Graph, OnnxError> {
        Ok(Graph::new(self.to_spec(lowering)?)?)
    }

    /// The same before it is validated, for a caller that adds workspaces or pools.
    pub fn to_spec(&self, lowering: Lowering) -> Result<GraphSpec, OnnxError> {
        let outputs: Vec<_> = self.outputs.iter().map(|&(_, id)| id).collect();
        Builder::new(self, lowering).build(&self.inputs, &self.nodes, &outputs)
    }
}

struct Builder<'m> {
    model: &'m Model,
    lowering: Lowering,
    spec: GraphSpec,
    declared: HashSet<ValueId>,
    /// Values that are held elsewhere: constants, and what a body captures.
    resident: HashSet<ValueId>,
    /// For each view, the value that owns its bytes and the node that makes the view.
    views: HashMap<ValueId, (ValueId, &'m Node)>,
}

impl<'m> Builder<'m> {
    fn new(model: &'m Model, lowering: Lowering) -> Self {
        let (declared, resident, views) = Default::default();
        Self { model, lowering, spec: GraphSpec::default(), declared, resident, views }
    }

    fn build(
        mut self,
        inputs: &[ValueId],
        nodes: &'m [Node],
        outputs: &[ValueId],
    ) -> Result<GraphSpec, OnnxError> {
        inputs.iter().for_each(|&id| self.declare(id, TensorSpec::default()));
        for node in nodes {
            self.add(node)?;
        }
        self.spec.outputs = outputs.iter().map(|&id| self.mention(id)).collect();
        Ok(self.spec)
    }

    fn name(&self, id: ValueId) -> String {
        self.model.values[id].name.clone()
    }

    fn storage(&self, id: ValueId) -> ValueId {
        self.views.get(&id).map_or(id, |&(owner, _)| owner)
    }

    fn declare(&mut self, id: ValueId, tensor: TensorSpec) {
        let owns_bytes = !tensor.resident && tensor.view.is_none();
        let shape = self.model.values[id].ty.shape.iter().map(|&size| Dim::Static(size as u64));
        self.declared.insert(id);
        self.spec.tensors.push(TensorSpec {
            name: self.name(id),
            bytes: self.model.values[id].ty.bytes() as u64,
            alignment: owns_bytes.then_some(self.lowering.alignment),
            shape: Some(shape.collect()),
            ..tensor
        });
    }

    /// The name of a value that is read. One that nothing here makes is held elsewhere.
    fn mention(&mut self, id: ValueId) -> String {
        if !self.declared.contains(&id) {
            self.resident.insert(id);
            self.declare(id, TensorSpec { resident: true, ..TensorSpec::default() });
        }
        self.name(id)
    }

    fn add(&mut self, node: &'m Node) -> Result<(), OnnxError> {
        let (flops, cost) = cost::flops_and_cost(self.model, node);
        let view_makers = node.reads().filter_map(|id| self.views.get(&id));
        let mut op = OpSpec {
            name: node.name.clone(),
            kind: node.kind(),
            // Views have no writer, and this keeps the schedule a valid order of the nodes.
            after: view_makers.map(|(_, maker)| maker.name.clone()).collect(),
            reads: node.reads().map(|id| self.mention(id)).collect(),
            cost: Some(cost),
            flops,
            repeatable: is_repeatable(node),
            broadcasts: elementwise::covers(node.standard_type()) && node.op_type != "CastLike",
            trivial: sharing::view(self.model, node).is_some(),
            ..OpSpec::default()
        };
        for body in &node.bodies {
            op.workspace = op.workspace.max(self.peak_of(body)?);
        }
        if let Some((input, output)) =
            sharing::view(self.model, node).filter(|_| self.lowering.views)
        {
            let owner = self.storage(input);
            let view = Some(ViewSpec { parent: self.name(owner), offset: 0 });
            self.declare(output, TensorSpec { view, ..TensorSpec::default() });
            self.views.insert(output, (owner, node));
            (op.cost, op.repeatable) = (Some(0), false);
        } else {
            for (output, tensor) in self.written(node) {
                self.declare(output, tensor);
                op.writes.push(self.name(output));
            }
        }
        self.spec.ops.push(op);
        Ok(())
    }

    /// The node's outputs, each with the inputs whose storage it may share.
    fn written(&self, node: &Node) -> Vec<(ValueId, TensorSpec)> {
        let mut outputs: Vec<_> =
            node.outputs.iter().flatten().map(|&id| (id, TensorSpec::default())).collect();
        let lender = |id| Some(self.storage(id)).filter(|id| !self.resident.contains(id));
        if let [(_, tensor)] = &mut outputs[..]
            && self.lowering.in_place
        {
            let mut offered = HashSet::new();
            let inputs = sharing::in_place(self.model, node).into_iter().filter_map(lender);
            tensor.reuses.extend(inputs.filter(|&id| offered.insert(id)).map(|id| self.name(id)));
        }
        let is_usable = |part: &sharing::Part| {
            self.lowering.sub_tensors && part.offset.is_multiple_of(self.lowering.alignment)
        };
        let positions: HashMap<_, _> =
            outputs.iter().enumerate().map(|(at, o)| (o.0, at)).collect();
        let mut contained = HashSet::new();
        for part in sharing::parts(self.model, node).into_iter().filter(is_usable) {
            let Some(input) = lender(part.input) else { continue };
            let spec = PartSpec { input: self.name(input), offset: part.offset };
            let tensor = &mut outputs[positions[&part.output]].1;
            if !part.is_input {
                tensor.inside = Some(spec);
            } else if contained.insert(input) {
                tensor.contains.push(spec);
            }
        }
        outputs
    }

    /// A body runs in its given order, within its node's workspace.
    fn peak_of(&self, body: &'m Body) -> Result<u64, OnnxError> {
        let builder = Self::new(self.model, self.lowering);
        let graph = Graph::new(builder.build(&body.inputs, &body.nodes, &body.outputs)?)?;
        let proof = replay(&graph, graph.plain_order());
        Ok(proof.expect("a graph's plain order is valid").peak_bytes)
    }
}

/// Whether a second run gives the same result. Of an unknown operator we cannot say.
fn is_repeatable(node: &Node) -> bool {
    !matches!(node.standard_type(), "" | "Dropout") && !node.is_random() && node.bodies.is_empty()
}
