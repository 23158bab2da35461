//! Graphs, and the search and the checker for their schedules.

use std::sync::Arc;

use lowwater::arena::lifetimes;
use lowwater::check::{replay, replay_with};
use lowwater::graph::{self, OpId};
use lowwater::plan::{Direction, Plan, Transfer};
use lowwater::schedule::transfers_for;
use lowwater::{Goal, Limits, Options, Outcome, PlanError, Strategy, collectives, format};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};

use crate::{bad_input, interruptible};

/// A validated graph.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Graph(pub Arc<graph::Graph>);

impl Graph {
    fn alone(graph: graph::Graph) -> Self {
        // A rank that is planned alone cannot agree on another order with the others.
        Self(Arc::new(collectives::keep_given_order(graph)))
    }
}

#[pymethods]
impl Graph {
    /// `spec` has the `tensors`, `ops` and `outputs` of a graph file.
    #[new]
    fn new(py: Python, spec: &Bound<PyAny>) -> PyResult<Self> {
        let spec = pythonize::depythonize(spec).map_err(bad_input)?;
        py.detach(|| graph::Graph::new(spec).map(Self::alone)).map_err(bad_input)
    }

    /// Reads the text of a graph file.
    #[classmethod]
    fn from_json(kind: &Bound<PyType>, text: &str) -> PyResult<Self> {
        kind.py().detach(|| format::graph_from_json(text).map(Self::alone)).map_err(bad_input)
    }

    /// The text of its file.
    fn to_json(&self) -> String {
        format::graph_to_json(&self.0)
    }

    /// The name, the writer's module and the bytes of a tensor, unless it is an input.
    fn tensor(&self, index: usize) -> Option<(&str, &str, u64)> {
        let tensor = self.0.tensors().get(index)?;
        let writer = self.0.op_spec(tensor.writer?);
        Some((&writer.name, &writer.module, tensor.bytes))
    }

    /// Its operators.
    fn __len__(&self) -> usize {
        self.0.ops().len()
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.0.spec() == other.0.spec()
    }

    fn __hash__(&self) -> usize {
        self.0.ops().len()
    }

    fn __reduce__<'py>(
        slf: &Bound<'py, Self>,
    ) -> PyResult<(Bound<'py, PyType>, (Bound<'py, PyAny>,))> {
        Ok((slf.get_type(), (pythonize::pythonize(slf.py(), slf.get().0.spec())?,)))
    }
}

pub fn op_ids(graph: &graph::Graph, indices: &[i64]) -> PyResult<Vec<OpId>> {
    let count = graph.ops().len();
    let id = |&index: &i64| match usize::try_from(index) {
        Ok(index) if index < count => Ok(OpId::new(index)),
        _ => Err(bad_input(format!("there is no operator {index}: the graph has {count}"))),
    };
    indices.iter().map(id).collect()
}

/// A tensor's index, whether it is reloaded, and the steps that the transfer starts and ends before.
pub type TransferRow = (usize, bool, usize, usize);

fn row(transfer: &Transfer) -> TransferRow {
    let is_reload = transfer.direction == Direction::Reload;
    (transfer.tensor.index(), is_reload, transfer.start, transfer.wait)
}

pub fn transfer(&(tensor, is_reload, start, wait): &TransferRow) -> Transfer {
    let direction = if is_reload { Direction::Reload } else { Direction::Offload };
    Transfer { tensor: tensor.into(), direction, start, wait }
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
    graph, *, budget=None, percent=None, least=false, strategy="search", known=None,
    reuse=false, effort=1.0, progress=None,
))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
pub fn plan<'py>(
    py: Python<'py>,
    graph: &Graph,
    budget: Option<i128>,
    percent: Option<f64>,
    least: bool,
    strategy: &str,
    known: Option<Vec<i64>>,
    reuse: bool,
    effort: f64,
    progress: Option<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyDict>> {
    let strategy: Strategy = strategy.parse().map_err(bad_input)?;
    let goal = goal(budget, percent, least)?;
    let graph = &*graph.0;
    let known = known.and_then(|indices| op_ids(graph, &indices).ok());
    let options = Options { strategy, known: known.as_deref(), reuse, ..Options::new(goal) };

    let planned = interruptible::run(py, progress.as_ref(), |cancel, report| {
        let (cancel, progress) = (Some(cancel), Some(report));
        let limits = Limits { effort, cancel, progress, ..Limits::default() };
        lowwater::plan(graph, &options.with_limits(limits))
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
    let checkpoints: Option<Vec<_>> = outcome
        .checkpoints
        .as_ref()
        .map(|chosen| chosen.tensors.iter().map(|t| t.index()).collect());
    let result = PyDict::new(py);
    result.set_item("fits", proved.is_none())?;
    result.set_item("proved", proved == Some(true))?;
    result.set_item("schedule", schedule)?;
    result.set_item("transfers", Vec::from_iter(outcome.transfers.iter().map(row)))?;
    result.set_item("kept_bytes", outcome.traffic.map(|_| kept_bytes(graph, &outcome)))?;
    result.set_item("repeats", outcome.schedule.len() - graph.ops().len())?;
    result.set_item("offloaded_bytes", outcome.traffic.map_or(0, |it| it.offloaded_bytes))?;
    result.set_item("traffic", outcome.traffic.map(|it| it.to_string()))?;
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

/// What the forward has made, and the backward finds near.
fn kept_bytes(graph: &graph::Graph, outcome: &Outcome) -> u64 {
    let turn = outcome.schedule.iter().position(|&op| graph.ops()[op].phase > 0);
    let copies = lifetimes(graph, &outcome.schedule, &outcome.transfers).into_iter();
    copies.filter(|copy| copy.first < turn && turn <= copy.last).map(|copy| copy.bytes).sum()
}

/// Replays a schedule of operator indices, and returns its peak in bytes. With a `budget`, and a
/// far place, it offloads what it can to meet that.
#[pyfunction]
#[pyo3(signature = (graph, schedule, budget=None))]
pub fn check(py: Python, graph: &Graph, schedule: Vec<i64>, budget: Option<u64>) -> PyResult<u64> {
    let graph = &*graph.0;
    let schedule = op_ids(graph, &schedule)?;
    let proof = py.detach(|| {
        let plain = replay(graph, &schedule)?;
        match budget.filter(|&bytes| plain.peak_bytes > bytes && graph.spec().far.is_some()) {
            Some(bytes) => replay_with(graph, &schedule, &transfers_for(graph, &schedule, bytes)),
            None => Ok(plain),
        }
    });
    Ok(proof.map_err(bad_input)?.peak_bytes)
}
