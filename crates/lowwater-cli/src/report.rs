//! `--report`: the page that `plan` and `check` write.

use std::path::Path;

use lowwater::graph::Graph;
use lowwater::plan::RankPlan;
use lowwater::{Bounded, Point};
use lowwater_report::{Rank, Report};

use crate::answer::BadInput;
use crate::output_file::OutputFile;

/// The model at `path`, as a page shows it.
pub fn rank<'a>(path: &Path, graph: &'a Graph, plan: &'a RankPlan, bounded: Bounded) -> Rank<'a> {
    Rank::new(name(path), graph, plan).bounded(bounded)
}

/// A page gets passed on, and its reader has no use for the writer's folders.
pub fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

pub fn write(output: &OutputFile, ranks: Vec<Rank>, curve: &[Point]) -> Result<(), BadInput> {
    let page = Report { ranks, curve, notes: &[] }.to_html().map_err(BadInput::unproved)?;
    output.write(page.as_bytes())
}
