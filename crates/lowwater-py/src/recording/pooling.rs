//! Serves a step's large blocks from one [`Pool`], and tells torch's profiler of them.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lowwater_record::Pool;
use parking_lot::Mutex;
use pyo3::prelude::*;

/// The C heap finds a use for any smaller hole.
const LEAST_BYTES: usize = 64 << 10;

/// `c10::ProfiledCPUMemoryReporter`, which the default allocator tells of each block.
struct Reporter {
    object: usize,
    new: unsafe extern "C-unwind" fn(usize, usize, usize),
    delete: unsafe extern "C" fn(usize, usize),
}

static POOL: Mutex<Pool> = Mutex::new(Pool::EMPTY);
static REPORTER: OnceLock<Reporter> = OnceLock::new();
static IS_CLOSED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static SERVES_ALL: Cell<bool> = const { Cell::new(false) };
}

/// `c10` must be the library that torch has loaded.
pub unsafe fn connect(c10: &libloading::Library) -> Result<(), libloading::Error> {
    type Get = unsafe extern "C" fn() -> usize;
    // SAFETY: a mangled name spells out its function's arguments.
    let reporter = unsafe {
        Reporter {
            object: c10.get::<Get>(b"_ZN3c1025profiledCPUMemoryReporterEv")?(),
            new: *c10.get(b"_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm")?,
            delete: *c10.get(b"_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv")?,
        }
    };
    REPORTER.get_or_init(|| reporter);
    Ok(())
}

pub fn is_closed() -> bool {
    IS_CLOSED.load(Relaxed)
}

/// The address of a new block, unless the default allocator is to make it.
pub fn take(bytes: usize, is_counted: bool) -> Option<usize> {
    let is_served = bytes >= LEAST_BYTES && !is_closed() && (is_counted || SERVES_ALL.get());
    let reporter = REPORTER.get().filter(|_| is_served)?;
    let address = POOL.lock().take(bytes)?;
    // SAFETY: it only notes the two numbers.
    unsafe { (reporter.new)(reporter.object, address, bytes) };
    Some(address)
}

/// Returns false if the block is the default allocator's.
pub fn give_back(address: *mut c_void) -> bool {
    let (address, pool) = (address as usize, POOL.lock());
    let Some(reporter) = REPORTER.get().filter(|_| pool.has(address)) else { return false };
    drop(pool);
    // SAFETY: as above. It hears first, since another thread may then get this address.
    unsafe { (reporter.delete)(reporter.object, address) };
    POOL.lock().give_back(address);
    true
}

/// Calls `function`, whose large blocks are the pool's though no step counts them.
#[pyfunction]
pub fn pooled<'py>(
    function: &Bound<'py, PyAny>,
    argument: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let before = SERVES_ALL.replace(true);
    let result = function.call1((argument,));
    SERVES_ALL.set(before);
    result
}

/// The bytes that the pool holds for the next step.
#[pyfunction]
pub fn pooled_bytes() -> usize {
    POOL.lock().idle_bytes()
}

/// Gives those to the system. After `for_good`, every block is the default allocator's.
#[pyfunction]
#[pyo3(signature = (for_good=false))]
pub fn release_pool(for_good: bool) {
    IS_CLOSED.fetch_or(for_good, Relaxed);
    POOL.lock().release();
}
