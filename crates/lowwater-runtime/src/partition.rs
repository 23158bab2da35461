//! Divides a model between two back ends, and has each lower its share.

use std::collections::{HashMap, HashSet};

use lowwater::graph::OpId;
use lowwater::segment::{self, Rules, Support};
use lowwater_kernels::Packing;
use lowwater_onnx::{Lowering, Model, Node, ValueId};

use crate::RuntimeError;
use crate::backend::{Backend, Orders};
use crate::editor::Editor;
use crate::program::Operator;
use crate::weights::Identities;

/// A model whose every node has a kernel.
pub(crate) struct Lowered {
    pub model: Model,
    /// One for each node.
    pub operators: Vec<Operator>,
    /// The pool of each tensor that is not in the host's, by name.
    pub pools: HashMap<String, &'static str>,
    pub identities: Identities,
}

/// `host` runs all that it accepts, and `guest` runs segments of the rest.
pub(crate) fn lower(
    model: Model,
    host: &dyn Backend,
    guest: &dyn Backend,
) -> Result<Lowered, RuntimeError> {
    let mut is_guests = Vec::new();
    for node in &model.nodes {
        let refusal = host.accepts(&model, node).err();
        if let Some(first) = &refusal
            && let Err(second) = guest.accepts(&model, node)
        {
            let cause = format!("{}: {first}; {}: {second}", host.name(), guest.name());
            return Err(RuntimeError::unsupported(&model, node, cause));
        }
        is_guests.push(refusal.is_some());
    }
    let groups = groups(&model, &is_guests)?;
    let results: Vec<_> = model.outputs.iter().map(|&(_, id)| id).collect();
    let mut exported: HashSet<_> = results.iter().copied().collect();
    for (group, _) in &groups {
        let own: HashSet<_> = group.iter().flat_map(|node| &node.outputs).flatten().collect();
        exported.extend(group.iter().flat_map(Node::reads).filter(|id| !own.contains(id)));
    }

    let mut pool = Pool { editor: Editor::new(model), nodes: Vec::new(), tensors: Vec::new() };
    let mut guests = HashSet::new();
    let refusal = |backend: &dyn Backend| {
        let operator = format!("a segment for {}", backend.name());
        |cause| RuntimeError::Unsupported { operator, cause }
    };
    for (group, is_guests) in groups {
        if !is_guests {
            pool.nodes.extend(group);
            continue;
        }
        let written = group.iter().flat_map(|node| &node.outputs).flatten().copied();
        let results: Vec<_> = written.filter(|id| exported.contains(id)).collect();
        let nodes = guest.lower(&mut pool.editor, group, &results).map_err(refusal(guest))?;
        guests.extend(nodes.iter().map(|node| node.name.clone()));
        pool.enclose(nodes, &results);
    }
    let Pool { mut editor, nodes, tensors } = pool;
    editor.model.nodes = host.lower(&mut editor, nodes, &results).map_err(refusal(host))?;

    let model = editor.model;
    let operator = |node: &Node, shared: &Orders| {
        let backend = if guests.contains(&node.name) { guest } else { host };
        let kernel = backend.kernel(&model, node, shared);
        let kernel = kernel.map_err(|cause| RuntimeError::unsupported(&model, node, cause))?;
        Ok(Operator {
            name: node.name.clone(),
            kind: node.op_type.clone(),
            backend: backend.name(),
            has_sub_tensors: backend.has_sub_tensors(),
            kernel,
        })
    };
    let operators = model.nodes.iter().map(|node| operator(node, &Orders::new()));
    let mut operators = operators.collect::<Result<Vec<_>, RuntimeError>>()?;

    // A weight is held once: as its first product wants it, or failing that as the file has it.
    let (identities, mut shared) = (Identities::new(&model), Orders::new());
    for may_pack in [true, false] {
        let disputed = disputed(&model, &operators, &identities);
        shared.extend(disputed.iter().map(|(&id, &packing)| (id, may_pack.then_some(packing))));
        for (node, old) in model.nodes.iter().zip(&mut operators) {
            if node.reads().any(|id| disputed.contains_key(&id)) {
                *old = operator(node, &shared)?;
            }
        }
    }
    let pools = tensors.iter().map(|&id| (model.values[id].name.clone(), guest.name())).collect();
    Ok(Lowered { model, operators, pools, identities })
}

/// The constants that are wanted in several orders, each with the first packing among those.
fn disputed(
    model: &Model,
    operators: &[Operator],
    identities: &Identities,
) -> HashMap<ValueId, Packing> {
    let inputs = model.nodes.iter().zip(operators).flat_map(|(node, operator)| {
        let inputs = node.inputs.iter().enumerate();
        inputs.filter_map(|(position, &id)| Some((id?, operator.kernel.packing(position))))
    });
    let mut wishes: HashMap<_, Vec<_>> = HashMap::new();
    for (id, packing) in inputs.chain(model.outputs.iter().map(|&(_, id)| (id, None))) {
        if let Some(identity) = identities.of(id) {
            wishes.entry(identity).or_default().push((id, packing));
        }
    }
    let split = wishes.values().filter(|all| all.iter().any(|wish| wish.1 != all[0].1));
    let settled = split.flat_map(|all| {
        let first = all.iter().find_map(|wish| wish.1).expect("one of two orders is a packing");
        all.iter().map(move |&(id, _)| (id, first))
    });
    settled.collect()
}

/// The guest's segments and the host's single nodes, in a valid order.
fn groups(model: &Model, is_guests: &[bool]) -> Result<Vec<(Vec<Node>, bool)>, RuntimeError> {
    if !is_guests.contains(&true) {
        return Ok(vec![(model.nodes.clone(), false)]);
    }
    let graph = model.to_graph(Lowering { views: false, ..Lowering::default() })?;
    let support = |op: OpId| Support { accepted: is_guests[op.index()], ..Support::default() };
    let guest = segment::Backend { support: &support, rules: Rules::default() };
    let found = segment::segment(&graph, &[guest]);
    let members = found.segments.iter().enumerate();
    let segment_of: HashMap<_, _> = members
        .flat_map(|(index, segment)| segment.ops.iter().map(move |op| (op, index)))
        .collect();
    let runs = found
        .order
        .chunk_by(|a, b| segment_of.contains_key(a) && segment_of.get(a) == segment_of.get(b));
    let nodes = |run: &[OpId]| run.iter().map(|op| model.nodes[op.index()].clone()).collect();
    Ok(runs.map(|run| (nodes(run), is_guests[run[0].index()])).collect())
}

/// Keeps the guest's tensors in a pool of their own.
struct Pool {
    editor: Editor,
    nodes: Vec<Node>,
    tensors: Vec<ValueId>,
}

impl Pool {
    /// Adds a lowered segment, between copies into the pool and copies of its results out of it.
    fn enclose(&mut self, segment: Vec<Node>, results: &[ValueId]) {
        let mut inside = HashMap::new();
        for mut node in segment {
            for id in node.inputs.iter_mut().flatten() {
                if self.editor.model.values[*id].constant.is_none() {
                    *id = *inside.entry(*id).or_insert_with(|| {
                        let twin = self.twin(*id);
                        self.nodes.push(self.editor.node("Copy", &[*id], twin));
                        twin
                    });
                }
            }
            for id in node.outputs.iter_mut().flatten() {
                *id = *inside.entry(*id).or_insert(self.twin(*id));
            }
            self.nodes.push(node);
        }
        for id in results {
            self.nodes.push(self.editor.node("Copy", &[inside[id]], *id));
        }
    }

    fn twin(&mut self, id: ValueId) -> ValueId {
        let twin = self.editor.value(id, "guest", self.editor.shape(id).to_vec());
        self.tensors.push(twin);
        twin
    }
}
