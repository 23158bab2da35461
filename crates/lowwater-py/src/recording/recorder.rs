//! The dispatch mode of one recorded step. Python subclasses it, and decides what to follow.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use lowwater_record::Keeper;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::account::{Account, Counters};
use super::calling::{Dispatched, copy_values};
use super::courses::{Course, Guide, Needs};
use super::operators::{Operator, Sightings, operator};
use super::repeating::catch_up;
use super::saving::Saved;
use super::sources::LITERAL_BYTES;
use super::state::{Rates, Shared};
use super::tensors::{Sort, Stored};
use super::torch::{torch, untraced};
use crate::bad_input;

/// Records kernel calls, and keeps what they make within a limit.
///
/// It calls these methods of its subclass: `before_change`, `begin_backward`, `defer`, `estimate`,
/// `lift`, `locate`, `move_to`, `multiply_sparse`,
/// `pack_subclass`, `recognize` and `wake`.
#[pyclass(frozen, subclass, module = "lowwater._core")]
pub struct Recorder {
    pub shared: Arc<Shared>,
    pub account: Arc<Counters>,
    is_in_backward: AtomicBool,
    /// A result larger than this is offered to `defer`.
    wide_bytes: AtomicU64,
    /// A saved value larger than this is offered to `lift` before it is unpacked.
    pub lifted_bytes: AtomicU64,
    /// Unless this is 0 the step is not being recorded, and is woken once it holds more.
    pub waking_bytes: AtomicU64,
}

impl Recorder {
    pub fn is_dozing(&self) -> bool {
        self.waking_bytes.load(Relaxed) > 0
    }

    /// Something saved is asked for, which may be the first that we hear of a backward.
    pub fn join_backward(&self, slf: &Bound<Self>) -> PyResult<()> {
        if !self.is_in_backward.load(Relaxed) && !self.shared.is_recording.load(Relaxed) {
            untraced(&slf.getattr(intern!(slf.py(), "begin_backward"))?, ())?;
            self.shared.lock(slf.py()).distrust_sources();
        }
        Ok(())
    }

    pub fn meet_device(&self, slf: &Bound<Self>, tensor: &Bound<PyAny>) -> PyResult<()> {
        let py = slf.py();
        let device = tensor.getattr(intern!(py, "device"))?;
        let known = self.shared.lock(py).device.as_ref().map(|known| known.clone_ref(py));
        if known.map(|known| device.eq(known)).transpose()? != Some(true) {
            untraced(&slf.getattr("move_to")?, (device,))?;
        }
        Ok(())
    }

    /// Records a call of plain tensors that has taken the shortcut, or leaves it to come torch's way.
    pub fn take<'py>(slf: &Bound<'py, Self>, call: &Dispatched<'_, 'py>) {
        let this = slf.get();
        let outcome = match this.shared.is_busy.load(Relaxed) {
            true => call.run_plainly(),
            false if this.may_defer(call) => return,
            false => this.run(slf, call),
        };
        // No Python error can be raised from here, so the step's next event raises it.
        if let Err(error) = outcome {
            this.shared.lock(slf.py()).failure.get_or_insert(error);
        }
    }

    fn may_defer(&self, call: &Dispatched) -> bool {
        let Operator { may_widen, may_widen_gradient, .. } = *call.operator;
        (may_widen || may_widen_gradient && self.is_in_backward.load(Relaxed))
            && call.may_exceed(self.wide_bytes.load(Relaxed))
    }

    fn run<'py>(
        &self,
        slf: &Bound<'py, Self>,
        call: &Dispatched<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let is_recorded = self.shared.is_recording.load(Relaxed) && !call.operator.is_ignored;
        self.shared.busy(|| if is_recorded { call.record(slf) } else { call.run_plainly() })
    }
}

#[pymethods]
impl Recorder {
    #[new]
    #[pyo3(signature = (account, sightings, rates))]
    fn new(account: &Account, sightings: Py<Sightings>, rates: Rates) -> Self {
        Self {
            shared: Shared::new(account.0.clone(), sightings, rates),
            account: account.0.clone(),
            is_in_backward: false.into(),
            wide_bytes: u64::MAX.into(),
            lifted_bytes: u64::MAX.into(),
            waking_bytes: 0.into(),
        }
    }

    #[pyo3(signature = (function, types, args, kwargs=None))]
    fn __torch_dispatch__<'py>(
        slf: &Bound<'py, Self>,
        function: &Bound<'py, PyAny>,
        types: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, this, torch) = (slf.py(), slf.get(), torch(slf.py())?);
        let operator = operator(function)?;
        let kwargs = kwargs.filter(|kwargs| !kwargs.is_empty());
        let call = Dispatched { function, operator, args, kwargs, kernel: None };
        if this.shared.is_busy.load(Relaxed) || operator.is_higher_order {
            return call.run_plainly();
        }
        let mut subclasses =
            types.cast::<PyTuple>()?.iter().filter(|kind| torch.intercepts_calls(kind));
        match subclasses.next() {
            Some(kind) if kind.is(&torch.fake_type) => return call.run_plainly(),
            // A subclass calls back with the tensors inside it.
            Some(_) => return Ok(py.NotImplemented().into_bound(py)),
            None => {}
        }
        if operator.is_ignored {
            return call.run_plainly();
        }
        if let Some(at) = operator.factors_at
            && Sort::of(&args.get_item(at)?)?.is_some_and(|sort| !sort.is_strided)
        {
            return untraced(&slf.getattr("multiply_sparse")?, (function, args, kwargs, at));
        }
        if this.may_defer(&call) {
            let stand_in = untraced(&slf.getattr(intern!(py, "defer"))?, (function, args, kwargs))?;
            if !stand_in.is_none() {
                return Ok(stand_in);
            }
        }
        this.run(slf, &call)
    }

    /// Runs and records a call that is not to be deferred. A `description` goes with a function
    /// that is not one of torch's operators.
    #[pyo3(signature = (function, args, kwargs, description=None))]
    fn call<'py>(
        slf: &Bound<'py, Self>,
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
        description: Option<Operator>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let operator = description.as_ref().map_or_else(|| operator(function), Ok)?;
        slf.get().run(slf, &Dispatched { function, operator, args, kwargs, kernel: None })
    }

    /// The hook that autograd packs with.
    fn pack<'py>(
        slf: &Bound<'py, Self>,
        tensor: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = slf.py();
        if (1..slf.get().account.live()).contains(&slf.get().waking_bytes.load(Relaxed)) {
            untraced(&slf.getattr("wake")?, ())?;
        }
        if !torch(py)?.is_plain_type(&tensor.get_type()) {
            return untraced(&slf.getattr(intern!(py, "pack_subclass"))?, (tensor,));
        }
        Ok(Bound::new(py, Self::save(slf, tensor)?)?.into_any())
    }

    /// Saves a tensor as autograd does.
    fn save(slf: &Bound<Self>, tensor: &Bound<PyAny>) -> PyResult<Saved> {
        slf.get().shared.busy(|| Saved::new(slf, tensor, Keeper::Autograd))
    }

    /// Saves a tensor's present contents, whatever is written to it later.
    fn refer(slf: &Bound<Self>, tensor: &Bound<PyAny>) -> PyResult<Saved> {
        slf.get().shared.busy(|| Saved::new(slf, tensor, Keeper::Deferred))
    }

    #[getter]
    fn get_is_recording(&self) -> bool {
        self.shared.is_recording.load(Relaxed)
    }

    #[setter]
    fn set_is_recording(&self, is_recording: bool) {
        self.shared.is_recording.store(is_recording, Relaxed);
    }

    #[getter]
    fn get_wide_bytes(&self) -> u64 {
        self.wide_bytes.load(Relaxed)
    }

    #[setter]
    fn set_wide_bytes(&self, bytes: u64) {
        self.wide_bytes.store(bytes, Relaxed);
    }

    #[getter]
    fn get_lifted_bytes(&self) -> u64 {
        self.lifted_bytes.load(Relaxed)
    }

    #[setter]
    fn set_lifted_bytes(&self, bytes: u64) {
        self.lifted_bytes.store(bytes, Relaxed);
    }

    #[getter]
    fn get_waking_bytes(&self) -> u64 {
        self.waking_bytes.load(Relaxed)
    }

    #[setter]
    fn set_waking_bytes(&self, bytes: u64) {
        self.waking_bytes.store(bytes, Relaxed);
    }

    /// Sets the most to hold: `bytes`, or `share` of the plain peak so far if that is more.
    fn set_limit(&self, py: Python, bytes: u64, share: f64, yields_to_plan: bool) {
        let limit = &mut self.shared.lock(py).limit;
        (limit.bytes, limit.share, limit.yields_to_plan) = (bytes, share, yields_to_plan);
        self.account.set_threshold(bytes);
    }

    /// Makes the budget about a device whose allocator `gauge` reads.
    fn set_device(&self, py: Python, device: Option<Py<PyAny>>, gauge: Py<PyAny>, rates: Rates) {
        let mut state = self.shared.lock(py);
        (state.device, state.gauge, state.rates) = (device, Some(gauge), rates);
    }

    /// Lets values be offloaded to `place`. `far` is as in a graph file.
    fn set_place(&self, py: Python, place: Py<PyAny>, far: &Bound<PyAny>) -> PyResult<()> {
        let far = pythonize::depythonize(far).map_err(bad_input)?;
        let mut state = self.shared.lock(py);
        state.ledger.set_far(far);
        state.place = Some(place);
        Ok(())
    }

    /// The most that a node is expected to allocate, and whether an earlier backward showed that.
    fn set_backward_bytes(&self, py: Python, bytes: u64, is_measured: bool) {
        let mut state = self.shared.lock(py);
        (state.backward_bytes, state.is_backward_measured) = (bytes, is_measured);
    }

    /// Follows the first of `guides` that agrees with the step.
    #[pyo3(signature = (guides, ignores_sizes=false))]
    fn follow(&self, py: Python, guides: Vec<PyRef<Guide>>, ignores_sizes: bool) -> PyResult<()> {
        let mut state = self.shared.lock(py);
        state.ledger.follow(guides.iter().map(|guide| guide.0.clone()).collect(), ignores_sizes);
        self.shared.busy(|| state.collect(py))
    }

    /// Makes now, and not at the first unpacking, what a guide that was just taken up would have kept.
    fn catch_up(&self, py: Python) -> PyResult<()> {
        self.shared.busy(|| catch_up(py, &self.shared))
    }

    /// Whether `guide` is the one that is being followed.
    fn follows(&self, py: Python, guide: &Guide) -> bool {
        self.shared.lock(py).ledger.guide().is_some_and(|ours| Arc::ptr_eq(ours, &guide.0))
    }

    /// Has `recognize` called once the step has made `bytes` by the very calls of `course`.
    fn watch(&self, py: Python, course: &Course, bytes: u64) {
        self.shared.lock(py).watched = Some((course.0.clone(), bytes));
    }

    /// How many calls it has recorded.
    #[getter]
    fn calls(&self, py: Python) -> usize {
        self.shared.lock(py).ledger.next_call().index()
    }

    /// Whether all that has been made since the call numbered `first` can be made again.
    fn can_repeat_since(&self, py: Python, first: usize) -> PyResult<bool> {
        let mut state = self.shared.lock(py);
        self.shared.busy(|| state.poll(py, true))?;
        Ok(state.ledger.root_bytes_since(first.into()) <= LITERAL_BYTES)
    }

    /// Keeps what is left of the calls from `first` on, and lets go of what they were made from.
    fn never_repeat_since(&self, py: Python, first: usize) -> PyResult<()> {
        let mut state = self.shared.lock(py);
        state.ledger.forbid_since(first.into());
        state.collect(py)
    }

    /// What has happened so far.
    fn course(&self, py: Python) -> PyResult<Course> {
        let mut state = self.shared.lock(py);
        self.shared.busy(|| state.end_moment(py, true))?;
        state.poll_transient();
        Ok(Course(Arc::new(state.ledger.course().clone())))
    }

    /// What the step so far needs, if all that it saved is asked for.
    fn needs(&self, py: Python) -> Needs {
        Needs::from(self.shared.lock(py).ledger.needs())
    }

    /// Protects the tensors from outside that a repeat may read, copying up to `bytes` of them.
    fn guard_sources(&self, py: Python, bytes: u64) -> PyResult<()> {
        self.shared.busy(|| {
            let to_copy = self.shared.lock(py).guard_sources(py, bytes)?;
            copy_values(py, &self.shared, &to_copy).map(drop)
        })
    }

    /// No more calls will be recorded.
    fn seal(&self, py: Python) -> PyResult<()> {
        let mut state = self.shared.lock(py);
        state.seal();
        state.collect(py)?;
        state.failure.take().map_or(Ok(()), Err)
    }

    /// Lets go of every storage, once nothing is saved. The course stays.
    fn close(&self, py: Python) -> PyResult<()> {
        let mut state = self.shared.lock(py);
        state.seal();
        state.ledger.in_use().to_vec().into_iter().for_each(|value| state.ledger.release(value));
        state.trained.clear();
        state.collect(py)
    }

    fn begin_rehearsal(&self, py: Python) {
        self.is_in_backward.store(true, Relaxed);
        self.shared.lock(py).ledger.begin_rehearsal();
    }

    /// Returns the course with the backward that was foreseen.
    fn end_rehearsal(&self, py: Python) -> PyResult<Course> {
        self.is_in_backward.store(false, Relaxed);
        let mut state = self.shared.lock(py);
        let outcome = self.shared.busy(|| state.end_moment(py, true));
        let course = state.ledger.end_rehearsal();
        for value in state.slots.indices() {
            if state.slots[value].is_stand_in {
                state.ledger.discard(&[value]);
            }
        }
        state.collect(py)?;
        outcome.map(|_| Course(Arc::new(course)))
    }

    /// Unpacks what autograd saved, latest first, for a backward that cannot be rehearsed.
    fn unpack_in_reverse(&self, py: Python) {
        self.shared.lock(py).unpack_in_reverse();
    }

    /// A backward begins. Outside a scope, `first_node` numbers the step's first autograd node.
    /// Returns whether any weight has no `.grad` yet. `weights` are those that no call reads.
    fn enter_backward(
        &self,
        py: Python,
        first_node: Option<u64>,
        weights: Vec<Py<PyAny>>,
    ) -> PyResult<bool> {
        self.is_in_backward.store(true, Relaxed);
        self.account.set_relief(&self.shared);
        let mut state = self.shared.lock(py);
        state.first_node = first_node;
        state.ledger.end_forward();
        state.distrust_sources();
        state.account.set_values(state.ledger.resident_bytes());
        let trained = state.trained.values().map(|weight| weight.clone_ref(py));
        for weight in Vec::from_iter(trained.chain(weights)) {
            if weight.getattr(py, intern!(py, "grad"))?.is_none(py) {
                state.ungraded.push(weight);
            }
        }
        Ok(!state.ungraded.is_empty())
    }

    fn leave_backward(&self, py: Python) -> PyResult<()> {
        self.is_in_backward.store(false, Relaxed);
        let mut state = self.shared.lock(py);
        let outcome = self.shared.busy(|| state.end_moment(py, true));
        state.first_node = None;
        state.ungraded.clear();
        outcome.map(drop)
    }

    #[getter]
    fn is_in_backward(&self) -> bool {
        self.is_in_backward.load(Relaxed)
    }

    /// The weights that the step has read and that take gradients.
    fn trained(&self, py: Python) -> Vec<Py<PyAny>> {
        self.shared.lock(py).trained.values().map(|weight| weight.clone_ref(py)).collect()
    }

    /// The bytes of them all, and of the largest.
    fn trained_bytes(&self, py: Python) -> (u64, u64) {
        let state = self.shared.lock(py);
        let stored = state.trained.values().filter_map(|it| Stored::of(it.bind(py)).ok()?);
        let sizes = stored.map(|weight| weight.window().bytes());
        sizes.fold((0, 0), |(sum, most), bytes| (sum + bytes, most.max(bytes)))
    }

    /// Weak references to the latest scalars that calls returned.
    fn scalars(&self, py: Python) -> Vec<Py<PyAny>> {
        self.shared.lock(py).scalars.iter().map(|scalar| scalar.clone_ref(py)).collect()
    }

    /// How many saved tensors are alive.
    #[getter]
    fn saved(&self, py: Python) -> usize {
        self.shared.lock(py).saved
    }

    /// The most that may be live, if `bytes` more were about to be.
    fn allowance(&self, py: Python, bytes: u64) -> u64 {
        self.shared.lock(py).limit_with(bytes).0
    }

    /// The live bytes that dropping values cannot free.
    fn fixed_bytes(&self, py: Python) -> PyResult<u64> {
        let mut state = self.shared.lock(py);
        self.shared.busy(|| state.poll(py, true))?;
        Ok(self.account.others() + state.ledger.fixed_bytes())
    }

    /// Has an allocation fail, if there is no room for it.
    fn set_strict(&self, py: Python, is_strict: bool) {
        let limit = &mut self.shared.lock(py).limit;
        (limit.is_strict, limit.was_refused) = (is_strict, false);
    }

    /// Whether values were dropped that no plan meant to drop.
    #[getter]
    fn has_improvised(&self, py: Python) -> bool {
        let ledger = &self.shared.lock(py).ledger;
        if ledger.guide().is_some() { ledger.is_disturbed() } else { ledger.evictions() > 0 }
    }

    /// Whether an allocation was refused, for strictness or because the machine had no memory.
    #[getter]
    fn was_refused(&self, py: Python) -> bool {
        self.shared.lock(py).limit.was_refused
    }
}
