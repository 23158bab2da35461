//! `lowwater plan --sweep`: added cost against budget.

use std::path::Path;

use lowwater::{Bounded, Options, Point, size};
use serde_json::json;

use crate::answer::{Answer, BadInput, percent};
use crate::models::Model;
use crate::progress::Progress;

/// Adds the curve of a job to the summary and the JSON. Errors name `path`.
pub fn sweep(
    answer: &mut Answer,
    models: &[Model],
    path: &Path,
    options: &Options,
) -> Result<Vec<Point>, BadInput> {
    let bounded = |model: &Model| if model.is_for_arena { Bounded::Arena } else { Bounded::Peak };
    let ranks: Vec<_> = models.iter().map(|model| (&model.graph, bounded(model))).collect();
    let progress = Progress::new("sweeping");
    let report = |share| progress.report(share);
    let options = Options { progress: Some(&report), ..*options };
    let points = lowwater::sweep(&ranks, 0..=u64::MAX, &options)
        .map_err(|error| BadInput::in_file(path, error))?;

    answer.lines.push(match (points.len(), models.len()) {
        (0, _) => "No budget was found to work.".into(),
        (_, 1) => "What each budget costs:".into(),
        _ => "What each budget costs the rank that adds the most:".into(),
    });
    let heading = ["budget", "in bytes", "added cost", "added FLOPs"].map(String::from);
    let rows = points.iter().map(|point| {
        let (rounded, exact) = (size::show_at_least(point.budget_bytes), point.budget_bytes);
        [rounded, exact.to_string(), percent(point.added_cost), percent(point.added_flops)]
    });
    for [budget, bytes, cost, flops] in points.first().map(|_| heading).into_iter().chain(rows) {
        answer.lines.push(format!("  {budget:>9}  {bytes:>13}  {cost:>10}  {flops:>11}"));
    }
    answer.field("sweep", json!(points));
    Ok(points)
}
