//! What the recorder needs of torch. Python supplies it, so no private name of torch is here.

use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

use super::fields;

/// The attributes of `lowwater.torch.recording.bindings`, which documents them.
#[derive(FromPyObject)]
pub struct Torch {
    pub tensor_type: Py<PyAny>,
    pub parameter_type: Py<PyAny>,
    pub fake_type: Py<PyAny>,
    pub alias: Py<PyAny>,
    pub reinterpret: Py<PyAny>,
    pub samples: Py<PyAny>,
    pub sort_of: Py<PyAny>,
    pub is_outside_function: Py<PyAny>,
    pub default_dtype: Py<PyAny>,
    pub set_default_dtype: Py<PyAny>,
    pub set_frame_hook: Py<PyAny>,
    pub describe: Py<PyAny>,
    pub window: Py<PyAny>,
    pub copy_bytes: Py<PyAny>,
    pub empty_bytes: Py<PyAny>,
    pub zero_bytes: Py<PyAny>,
    pub checksum: Py<PyAny>,
    pub as_recorded: Py<PyAny>,
    pub addresses: Py<PyAny>,
    pub running_sequence_number: Py<PyAny>,
    pub prepare_overwriting: Py<PyAny>,
    pub free_bytes: Py<PyAny>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

/// Tells the recorder where torch's functions are.
#[pyfunction]
pub fn connect_torch(py: Python, bindings: Torch) -> PyResult<()> {
    fields::find(py, &bindings.samples.call0(py)?.extract::<Vec<_>>(py)?)?;
    TORCH.get_or_init(py, || bindings);
    Ok(())
}

pub fn torch(py: Python<'_>) -> PyResult<&'static Torch> {
    TORCH.get(py).ok_or_else(|| PyRuntimeError::new_err("call connect_torch first"))
}

impl Torch {
    pub fn is_plain_type(&self, kind: &Bound<PyAny>) -> bool {
        kind.is(&self.tensor_type) || kind.is(&self.parameter_type)
    }

    /// Whether it is a subclass with a `__torch_dispatch__` of its own.
    pub fn intercepts_calls(&self, kind: &Bound<PyAny>) -> bool {
        let handler =
            |kind: &Bound<PyAny>| kind.getattr("__torch_dispatch__").ok().map(|it| it.as_ptr());
        !self.is_plain_type(kind) && handler(kind) != handler(self.tensor_type.bind(kind.py()))
    }
}

/// `Python::attach`, for when torch may have let go of the interpreter behind PyO3's back.
pub fn attach_in_kernel<T>(work: impl FnOnce(Python) -> T) -> T {
    // SAFETY: it is called only while Python runs a step, and the calls are paired.
    let held = unsafe { pyo3::ffi::PyGILState_Ensure() };
    scopeguard::defer!(unsafe { pyo3::ffi::PyGILState_Release(held) });
    Python::attach(work)
}

/// Calls Python code of ours, which Dynamo must not take for part of a compiled function.
pub fn untraced<'py>(
    function: &Bound<'py, PyAny>,
    args: impl PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    without_frame_hook(function.py(), || function.call1(args))
}

/// The same, for hooks that torch calls.
#[pyfunction]
#[pyo3(name = "untraced", signature = (function, /, *args, **kwargs))]
pub fn call_untraced<'py>(
    function: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    without_frame_hook(function.py(), || function.call(args, kwargs))
}

fn without_frame_hook<T>(py: Python, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let set_hook = torch(py)?.set_frame_hook.bind(py);
    let hook = set_hook.call1((py.None(),))?;
    let result = work();
    if !hook.is_none() {
        set_hook.call1((hook,))?;
    }
    result
}
