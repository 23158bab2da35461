//! What `lowwater.Session` is built on. Tensors cross as buffers, and are not copied.

use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use lowwater::deploy::DeployError;
use lowwater::{Goal, Limits, Options};
use lowwater_onnx::{Dims, ElementType, Extent, ModelFile, OnnxError, Port, Signature, TensorType};
use lowwater_runtime::{Executor, Input, OwnedOutput, Resizable, RuntimeError, Settings};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use pyo3::{IntoPyObjectExt, ffi};

use crate::{bad_input, interruptible};

pyo3::import_exception!(lowwater.errors, BudgetError);
pyo3::import_exception!(lowwater.errors, UnplannableError);

/// A name, an element type, a shape and the bytes.
type Fed<'py> = (String, String, Vec<usize>, Bound<'py, PyAny>);
type Declared = (String, Option<String>, Option<Vec<Py<PyAny>>>);

/// An output's bytes, which an array takes over as they are.
#[pyclass]
pub struct Output {
    output: OwnedOutput,
}

#[pymethods]
impl Output {
    #[getter]
    fn element(&self) -> String {
        self.output.ty.element.to_string()
    }

    #[getter]
    fn shape(&self) -> &[usize] {
        &self.output.ty.shape
    }

    unsafe fn __getbuffer__(
        this: Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = &mut *this.borrow_mut().output.bytes;
        let (start, len) = (bytes.as_mut_ptr().cast(), bytes.len() as isize);
        // SAFETY: the view holds a reference to `this`, whose bytes never move or are used again.
        let status = unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}

/// A model's file, and its session at any sizes.
#[pyclass]
pub struct Runtime {
    path: PathBuf,
    file: Arc<ModelFile>,
    executor: Executor,
    threads: Option<NonZeroUsize>,
    goal: Goal,
    session: Resizable,
    /// Of the last run's inputs.
    types: Vec<TensorType>,
}

#[pymethods]
impl Runtime {
    #[new]
    #[pyo3(signature = (model, *, folder, dims, executor, threads, onnxruntime, budget))]
    fn new(
        model: &Bound<PyAny>,
        folder: Option<PathBuf>,
        dims: Dims,
        executor: &str,
        threads: Option<NonZeroUsize>,
        onnxruntime: Option<PathBuf>,
        budget: Option<&str>,
    ) -> PyResult<Self> {
        let py = model.py();
        let executor = executor.parse().map_err(bad_input)?;
        let goal = budget.map_or(Ok(Goal::default()), str::parse);
        let goal = goal.map_err(|cause| bad_input(format!("cannot read the budget: {cause}")))?;
        let (path, file) = if let Ok(bytes) = model.cast::<PyBytes>() {
            let file = ModelFile::from_bytes(bytes.as_bytes().to_vec(), folder.as_deref());
            let file = file.map_err(bad_input)?;
            (file.path().to_owned(), file)
        } else {
            let path: PathBuf = model.extract()?;
            let file = ModelFile::open(&path).map_err(|error| raise(&path, error.into()))?;
            (path, file)
        };
        let settings = Settings { executor, threads, planning: Options::new(goal), onnxruntime };
        let session = Resizable::new(file.clone(), dims.clone(), &settings);
        let mut session = session.map_err(|error| raise(&path, error))?;
        let inputs = session.signature().inputs.clone();
        let types: Option<Result<Vec<_>, _>> =
            inputs.iter().map(|port| port.sized(&dims)).collect();
        let types =
            types.transpose().map_err(|cause| bad_input(format!("{}: {cause}", path.display())))?;
        if let Some(types) = &types {
            let inputs: Vec<_> = inputs.iter().map(|port| &port.name[..]).zip(types).collect();
            let loaded = heeding_signals(py, settings, |settings| session.load(&inputs, settings))?;
            loaded.map_err(|error| raise(&path, error))?;
        }
        Ok(Self { path, file, executor, threads, goal, session, types: types.unwrap_or_default() })
    }

    /// The model as it was given, but that a path is absolute.
    fn source(&self, py: Python) -> PyResult<Py<PyAny>> {
        match self.file.bytes() {
            Some(bytes) => PyBytes::new(py, bytes).into_py_any(py),
            None => self.file.path().as_os_str().into_py_any(py),
        }
    }

    /// The names of the main graph's initializers.
    fn initializers(&self) -> Vec<String> {
        self.session.signature().initializers.clone()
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
        let Signature { inputs, overridable, outputs, .. } = self.session.signature();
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

    /// All outputs, in the file's order.
    fn run(&mut self, py: Python, feed: Vec<Fed>) -> PyResult<Vec<Output>> {
        let buffers = feed.iter().map(|fed| PyUntypedBuffer::get(&fed.3));
        let buffers = buffers.collect::<PyResult<Vec<_>>>()?;
        let types = feed.iter().zip(&buffers).map(|(fed, buffer)| tensor_type(fed, buffer));
        let types = types.collect::<Result<Vec<_>, _>>().map_err(|it| raise(&self.path, it))?;
        let lend = |((fed, ty), buffer): ((_, _), &PyUntypedBuffer)| {
            let ((name, ..), (start, len)): (&Fed, _) =
                (fed, (buffer.buf_ptr(), buffer.len_bytes()));
            // SAFETY: it is contiguous, and `buffers` keeps it alive. As with ONNX Runtime, no
            // other thread may write to it during the run.
            let bytes = if len == 0 {
                &[]
            } else {
                unsafe { std::slice::from_raw_parts(start.cast(), len) }
            };
            Input { name, ty, bytes }
        };
        let inputs: Vec<_> = feed.iter().zip(&types).zip(&buffers).map(lend).collect();

        let has_budget = self.goal != Goal::default();
        let limits =
            Limits::default().scaled(if has_budget { 1.0 } else { Resizable::HURRIED_EFFORT });
        let planning = Options::new(self.goal).with_limits(limits);
        let (executor, threads) = (self.executor, self.threads);
        let settings = Settings { executor, threads, planning, onnxruntime: None };
        let session = &mut self.session;
        let outputs = if has_budget && types != self.types {
            heeding_signals(py, settings, |settings| session.run(&inputs, settings))?
        } else {
            py.detach(|| session.run(&inputs, &settings))
        };
        let outputs = outputs.map_err(|error| raise(&self.path, error))?;
        self.types = types;
        Ok(outputs.into_iter().map(|output| Output { output }).collect())
    }

    /// The bytes of the arena, of the weights and of ONNX Runtime, once there is a plan.
    fn footprint(&self) -> Option<(u64, u64, Option<u64>)> {
        let footprint = self.session.footprint()?;
        Some((footprint.arena_bytes, footprint.weight_bytes, footprint.onnxruntime_bytes))
    }

    /// The name, kind, back end and seconds of each step.
    fn profile(&self) -> Vec<(&str, &str, &str, f64)> {
        let steps = self.session.profile();
        steps.map(|step| (step.name, step.kind, step.backend, step.time.as_secs_f64())).collect()
    }
}

/// Does work that may search for long, so that Ctrl-C ends the search.
fn heeding_signals<T: Send>(
    py: Python,
    settings: Settings,
    work: impl FnOnce(&Settings) -> T + Send,
) -> PyResult<T> {
    interruptible::run(py, None, move |cancel, _| {
        let limits = Limits { cancel: Some(cancel), ..settings.planning.limits };
        work(&Settings { planning: settings.planning.with_limits(limits), ..settings })
    })
}

fn tensor_type(
    (name, element, shape, _): &Fed,
    array: &PyUntypedBuffer,
) -> Result<TensorType, RuntimeError> {
    let cause = match ElementType::from_name(element) {
        Some(element) if array.is_c_contiguous() => {
            return Ok(TensorType { element, shape: shape.clone() });
        }
        Some(_) => "is not contiguous".into(),
        None => format!("{element} is not supported"),
    };
    Err(RuntimeError::Input { name: name.clone(), cause })
}

fn raise(path: &std::path::Path, error: RuntimeError) -> PyErr {
    let message = format!("{}: {error}", path.display());
    match error {
        RuntimeError::Plan(DeployError::OverBudget(over)) => {
            BudgetError::new_err((message, over.least.arena_bytes))
        }
        RuntimeError::OverBudget { least_bytes, .. } => {
            BudgetError::new_err((message, least_bytes))
        }
        RuntimeError::Unsupported { .. } | RuntimeError::Model(OnnxError::Shapeless { .. }) => {
            UnplannableError::new_err(message)
        }
        RuntimeError::Model(OnnxError::Io(cause)) | RuntimeError::System { cause, .. } => {
            std::io::Error::new(cause.kind(), message).into()
        }
        RuntimeError::Failed { .. } => PyRuntimeError::new_err(message),
        _ => bad_input(message),
    }
}
