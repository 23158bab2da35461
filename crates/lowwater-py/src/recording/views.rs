//! Lets views go past the recorder without entering Python.
//!
//! Half of a transformer's calls are views, which the recorder only hands back to torch. The way
//! to a mode and back takes several times as long as the view, so we stand in front of it. The way
//! is one virtual function of `c10::impl::PyInterpreterVTable`.

use std::ffi::c_void;
use std::mem::transmute;
use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::fields::TensorFields;
use super::vtable::{self, Object};

/// After two destructors, and `name`, `incref`, `decref`, `try_incref`, `refcnt` and `detach`.
const DISPATCH: usize = 8;
/// More than any version of torch has.
const ENTRIES: usize = 64;

/// `c10::OperatorHandle`, whose first word tells operators apart.
type Handle = *const usize;
/// `std::vector<c10::IValue>`: where it starts and ends. An `IValue` is a payload and a tag.
type Stack = *mut [*const [usize; 2]; 2];
type Dispatch = unsafe extern "C-unwind" fn(Object, Handle, Stack);
type BoxedKernel = unsafe extern "C-unwind" fn(*const c_void, Handle, u64, Stack);
type SetExcluded = unsafe extern "C" fn(u16, bool);

/// The attributes of `lowwater.torch.compat.views.Views`, which documents them.
#[derive(FromPyObject)]
pub struct Views {
    operators: Vec<(Py<PyAny>, usize)>,
    redispatch: Py<PyAny>,
    python_key: u16,
    plain_keys: u64,
    kernel_keys: u64,
}

struct Shortcut {
    mode_type: Py<PyAny>,
    /// How many arguments each view has.
    arguments: FxHashMap<usize, usize>,
    views: Views,
    dispatch: Dispatch,
    redispatch: BoxedKernel,
    mode_count: unsafe extern "C" fn() -> i64,
    /// It gives a `shared_ptr` to a `SafePyObject`, each of which starts with its pointer.
    mode_at: unsafe extern "C" fn(i64) -> *const *const *mut pyo3::ffi::PyObject,
    set_excluded: SetExcluded,
}

static SHORTCUT: OnceLock<Shortcut> = OnceLock::new();

impl Shortcut {
    /// The keys to run the call with, if it views a plain tensor and no other mode is to see it.
    unsafe fn keys_for(&self, operator: Handle, stack: Stack) -> Option<u64> {
        // SAFETY: a call's arguments end the stack, and a view's first is a tensor.
        unsafe {
            let viewed = (*stack)[1].sub(*self.arguments.get(&*operator)?);
            let (keys, _) = TensorFields::at((*viewed)[0]).sort();
            let is_ours = (self.mode_count)() == 1
                && pyo3::ffi::Py_TYPE(**(self.mode_at)(0)).cast() == self.mode_type.as_ptr();
            let is_plain = keys != 0 && keys & !self.views.plain_keys == 0;
            (is_ours && is_plain).then_some(keys & self.views.kernel_keys)
        }
    }
}

/// While it lives, the calls that a view's kernel makes stay away from Python too.
struct BelowPython(&'static Shortcut);

impl BelowPython {
    fn set(&self, is_excluded: bool) {
        // SAFETY: it sets one bit of this thread's.
        unsafe { (self.0.set_excluded)(self.0.views.python_key, is_excluded) }
    }
}

impl Drop for BelowPython {
    fn drop(&mut self) {
        self.set(false);
    }
}

unsafe extern "C-unwind" fn dispatch(this: Object, operator: Handle, stack: Stack) {
    let shortcut = SHORTCUT.get().expect("it is set before this function is installed");
    // SAFETY: both functions are torch's own, and get what torch gave us.
    unsafe {
        let Some(keys) = shortcut.keys_for(operator, stack) else {
            return (shortcut.dispatch)(this, operator, stack);
        };
        let below = BelowPython(shortcut);
        below.set(true);
        (shortcut.redispatch)(std::ptr::null(), operator, keys, stack);
    }
}

/// The C++ object that pybind11 has wrapped, whose address follows the header of the wrapper.
unsafe fn wrapped(object: &Py<PyAny>) -> *const usize {
    // SAFETY: the caller names such a wrapper.
    unsafe { object.as_ptr().add(1).cast::<*const usize>().read() }
}

/// From now on a mode of `mode_type` sees no `views`. `library` is the path of torch's `libc10`.
#[pyfunction]
pub fn pass_views(library: std::path::PathBuf, mode_type: Py<PyAny>, views: Views) -> PyResult<()> {
    // SAFETY: the caller names the library that torch has loaded.
    unsafe { install(&library, mode_type, views) }
        .map_err(|error| PyRuntimeError::new_err(error.to_string()))
}

unsafe fn install(
    library: &std::path::Path,
    mode_type: Py<PyAny>,
    views: Views,
) -> Result<(), libloading::Error> {
    /// A `PyInterpreter` holds nothing but a pointer to the object with the virtual functions.
    type Interpreter = unsafe extern "C" fn() -> *mut Object;
    // SAFETY: as for the allocator. A kernel starts with its state, of which this one has none,
    // and then its function.
    unsafe {
        let c10 = libloading::Library::new(library)?;
        let interpreter = c10.get::<Interpreter>(b"_ZN3c104impl22getGlobalPyInterpreterEv")?();
        let (ours, entries) = vtable::imitate(*interpreter, ENTRIES);
        let arguments = views.operators.iter().map(|(handle, count)| (*wrapped(handle), *count));
        let shortcut = Shortcut {
            mode_type,
            arguments: arguments.collect(),
            dispatch: transmute::<usize, Dispatch>(entries[DISPATCH]),
            redispatch: transmute::<usize, BoxedKernel>(*wrapped(&views.redispatch).add(1)),
            mode_count: *c10.get(b"_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv")?,
            mode_at: *c10.get(b"_ZN3c104impl20TorchDispatchModeTLS12get_stack_atEl").or_else(
                |_| {
                    c10.get(b"_ZN3c104impl20TorchDispatchModeTLS12get_stack_atEx") // macOS
                },
            )?,
            set_excluded: *c10
                .get(b"_ZN3c104impl29tls_set_dispatch_key_excludedENS_11DispatchKeyEb")?,
            views,
        };
        if SHORTCUT.set(shortcut).is_ok() {
            entries[DISPATCH] = dispatch as Dispatch as usize;
            *interpreter = ours;
        }
    }
    Ok(())
}
