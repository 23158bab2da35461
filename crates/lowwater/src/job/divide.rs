//! Divides each rank among back ends. The public fields are those of `plan --backends --json`.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};

use serde::Serialize;

use super::{Error, Rank};
use crate::collectives::Job;
use crate::graph::{Device, Dim, Graph, OpId, OpSpec};
use crate::plan::{RankPlan, SegmentPlan};
use crate::segment::{
    Backend, BackendSpec, KindCost, Reason, Segmentation, Stop, Support, keep_together,
    segment_within, separate,
};
use crate::work::limits::Limits;

/// How a graph divides among back ends and the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Division {
    /// In running order.
    pub segments: Vec<NamedSegment>,
    /// Each tensor's bytes, once for each other segment, or the host, that reads it.
    pub cut_bytes: u64,
    /// One for each back end.
    pub backends: Vec<BackendShare>,
    /// The operators that no back end took.
    pub host: Vec<HostOp>,
}

/// A [`Segment`](crate::segment::Segment), by name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct NamedSegment {
    /// The back end that runs it.
    pub backend: String,
    /// Its operators, in a valid order.
    pub ops: Vec<String>,
    /// Where it runs.
    pub device: Device,
    /// Its batch size, under batch rules.
    pub batch: Option<Dim>,
    /// The largest batch, if any is known.
    pub max_batch: Option<u64>,
}

/// How one back end fared.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct BackendShare {
    /// The back end's name.
    pub name: String,
    /// The kinds that it does not accept, the costliest first.
    pub unsupported: Vec<KindCost>,
    /// The kinds that it excludes or bars but the graph lacks, which may be misspelt.
    pub absent_kinds: Vec<String>,
    /// No fewer segments could cover every operator that it may take.
    pub segments_bound: usize,
    /// Why its search ended.
    pub stop: Stop,
}

/// An operator that the host runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct HostOp {
    /// Its name.
    pub op: String,
    /// Its kind.
    pub kind: String,
    /// Why each back end left it.
    pub reasons: Vec<Reason>,
}

/// A rank as it is to be planned: with pools and copies, and with its segments unbroken.
pub(super) struct Divided<'a> {
    pub graph: Cow<'a, Graph>,
    pub division: Option<Division>,
    /// Its segments, and the order of collectives that they were chosen under.
    decided: Option<RankPlan>,
}

impl Divided<'_> {
    pub fn add_to(&self, plan: RankPlan) -> RankPlan {
        match self.decided.clone() {
            Some(RankPlan { segments, edges, wait_for, .. }) => {
                RankPlan { segments, edges, wait_for, ..plan }
            }
            None => plan,
        }
    }
}

pub(super) fn all<'a>(
    ranks: &[Rank<'a>],
    backends: &[BackendSpec],
    limits: &Limits,
) -> Result<Vec<Divided<'a>>, Error> {
    let graphs: Vec<_> = ranks.iter().map(|rank| rank.graph).collect();
    if backends.is_empty() {
        let whole = |graph| Divided { graph: Cow::Borrowed(graph), division: None, decided: None };
        return Ok(graphs.into_iter().map(whole).collect());
    }
    // Segments that each rank chose alone could leave the collectives no common order.
    let job = Job::new(&graphs).ok();
    // Segmenting is quick, so the deadline and the progress are left to scheduling.
    let limits = Limits { deadline: None, progress: None, ..*limits };
    let divide = |index: usize, rank: &Rank| {
        let (mut graph, mut decided) = (Cow::Borrowed(rank.graph), RankPlan::default());
        if let Some(order) = job.as_ref().map(Job::order) {
            order.export(index, rank.graph, &mut decided);
            graph = Cow::Owned(rank.graph.with_edges(&order.edges[index])?);
        }
        let seen = rank.without_views.unwrap_or(&graph);
        let found = choose_segments(seen, backends, &limits);
        let division = Division::new(seen, backends, &found);
        let plans = found.segments.iter().zip(&division.segments).map(|(segment, named)| {
            let backend = &backends[segment.backend];
            SegmentPlan {
                backend: backend.name.clone(),
                pool: backend.pool(&segment.device),
                sub_tensors: backend.sub_tensors.unwrap_or(true),
                ops: named.ops.clone(),
            }
        });
        decided.segments = plans.collect();
        let graph = keep_together(&separate(&graph, &decided.segments)?, &decided.segments)?;
        Ok(Divided { graph: Cow::Owned(graph), division: Some(division), decided: Some(decided) })
    };
    let in_rank = Error::in_rank::<crate::graph::GraphError>;
    ranks.iter().enumerate().map(|(at, rank)| divide(at, rank).map_err(in_rank(at))).collect()
}

fn choose_segments(graph: &Graph, specs: &[BackendSpec], limits: &Limits) -> Segmentation {
    // The host makes the calls between ranks, and waits for them.
    let calls = graph.spec().ops.iter().filter_map(|op| op.collective.as_ref());
    let waits: HashSet<_> = calls.filter_map(|call| call.wait.as_ref()).collect();
    let support = |backend: &BackendSpec, op: &OpSpec| {
        let is_call = op.collective.is_some() || waits.contains(&op.name);
        if is_call { Support::default() } else { backend.support(&op.kind) }
    };
    let supports: Vec<_> =
        specs.iter().map(|backend| move |op| support(backend, graph.op_spec(op))).collect();
    let backends: Vec<_> = (specs.iter().zip(&supports))
        .map(|(backend, support)| Backend { support, rules: backend.rules() })
        .collect();
    segment_within(graph, &backends, limits)
}

impl Division {
    fn new(graph: &Graph, specs: &[BackendSpec], found: &Segmentation) -> Self {
        let name = |&op: &OpId| graph.op_spec(op).name.clone();
        let segments = found.segments.iter().map(|segment| NamedSegment {
            backend: specs[segment.backend].name.clone(),
            ops: segment.ops.iter().map(name).collect(),
            device: segment.device.clone(),
            batch: segment.batch.clone(),
            max_batch: segment.max_batch,
        });
        let kinds: BTreeSet<_> = graph.spec().ops.iter().map(|op| op.kind.as_str()).collect();
        let backends = specs.iter().zip(&found.turns).map(|(spec, turn)| BackendShare {
            name: spec.name.clone(),
            unsupported: turn.unsupported.clone(),
            absent_kinds: spec.limited_kinds_not_among(&kinds),
            segments_bound: turn.segments_bound,
            stop: turn.stop,
        });
        let host = found.turns.last().into_iter().flat_map(|last| &last.left_out).map(|(op, _)| {
            let reason = |left_out: &[(OpId, Reason)]| {
                left_out[left_out.partition_point(|(other, _)| other < op)].1
            };
            let reasons = found.turns.iter().map(|turn| reason(&turn.left_out)).collect();
            HostOp { op: name(op), kind: graph.op_spec(*op).kind.clone(), reasons }
        });
        Self {
            segments: segments.collect(),
            cut_bytes: found.cut_bytes,
            backends: backends.collect(),
            host: host.collect(),
        }
    }
}
