//! `lowwater._core`: the planner, the checker and the command line, for the Python package.

mod cluster;
mod interruptible;
mod runtime;
mod segmenting;
mod showing;

use lowwater::graph::{Graph, OpId};
use lowwater::plan::Plan;
use lowwater::{Goal, Limits, Options, PlanError, Strategy, collectives, format};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

fn bad_input(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn read_graph(py: Python, text: &str) -> PyResult<Graph> {
    // A rank that is planned alone cannot agree on another order with the others.
    py.detach(|| format::graph_from_json(text).map(collectives::keep_given_order))
        .map_err(bad_input)
}

fn op_ids(graph: &Graph, indices: &[i64]) -> PyResult<Vec<OpId>> {
    let count = graph.ops().len();
    let id = |&index: &i64| match usize::try_from(index) {
        Ok(index) if index < count => Ok(OpId::new(index)),
        _ => Err(bad_input(format!("there is no operator {index}: the graph has {count}"))),
    };
    indices.iter().map(id).collect()
}

fn goal(budget: Option<i128>, percent: Option<f64>, least: bool) -> PyResult<Goal> {
    match (budget, percent, least) {
        (None, None, false) => Ok(Goal::WithinForward),
        (Some(bytes @ ..0), None, false) => {
            Err(bad_input(format!("the budget {bytes} is negative")))
        }
        (Some(bytes), None, false) => Ok(Goal::Budget(u64::try_from(bytes).unwrap_or(u64::MAX))),
        (None, Some(percent), false) => Ok(Goal::Percent(percent)),
        (None, None, true) => Ok(Goal::LeastPeak),
        _ => Err(bad_input("give only one of budget, percent and least")),
    }
}

/// Plans a graph. If it does not fit, the result holds the plan with the least peak.
#[pyfunction]
#[pyo3(signature = (
    graph_json, *, budget=None, percent=None, least=false, strategy="search", known=None,
    reuse=false, effort=1.0, progress=None,
))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
fn plan<'py>(
    py: Python<'py>,
    graph_json: &str,
    budget: Option<i128>,
    percent: Option<f64>,
    least: bool,
    strategy: &str,
    known: Option<Vec<i64>>,
    reuse: bool,
    effort: f64,
    progress: Option<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyDict>> {
    let strategy = match strategy {
        "search" => Strategy::Search,
        "checkpoints" => Strategy::Checkpoints,
        other => {
            return Err(bad_input(format!(
                "the strategy must be \"search\" or \"checkpoints\", but is {other:?}"
            )));
        }
    };
    let goal = goal(budget, percent, least)?;
    let graph = read_graph(py, graph_json)?;
    let known = known.and_then(|indices| op_ids(&graph, &indices).ok());
    let options = Options { strategy, known: known.as_deref(), reuse, ..Options::new(goal) };

    let planned = interruptible::run(py, progress.as_ref(), |cancel, report| {
        let (cancel, progress) = (Some(cancel), Some(report));
        let limits = Limits { effort, cancel, progress, ..Limits::default() };
        lowwater::plan(&graph, &options.with_limits(limits))
    })?;
    let (outcome, proved, op) = match planned {
        Ok(outcome) => (outcome, None, None),
        Err(PlanError::CannotFit(short)) => (short.least, Some(true), Some(short.op)),
        Err(PlanError::NoFitFound(short)) => (short.least, Some(false), Some(short.op)),
        Err(error @ PlanError::Refused(_)) => {
            return Err(PyRuntimeError::new_err(error.to_string()));
        }
        Err(error) => return Err(bad_input(error)),
    };
    let schedule: Vec<_> = outcome.schedule.iter().map(|op| op.index()).collect();
    let checkpoints: Option<Vec<_>> =
        outcome.checkpoints.map(|chosen| chosen.tensors.iter().map(|t| t.index()).collect());
    let result = PyDict::new(py);
    result.set_item("fits", proved.is_none())?;
    result.set_item("proved", proved == Some(true))?;
    result.set_item("schedule", schedule)?;
    result.set_item("peak_bytes", outcome.plan.peak_bytes)?;
    result.set_item("plain_peak_bytes", outcome.plain_peak_bytes)?;
    result.set_item("floor_bytes", outcome.floor_bytes)?;
    result.set_item("added_cost", outcome.added_cost)?;
    result.set_item("added_flops", outcome.added_flops)?;
    result.set_item("added_cost_bound", outcome.added_cost_bound)?;
    result.set_item("stop", outcome.stop.name())?;
    result.set_item("peak_op", op.or(outcome.peak_op).map(OpId::index))?;
    result.set_item("checkpoints", checkpoints)?;
    result.set_item("plan_json", format::plan_to_json(&Plan { ranks: vec![outcome.plan] }))?;
    Ok(result)
}

/// Replays a schedule of operator indices, and returns its peak in bytes.
#[pyfunction]
fn check(py: Python, graph_json: &str, schedule: Vec<i64>) -> PyResult<u64> {
    let graph = read_graph(py, graph_json)?;
    let schedule = op_ids(&graph, &schedule)?;
    let proof = py.detach(|| lowwater::check::replay(&graph, &schedule)).map_err(bad_input)?;
    Ok(proof.peak_bytes)
}

/// Reads a size such as "2GiB" as bytes.
#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    lowwater::size::parse(text).map_err(bad_input)
}

/// Writes a file as the command does.
#[pyfunction]
fn write_file(py: Python, path: std::path::PathBuf, text: &str) -> std::io::Result<()> {
    py.detach(|| lowwater_cli::write_file(&path, text.as_bytes()))
}

/// Runs the `lowwater` command on `argv`, whose first item is the program's name.
#[pyfunction]
#[pyo3(name = "main")]
fn run_command(py: Python, argv: Vec<std::ffi::OsString>) -> i32 {
    py.detach(|| lowwater_cli::run(argv))
}

#[pymodule]
mod _core {
    #[pymodule_export]
    use super::cluster::{Hierarchy, cut, dendrogram, hdbscan, linkage, spanning_tree};
    #[pymodule_export]
    use super::runtime::Runtime;
    #[pymodule_export]
    use super::segmenting::segment;
    #[pymodule_export]
    use super::showing::{report, sweep};
    #[pymodule_export]
    use super::{check, parse_size, plan, run_command, write_file};
}
