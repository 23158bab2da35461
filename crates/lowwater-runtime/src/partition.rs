//! Divides a model between two back ends, and has each lower its share.

use std::collections::{HashMap, HashSet};

use lowwater::graph::OpId;
use lowwater::segment::{self, Rules, Support};
use lowwater_onnx::{Lowering, Model, Node};

use crate::RuntimeError;
use crate::backend::Backends;
use crate::editor::Editor;
use crate::lowered::Lowered;
use crate::weights::Weights;
use crate::widen::widen;

/// The host runs all that it accepts, and the guest runs segments of the rest.
pub(crate) fn lower(
    model: Model,
    backends: Backends,
    weights: &Weights,
) -> Result<Lowered, RuntimeError> {
    let Backends { host, guest } = backends;
    let results: Vec<_> = model.outputs.iter().map(|&(_, id)| id).collect();
    let mut editor = Editor::new(model);
    widen(&mut editor, host);
    let is_guests = |node| host.accepts(&editor.model, node).is_err();
    let groups = groups(&editor.model, &Vec::from_iter(editor.model.nodes.iter().map(is_guests)))?;
    let mut exported: HashSet<_> = results.iter().copied().collect();
    for (group, _) in &groups {
        let own: HashSet<_> = group.iter().flat_map(|node| &node.outputs).flatten().collect();
        exported.extend(group.iter().flat_map(Node::reads).filter(|id| !own.contains(id)));
    }

    let refusal = |name| {
        let operator = format!("a segment for {name}");
        |cause| RuntimeError::Unsupported { operator, cause }
    };
    let (mut nodes, mut guests) = (Vec::new(), HashSet::new());
    for (mut group, is_guests) in groups {
        if is_guests {
            let written = group.iter().flat_map(|node| &node.outputs).flatten().copied();
            let results: Vec<_> = written.filter(|id| exported.contains(id)).collect();
            group = guest.lower(&mut editor, group, &results).map_err(refusal(guest.name()))?;
            guests.extend(group.iter().map(|node| node.name.clone()));
        }
        nodes.extend(group);
    }
    editor.model.nodes = host.lower(&mut editor, nodes, &results).map_err(refusal(host.name()))?;
    Lowered::new(editor, |node| guests.contains(&node.name), backends, weights)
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
