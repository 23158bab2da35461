//! What is known of each operator, and of the calls that a fitted step has made before.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use lowwater_record::Origin;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyString;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::boxed::Signature;
use super::shortcut;
use super::torch::{torch, untraced};

/// The attributes of `lowwater.torch.recording.descriptions.Description`, which documents them.
#[derive(FromPyObject)]
pub struct Operator {
    pub name: String,
    pub kernel: Py<PyAny>,
    pub start: Option<Py<PyAny>>,
    pub flops: Option<Py<PyAny>>,
    pub written: Vec<(usize, Py<PyString>)>,
    pub statistics_switch: Option<usize>,
    pub is_higher_order: bool,
    pub is_ignored: bool,
    pub is_repeatable: bool,
    pub is_load: bool,
    pub is_random: bool,
    pub leaves_unwritten: bool,
    pub is_staged: bool,
    pub passes: u64,
    pub gathers: bool,
    pub may_widen: bool,
    pub may_widen_gradient: bool,
    pub factors_at: Option<usize>,
    pub signature: Option<Signature>,
}

/// A torch operator. They all last as long as the process.
pub struct Known {
    pub function: Py<PyAny>,
    pub operator: Operator,
}

/// The description of a torch operator.
pub fn operator(function: &Bound<PyAny>) -> PyResult<&'static Operator> {
    static KNOWN: Mutex<FxHashMap<usize, &Known>> =
        Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
    let key = function.as_ptr() as usize;
    if let Some(known) = KNOWN.lock().get(&key) {
        return Ok(&known.operator);
    }
    let describe = torch(function.py())?.describe.bind(function.py());
    let operator = untraced(describe, (function,))?.extract()?;
    let known = Box::leak(Box::new(Known { function: function.clone().unbind(), operator }));
    KNOWN.lock().insert(key, known);
    shortcut::learn(known);
    Ok(&known.operator)
}

/// A table that starts again when it is full, so that it cannot grow for ever.
pub struct Memo<T>(Mutex<FxHashMap<u64, T>>);

impl<T: Clone> Memo<T> {
    const CAPACITY: usize = 1 << 16;

    fn empty() -> Self {
        Self(Mutex::default())
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Also returns whether the entry is new.
    pub fn get_or(&self, key: u64, find: impl FnOnce() -> PyResult<T>) -> PyResult<(T, bool)> {
        if let Some(found) = self.0.lock().get(&key) {
            return Ok((found.clone(), false));
        }
        let found = find()?;
        let mut table = self.0.lock();
        if table.len() >= Self::CAPACITY {
            table.clear();
        }
        table.insert(key, found.clone());
        Ok((found, true))
    }
}

/// What one fitted step's earlier calls have shown.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Sightings {
    /// By a hash of the call and of all before it. A call that is here has had its results checked
    /// byte for byte for unseen writes.
    pub origins: Memo<Arc<Origin>>,
    /// A call's FLOPs and its backward's, by a hash of its operands' shapes.
    pub flops: Memo<(u64, u64)>,
    /// The room that a call takes on a device, by a hash of its arguments' sizes.
    pub estimates: Memo<u64>,
    /// An unseen write was found or could have been, so every byte is checked from now on.
    pub is_suspect: AtomicBool,
}

#[pymethods]
impl Sightings {
    #[new]
    fn new() -> Self {
        let (origins, flops, estimates) = (Memo::empty(), Memo::empty(), Memo::empty());
        Self { origins, flops, estimates, is_suspect: false.into() }
    }
}
