//! A graph in which some tensors are made again by a reload, and not by their writers.
//!
//! To the search for repeats, a reload is then one more repeatable operator, which reads nothing.

use crate::graph::{FarSpec, Graph, GraphSpec, OpId, OpSpec, TensorId, TensorSpec};

pub(super) struct Reloading {
    pub graph: Graph,
    /// For each of its operators, the one that it stands for. A reload has none.
    originals: Vec<Option<OpId>>,
}

impl Reloading {
    /// There is none if the reloads would take the graph past a limit.
    pub fn new(graph: &Graph, far: &FarSpec, sent: &[TensorId]) -> Option<Self> {
        let GraphSpec { mut tensors, ops, outputs, .. } = graph.spec().clone();
        // No name that starts so is taken.
        let names = tensors.iter().map(|it| &it.name).chain(ops.iter().map(|it| &it.name));
        let prefix = "'".repeat(1 + names.map(|name| name.matches('\'').count()).max()?);
        let mut after: Vec<Vec<OpSpec>> = vec![Vec::new(); ops.len() + 1];
        let mut ops: Vec<_> = ops.into_iter().zip(graph.ops().indices().map(Some)).collect();
        let first_phase = graph.ops().iter().map(|op| op.phase).min()?;

        for &id in sent {
            let (name, bytes) = (tensors[id.index()].name.clone(), tensors[id.index()].bytes);
            let fresh = format!("{prefix}{name}");
            let mut reload = OpSpec {
                name: fresh.clone(),
                writes: vec![name.clone()],
                cost: Some(u64::try_from(2 * far.overhead(bytes)).ok()?),
                repeatable: true,
                phase: first_phase,
                ..OpSpec::default()
            };
            let plain = TensorSpec { name: name.clone(), bytes, ..TensorSpec::default() };
            let written = std::mem::replace(&mut tensors[id.index()], plain);
            let writer = graph.tensors()[id].writer;
            if let Some((op, _)) = writer.map(|op| &mut ops[op.index()]) {
                op.writes.iter_mut().filter(|it| **it == name).for_each(|it| it.clone_from(&fresh));
                (reload.phase, reload.after) = (op.phase, vec![op.name.clone()]);
                tensors.push(TensorSpec { name: fresh, ..written });
            }
            after[writer.map_or(0, |op| op.index() + 1)].push(reload);
        }
        let mut reloads = after.into_iter().map(|some| some.into_iter().map(|op| (op, None)));
        let first = reloads.next().into_iter().flatten();
        let rest = ops.into_iter().zip(reloads).flat_map(|(op, some)| [op].into_iter().chain(some));
        let (ops, originals) = first.chain(rest).unzip();
        let graph = Graph::new(GraphSpec { tensors, ops, outputs, ..GraphSpec::default() }).ok()?;
        Some(Self { graph, originals })
    }

    /// A schedule of this graph, without its reloads, as one of the original.
    pub fn original(&self, schedule: &[OpId]) -> Vec<OpId> {
        schedule.iter().filter_map(|op| self.originals[op.index()]).collect()
    }
}
