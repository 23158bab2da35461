//! Has a runner compute what a shape depends on, and keeps the trace of that.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Binding, Label, Resolver, Scope, order};
use crate::fold::MAX_FOLDED_ELEMENTS;
use crate::infer::{self, Call, Gap};
use crate::proto::{GraphProto, NodeProto};
use crate::trace::{self, Decision, Entry};
use crate::{Model, Node, OnnxError, Runner, Stage, TensorType, Trace, ValueId};

pub(super) struct Staging<'p> {
    runner: &'p mut dyn Runner,
    stages: Vec<Stage>,
    open: Vec<Entry>,
    /// What the open stage computes or folds.
    made: BTreeSet<ValueId>,
    /// Earlier stages' results that are not released.
    held: BTreeSet<ValueId>,
    /// How many reads of each value are still to come.
    reads_left: HashMap<ValueId, usize>,
    /// The constant that stands for each value that has been read.
    stand_ins: HashMap<ValueId, ValueId>,
    /// Values whose size may depend on data.
    unforeseen: HashSet<ValueId>,
    /// Values that depend on a random draw.
    drawn: HashSet<ValueId>,
    /// The model's outputs so far.
    outputs: Vec<ValueId>,
    decisions: Vec<Decision>,
    is_by_chance: bool,
}

impl<'p> Staging<'p> {
    pub fn new(runner: &'p mut dyn Runner) -> Self {
        let (stages, open, made, held, reads_left, stand_ins) = Default::default();
        let (unforeseen, drawn, outputs, decisions) = Default::default();
        Self {
            runner,
            stages,
            open,
            made,
            held,
            reads_left,
            stand_ins,
            unforeseen,
            drawn,
            outputs,
            decisions,
            is_by_chance: false,
        }
    }

    /// Counts the reads that a name will have. Some may be the model's caller's.
    pub fn expect(&mut self, binding: &Binding, reads: usize, is_output: bool) {
        for &id in binding.values() {
            *self.reads_left.entry(id).or_default() += reads;
            self.outputs.extend(is_output.then_some(id));
        }
    }

    /// Counts off a read of each of the `names` that `scope` itself binds.
    pub fn count_off<'n>(&mut self, names: impl IntoIterator<Item = &'n str>, scope: &Scope) {
        for id in names.into_iter().filter_map(|name| scope.own(name)).flat_map(Binding::values) {
            self.reads_left.entry(*id).and_modify(|left| *left -= 1);
        }
    }

    pub fn stand_in(&self, id: ValueId) -> ValueId {
        *self.stand_ins.get(&id).unwrap_or(&id)
    }

    /// Keeps a node whose outputs have types, unless it is folded alike in every run.
    pub fn add(&mut self, model: &mut Model, node: Node, is_folded: bool) {
        let varies =
            |id: ValueId| model.values[id].constant.is_none() || model.varying.contains(&id);
        if is_folded && !node.reads().any(varies) {
            return;
        }
        let outputs = || node.outputs.iter().flatten().copied();
        model.varying.extend(outputs());
        self.made.extend(outputs());
        self.inherit(&node, false);
        self.open.push(Entry::Node(node.into()));
    }

    fn inherit(&mut self, node: &Node, is_unsized: bool) {
        let outputs = || node.outputs.iter().flatten().copied();
        if is_unsized || node.reads().any(|id| self.unforeseen.contains(&id)) {
            self.unforeseen.extend(outputs());
        }
        let is_drawn = node.is_random() || node.reads().any(|id| self.drawn.contains(&id));
        if is_drawn && !matches!(node.standard_type(), "Shape" | "Size") {
            self.drawn.extend(outputs());
        }
    }

    /// Ends the open stage. Its results include those that are `wanted`.
    fn close(&mut self, unsized_node: Option<Node>, wanted: &[ValueId]) {
        let is_live = |id: &ValueId| {
            wanted.contains(id) || self.reads_left.get(id).is_some_and(|&left| left > 0)
        };
        let entries = std::mem::take(&mut self.open);
        let nodes = entries.iter().filter_map(|entry| match entry {
            Entry::Node(node) => Some(&**node),
            _ => None,
        });
        let read: HashSet<_> = nodes.flat_map(Node::reads).collect();
        let dead = self.held.extract_if(.., |id| !is_live(id));
        let (released, unread) = dead.partition(|id| read.contains(id));
        let is_by_data = self.made.iter().any(|id| self.unforeseen.contains(id));
        let results: Vec<_> = std::mem::take(&mut self.made).into_iter().filter(is_live).collect();
        self.held.extend(&results);
        let foreseen = self.outputs.iter().copied().filter(|id| !self.unforeseen.contains(id));
        let foreseen = foreseen.collect();
        self.stages.push(Stage {
            entries,
            results,
            unread,
            released,
            is_by_data,
            foreseen,
            unsized_node,
        });
    }

    fn run_last(&mut self, model: &Model) -> Result<Vec<TensorType>, OnnxError> {
        let number = self.stages.len() - 1;
        self.runner.run(model, &self.stages[number], number, true).ok_or(OnnxError::Halted)
    }

    /// The last stage has not run.
    pub fn finish(mut self, model: Model) -> Trace {
        self.reads_left.clear();
        self.close(None, &Vec::from_iter(model.outputs.iter().map(|&(_, id)| id)));
        let Self { stages, decisions, is_by_chance, .. } = self;
        Trace { model, stages, is_by_chance, decisions, kept: None }
    }
}

/// The names whose elements a node reads.
pub(super) fn names_read<'p>(node: &NodeProto<'p>) -> Vec<&'p str> {
    let is_measuring = node.domain.is_empty() && matches!(node.op_type, "Shape" | "Size");
    if is_measuring { Vec::new() } else { order::needs(node) }
}

/// How often `graph` reads each name.
pub(super) fn read_counts<'p>(graph: &GraphProto<'p>) -> HashMap<&'p str, usize> {
    let mut counts = HashMap::new();
    let outputs = graph.outputs.iter().map(|output| output.name);
    for name in graph.nodes.iter().flat_map(names_read).chain(outputs) {
        *counts.entry(name).or_default() += 1;
    }
    counts
}

impl Resolver<'_> {
    /// A constant with the elements of `id`, if a runner can compute them, and otherwise `id`.
    pub(super) fn compute(&mut self, id: ValueId) -> Result<ValueId, OnnxError> {
        let Some(staging) = &mut self.staging else { return Ok(id) };
        let (id, model) = (staging.stand_in(id), &self.model);
        let value = &model.values[id];
        if value.constant.is_some() || value.ty.elements() > MAX_FOLDED_ELEMENTS {
            return Ok(id);
        }
        if staging.made.contains(&id) {
            staging.close(None, &[id]);
            staging.run_last(model)?;
        }
        let data = trace::elements(model, id, staging.runner)?;
        let into = self.add_value(format!("{}:read", value.name), value.ty.clone(), data);
        let staging = self.staging.as_mut().expect("it was there above");
        staging.open.push(Entry::Read { of: id, into });
        staging.stand_ins.insert(id, into);
        self.model.varying.insert(into);
        staging.unforeseen.insert(into);
        if staging.drawn.contains(&id) {
            staging.drawn.insert(into);
        }
        Ok(into)
    }

    /// Notes that the nodes to come were chosen by the type of `id`, and by its elements too if
    /// they `count`.
    pub(super) fn decide(&mut self, id: ValueId, count: bool) {
        let Some(staging) = &mut self.staging else { return };
        let value = &self.model.values[id];
        let data = value.constant.clone().filter(|_| count);
        staging.is_by_chance |= count && staging.drawn.contains(&id);
        staging.decisions.push(Decision(value.ty.clone(), data));
        staging.open.push(Entry::Decision(id));
    }

    /// Computes the operands that the node's shapes depend on. Returns whether that is enough.
    pub(super) fn settle(&mut self, node: &mut Node, outputs: usize) -> Result<bool, OnnxError> {
        loop {
            let staging = self.staging.as_ref().expect("only a runner settles operands");
            node.inputs.iter_mut().flatten().for_each(|id| *id = staging.stand_in(*id));
            let call = Call::new(node, outputs, &self.model.values, &self.known);
            if !matches!(infer::output_types(&call), Err(Gap::Unknown(_))) {
                return Ok(true);
            }
            if let Some(cause) = call.read_failure.into_inner() {
                return Err(std::io::Error::other(cause).into());
            }
            let Some(missing) = call.missing.into_inner() else { return Ok(false) };
            if self.compute(missing)? == missing {
                return Ok(false);
            }
        }
    }

    /// Ends the stage with `node`, and runs that to learn the types of its outputs.
    pub(super) fn add_unsized(
        &mut self,
        mut node: Node,
        labels: &[Label],
    ) -> Result<Vec<Binding>, OnnxError> {
        let open = TensorType { element: crate::ElementType::Bool, shape: vec![0] };
        let mut add = |name| self.add_value(name, open.clone(), None);
        node.outputs = labels.iter().map(|label| label.name.clone().map(&mut add)).collect();
        let staging = self.staging.as_mut().expect("only a runner tells sizes");
        staging.inherit(&node, true);
        let (outputs, reads) = (node.outputs.clone(), Vec::from_iter(node.reads()));
        staging.close(Some(node), &reads);
        for (&id, ty) in outputs.iter().flatten().zip(staging.run_last(&self.model)?) {
            self.model.values[id].ty = ty;
            staging.held.insert(id);
        }
        Ok(outputs.iter().map(|id| id.map_or(Binding::Omitted, Binding::Tensor)).collect())
    }
}
