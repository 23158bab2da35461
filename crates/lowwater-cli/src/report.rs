//! `--report`: the page that `plan` and `check` write.

use std::collections::BTreeSet;
use std::path::Path;

use lowwater::graph::Graph;
use lowwater::plan::RankPlan;
use lowwater::{Bounded, Point};
use lowwater_report::{Rank, Report};

use crate::answer::BadInput;
use crate::output_file::OutputFile;

/// The model at `path`, as a page shows it.
pub fn rank<'a>(path: &Path, graph: &'a Graph, plan: &'a RankPlan, bounded: Bounded) -> Rank<'a> {
    // A training step has two phases. A deployed model uses them only to order its effects.
    let phases: BTreeSet<_> = graph.ops().iter().map(|op| op.phase).collect();
    let is_training = phases.len() == 2 && bounded == Bounded::Peak;
    Rank {
        is_for_arena: bounded == Bounded::Arena && plan.arena_bytes.is_some(),
        backward_phase: phases.last().copied().filter(|_| is_training),
        // A page gets passed on, and its reader has no use for the writer's folders.
        ..Rank::new(path.file_name().unwrap_or_default().to_string_lossy(), graph, plan)
    }
}

pub fn write(output: &OutputFile, ranks: Vec<Rank>, curve: &[Point]) -> Result<(), BadInput> {
    let page = Report { ranks, curve, notes: &[] }.to_html().map_err(BadInput::unproved)?;
    output.write(page.as_bytes())
}
