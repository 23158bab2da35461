//! `lowwater plan --sweep`: added cost against budget.

use lowwater::{Point, size};
use serde_json::json;

use crate::answer::{Answer, percent};

/// Adds the curve of a job of `ranks` to the summary and the JSON.
pub fn describe(answer: &mut Answer, points: &[Point], ranks: usize) {
    answer.lines.push(match (points.len(), ranks) {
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
}
