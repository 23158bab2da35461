//! One recorded step's state, and how it makes room.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use index_vec::IndexVec;
use lowwater_record::{CallId, Course, Few, Ledger, ValueId};
use parking_lot::{Mutex, MutexGuard};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use rustc_hash::{FxHashMap, FxHashSet};

use super::account::{self, Counters, Verdict};
use super::arguments::Recipe;
use super::operators::Sightings;
use super::saving::Handle;
use super::storages::Slot;
use super::torch::{torch, untraced};

/// The attributes of `lowwater.torch.kernels.costs.Rates`.
#[derive(Default, FromPyObject)]
pub struct Rates {
    pub byte: u64,
    pub most_passes: u64,
    pub draw: u64,
    pub launch: u64,
    pub wide_flop: u64,
    pub load: u64,
}

/// How many bytes the step may hold.
#[derive(Default)]
pub struct Limit {
    pub bytes: u64,
    /// Or this share of what it would have held with nothing dropped, if that is more.
    pub share: f64,
    /// A plan sets the budget, and not the other way round, so a step on plan drops nothing more.
    pub yields_to_plan: bool,
    pub is_strict: bool,
    plain_peak: u64,
    /// What the machine can give, found once the limit has been passed.
    ceiling: Option<u64>,
    pub was_refused: bool,
}

pub struct State {
    pub ledger: Ledger,
    pub account: Arc<Counters>,
    pub sightings: Py<Sightings>,
    pub limit: Limit,
    pub rates: Rates,
    /// The device that the budget is about, unless that is the CPU.
    pub device: Option<Py<PyAny>>,
    /// Reads that device's allocator.
    pub gauge: Option<Py<PyAny>>,
    /// Where values are offloaded to.
    pub place: Option<Py<PyAny>>,
    /// Something has failed where nothing could be raised.
    pub failure: Option<PyErr>,
    /// The most that a node is expected to allocate. With a gauge and no guide, this much room is
    /// made before each unpacking.
    pub backward_bytes: u64,
    pub is_backward_measured: bool,
    pub slots: IndexVec<ValueId, Slot>,
    pub recipes: IndexVec<CallId, Option<Arc<Recipe>>>,
    /// The value on each storage or, for one from outside, the sources that are parts of it.
    pub by_storage: FxHashMap<usize, Few<ValueId>>,
    pub handles: Vec<Option<Handle>>,
    /// How many of autograd's saved tensors are alive, of any kind.
    pub saved: usize,
    pub saved_sources: FxHashSet<usize>,
    pub written_sources: FxHashSet<usize>,
    /// Sources that the step itself filled, and may free before the backward.
    pub transient: Vec<ValueId>,
    pub parameters: Vec<ValueId>,
    /// The weights that take gradients, by address.
    pub trained: FxHashMap<usize, Py<PyAny>>,
    /// Those of them whose `.grad` is still to be made.
    pub ungraded: Vec<Py<PyAny>>,
    /// Weak references to the scalars that calls returned, among which is the loss.
    pub scalars: Vec<Py<PyAny>>,
    /// An earlier course, and how many more bytes must match it before it is worth a plan.
    pub watched: Option<(Arc<Course>, u64)>,
    /// While a backward runs outside the scope, the number of the step's first autograd node.
    pub first_node: Option<u64>,
    /// A call whose operand was found changed, for the error that may follow.
    pub changed: Option<CallId>,
    /// No earlier step made the latest call after the same calls.
    pub is_unproven: bool,
    /// The bytes of a gradient that takes, or could take, the place of the value last unpacked.
    pub spared_bytes: u64,
    pub polls: usize,
    polled_at: u64,
    unread_bytes: u64,
}

/// What the recorder, its saved tensors and the allocator share.
pub struct Shared {
    pub state: Mutex<State>,
    pub is_recording: AtomicBool,
    /// Our own calls are under way, and pass through the mode.
    pub is_busy: AtomicBool,
    /// Saved tensors that died while the state was locked, each with its handle if it had one.
    pub dropped: Mutex<Vec<Option<usize>>>,
}

impl Shared {
    pub fn new(account: Arc<Counters>, sightings: Py<Sightings>, rates: Rates) -> Arc<Self> {
        let is_unproven = sightings.get().origins.is_empty();
        let state = State {
            ledger: Ledger::default(),
            account: account.clone(),
            sightings,
            limit: Limit::default(),
            rates,
            device: None,
            gauge: None,
            place: None,
            failure: None,
            backward_bytes: 0,
            is_backward_measured: false,
            slots: IndexVec::new(),
            recipes: IndexVec::new(),
            by_storage: FxHashMap::default(),
            handles: Vec::new(),
            saved: 0,
            saved_sources: FxHashSet::default(),
            written_sources: FxHashSet::default(),
            transient: Vec::new(),
            parameters: Vec::new(),
            trained: FxHashMap::default(),
            ungraded: Vec::new(),
            scalars: Vec::new(),
            watched: None,
            first_node: None,
            changed: None,
            is_unproven,
            spared_bytes: 0,
            polls: 0,
            polled_at: 0,
            unread_bytes: 0,
        };
        let shared = Arc::new(Self {
            state: Mutex::new(state),
            is_recording: false.into(),
            is_busy: false.into(),
            dropped: Mutex::default(),
        });
        account.set_values(0);
        account.take_others_peak();
        account.set_relief(&shared);
        shared
    }

    pub fn lock(&self, py: Python) -> MutexGuard<'_, State> {
        let mut state = self.state.lock_py_attached(py);
        self.bury(&mut state);
        state
    }

    pub fn bury(&self, state: &mut State) {
        loop {
            let Some(handle) = self.dropped.lock().pop() else { return };
            state.forget_saved(handle);
        }
    }

    /// Runs `work` with the mode letting calls through.
    pub fn busy<T>(&self, work: impl FnOnce() -> T) -> T {
        let was_busy = self.is_busy.swap(true, Relaxed);
        scopeguard::defer!(self.is_busy.store(was_busy, Relaxed));
        work()
    }

    /// Called by the allocator, in the middle of a kernel.
    pub fn relieve(&self, py: Python, bytes: u64) -> Verdict {
        let Some(mut state) = self.state.try_lock() else { return Verdict::Count };
        self.bury(&mut state);
        self.busy(|| state.relieve(py, bytes)).unwrap_or_else(|error| {
            // No exception can cross the kernel, but Ctrl-C must not be lost.
            if error.is_instance_of::<pyo3::exceptions::PyKeyboardInterrupt>(py) {
                // SAFETY: it only sets a flag, and may be called at any time.
                unsafe { pyo3::ffi::PyErr_SetInterrupt() };
            } else {
                error.write_unraisable(py, None);
            }
            Verdict::Count
        })
    }
}

impl State {
    fn relieve(&mut self, py: Python, bytes: u64) -> PyResult<Verdict> {
        let torch = torch(py)?;
        if let Some(first) = self.first_node {
            let running = untraced(torch.running_sequence_number.bind(py), ())?;
            if running.extract::<Option<u64>>()?.is_some_and(|running| running < first) {
                // The backward has gone on into what came before the step.
                self.account.deactivate();
                return Ok(Verdict::Ignore);
            }
        }
        if self.make_room(py, bytes)? || self.first_node.is_some() {
            return Ok(Verdict::Count);
        }
        let live = self.account.live();
        if self.limit.ceiling.is_none() {
            let free: u64 = untraced(torch.free_bytes.bind(py), ())?.extract()?;
            self.limit.ceiling = Some(live + free);
        }
        let is_refused =
            self.limit.is_strict || self.limit.ceiling < Some(live.saturating_add(bytes));
        self.limit.was_refused |= is_refused;
        Ok(if is_refused { Verdict::Refuse } else { Verdict::Count })
    }

    /// The limit and the plain peak, with `bytes` more about to be live.
    pub fn limit_with(&self, bytes: u64) -> (u64, u64) {
        let plain = self.account.live().saturating_add(bytes + self.ledger.dropped_bytes());
        let plain_peak = self.limit.plain_peak.max(plain);
        (self.limit.bytes.max((plain_peak as f64 * self.limit.share) as u64), plain_peak)
    }

    /// The most that may be live now, with `bytes` more about to be.
    pub fn allowance(&mut self, bytes: u64) -> u64 {
        if self.limit.yields_to_plan && self.ledger.is_on_plan() {
            return u64::MAX;
        }
        let limit;
        (limit, self.limit.plain_peak) = self.limit_with(bytes);
        // Once a peak has been reached, staying under it gains nothing.
        limit.max(self.account.peak())
    }

    /// Drops values until `bytes` more fit. Returns whether they do.
    pub fn make_room(&mut self, py: Python, bytes: u64) -> PyResult<bool> {
        self.discharge_gradients(py)?;
        self.poll(py, true)?;
        self.evict_for(py, bytes)
    }

    /// The same, with no look at what the step's code has let go of.
    pub fn evict_for(&mut self, py: Python, bytes: u64) -> PyResult<bool> {
        let allowance = self.allowance(bytes);
        let fits = |state: &Self| state.account.live().saturating_add(bytes) <= allowance;
        while !fits(self) && self.ledger.evict() {
            self.collect(py)?;
        }
        // With nothing saved any more, each allocation is a chance to see that the step is over.
        let is_ending = self.first_node.is_some() && self.saved == 0;
        let may_yield = self.limit.yields_to_plan && allowance == u64::MAX;
        self.account.set_threshold(if is_ending || may_yield { 0 } else { allowance });
        Ok(fits(self))
    }

    /// A gradient that has become a weight's `.grad` is outside the budget.
    pub fn discharge_gradients(&mut self, py: Python) -> PyResult<()> {
        let mut index = 0;
        while let Some(weight) = self.ungraded.get(index) {
            let gradient = weight.getattr(py, intern!(py, "grad"))?;
            if gradient.is_none(py) {
                index += 1;
                continue;
            }
            self.ungraded.swap_remove(index);
            let addresses = untraced(torch(py)?.addresses.bind(py), (&gradient,))?;
            for address in addresses.extract::<Vec<usize>>()? {
                account::discharge(address);
            }
            if let Some(gauge) = &self.gauge {
                untraced(&gauge.bind(py).getattr(intern!(py, "discharge"))?, (&gradient,))?;
            }
        }
        Ok(())
    }

    /// Brings the account up to date, if nothing does so at each allocation.
    pub fn read_gauge(&self, py: Python) -> PyResult<()> {
        if let Some(gauge) = &self.gauge {
            let (live, total) = untraced(gauge.bind(py), ())?.extract()?;
            self.account.report(live, total);
        }
        Ok(())
    }

    /// The same, but a reading takes as long as several launches. So a step that is on its plan,
    /// and has made `bytes` more, reads only now and then.
    pub fn glance_at_gauge(&mut self, py: Python, bytes: u64) -> PyResult<()> {
        const UNREAD_SHARE: u64 = 32;
        self.unread_bytes += bytes;
        if self.ledger.is_on_plan() && self.unread_bytes < self.limit.bytes / UNREAD_SHARE {
            return Ok(());
        }
        self.unread_bytes = 0;
        self.read_gauge(py)
    }

    pub fn seal(&mut self) {
        self.watched = None;
        std::mem::take(&mut self.parameters).into_iter().for_each(|value| self.ledger.unpin(value));
    }

    /// Ends the latest moment, and returns the other bytes with which the next begins.
    pub fn end_moment(&mut self, py: Python, polls_all: bool) -> PyResult<u64> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        if polls_all {
            self.read_gauge(py)?;
        } else if self.gauge.is_some() {
            self.glance_at_gauge(py, self.ledger.expected_of_latest().unwrap_or(0))?;
        }
        let spared = std::mem::take(&mut self.spared_bytes);
        self.ledger.observe(self.account.take_others_peak().saturating_sub(spared));
        self.discharge_gradients(py)?;
        // What is let go a little late costs at most this share of the limit, and would raise the
        // least budget of a step that is yet to be judged.
        const UNPOLLED_SHARE: u64 = 128;
        let total = self.account.total();
        let is_judged = self.is_unproven || self.ledger.is_rehearsing();
        if polls_all
            || is_judged
            || total.abs_diff(self.polled_at) >= self.limit.bytes / UNPOLLED_SHARE
        {
            self.polled_at = total;
            self.poll(py, polls_all)?;
        }
        self.account.take_others_peak();
        Ok(self.account.others())
    }
}
