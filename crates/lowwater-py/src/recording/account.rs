//! The bytes that one step holds, and who to ask for room.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::fields::Storage;
use super::state::Shared;
use super::torch::attach_in_kernel;

/// What becomes of an allocation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Count,
    /// It is not the step's.
    Ignore,
    /// The step is over its budget, and the machine lacks the memory to see by how much.
    Refuse,
}

#[derive(Default)]
pub struct Counters {
    live: AtomicU64,
    peak: AtomicU64,
    /// All that was ever allocated.
    total: AtomicU64,
    /// The part of `live` that is in the ledger's values.
    values: AtomicU64,
    others_peak: AtomicU64,
    /// The part of `live` that is set aside for other threads.
    reserve: AtomicU64,
    /// An allocation that would pass this asks `relief` first.
    threshold: AtomicU64,
    is_active: AtomicBool,
    /// The user's code is inside the scope that this account is for.
    is_scope: AtomicBool,
    /// It is about a device, whose gauge reports to it.
    is_gauged: AtomicBool,
    relief: Mutex<Weak<Shared>>,
}

/// The size and owner of each counted block, by address. A block may be freed on any thread.
static BLOCKS: Mutex<FxHashMap<usize, (u64, Arc<Counters>)>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

thread_local! {
    static CURRENT: RefCell<Option<Arc<Counters>>> = const { RefCell::new(None) };
}

/// The account that this thread's allocations go to.
pub fn current() -> Option<Arc<Counters>> {
    let current = CURRENT.try_with(|current| current.borrow().clone());
    current.ok().flatten().filter(|account| account.is_active.load(Relaxed))
}

/// The block at `address` is freed, or is no longer any step's concern.
pub fn discharge(address: usize) {
    if let Some((bytes, account)) = BLOCKS.lock().remove(&address) {
        account.live.fetch_sub(bytes, Relaxed);
    }
}

impl Counters {
    pub fn admit(&self, bytes: u64) -> Verdict {
        if self.is_gauged.load(Relaxed) {
            return Verdict::Ignore;
        }
        if self.live().saturating_add(bytes) <= self.threshold.load(Relaxed) {
            return Verdict::Count;
        }
        let relief = || self.relief.lock().upgrade();
        let verdict = attach_in_kernel(|py| relief().map(|shared| shared.relieve(py, bytes)));
        verdict.unwrap_or(Verdict::Count)
    }

    pub fn charge(self: &Arc<Self>, address: usize, bytes: u64) {
        if BLOCKS.lock().insert(address, (bytes, self.clone())).is_none() {
            self.total.fetch_add(bytes, Relaxed);
            self.reach(self.live.fetch_add(bytes, Relaxed) + bytes);
        }
    }

    /// From now on at least `bytes` count as live, for what other threads allocate for the step.
    pub fn reserve(&self, bytes: u64) {
        let more = bytes.saturating_sub(self.reserve.load(Relaxed));
        if more > 0 && self.admit(more) == Verdict::Count {
            self.reserve.fetch_add(more, Relaxed);
            self.reach(self.live.fetch_add(more, Relaxed) + more);
        }
    }

    /// Takes the readings of an allocator that cannot be stood in front of. Between two readings
    /// it held no more than it did at the first, plus all that it has allocated since.
    /// That bound goes into plans, and only the readings into the peak.
    pub fn report(&self, live: u64, total: u64) {
        let allocated = total.saturating_sub(self.total.swap(total, Relaxed));
        let most = live.max(self.live.swap(live, Relaxed) + allocated);
        self.others_peak.fetch_max(most.saturating_sub(self.values.load(Relaxed)), Relaxed);
        self.reach(live);
    }

    /// Keeps a gauge's figure near the truth between its readings.
    pub fn assume(&self, allocated: u64, freed: u64) {
        if self.is_gauged.load(Relaxed) {
            self.total.fetch_add(allocated, Relaxed);
            self.live.store((self.live() + allocated).saturating_sub(freed), Relaxed);
        }
    }

    fn reach(&self, live: u64) {
        self.peak.fetch_max(live, Relaxed);
        self.others_peak.fetch_max(live.saturating_sub(self.values.load(Relaxed)), Relaxed);
    }

    /// Whether the block at `address` was allocated for this step.
    pub fn owns(self: &Arc<Self>, address: usize) -> bool {
        BLOCKS.lock().get(&address).is_some_and(|(_, owner)| Arc::ptr_eq(owner, self))
    }

    pub fn live(&self) -> u64 {
        self.live.load(Relaxed)
    }

    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }

    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }

    pub fn others(&self) -> u64 {
        self.live().saturating_sub(self.values.load(Relaxed))
    }

    pub fn set_values(&self, bytes: u64) {
        self.values.store(bytes, Relaxed);
    }

    /// The most that was live in no value since the last call.
    pub fn take_others_peak(&self) -> u64 {
        self.others_peak.swap(self.others(), Relaxed)
    }

    pub fn set_threshold(&self, bytes: u64) {
        self.threshold.store(bytes, Relaxed);
    }

    pub fn set_relief(&self, shared: &Arc<Shared>) {
        *self.relief.lock() = Arc::downgrade(shared);
    }

    /// Takes this thread's allocations, unless a scope has them.
    pub fn activate(self: &Arc<Self>) {
        if current().is_none_or(|current| !current.is_scope.load(Relaxed)) {
            CURRENT.set(Some(self.clone()));
        }
        self.is_active.store(true, Relaxed);
    }

    pub fn deactivate(&self) {
        self.is_active.store(false, Relaxed);
    }
}

/// Calls `function`, whose allocations are no step's.
#[pyfunction]
pub fn uncounted<'py>(function: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let account = CURRENT.take();
    let result = function.call0();
    CURRENT.set(account);
    result
}

/// From now on a storage on the CPU counts for this thread's step, which makes room for it.
#[pyfunction]
pub fn count(storage: Bound<PyAny>) -> PyResult<()> {
    let storage = Storage::new(storage)?;
    let (address, bytes) = (storage.fields().address(), storage.fields().length() as u64);
    if let Some(account) = current()
        && !BLOCKS.lock().contains_key(&address)
        && account.admit(bytes) == Verdict::Count
    {
        account.charge(address, bytes);
    }
    Ok(())
}

/// From now on it counts for no step.
#[pyfunction]
pub fn uncount(storage: Bound<PyAny>) -> PyResult<()> {
    discharge(Storage::new(storage)?.fields().address());
    Ok(())
}

/// Counts what torch allocates on the CPU for one step.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Account(pub Arc<Counters>);

#[pymethods]
impl Account {
    #[new]
    fn new() -> Self {
        Self(Arc::new(Counters { threshold: u64::MAX.into(), ..Counters::default() }))
    }

    /// Counts this thread's allocations until `leave`. A scope is not displaced by a backward.
    fn enter(&self, is_scope: bool) {
        self.0.is_scope.store(is_scope, Relaxed);
        self.0.activate();
    }

    fn leave(&self) {
        self.0.deactivate();
    }

    /// From now on it counts what a gauge reports, and nothing else.
    fn count_only_readings(&self) {
        self.0.is_gauged.store(true, Relaxed);
        BLOCKS.lock().retain(|_, (_, owner)| !Arc::ptr_eq(owner, &self.0));
        for counter in [&self.0.live, &self.0.peak, &self.0.total, &self.0.others_peak] {
            counter.store(0, Relaxed);
        }
    }

    #[getter]
    fn live(&self) -> u64 {
        self.0.live()
    }

    #[getter]
    fn peak(&self) -> u64 {
        self.0.peak()
    }

    #[getter]
    fn total(&self) -> u64 {
        self.0.total()
    }
}
