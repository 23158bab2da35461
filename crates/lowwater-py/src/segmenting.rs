//! The segment pass, for one back end.

use lowwater::graph::OpId;
use lowwater::segment::{Backend, Rules, Support};
use pyo3::prelude::*;

use crate::bad_input;
use crate::planning::Graph;

/// Operators go by their indices.
#[derive(IntoPyObject)]
pub struct Segmented {
    segments: Vec<Vec<usize>>,
    cut_bytes: u64,
    left_out: Vec<(usize, String)>,
    unsupported: Vec<(String, usize, usize, usize)>,
}

/// `support` says of each operator: accepted, barred from an entry, barred from an exit.
#[pyfunction]
pub fn segment(
    py: Python,
    graph: &Graph,
    support: Vec<(bool, bool, bool)>,
    min_size: usize,
    max_segments: Option<usize>,
) -> PyResult<Segmented> {
    let graph = &*graph.0;
    let (given, count) = (support.len(), graph.ops().len());
    if given != count {
        return Err(bad_input(format!("support has {given} entries for {count} operators")));
    }
    let support = |op: OpId| {
        let (accepted, barred_from_entry, barred_from_exit) = support[op.index()];
        Support { accepted, barred_from_entry, barred_from_exit }
    };
    let rules = Rules { min_size, max_segments, ..Rules::default() };
    let result =
        py.detach(|| lowwater::segment::segment(graph, &[Backend { support: &support, rules }]));
    let indices = |ops: &[OpId]| ops.iter().map(|op| op.index()).collect();
    let turn = &result.turns[0];
    let costs = turn.unsupported.iter();
    Ok(Segmented {
        segments: result.segments.iter().map(|segment| indices(&segment.ops)).collect(),
        cut_bytes: result.cut_bytes,
        left_out: turn.left_out.iter().map(|(op, why)| (op.index(), why.to_string())).collect(),
        unsupported: costs.map(|c| (c.kind.clone(), c.ops, c.splits, c.splits_alone)).collect(),
    })
}
