//! What `lowwater.Session` is built on. Tensors cross as a type's name, a shape and bytes.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use lowwater::deploy::DeployError;
use lowwater::{Goal, Limits, Options};
use lowwater_onnx::{
    Data, Dims, ElementType, Extent, ModelFile, OnnxError, Port, Signature, Tensor, TensorType,
};
use lowwater_runtime::{Executor, Resizable, RuntimeError, Session, Settings};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict};

use crate::{bad_input, interruptible};

pyo3::import_exception!(lowwater.errors, BudgetError);

/// The planner's effort where a run waits for it, and no budget is at stake.
const HURRIED_EFFORT: f64 = 0.05;

type Input<'py> = (String, String, Vec<usize>, Bound<'py, PyBytes>);
type Typed<'a> = (&'a str, TensorType, &'a [u8]);
type Output<'py> = (String, Vec<usize>, Bound<'py, PyByteArray>);
type Declared = (String, Option<String>, Option<Vec<Py<PyAny>>>);

/// A model's file, and its session at any sizes.
#[pyclass]
pub struct Runtime {
    path: PathBuf,
    file: Arc<ModelFile>,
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
    #[pyo3(signature = (model, *, dims, executor, threads, onnxruntime, budget))]
    fn new(
        py: Python,
        model: &Bound<PyAny>,
        dims: Dims,
        executor: &str,
        threads: Option<NonZeroUsize>,
        onnxruntime: Option<PathBuf>,
        budget: Option<&str>,
    ) -> PyResult<Self> {
        let executor = executor.parse().map_err(bad_input)?;
        let goal = budget.map_or(Ok(Goal::default()), str::parse);
        let goal = goal.map_err(|cause| bad_input(format!("cannot read the budget: {cause}")))?;
        let (path, file) = if let Ok(bytes) = model.cast::<PyBytes>() {
            let file = ModelFile::from_bytes(bytes.as_bytes().to_vec());
            (file.path().to_owned(), file)
        } else {
            let path: PathBuf = model.extract()?;
            let file = ModelFile::open(&path).map_err(|error| raise(&path, error.into()))?;
            (path, file)
        };
        let signature = file.signature().map_err(|error| raise(&path, error.into()))?;
        let sessions = Resizable::new(file.clone());
        let extents = signature.inputs.iter().flat_map(|input| input.shape.iter().flatten());
        let is_sized = extents.into_iter().all(|extent| match extent {
            Extent::Fixed(_) => true,
            Extent::Open(name) => dims.contains_key(name),
        });
        let mut runtime =
            Self { path, file, signature, dims, executor, threads, goal, onnxruntime, sessions };
        // If the elements of an input decide a shape, the plan must wait for the first run.
        if is_sized
            && let Err(error) = runtime.load(py, runtime.dims.clone()).map(drop)
            && runtime.sessions.deciding_inputs().is_empty()
        {
            return Err(error);
        }
        Ok(runtime)
    }

    /// The name, element type and shape of each input, overridable initializer and output.
    fn signature(&self, py: Python) -> PyResult<[Vec<Declared>; 3]> {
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
        let Signature { inputs, overridable, outputs } = &self.signature;
        Ok([all(inputs)?, all(overridable)?, all(outputs)?])
    }

    /// What the model says of itself, under ONNX Runtime's names.
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let metadata = self.file.metadata().map_err(|error| raise(&self.path, error.into()))?;
        let fields = PyDict::new(py);
        fields.set_item("producer_name", metadata.producer_name)?;
        fields.set_item("graph_name", metadata.graph_name)?;
        fields.set_item("domain", metadata.domain)?;
        fields.set_item("description", metadata.description)?;
        fields.set_item("graph_description", metadata.graph_description)?;
        // This is how ONNX Runtime says that there is none.
        fields.set_item("version", metadata.version.unwrap_or(i64::MAX))?;
        fields.set_item("custom_metadata_map", metadata.custom)?;
        Ok(fields)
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
        let defaults = self.signature.overridable.iter().map(|port| &port.name);
        let overridden: BTreeSet<_> =
            defaults.filter(|&name| inputs.iter().any(|input| input.0 == *name)).cloned().collect();
        let dims = if overridden.is_empty() {
            self.signature.bind(&shapes, self.dims.clone())
        } else {
            self.signature.overriding(&overridden).bind(&shapes, self.dims.clone())
        };
        self.sessions.override_initializers(overridden);
        let dims = dims.map_err(|error| raise(&path, error.into()))?;
        let inputs = inputs.iter().map(typed).collect::<Result<Vec<_>, _>>();
        let mut inputs = inputs.map_err(|error| raise(&path, error))?;
        self.fix_deciding_inputs(py, &dims, &inputs)?;
        inputs.retain(|input| !self.sessions.deciding_inputs().contains(input.0));
        let session = self.load(py, dims)?;
        for (name, ty, bytes) in inputs {
            session.set_input(name, &ty, bytes).map_err(|error| raise(&path, error))?;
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
    /// Plans with the elements of each input that decides a shape. A refusal may reveal more.
    fn fix_deciding_inputs(&mut self, py: Python, dims: &Dims, inputs: &[Typed]) -> PyResult<()> {
        loop {
            let deciding = self.sessions.deciding_inputs();
            let count = deciding.len();
            let fixed = inputs.iter().filter(|input| deciding.contains(input.0));
            let fixed = fixed.map(|(name, ty, bytes)| {
                (name.to_string(), Tensor { ty: ty.clone(), data: Data::Memory((*bytes).into()) })
            });
            let fixed = fixed.collect();
            self.sessions.fix_inputs(fixed);
            let result = self.load(py, dims.clone()).map(drop);
            if self.sessions.deciding_inputs().len() == count {
                return result;
            }
        }
    }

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

fn typed<'a>((name, element, shape, bytes): &'a Input) -> Result<Typed<'a>, RuntimeError> {
    let Some(element) = ElementType::from_name(element) else {
        let cause = format!("{element} is not supported");
        return Err(RuntimeError::Input { name: name.clone(), cause });
    };
    Ok((name, TensorType { element, shape: shape.clone() }, bytes.as_bytes()))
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
