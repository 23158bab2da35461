//! The allocator that ONNX Runtime takes its tensors from, so that a budget can count them.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{null, null_mut};

use ort_sys::{ORT_API_VERSION, OrtMemoryInfo};

use crate::Buffer;
use crate::allowance::Allowance;
use crate::memory::ALIGNMENT;

/// Smaller blocks are counted and granted, and the run is refused when it returns. They may be
/// asked for within a parallel loop, which an exception must not leave.
const LEAST_REFUSED_BYTES: usize = 1 << 20;

thread_local! {
    /// That of the run that this thread is in, if any.
    static ALLOWANCE: Cell<*const Allowance> = const { Cell::new(null()) };
}

/// Counts what ONNX Runtime allocates on this thread during `run`, which must not unwind.
pub(super) fn within<T>(allowance: &Allowance, run: impl FnOnce() -> T) -> T {
    ALLOWANCE.set(allowance);
    let result = run();
    ALLOWANCE.set(null());
    result
}

/// Throws C++'s `std::bad_alloc`. ONNX Runtime expects that of an allocator, and never a null.
pub(super) type Throw = unsafe extern "C-unwind" fn();

/// `OrtAllocator`, whose functions may unwind, and then our own fields.
#[repr(C)]
pub(super) struct Allocator {
    version: u32,
    allocate: unsafe extern "system-unwind" fn(&Self, usize) -> *mut c_void,
    free: unsafe extern "system" fn(&Self, *mut c_void),
    describe: extern "system" fn(&Self) -> *const OrtMemoryInfo,
    reserve: unsafe extern "system-unwind" fn(&Self, usize) -> *mut c_void,
    /// Functions that it may go without.
    absent: [usize; 2],
    info: *const OrtMemoryInfo,
    throw: Option<Throw>,
}

/// What lies just before each block.
struct Header {
    buffer: Buffer,
    counted_bytes: usize,
}

impl Allocator {
    /// Without `throw`, a block over the allowance is granted like a small one.
    pub fn new(info: *const OrtMemoryInfo, throw: Option<Throw>) -> Self {
        let (version, absent) = (ORT_API_VERSION, [0; 2]);
        Self { version, allocate, free, describe, reserve: allocate, absent, info, throw }
    }

    fn refuse(&self) -> *mut c_void {
        if let Some(throw) = self.throw {
            // SAFETY: it takes nothing, and every frame from here to ONNX Runtime may unwind.
            unsafe { throw() };
        }
        null_mut()
    }
}

extern "system" fn describe(allocator: &Allocator) -> *const OrtMemoryInfo {
    allocator.info
}

unsafe extern "system-unwind" fn allocate(allocator: &Allocator, bytes: usize) -> *mut c_void {
    // SAFETY: `within` borrows it for as long as it is set.
    let allowance = unsafe { ALLOWANCE.get().as_ref() };
    let is_granted = allowance.is_none_or(|allowance| allowance.take(bytes));
    if !is_granted && bytes >= LEAST_REFUSED_BYTES && allocator.throw.is_some() {
        return allocator.refuse();
    }
    let room = bytes.saturating_add(size_of::<Header>() + ALIGNMENT);
    let Ok(mut buffer) = Buffer::zeroed(room, allowance.is_some_and(Allowance::is_limited)) else {
        return allocator.refuse();
    };
    let first = buffer.as_mut_ptr().wrapping_add(size_of::<Header>());
    let block = first.wrapping_add(first.align_offset(ALIGNMENT));
    let header = Header { buffer, counted_bytes: allowance.map_or(0, |_| bytes) };
    // SAFETY: the buffer has aligned room for a header there, and its bytes never move.
    unsafe { block.cast::<Header>().sub(1).write(header) };
    block.cast()
}

unsafe extern "system" fn free(_: &Allocator, block: *mut c_void) {
    if block.is_null() {
        return;
    }
    // SAFETY: `allocate` made the block, which is freed once. The allowance is as above.
    let (header, allowance) =
        unsafe { (block.cast::<Header>().sub(1).read(), ALLOWANCE.get().as_ref()) };
    allowance.inspect(|allowance| allowance.give_back(header.counted_bytes));
    drop(header.buffer);
}
