//! Puts the data, the style and the scripts into one file.

use lowwater::check::{CheckError, resolve};
use serde::Serialize;

use crate::Report;
use crate::collectives::{self, Call};
use crate::exact::Exact;
use crate::view::View;

/// One scope, in which each file may use those above it.
const SCRIPT: &str = concat!(
    include_str!("page/text.js"),
    include_str!("page/model.js"),
    include_str!("page/chart.js"),
    include_str!("page/boxes.js"),
    include_str!("page/tree.js"),
    include_str!("page/answer.js"),
    include_str!("page/timeline.js"),
    include_str!("page/tensors.js"),
    include_str!("page/curve.js"),
    include_str!("page/arena.js"),
    include_str!("page/maps.js"),
    include_str!("page/main.js"),
);

#[derive(Serialize)]
struct Data<'a> {
    notes: &'a [String],
    curve: Vec<CurvePoint>,
    ranks: Vec<RankEntry<'a>>,
    /// Most jobs run a few programs on many ranks, so ranks that look alike share one.
    views: Vec<View<'a>>,
}

#[derive(Serialize)]
struct CurvePoint {
    budget: Exact,
    /// Safe to type, as a size rounded to the nearest would not be.
    label: String,
    cost: f64,
    flops: f64,
}

#[derive(Serialize)]
struct RankEntry<'a> {
    name: &'a str,
    view: usize,
    collectives: Vec<Call<'a>>,
}

pub fn page(report: &Report) -> Result<String, CheckError> {
    let (mut ranks, mut views) = (Vec::new(), Vec::new());
    for rank in &report.ranks {
        let schedule = resolve(rank.graph, &rank.plan.schedule)?;
        let view = View::new(rank, &schedule)?;
        let view = views.iter().position(|other| *other == view).unwrap_or_else(|| {
            views.push(view);
            views.len() - 1
        });
        let collectives = collectives::calls(rank, &schedule);
        ranks.push(RankEntry { name: &rank.name, view, collectives });
    }
    let curve = report.curve.iter().map(|point| CurvePoint {
        budget: Exact(point.budget_bytes),
        label: lowwater::size::show_at_least(point.budget_bytes),
        cost: point.added_cost,
        flops: point.added_flops,
    });
    let data = Data { notes: report.notes, curve: curve.collect(), ranks, views };
    // Inside a script element only `<` means anything to HTML, and JSON has it only in strings.
    let data = serde_json::to_string(&data).expect("plain data").replace('<', "\\u003c");
    let style = include_str!("page/style.css");
    Ok(format!(include_str!("page/page.html"), style = style, data = data, script = SCRIPT))
}
