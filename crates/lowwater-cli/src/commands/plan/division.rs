//! The summary of `lowwater plan --backends`.

use std::collections::BTreeMap;

use lowwater::job::{BackendShare, Division, HostOp};
use lowwater::segment::Stop;

use crate::answer::{Answer, bytes, counted};

pub fn summarise(answer: &mut Answer, division: &Division) {
    answer.row("cut", bytes(division.cut_bytes));
    division.backends.iter().for_each(|backend| summarise_backend(answer, division, backend));
    answer.row("host", counted(division.host.len(), "operator"));
    let mut groups: BTreeMap<_, Vec<&HostOp>> = BTreeMap::new();
    division.host.iter().for_each(|op| groups.entry((&op.kind, &op.reasons)).or_default().push(op));
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|ops| std::cmp::Reverse(ops.len()));
    let line = |ops: &Vec<&HostOp>| {
        let HostOp { op, kind, reasons } = ops[0];
        let reasons: Vec<_> = (division.backends.iter().zip(reasons))
            .map(|(backend, reason)| format!("{}: {reason}", backend.name))
            .collect();
        format!("{} of {}, such as {op} ({})", ops.len(), kind_name(kind), reasons.join("; "))
    };
    answer.list(groups.iter().map(line));
}

fn summarise_backend(answer: &mut Answer, division: &Division, backend: &BackendShare) {
    let own = division.segments.iter().filter(|segment| segment.backend == backend.name);
    let runs: Vec<_> = own.map(|segment| &segment.ops).collect();
    let ops = counted(runs.iter().map(|ops| ops.len()).sum(), "operator");
    let proof = match backend.stop {
        Stop::Optimal => " (no division is better)",
        Stop::Settled => "",
        Stop::WorkLimit | Stop::TimeLimit => " (at the search's work limit)",
    };
    let label = format!("{} ", backend.name);
    answer.row(&label, format!("{ops} in {}{proof}", counted(runs.len(), "segment")));
    let span = |ops: &&Vec<String>| {
        format!("{}, {} to {}", counted(ops.len(), "operator"), ops[0], ops[ops.len() - 1])
    };
    answer.list(runs.iter().map(span));
    let costly = backend.unsupported.iter().filter(|cost| cost.splits + cost.splits_alone > 0);
    let costs = costly.map(|cost| {
        let (kind, splits) = (kind_name(&cost.kind), counted(cost.splits, "split"));
        format!("lacking {kind} costs {splits} ({} if it alone were lacking)", cost.splits_alone)
    });
    answer.list(costs);
    let absent = |kind| format!("it lists {kind:?}, which is no kind of this model");
    answer.list(backend.absent_kinds.iter().map(absent));
}

fn kind_name(kind: &str) -> &str {
    if kind.is_empty() { "no kind" } else { kind }
}
