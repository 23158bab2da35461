//! Groups the operators that back ends accept into segments with no cycle among them.
//!
//! The aim is the most operators covered, then the fewest segments, then the fewest bytes across
//! the cut. `docs/segmenting.md` has the rules and the method.

mod admit;
mod backend;
mod batch;
mod constraints;
mod dag;
mod exact;
mod expand;
mod layers;
mod layout;
mod outcome;
mod problem;
mod search;
mod separate;
mod spec;
mod splits;
#[cfg(test)]
mod tests;
mod ties;

use index_vec::IndexVec;

use crate::graph::{Graph, OpId};
use crate::work::limits::Limits;
use admit::Admission;
pub use backend::{Backend, BatchRules, Rules, Support};
use constraints::Unit;
use dag::Dag;
pub use outcome::{KindCost, Reason, Segment, Segmentation, Stop, Turn};
use problem::{Assignment, Problem};
pub use separate::{keep_together, separate};
pub use spec::BackendSpec;

/// Segments `graph` among `backends`. Each in turn chooses among the operators that are left.
///
/// ```
/// use lowwater::segment::{Backend, Rules, Support, segment};
///
/// let text = std::fs::read_to_string("tests/fixtures/branches.json")?;
/// let graph = lowwater::format::graph_from_json(&text)?;
/// let support = |op| Support { accepted: graph.op_spec(op).kind != "add", ..Support::default() };
/// let divided = segment(&graph, &[Backend { support: &support, rules: Rules::default() }]);
/// let covered: usize = divided.segments.iter().map(|segment| segment.ops.len()).sum();
/// assert_eq!((covered, divided.cut_bytes), (4, 20));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn segment(graph: &Graph, backends: &[Backend]) -> Segmentation {
    segment_within(graph, backends, &Limits::default())
}

/// [`segment`], within `limits`. Cut short, it still returns a valid division.
pub fn segment_within(graph: &Graph, backends: &[Backend], limits: &Limits) -> Segmentation {
    let (mut dag, mut node_of) = Dag::new(graph);
    let mut owner: IndexVec<OpId, Option<usize>> = graph.ops().iter().map(|_| None).collect();
    let (mut segments, mut turns) = (Vec::new(), Vec::new());
    for (index, backend) in backends.iter().enumerate() {
        let open: Vec<_> = node_of.indices().filter(|&op| owner[op].is_none()).collect();
        let admission = Admission::new(graph, backend, &open, &node_of, dag.len());
        let problem = Problem { dag: &dag, units: &admission.units, rules: &backend.rules };
        let found = search::solve(problem, &admission.ties, limits);

        let mut members = vec![Vec::new(); found.assignment.count()];
        for &op in graph.plain_order() {
            if let Some(label) = found.assignment[node_of[op]] {
                owner[op] = Some(segments.len() + label);
                members[label].push(op);
            }
        }
        let left_out = open.into_iter().filter(|&op| owner[op].is_none());
        let left_out: Vec<_> = left_out
            .map(|op| (op, admission.reason(op, node_of[op], &found, &backend.rules)))
            .collect();
        turns.push(Turn {
            unsupported: splits::cost_of_kinds(graph, problem, &left_out, &node_of),
            left_out,
            segments_bound: problem.least_segments(),
            stop: found.stop,
        });
        segments.extend(members.into_iter().map(|ops| {
            let units = ops.iter().filter_map(|&op| admission.units[node_of[op]]);
            let unit = Unit::merge_all(units).expect("a segment's operators agree");
            unit.constraints.describe(index, ops)
        }));

        let renumbered;
        (dag, renumbered) = dag.contract(&found.assignment);
        node_of.iter_mut().for_each(|node| *node = renumbered[*node]);
    }

    let mut order = graph.plain_order().to_vec();
    order.sort_by_key(|&op| node_of[op]);
    segments.sort_by_key(|segment| node_of[segment.ops[0]]);
    let mut parts = vec![None; dag.len()];
    for (index, segment) in segments.iter().enumerate() {
        parts[node_of[segment.ops[0]]] = Some(index);
    }
    let cut_bytes = dag.cut_bytes(&Assignment::new(parts)).try_into().unwrap_or(u64::MAX);
    Segmentation { segments, order, cut_bytes, turns }
}
