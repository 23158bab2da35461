//! Courses, their graphs and their guides, as Python holds them.

use std::sync::Arc;

use lowwater::check::replay_with;
use lowwater::graph::OpId;
use lowwater_record as record;
use pyo3::prelude::*;

use crate::bad_input;
use crate::planning::{Graph, TransferRow, op_ids, transfer};

/// Bytes that tell, with no search, how a course stands to a budget.
#[pyclass(frozen, get_all, module = "lowwater._core")]
pub struct Needs {
    plain: u64,
    plain_forward: u64,
    lean_forward: u64,
    online: u64,
    floor: u64,
    largest: u64,
    growth: u64,
}

impl From<record::Needs> for Needs {
    fn from(needs: record::Needs) -> Self {
        let record::Needs { plain, plain_forward, lean_forward, online, floor, largest, growth } =
            needs;
        Self { plain, plain_forward, lean_forward, online, floor, largest, growth }
    }
}

/// What happened in one step.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Course(pub Arc<record::Course>);

#[pymethods]
impl Course {
    #[getter]
    fn identity(&self) -> u64 {
        self.0.identity()
    }

    #[getter]
    fn flops(&self) -> u64 {
        self.0.flops()
    }

    /// Of all its values.
    #[getter]
    fn bytes(&self) -> u64 {
        self.0.bytes()
    }

    fn needs(&self) -> Needs {
        self.0.needs().into()
    }

    fn begins(&self, other: &Self) -> bool {
        self.0.begins(&other.0)
    }

    fn resembles(&self, other: &Self) -> bool {
        self.0.resembles(&other.0)
    }

    fn is_no_larger_than(&self, other: &Self) -> bool {
        self.0.is_no_larger_than(&other.0)
    }

    fn covering(&self, other: &Self) -> Self {
        Self(Arc::new(record::Course::clone(&self.0).covering(&other.0)))
    }

    /// As a graph, with `reserve` more bytes at each moment. `far` is as in a graph file.
    fn lower(&self, reserve: u64, far: &Bound<PyAny>) -> PyResult<Lowered> {
        let far = pythonize::depythonize(far).map_err(bad_input)?;
        record::Lowered::new(self.0.clone(), reserve, far).map(Lowered).map_err(bad_input)
    }

    /// As a graph whose forward has nothing but its calls.
    fn lower_bare(&self) -> PyResult<Lowered> {
        record::Lowered::bare(self.0.clone()).map(Lowered).map_err(bad_input)
    }
}

/// What to repeat and what to drop at each moment of a course.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Guide(pub Arc<record::Guide>);

/// A course as a graph.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Lowered(record::Lowered);

impl Lowered {
    fn op(&self, index: i64) -> PyResult<OpId> {
        Ok(op_ids(self.0.graph(), &[index])?[0])
    }
}

#[pymethods]
impl Lowered {
    #[getter]
    fn graph(&self) -> Graph {
        Graph(self.0.graph().clone())
    }

    fn schedule(&self, guide: &Guide) -> Vec<usize> {
        self.0.schedule(&guide.0).into_iter().map(OpId::index).collect()
    }

    #[pyo3(signature = (schedule, transfers=Vec::new()))]
    fn guide(&self, schedule: Vec<i64>, transfers: Vec<TransferRow>) -> PyResult<Guide> {
        let (graph, transfers) = (self.0.graph(), Vec::from_iter(transfers.iter().map(transfer)));
        let schedule = op_ids(graph, &schedule)?;
        replay_with(graph, &schedule, &transfers).map_err(bad_input)?;
        Ok(Guide(Arc::new(self.0.guide(&schedule, &transfers))))
    }

    fn describe(&self, op: i64) -> PyResult<String> {
        Ok(self.0.describe(self.op(op)?))
    }

    fn listing(&self, guide: &Guide) -> String {
        self.0.listing(&guide.0)
    }

    fn idle(&self, op: i64) -> PyResult<Option<(u64, String)>> {
        Ok(self.0.idle(self.op(op)?))
    }
}
