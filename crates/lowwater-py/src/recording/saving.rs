//! What autograd saves in place of a tensor, and what it gets back.

use std::sync::atomic::Ordering::Relaxed;

use lowwater_record::{Keeper, ValueId};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::recorder::Recorder;
use super::repeating::restore;
use super::sources::version;
use super::state::State;
use super::tensors::{Stored, Window};
use super::torch::{torch, untraced};

/// A claim on a value.
pub struct Handle {
    pub value: ValueId,
    keeper: Keeper,
    /// An alias of the tensor that was saved, until its value is dropped.
    pub tensor: Option<Py<PyAny>>,
    window: Window,
    /// The alias's version when it was dropped.
    last_version: u64,
}

impl Handle {
    pub fn drop_tensor(&mut self, py: Python) {
        if let Some(tensor) = self.tensor.take() {
            self.last_version = version(tensor.bind(py));
        }
    }
}

enum Content {
    Handle(usize),
    /// It is from outside the step, or of a kind that cannot be dropped.
    Tensor(Py<PyAny>),
}

/// A tensor that may be dropped, and made again when it is asked for.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Saved {
    recorder: Py<Recorder>,
    content: Content,
    version: u64,
}

impl Saved {
    pub fn new(
        recorder: &Bound<Recorder>,
        tensor: &Bound<PyAny>,
        keeper: Keeper,
    ) -> PyResult<Self> {
        let (py, shared) = (recorder.py(), &recorder.get().shared);
        let torch = torch(py)?;
        // A tensor that is not a leaf would hold the node that holds this.
        let alias = || torch.alias.call1(py, (&torch.tensor_type, tensor));
        let is_plain = torch.is_plain_type(&tensor.get_type());
        let stored = is_plain.then(|| Stored::of(tensor)).transpose()?.flatten();
        let mut state = shared.lock(py);
        let value = match &stored {
            Some(stored) if shared.is_recording.load(Relaxed) && !recorder.get().is_dozing() => {
                state.value_to_keep(stored, keeper)?
            }
            _ => None,
        };
        let content = match value.zip(stored.as_ref()) {
            Some((value, stored)) => {
                let alias = (keeper == Keeper::Autograd).then(alias).transpose()?;
                Content::Handle(state.add_handle(value, keeper, alias, stored.window()))
            }
            None => {
                state.saved += 1;
                drop(state);
                // Autograd saves a weight itself, and so sees an assignment to its `data`. A deferred
                // call is below autograd, where an alias would not share the version.
                let is_itself =
                    keeper == Keeper::Deferred || tensor.get_type().is(&torch.parameter_type);
                Content::Tensor(match stored {
                    _ if is_itself => tensor.clone().unbind(),
                    Some(_) => alias()?,
                    None => tensor.call_method0(intern!(py, "detach"))?.unbind(),
                })
            }
        };
        let is_by_version = keeper == Keeper::Autograd || value.is_none();
        let version = if is_by_version { version(tensor) } else { 0 };
        Ok(Self { recorder: recorder.clone().unbind(), content, version })
    }

    /// `may_lend` says that the caller is autograd, in whose hands we can see our alias in use.
    fn tensor<'py>(&self, py: Python<'py>, may_lend: bool) -> PyResult<Bound<'py, PyAny>> {
        let shared = &self.recorder.get().shared;
        shared.busy(|| match &self.content {
            Content::Tensor(tensor) => {
                if !self.recorder.get().is_dozing() {
                    restore(py, shared, None)?;
                }
                self.check_version(tensor.bind(py), version(tensor.bind(py)))
            }
            Content::Handle(index) => {
                restore(py, shared, Some(*index))?;
                let (tensor, version) = shared.lock(py).tensor_of(py, *index, may_lend)?;
                self.check_version(&tensor, version)
            }
        })
    }

    /// Hooks for saved tensors turn autograd's own check off.
    fn check_version<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        now: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        if now == self.version {
            return Ok(tensor.clone());
        }
        let (dtype, shape) = (tensor.getattr("dtype")?, tensor.getattr("shape")?);
        Err(PyRuntimeError::new_err(format!(
            "one of the variables needed for gradient computation has been modified by an inplace \
             operation: the {dtype} tensor of {shape} is at version {now}; expected version {} \
             instead.",
            self.version
        )))
    }
}

#[pymethods]
impl Saved {
    /// The tensor, made again if need be.
    fn fetch<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.recorder.get().join_backward(self.recorder.bind(py))?;
        self.tensor(py, false)
    }

    /// Whether the node that has just unpacked it may write over its value, which is then dropped.
    fn surrender(&self, py: Python, is_retained: bool) -> PyResult<bool> {
        let Content::Handle(index) = self.content else { return Ok(false) };
        let shared = &self.recorder.get().shared;
        shared.busy(|| shared.lock(py).surrender(py, index, is_retained))
    }

    /// Whether its value comes from outside the step.
    #[getter]
    fn is_source(&self, py: Python) -> bool {
        let Content::Handle(index) = self.content else { return true };
        let state = self.recorder.get().shared.lock(py);
        state.ledger.writer(state.handle(index).value).is_none()
    }

    /// A number for its value, that value's bytes, and its own type, offset, shape and strides.
    fn describe<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Option<(usize, u64, Bound<'py, PyTuple>)>> {
        let Content::Handle(index) = self.content else { return Ok(None) };
        let state = self.recorder.get().shared.lock(py);
        let handle = state.handle(index);
        let window = &handle.window;
        let found = (handle.value.index(), state.ledger.bytes(handle.value), window.layout(py)?);
        Ok(window.is_plain().then_some(found))
    }

    /// The call that can make its value again: the operator, its arguments with each tensor saved,
    /// the value's place among the things returned and its layout, unless the call changed it in
    /// place, and the step's device, unless that is the CPU.
    fn maker<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let Content::Handle(index) = self.content else { return Ok(None) };
        let shared = &self.recorder.get().shared;
        let state = shared.lock(py);
        let (handle, ledger) = (state.handle(index), &state.ledger);
        let now = handle.tensor.as_ref().map_or(handle.last_version, |it| version(it.bind(py)));
        let can_be_made = !ledger.is_root(handle.value) && now == self.version;
        let Some(call) = ledger.writer(handle.value).filter(|_| can_be_made) else {
            return Ok(None);
        };
        let recipe = state.recipe(call)?;
        let result = ledger.call(call).writes.iter().position(|&value| value == handle.value);
        let layout = |result: usize| recipe.layouts.get(result).map(|it| it.layout(py)).transpose();
        let fresh = result.filter(|&result| result < recipe.places.len());
        let fresh = fresh.map(|at| PyResult::Ok((recipe.places[at], layout(at)?))).transpose()?;
        let device = state.device.as_ref().map(|device| device.clone_ref(py));
        drop(state);
        let (args, kwargs) = recipe.bind(py, &mut |value, window| {
            let index = shared.lock(py).add_handle(value, Keeper::Deferred, None, window.clone());
            let recorder = self.recorder.clone_ref(py);
            Ok(Bound::new(py, Self { recorder, content: Content::Handle(index), version: 0 })?
                .into_any())
        })?;
        (&recipe.function, args, kwargs, fresh, device).into_pyobject(py).map(Some)
    }

    /// The recorder that it belongs to.
    #[getter]
    fn recorder(&self, py: Python) -> Py<Recorder> {
        self.recorder.clone_ref(py)
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        let shared = &self.recorder.get().shared;
        let handle = if let Content::Handle(index) = self.content { Some(index) } else { None };
        shared.dropped.lock().push(handle);
        if let Some(mut state) = shared.state.try_lock() {
            shared.bury(&mut state);
            // What fails here fails again at the step's next event, where it can be raised.
            let _ =
                Python::try_attach(|py| state.after_burial(py, shared.is_recording.load(Relaxed)));
        }
    }
}

/// The hook that autograd unpacks with.
#[pyfunction]
pub fn unpack<'py>(packed: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = packed.py();
    let Ok(saved) = packed.cast::<Saved>() else {
        return untraced(&packed.getattr(intern!(py, "fetch"))?, ());
    };
    let recorder = saved.get().recorder.bind(py);
    recorder.get().join_backward(recorder)?;
    let lifted_bytes = recorder.get().lifted_bytes.load(Relaxed);
    if lifted_bytes != u64::MAX && saved.get().describe(py)?.is_some_and(|it| it.1 > lifted_bytes) {
        let stand_in = untraced(&recorder.getattr(intern!(py, "lift"))?, (saved,))?;
        if !stand_in.is_none() {
            return Ok(stand_in);
        }
    }
    let tensor = saved.get().tensor(py, true)?;
    if let Content::Handle(index) = saved.get().content
        && recorder.get().shared.lock(py).is_worth_overwriting(index)
    {
        untraced(torch(py)?.prepare_overwriting.bind(py), (saved, &tensor))?;
    }
    Ok(tensor)
}

impl State {
    pub fn handle(&self, index: usize) -> &Handle {
        self.handles[index].as_ref().expect("a handle lives as long as its `Saved`")
    }

    fn add_handle(
        &mut self,
        value: ValueId,
        keeper: Keeper,
        tensor: Option<Py<PyAny>>,
        window: Window,
    ) -> usize {
        let index = self.handles.len();
        self.slots[value].handles.extend(tensor.is_some().then_some(index));
        self.handles.push(Some(Handle { value, keeper, tensor, window, last_version: 0 }));
        self.ledger.keep(value, keeper);
        self.saved += 1;
        index
    }

    /// Goes through the motions of unpacking each saved value, latest first.
    pub fn unpack_in_reverse(&mut self) {
        let values: Vec<_> = self.handles.iter().rev().flatten().map(|it| it.value).collect();
        for value in values {
            self.ledger.begin_unpack(Some(value), self.account.others());
            // Or they would all pass for the operands of one node.
            if !self.ledger.in_use().contains(&value) {
                self.ledger.end_unpack(Some(value));
                self.ledger.release(value);
            }
        }
    }

    /// The value to keep for `keeper`, unless the tensor itself is to be held.
    fn value_to_keep(&mut self, stored: &Stored, keeper: Keeper) -> PyResult<Option<ValueId>> {
        if keeper == Keeper::Deferred {
            return self.read(stored, &stored.window()).map(Some);
        }
        let made = self.made_on(stored);
        if !(made.is_some() || self.is_unclaimed(stored))
            || self.written_sources.contains(&stored.key())
            || self.is_weight(stored, made)?
        {
            self.saved_sources.insert(stored.key());
            return Ok(None);
        }
        // A saved value is looked at when the step's code lets go of it.
        let value = made.map_or_else(|| self.claim(stored), Ok)?;
        self.ledger.hold(value);
        Ok(Some(value))
    }

    /// The tensor of a handle whose value is resident, and its version.
    fn tensor_of<'py>(
        &self,
        py: Python<'py>,
        index: usize,
        may_lend: bool,
    ) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let (handle, torch) = (self.handle(index), torch(py)?);
        if let Some(tensor) = handle.tensor.as_ref().map(|tensor| tensor.bind(py)) {
            let alias = || torch.alias.bind(py).call1((&torch.tensor_type, tensor));
            return Ok((if may_lend { tensor.clone() } else { alias()? }, version(tensor)));
        }
        Ok((self.window_on(py, handle.value, &handle.window)?, handle.last_version))
    }

    pub fn forget_saved(&mut self, index: Option<usize>) {
        self.saved -= 1;
        if let Some((index, handle)) =
            index.and_then(|index| Some((index, self.handles[index].take()?)))
        {
            self.slots[handle.value].handles.retain(|other| *other != index);
            self.ledger.let_go(handle.value, handle.keeper);
        }
    }

    fn after_burial(&mut self, py: Python, is_recording: bool) -> PyResult<()> {
        if self.saved == 0 && !is_recording {
            self.account.set_threshold(0);
            self.poll(py, true)?;
        }
        self.collect(py)
    }
}
