//! Stands in front of torch's CPU allocator, so that room is made before each allocation.
//!
//! No prediction could cover every workspace, hook and extension. torch's default allocator is a
//! C++ object, which some of torch uses even if another is installed. So two of its virtual
//! functions are replaced. That relies on the order of the first entries of `c10::Allocator`.

use std::ffi::c_void;
use std::mem::transmute;
use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::account::{self, Verdict};
use super::pooling;
use super::vtable::{self, Object};

type Allocate = unsafe extern "C-unwind" fn(Object, usize) -> DataPtr;
type Deleter = unsafe extern "C" fn(*mut c_void);

/// `c10::DataPtr`: the address, then a context and its deleter in either order, then the device.
#[repr(C)]
struct DataPtr {
    address: usize,
    owner: [usize; 2],
    device: usize,
}

/// After two destructors.
const ALLOCATE: usize = 2;
const RAW_DELETER: usize = 4;
/// More than any version of torch has.
const ENTRIES: usize = 16;

struct Inner {
    allocate: Allocate,
    deleter: Deleter,
}

const HUGE_FROM: usize = 4 << 20;

static INNER: OnceLock<Inner> = OnceLock::new();

unsafe extern "C-unwind" fn allocate(this: Object, bytes: usize) -> DataPtr {
    let inner = INNER.get().expect("it is set before the allocator is installed");
    let account = account::current().filter(|_| bytes > 0);
    let verdict = account.as_ref().map_or(Verdict::Ignore, |it| it.admit(bytes as u64));
    let (pooled, asked) = match verdict {
        // No machine has this much, so torch raises its own error for lack of memory.
        Verdict::Refuse => (None, isize::MAX as usize),
        _ => match pooling::take(bytes, verdict == Verdict::Count) {
            Some(address) => (Some(address), 0),
            None => (None, bytes),
        },
    };
    // SAFETY: it is the function that torch meant to call.
    let mut data = unsafe { (inner.allocate)(this, asked) };
    data.address = pooled.unwrap_or(data.address);
    for word in &mut data.owner {
        let is_deleter = *word == inner.deleter as usize;
        *word = if is_deleter { delete as Deleter as usize } else { data.address };
    }
    if bytes >= HUGE_FROM && pooling::is_closed() {
        prefer_huge_pages(data.address, bytes);
    }
    if let Some(account) = account.filter(|_| verdict == Verdict::Count) {
        account.charge(data.address, bytes as u64);
    }
    data
}

unsafe extern "C" fn delete(address: *mut c_void) {
    account::discharge(address as usize);
    if let Some(inner) = INNER.get().filter(|_| !pooling::give_back(address)) {
        // SAFETY: every other block that reaches us came from the default allocator.
        unsafe { (inner.deleter)(address) }
    }
}

/// With no pool a large block is mapped afresh, and faulting its pages in one by one is slow.
fn prefer_huge_pages(_address: usize, _bytes: usize) {
    // SAFETY: the advice changes no byte.
    #[cfg(target_os = "linux")]
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let (start, end) = (_address.next_multiple_of(page), (_address + _bytes) / page * page);
        libc::madvise(start as *mut c_void, end - start, libc::MADV_HUGEPAGE);
    }
}

extern "C" fn raw_deleter(_this: Object) -> Deleter {
    delete
}

/// Installs the counting allocator, once. `library` is the path of torch's `libc10`.
#[pyfunction]
pub fn count_allocations(library: std::path::PathBuf) -> PyResult<()> {
    static INSTALLED: OnceLock<Result<(), String>> = OnceLock::new();
    // SAFETY: the caller names the library that torch has loaded.
    let outcome = INSTALLED.get_or_init(|| unsafe { install(&library) }.map_err(|e| e.to_string()));
    outcome.clone().map_err(PyRuntimeError::new_err)
}

unsafe fn install(library: &std::path::Path) -> Result<(), Box<dyn std::error::Error>> {
    type Get = unsafe extern "C" fn() -> Object;
    // SAFETY: a mangled name spells out its function's arguments, and exists only under the ABI
    // whose tables are read here. What is leaked must outlive every tensor.
    unsafe {
        let c10 = libloading::Library::new(library)?;
        let default = c10.get::<Get>(b"_ZN3c1022GetDefaultCPUAllocatorEv")?();
        if c10.get::<Get>(b"_ZN3c1015GetCPUAllocatorEv")?() != default {
            return Err("another library has replaced torch's CPU allocator".into());
        }
        pooling::connect(&c10)?;
        let (ours, entries) = vtable::imitate(default, ENTRIES);
        let deleter_of: unsafe extern "C" fn(Object) -> Deleter = transmute(entries[RAW_DELETER]);
        let inner_allocate = transmute::<usize, Allocate>(entries[ALLOCATE]);
        INNER.get_or_init(|| Inner { allocate: inner_allocate, deleter: deleter_of(default) });
        entries[ALLOCATE] = allocate as Allocate as usize;
        entries[RAW_DELETER] = raw_deleter as extern "C" fn(Object) -> Deleter as usize;
        *default.cast_mut() = *ours;
    }
    Ok(())
}
