//! The report and the trade-off curve of a training step.

use lowwater::{Bounded, Limits, Options, Point, format};
use lowwater_report::{Figures, Rank, Report};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::planning::Graph;
use crate::{bad_input, interruptible};

/// A budget, the peak within it, and the added cost and FLOPs.
type Row = (u64, u64, f64, f64);

/// Plans a graph at a range of budgets, from `least` to `most` at the widest.
#[pyfunction]
#[pyo3(signature = (graph, *, least=0, most=None, progress=None))]
pub fn sweep(
    py: Python,
    graph: &Graph,
    least: u64,
    most: Option<u64>,
    progress: Option<Bound<PyAny>>,
) -> PyResult<Vec<Row>> {
    let graph = &*graph.0;
    let points = interruptible::run(py, progress.as_ref(), |cancel, progress| {
        let limits = Limits { cancel: Some(cancel), progress: Some(progress), ..Limits::default() };
        let options = Options::default().with_limits(limits);
        lowwater::sweep(&[(graph, Bounded::Peak)], least..=most.unwrap_or(u64::MAX), &options)
    })?;
    let points = points.map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
    Ok(points.iter().map(|p| (p.budget_bytes, p.used_bytes, p.added_cost, p.added_flops)).collect())
}

/// The attributes of a `lowwater.Plan` that its page shows.
#[derive(FromPyObject)]
pub struct ShownPlan {
    graph: Py<Graph>,
    plan_json: String,
    unplanned: Py<Graph>,
    backward_phase: u32,
    peak_bytes: u64,
    plain_peak_bytes: u64,
    budget_bytes: u128,
    floor_bytes: u64,
    extra_cost: f64,
    extra_flops: f64,
}

/// The HTML page of a plan.
#[pyfunction]
pub fn report(
    py: Python,
    shown: ShownPlan,
    curve: Vec<Row>,
    notes: Vec<String>,
) -> PyResult<String> {
    let (graph, unplanned) = (&*shown.graph.get().0, &*shown.unplanned.get().0);
    let plan = format::plan_from_json(&shown.plan_json).map_err(bad_input)?;
    let figures = Figures {
        peak_bytes: shown.peak_bytes,
        plain_peak_bytes: shown.plain_peak_bytes,
        floor_bytes: shown.floor_bytes,
        added_cost: shown.extra_cost,
        added_flops: shown.extra_flops,
    };
    let ranks = plan.ranks.iter().map(|plan| Rank {
        unplanned,
        budget_bytes: shown.budget_bytes.try_into().ok(),
        backward_phase: Some(shown.backward_phase),
        figures: Some(figures),
        ..Rank::new("A training step", graph, plan)
    });
    let point = |(budget_bytes, used_bytes, added_cost, added_flops)| Point {
        budget_bytes,
        used_bytes,
        added_cost,
        added_flops,
    };
    let curve: Vec<_> = curve.into_iter().map(point).collect();
    let report = Report { ranks: ranks.collect(), curve: &curve, notes: &notes };
    py.detach(|| report.to_html()).map_err(bad_input)
}
