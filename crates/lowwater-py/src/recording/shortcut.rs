//! Takes the commonest calls from torch's dispatcher to the recorder, and on to their kernels.
//!
//! torch's own way to a mode and back goes through Python, and takes longer than a small kernel.
//! It begins with one virtual function of `c10::impl::PyInterpreterVTable`, which we stand in front
//! of. A call that is at all unusual, or that another mode is to see, goes torch's way.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::transmute;
use std::sync::OnceLock;

use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::boxed::{Signature, Value, Values, Wrap, all_to_python};
use super::calling::Dispatched;
use super::operators::Known;
use super::recorder::Recorder;
use super::torch::attach_in_kernel;
use super::vtable::{self, Object};

/// After two destructors, and `name`, `incref`, `decref`, `try_incref`, `refcnt` and `detach`.
const DISPATCH: usize = 8;
/// More than any version of torch has.
const ENTRIES: usize = 64;

/// `c10::OperatorHandle`, whose first word tells operators apart.
type Handle = *const usize;
type Dispatch = unsafe extern "C-unwind" fn(Object, Handle, *mut Values);
type BoxedKernel = unsafe extern "C-unwind" fn(*const c_void, Handle, u64, *mut Values);

/// The attributes of `lowwater.torch.compat.dispatcher.Dispatcher`, which documents them.
#[derive(FromPyObject)]
pub struct Dispatcher {
    c10: std::path::PathBuf,
    bindings: std::path::PathBuf,
    redispatch: Py<PyAny>,
    python_key: u16,
    plain_keys: u64,
    kernel_keys: u64,
}

struct Shortcut {
    mode_type: Py<PyAny>,
    dispatcher: Dispatcher,
    dispatch: Dispatch,
    redispatch: BoxedKernel,
    wrap: Wrap,
    mode_count: unsafe extern "C" fn() -> i64,
    /// It gives a `shared_ptr` to a `SafePyObject`, each of which starts with its pointer.
    mode_at: unsafe extern "C" fn(i64) -> *const *const *mut PyObject,
    set_excluded: unsafe extern "C" fn(u16, bool),
}

static SHORTCUT: OnceLock<Shortcut> = OnceLock::new();
static OPERATORS: Mutex<FxHashMap<usize, &Known>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// Later calls of an operator that has come torch's way may take the shortcut.
pub fn learn(known: &'static Known) {
    if let Some(signature) = known.operator.signature.as_ref().filter(|_| SHORTCUT.get().is_some())
    {
        // SAFETY: it wraps an `OperatorHandle`.
        OPERATORS.lock().insert(unsafe { *wrapped(&signature.handle) }, known);
    }
}

/// A call that takes the shortcut. It lives while torch waits for it.
struct Taken {
    shortcut: &'static Shortcut,
    known: &'static Known,
    signature: &'static Signature,
    mode: *mut PyObject,
    handle: Handle,
    stack: *mut Values,
    keys: u64,
}

// SAFETY: it stays on its thread. PyO3 asks for this of whatever runs without the interpreter.
unsafe impl Sync for Taken {}

impl Taken {
    /// `handle` and `stack` must be what torch is dispatching.
    unsafe fn of(shortcut: &'static Shortcut, handle: Handle, stack: *mut Values) -> Option<Self> {
        // SAFETY: as above, and the stack of modes holds its objects.
        let (mode, known, values) = unsafe {
            let mode = ((shortcut.mode_count)() == 1).then(|| **(shortcut.mode_at)(0))?;
            let is_ours = pyo3::ffi::Py_TYPE(mode).cast() == shortcut.mode_type.as_ptr();
            (is_ours.then_some(mode)?, *OPERATORS.lock().get(&*handle)?, &*stack)
        };
        let (signature, mut keys) = (known.operator.signature.as_ref()?, 0);
        let Dispatcher { plain_keys, kernel_keys, .. } = shortcut.dispatcher;
        for tensor in signature.arguments(values).iter().flat_map(Value::tensors) {
            keys |= Some(tensor.sort().0).filter(|&its| its != 0 && its & !plain_keys == 0)?;
        }
        let keys = Some(keys & kernel_keys).filter(|&keys| keys != 0)?;
        Some(Self { shortcut, known, signature, mode, handle, stack, keys })
    }

    /// The kernel's own calls stay away from Python too. Its exception passes through us.
    fn run(&self) {
        let Shortcut { set_excluded, redispatch, dispatcher, .. } = self.shortcut;
        // SAFETY: the first sets one bit of this thread's, and the second gets what torch gave us.
        unsafe {
            set_excluded(dispatcher.python_key, true);
            scopeguard::defer!(set_excluded(dispatcher.python_key, false));
            redispatch(std::ptr::null(), self.handle, self.keys, self.stack);
        }
    }

    /// Returns whether it has run.
    fn record(&self, py: Python) -> Option<bool> {
        // SAFETY: the stack is read only while the kernel is not changing it.
        let (stack, wrap) = (|| unsafe { &*self.stack }, self.shortcut.wrap);
        let (args, kwargs) = self.signature.to_python(py, stack(), wrap)?;
        let has_run = Cell::new(false);
        let kernel = || {
            py.detach(|| self.run());
            has_run.set(true);
            let results = all_to_python(py, stack().last(self.signature.results), wrap);
            match &results.ok_or_else(|| PyRuntimeError::new_err("a result is no tensor"))?[..] {
                [only] => Ok(only.clone()),
                several => Ok(PyTuple::new(py, several)?.into_any()),
            }
        };
        let Known { function, operator } = self.known;
        let (function, kwargs) = (function.bind(py), kwargs.as_ref());
        let call = Dispatched { function, operator, args: &args, kwargs, kernel: Some(&kernel) };
        // SAFETY: the stack of modes holds it.
        let mode = unsafe { Bound::from_borrowed_ptr(py, self.mode) };
        Recorder::take(mode.cast().ok()?, &call);
        Some(has_run.get())
    }
}

unsafe extern "C-unwind" fn dispatch(this: Object, handle: Handle, stack: *mut Values) {
    let shortcut = SHORTCUT.get().expect("it is set before this function is installed");
    // SAFETY: torch is dispatching them.
    match unsafe { Taken::of(shortcut, handle, stack) } {
        Some(call) if call.known.operator.is_ignored => call.run(),
        Some(call) if attach_in_kernel(|py| call.record(py)) == Some(true) => {}
        // SAFETY: it is the function that torch meant to call.
        _ => unsafe { (shortcut.dispatch)(this, handle, stack) },
    }
}

/// The C++ object that pybind11 has wrapped, whose address follows the header of the wrapper.
unsafe fn wrapped(object: &Py<PyAny>) -> *const usize {
    // SAFETY: the caller names such a wrapper.
    unsafe { object.as_ptr().add(1).cast::<*const usize>().read() }
}

/// Installs the shortcut to modes of `mode_type`, once.
#[pyfunction]
pub fn shorten_dispatch(mode_type: Py<PyAny>, dispatcher: Dispatcher) -> PyResult<()> {
    // SAFETY: the caller names the libraries that torch has loaded, in a version that we know.
    unsafe { install(mode_type, dispatcher) }.map_err(|e| PyRuntimeError::new_err(e.to_string()))
}

unsafe fn install(mode_type: Py<PyAny>, dispatcher: Dispatcher) -> Result<(), libloading::Error> {
    /// A `PyInterpreter` holds nothing but a pointer to the object with the virtual functions.
    type Interpreter = unsafe extern "C" fn() -> *mut Object;
    // SAFETY: a mangled name spells out its function's arguments. A kernel starts with its state,
    // of which this one has none, and then its function.
    unsafe {
        let c10 = libloading::Library::new(&dispatcher.c10)?;
        let bindings = libloading::Library::new(&dispatcher.bindings)?;
        let interpreter = c10.get::<Interpreter>(b"_ZN3c104impl22getGlobalPyInterpreterEv")?();
        let (ours, entries) = vtable::imitate(*interpreter, ENTRIES);
        let shortcut = Shortcut {
            mode_type,
            dispatch: transmute::<usize, Dispatch>(entries[DISPATCH]),
            redispatch: transmute::<usize, BoxedKernel>(*wrapped(&dispatcher.redispatch).add(1)),
            wrap: *bindings.get(b"_Z16THPVariable_WrapRKN2at10TensorBaseE")?,
            mode_count: *c10.get(b"_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv")?,
            mode_at: *c10.get(b"_ZN3c104impl20TorchDispatchModeTLS12get_stack_atEl")?,
            set_excluded: *c10
                .get(b"_ZN3c104impl29tls_set_dispatch_key_excludedENS_11DispatchKeyEb")?,
            dispatcher,
        };
        if SHORTCUT.set(shortcut).is_ok() {
            entries[DISPATCH] = dispatch as Dispatch as usize;
            *interpreter = ours;
        }
    }
    Ok(())
}
