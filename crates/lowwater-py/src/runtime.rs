//! What `lowwater.Session` is built on. Tensors cross as a type's name, a shape and bytes.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use lowwater::deploy::DeployError;
use lowwater::{Goal, Limits, Options};
use lowwater_onnx::{Dims, ElementType, Extent, ModelFile, OnnxError, Port, Signature, TensorType};
use lowwater_runtime::{Executor, Resizable, RuntimeError, Session, Settings};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes};

use crate::{bad_input, interruptible};

pyo3::import_exception!(lowwater.errors, BudgetError);

/// The planner's effort where a run waits for it, and no budget is at stake.
const HURRIED_EFFORT: f64 = 0.05;

type Input<'py> = (String, String, Vec<usize>, Bound<'py, PyBytes>);
type Output<'py> = (String, Vec<usize>, Bound<'py, PyByteArray>);
type Declared = (String, Option<String>, Option<Vec<Py<PyAny>>>);

/// A model's file, and its session at any sizes.
#[pyclass]
pub struct Runtime {
    path: PathBuf,
    signature: Signature,
    dims: Dims,
    executor: Executor,
    threads: Option<NonZeroUsize>,
    goal: Goal,
    onnxruntime: Option<PathBuf>,
    sessions: Resizable,
}

#[pymethods]
impl Runtime {
    #[new]
    #[pyo3(signature = (path, *, dims, executor, threads, onnxruntime, budget))]
    fn new(
        py: Python,
        path: PathBuf,
        dims: Dims,
        executor: &str,
        threads: Option<NonZeroUsize>,
        onnxruntime: Option<PathBuf>,
        budget: Option<&str>,
    ) -> PyResult<Self> {
        let executor = executor.parse().map_err(bad_input)?;
        let goal = budget.map_or(Ok(Goal::default()), str::parse);
        let goal = goal.map_err(|cause| bad_input(format!("cannot read the budget: {cause}")))?;
        let file = ModelFile::open(&path).map_err(|error| raise(&path, error.into()))?;
        let signature = file.signature().map_err(|error| raise(&path, error.into()))?;
        let sessions = Resizable::new(file);
        let extents = signature.inputs.iter().flat_map(|input| input.shape.iter().flatten());
        let is_sized = extents.into_iter().all(|extent| match extent {
            Extent::Fixed(_) => true,
            Extent::Open(name) => dims.contains_key(name),
        });
        let mut runtime =
            Self { path, signature, dims, executor, threads, goal, onnxruntime, sessions };
        if is_sized {
            runtime.load(py, runtime.dims.clone())?;
        }
        Ok(runtime)
    }

    /// The name, element type and shape of each input, and of each output.
    fn signature(&self, py: Python) -> PyResult<(Vec<Declared>, Vec<Declared>)> {
        let extent = |extent: &Extent| match extent {
            Extent::Fixed(size) => size.into_py_any(py),
            Extent::Open(name) => name.into_py_any(py),
        };
        let declared = |port: &Port| {
            let shape =
                port.shape.as_ref().map(|shape| shape.iter().map(extent).collect::<PyResult<_>>());
            Ok((port.name.clone(), port.element.map(|e| e.to_string()), shape.transpose()?))
        };
        let all = |ports: &[Port]| ports.iter().map(declared).collect::<PyResult<_>>();
        Ok((all(&self.signature.inputs)?, all(&self.signature.outputs)?))
    }

    /// The outputs at the positions `wanted`.
    fn run<'py>(
        &mut self,
        py: Python<'py>,
        inputs: Vec<Input<'py>>,
        wanted: Vec<usize>,
    ) -> PyResult<Vec<Output<'py>>> {
        let path = self.path.clone();
        let shapes: Vec<_> = inputs.iter().map(|input| (&input.0[..], &input.2[..])).collect();
        let dims = self.signature.bind(&shapes, self.dims.clone());
        let session = self.load(py, dims.map_err(|error| raise(&path, error.into()))?)?;
        for (name, element, shape, bytes) in inputs {
            let set = match ElementType::from_name(&element) {
                Some(element) => {
                    session.set_input(&name, &TensorType { element, shape }, bytes.as_bytes())
                }
                None => {
                    Err(RuntimeError::Input { name, cause: format!("{element} is not supported") })
                }
            };
            set.map_err(|error| raise(&path, error))?;
        }
        let outputs = py.detach(|| session.run().map(Vec::from_iter));
        let outputs = outputs.map_err(|error| raise(&path, error))?;
        let chosen = wanted.into_iter().filter_map(|index| outputs.get(index));
        let copies = chosen.map(|output| {
            let bytes = PyByteArray::new(py, output.bytes);
            (output.ty.element.to_string(), output.ty.shape.clone(), bytes)
        });
        Ok(copies.collect())
    }

    /// The bytes of the arena, of the weights and of ONNX Runtime, once there is a plan.
    fn footprint(&self) -> Option<(u64, u64, Option<u64>)> {
        let footprint = self.sessions.current()?.footprint();
        Some((footprint.arena_bytes, footprint.weight_bytes, footprint.onnxruntime_bytes))
    }

    /// The name, kind, back end and seconds of each step.
    fn profile(&self) -> Vec<(&str, &str, &str, f64)> {
        let steps = self.sessions.current().into_iter().flat_map(Session::profile);
        steps.map(|step| (step.name, step.kind, step.backend, step.time.as_secs_f64())).collect()
    }
}

impl Runtime {
    fn load(&mut self, py: Python, dims: Dims) -> PyResult<&mut Session> {
        let is_hurried = dims != self.dims && self.goal == Goal::default();
        let effort = if is_hurried { HURRIED_EFFORT } else { 1.0 };
        let settings = Settings {
            executor: self.executor,
            threads: self.threads,
            planning: Options::new(self.goal).with_limits(Limits::default().scaled(effort)),
            onnxruntime: self.onnxruntime.clone(),
        };
        let sessions = &mut self.sessions;
        let session = if sessions.knows(&dims) {
            sessions.resize(dims, &settings)
        } else {
            interruptible::run(py, None, move |cancel, _| {
                let limits = Limits { cancel: Some(cancel), ..settings.planning.limits };
                let planning = settings.planning.with_limits(limits);
                sessions.resize(dims, &Settings { planning, ..settings })
            })?
        };
        session.map_err(|error| raise(&self.path, error))
    }
}

fn raise(path: &std::path::Path, error: RuntimeError) -> PyErr {
    let message = format!("{}: {error}", path.display());
    match error {
        RuntimeError::Plan(DeployError::OverBudget(over)) => {
            BudgetError::new_err((message, over.least.arena_bytes))
        }
        RuntimeError::Model(OnnxError::Io(cause)) | RuntimeError::System { cause, .. } => {
            std::io::Error::new(cause.kind(), message).into()
        }
        RuntimeError::Failed { .. } => PyRuntimeError::new_err(message),
        _ => bad_input(message),
    }
}
