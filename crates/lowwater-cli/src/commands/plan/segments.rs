//! `lowwater plan --backends`: how each model divides among back ends.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use lowwater::collectives::Job;
use lowwater::graph::{Graph, OpId, OpSpec};
use lowwater::plan::{Plan, RankPlan, SegmentPlan};
use lowwater::segment::{
    Backend, Reason, Segment, Segmentation, Stop, Support, keep_together, segment, separate,
};
use serde_json::{Value, json};

use crate::answer::{Answer, BadInput, bytes, counted};
use crate::backends::Description;
use crate::models::{Model, ModelOptions};

/// The longest list in the summary. The JSON has everything.
const MAX_LISTED: usize = 8;

/// How the models were divided, to add to their plan.
pub struct Divided {
    /// For each rank: its segments, and the order of its collectives.
    ranks: Vec<RankPlan>,
    summary: Answer,
    entries: Vec<Value>,
}

/// Gives each model the graph that is to be planned: with pools and copies, and segments unbroken.
pub fn divide(
    models: &mut [Model],
    paths: &[PathBuf],
    reading: &ModelOptions,
    descriptions: &[Description],
) -> Result<Divided, BadInput> {
    // Segments that each rank chose alone could leave the collectives no common order.
    let graphs: Vec<_> = models.iter().map(|model| &model.graph).collect();
    let order = Job::new(&graphs).ok().map(|job| job.order().clone());
    let mut divided =
        Divided { ranks: Vec::new(), summary: Answer::default(), entries: Vec::new() };
    for (rank, (Model { graph, .. }, path)) in models.iter_mut().zip(paths).enumerate() {
        let (mut plan, in_file) = (RankPlan::default(), |error| BadInput::in_file(path, error));
        if let Some(order) = &order {
            order.export(rank, graph, &mut plan);
            *graph = graph.with_edges(&order.edges[rank]).map_err(in_file)?;
        }
        let without_views = reading.read_without_views(path)?;
        let division = Division::new(without_views.as_ref().unwrap_or(graph), descriptions);
        divided.summary.lines.push(format!("{}: segments", path.display()));
        division.summarise(&mut divided.summary);
        let mut entry = division.as_json();
        entry["model"] = path.display().to_string().into();
        divided.entries.push(entry);
        plan.segments = division.plans();
        let separated = separate(graph, &plan.segments).map_err(in_file)?;
        *graph = keep_together(&separated, &plan.segments).map_err(in_file)?;
        divided.ranks.push(plan);
    }
    Ok(divided)
}

impl Divided {
    pub fn add_to(self, answer: &mut Answer, plan: Option<&mut Plan>) {
        answer.lines.extend(self.summary.lines);
        answer.field("segmentations", self.entries);
        for (rank, own) in plan.into_iter().flat_map(|plan| &mut plan.ranks).zip(self.ranks) {
            (rank.segments, rank.edges, rank.wait_for) = (own.segments, own.edges, own.wait_for);
        }
    }
}

struct Division<'a> {
    graph: &'a Graph,
    descriptions: &'a [Description],
    result: Segmentation,
}

impl<'a> Division<'a> {
    fn new(graph: &'a Graph, descriptions: &'a [Description]) -> Self {
        // The host makes the calls between ranks, and waits for them.
        let calls = graph.spec().ops.iter().filter_map(|op| op.collective.as_ref());
        let waits: HashSet<_> = calls.filter_map(|call| call.wait.as_ref()).collect();
        let is_call = |op: &OpSpec| op.collective.is_some() || waits.contains(&op.name);
        let support = |backend: &Description, op: &OpSpec| {
            if is_call(op) { Support::default() } else { backend.support(&op.kind) }
        };
        let supports: Vec<_> = (descriptions.iter())
            .map(|backend| move |op| support(backend, graph.op_spec(op)))
            .collect();
        let backends: Vec<_> = (descriptions.iter().zip(&supports))
            .map(|(backend, support)| Backend { support, rules: backend.rules() })
            .collect();
        Self { graph, descriptions, result: segment(graph, &backends) }
    }

    fn plans(&self) -> Vec<SegmentPlan> {
        let plan = |segment: &Segment| {
            let backend = &self.descriptions[segment.backend];
            SegmentPlan {
                backend: backend.name.clone(),
                pool: backend.pool(&segment.device),
                sub_tensors: backend.has_sub_tensors(),
                ops: segment.ops.iter().map(|&op| self.name(op).into()).collect(),
            }
        };
        self.result.segments.iter().map(plan).collect()
    }

    fn name(&self, op: OpId) -> &str {
        &self.graph.op_spec(op).name
    }

    /// Each operator that no back end took, with the reason of each.
    fn on_host(&self) -> impl Iterator<Item = (OpId, Vec<Reason>)> {
        let turns = &self.result.turns;
        turns.last().into_iter().flat_map(|last| &last.left_out).map(move |&(op, _)| {
            let reason = |left_out: &[(OpId, Reason)]| {
                left_out[left_out.partition_point(|&(other, _)| other < op)].1
            };
            (op, turns.iter().map(|turn| reason(&turn.left_out)).collect())
        })
    }

    fn summarise(&self, answer: &mut Answer) {
        answer.row("cut", bytes(self.result.cut_bytes));
        (0..self.descriptions.len()).for_each(|backend| self.summarise_backend(answer, backend));
        answer.row("host", counted(self.on_host().count(), "operator"));
        let mut groups: BTreeMap<_, Vec<OpId>> = BTreeMap::new();
        for (op, reasons) in self.on_host() {
            groups.entry((&self.graph.op_spec(op).kind, reasons)).or_default().push(op);
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_key(|(_, ops)| std::cmp::Reverse(ops.len()));
        let line = |((kind, reasons), ops): ((&String, Vec<Reason>), Vec<OpId>)| {
            let reasons: Vec<_> = (self.descriptions.iter().zip(reasons))
                .map(|(backend, reason)| format!("{}: {reason}", backend.name))
                .collect();
            let (kind, first) = (kind_name(kind), self.name(ops[0]));
            format!("{} of {kind}, such as {first} ({})", ops.len(), reasons.join("; "))
        };
        list(answer, groups.into_iter().map(line).collect());
    }

    fn summarise_backend(&self, answer: &mut Answer, backend: usize) {
        let turn = &self.result.turns[backend];
        let own = self.result.segments.iter().filter(|segment| segment.backend == backend);
        let runs: Vec<_> = own.map(|segment| &segment.ops).collect();
        let ops = counted(runs.iter().map(|ops| ops.len()).sum(), "operator");
        let proof = match turn.stop {
            Stop::Optimal => " (no division is better)",
            Stop::Settled => "",
            Stop::WorkLimit => " (at the search's work limit)",
        };
        let label = format!("{} ", self.descriptions[backend].name);
        answer.row(&label, format!("{ops} in {}{proof}", counted(runs.len(), "segment")));
        let span = |ops: &&Vec<OpId>| {
            let (first, last) = (self.name(ops[0]), self.name(ops[ops.len() - 1]));
            format!("{}, {first} to {last}", counted(ops.len(), "operator"))
        };
        list(answer, runs.iter().map(span).collect());
        let costly = turn.unsupported.iter().filter(|cost| cost.splits + cost.splits_alone > 0);
        let costs = costly.map(|cost| {
            let (kind, splits) = (kind_name(&cost.kind), counted(cost.splits, "split"));
            format!(
                "lacking {kind} costs {splits} ({} if it alone were lacking)",
                cost.splits_alone
            )
        });
        list(answer, costs.collect());
    }

    fn as_json(&self) -> Value {
        let segments = self.result.segments.iter().map(|segment| {
            json!({
                "backend": self.descriptions[segment.backend].name,
                "ops": segment.ops.iter().map(|&op| self.name(op)).collect::<Value>(),
                "device": segment.device,
                "batch": segment.batch,
                "max_batch": segment.max_batch,
            })
        });
        let backends = self.descriptions.iter().zip(&self.result.turns).map(|(backend, turn)| {
            json!({
                "name": backend.name,
                "unsupported": turn.unsupported,
                "segments_bound": turn.segments_bound,
                "stop": turn.stop,
            })
        });
        let host = self.on_host().map(|(op, reasons)| {
            json!({"op": self.name(op), "kind": self.graph.op_spec(op).kind, "reasons": reasons})
        });
        json!({
            "segments": segments.collect::<Value>(),
            "cut_bytes": self.result.cut_bytes,
            "backends": backends.collect::<Value>(),
            "host": host.collect::<Value>(),
        })
    }
}

fn kind_name(kind: &str) -> &str {
    if kind.is_empty() { "no kind" } else { kind }
}

fn list(answer: &mut Answer, items: Vec<String>) {
    answer.lines.extend(items.iter().take(MAX_LISTED).map(|item| format!("    {item}")));
    if items.len() > MAX_LISTED {
        answer.lines.push(format!("    and {} more, in --json", items.len() - MAX_LISTED));
    }
}
