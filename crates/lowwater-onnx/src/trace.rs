//! A model as one run met it, cut into stages wherever a shape depends on data.
//!
//! Later runs replay the trace. They infer again only what their sizes change, and never parse.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use index_vec::IndexVec;

use crate::fold::MAX_FOLDED_ELEMENTS;
use crate::reinference::{Reinference, State};
use crate::{Data, Mark, Model, Node, OnnxError, Outlines, TensorType, ValueId};

/// Computes a model's stages while it is read. An answer of `None` ends the reading with
/// [`OnnxError::Halted`].
pub trait Runner {
    /// Runs the stage of this `number`. Returns the types of its unsized node's outputs, if it has
    /// one. Unless it `is_changed`, its types and constants are those of the last run.
    fn run(
        &mut self,
        model: &Model,
        stage: &Stage,
        number: usize,
        is_changed: bool,
    ) -> Option<Vec<TensorType>>;

    /// The bytes of an input, or of an earlier stage's result.
    fn read(&mut self, model: &Model, id: ValueId) -> Option<&[u8]>;
}

/// Nodes whose sizes are all known once the stages before them have run.
#[derive(Clone, Debug, Default)]
pub struct Stage {
    pub(crate) entries: Vec<Entry>,
    /// What it makes and later stages read. At some sizes, a result may be a constant.
    pub results: Vec<ValueId>,
    /// Earlier results that neither it nor a later stage reads.
    pub unread: Vec<ValueId>,
    /// Earlier results that it is the last to read.
    pub released: Vec<ValueId>,
    /// Whether a size in it may depend on data.
    pub is_by_data: bool,
    /// Outputs of the model whose sizes follow from the shapes of its inputs.
    pub foreseen: Vec<ValueId>,
    /// A node that runs last, since only running it tells the sizes of its outputs.
    pub unsized_node: Option<Node>,
}

#[derive(Clone, Debug)]
pub(crate) enum Entry {
    /// At some sizes it may be folded.
    Node(Box<Node>),
    /// Takes the elements of a computed value for a constant.
    Read { of: ValueId, into: ValueId },
    /// Checks the next of the trace's decisions.
    Decision(ValueId),
}

/// What the choice of nodes rested on: a value's type and, unless that was all, its elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Decision(pub(crate) TensorType, pub(crate) Option<Data>);

/// How a replay ended.
#[derive(Debug)]
pub enum Replay {
    /// Every stage has run.
    Done,
    /// The run takes another branch. These are its decisions so far.
    Diverged(Vec<Decision>),
    /// The stages do not suit these sizes, so the file must be read again.
    Outgrown,
}

/// The stages of one way through a model.
#[derive(Clone, Debug)]
pub struct Trace {
    /// Every value at the sizes of the last run, except for those that only folded nodes read. The
    /// nodes are in the stages.
    pub model: Model,
    /// One or more.
    pub stages: Vec<Stage>,
    /// Whether a random draw chose a branch. A run that diverged would draw again, and so favour
    /// the traces that exist.
    pub is_by_chance: bool,
    pub(crate) decisions: Vec<Decision>,
    /// Made by the first replay: the state of each value, and the entries of each stage.
    pub(crate) kept: Option<(IndexVec<ValueId, State>, Vec<Outlines>)>,
}

impl Trace {
    /// Whether a run that has made `decisions` may still follow this trace.
    pub fn allows(&self, decisions: &[Decision]) -> bool {
        self.decisions.starts_with(decisions)
    }

    /// Runs the stages on inputs of these types, which are in the order of [`Model::inputs`].
    pub fn replay(
        &mut self,
        inputs: &[&TensorType],
        runner: &mut dyn Runner,
    ) -> Result<Replay, OnnxError> {
        let (states, outlines) = self.kept.get_or_insert_with(|| {
            self.model.marks = Mark::all(&self.model);
            let outlines = self.stages.iter().map(|stage| Outlines::new(stage.nodes()));
            (self.model.values.iter().map(State::new).collect(), outlines.collect())
        });
        let mut table = Reinference::new(&mut self.model, states);
        for (position, &ty) in inputs.iter().enumerate() {
            table.set(table.model.inputs[position], ty.clone(), None);
        }
        let mut decided = 0;
        for (number, stage) in self.stages.iter().enumerate() {
            let (outlines, mut nodes, mut is_changed) = (&outlines[number], 0, false);
            for entry in &stage.entries {
                match *entry {
                    Entry::Node(ref node) => {
                        if table.is_stale(outlines.operands(nodes)[0].iter().copied()) {
                            is_changed = true;
                            if !table.infer(node, outlines, nodes)? {
                                return Ok(Replay::Outgrown);
                            }
                        }
                        nodes += 1;
                    }
                    Entry::Read { of, into } => {
                        table.write(of);
                        let Some(data) = elements(table.model, of, runner)? else {
                            return Ok(Replay::Outgrown);
                        };
                        table.set(into, table.model.values[of].ty.clone(), Some(data));
                    }
                    Entry::Decision(id) => {
                        table.write(id);
                        let (made, value) = (&self.decisions[decided], &table.model.values[id]);
                        let data = made.1.as_ref().and(value.constant.clone());
                        let found = Decision(value.ty.clone(), data);
                        if found != *made {
                            let so_far = self.decisions[..decided].iter().cloned();
                            return Ok(Replay::Diverged(so_far.chain([found]).collect()));
                        }
                        decided += 1;
                    }
                }
            }
            let last_reads = || stage.unsized_node.iter().flat_map(Node::reads);
            is_changed |= table.is_stale(last_reads());
            stage.results.iter().copied().chain(last_reads()).for_each(|id| table.write(id));
            let types = runner.run(table.model, stage, number, is_changed);
            let outputs = stage.unsized_node.iter().flat_map(|node| &node.outputs).flatten();
            for (&id, ty) in outputs.zip(types.ok_or(OnnxError::Halted)?) {
                table.set(id, ty, None);
            }
        }
        states.iter_mut().for_each(|state| state.is_changed = false);
        Ok(Replay::Done)
    }
}

/// Those of a value that is small enough to fold.
pub(crate) fn elements(
    model: &Model,
    id: ValueId,
    runner: &mut dyn Runner,
) -> Result<Option<Data>, OnnxError> {
    let value = &model.values[id];
    if value.ty.elements() > MAX_FOLDED_ELEMENTS || value.constant.is_some() {
        return Ok(value.constant.clone());
    }
    Ok(Some(Data::Memory(runner.read(model, id).ok_or(OnnxError::Halted)?.into())))
}

impl Stage {
    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.entries.iter().filter_map(|entry| match entry {
            Entry::Node(node) => Some(&**node),
            _ => None,
        })
    }

    /// The node that computes the largest tensor.
    pub fn widest_node(&self, model: &Model) -> Option<&Node> {
        let bytes = |node: &&Node| {
            let outputs = node.outputs.iter().flatten().map(|&id| &model.values[id]);
            outputs.filter(|it| it.constant.is_none()).map(|it| it.ty.bytes()).max()
        };
        // The first of equals is the one that set the size.
        self.nodes().min_by_key(|node| Reverse(bytes(node)))
    }

    /// The nodes that `results` need at today's sizes, as a model of their own. Its outputs are
    /// those of `results` that are not constants. Also returns each of its values' id in `whole`.
    pub fn extract(
        &self,
        whole: &Model,
        results: &[ValueId],
    ) -> (Model, IndexVec<ValueId, ValueId>) {
        let is_computed = |id: &ValueId| whole.values[*id].constant.is_none();
        let mut needed: HashSet<_> = results.iter().copied().filter(is_computed).collect();
        let mut nodes = Vec::new();
        for entry in self.entries.iter().rev() {
            if let Entry::Node(node) = entry
                && node.outputs.iter().flatten().any(|id| needed.contains(id))
            {
                needed.extend(node.reads().filter(is_computed));
                nodes.push(Node::clone(node));
            }
        }
        nodes.reverse();

        let mut model = Model { opsets: whole.opsets.clone(), ..Model::default() };
        let (mut ids, mut origins) = (HashMap::new(), IndexVec::new());
        let mut local = |id: ValueId, is_read: bool| {
            *ids.entry(id).or_insert_with(|| {
                let own = model.values.push(whole.values[id].clone());
                model.inputs.extend((is_read && is_computed(&id)).then_some(own));
                model.varying.extend(whole.varying.contains(&id).then_some(own));
                origins.push(id)
            })
        };
        for node in &mut nodes {
            node.inputs.iter_mut().flatten().for_each(|id| *id = local(*id, true));
            node.outputs.iter_mut().flatten().for_each(|id| *id = local(*id, false));
        }
        let results = results.iter().map(|id| (id, local(*id, true)));
        let outputs = results.filter(|(id, _)| is_computed(id));
        let outputs = outputs.map(|(&id, own)| (whole.values[id].name.clone(), own)).collect();
        (Model { nodes, outputs, ..model }, origins)
    }
}
