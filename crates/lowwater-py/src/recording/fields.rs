//! Reads tensors and storages straight from memory. Asking Python takes longer than a small kernel.
//!
//! torch promises no layout, so each field is found by looking for known values in samples.

use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Acquire};

use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;

/// Every field that we read lies within so many bytes of its object's start.
const SEARCHED_BYTES: usize = 224;

/// The attributes of `lowwater.torch.compat.samples.Sample`, which documents them.
#[derive(FromPyObject)]
pub struct Sample {
    tensor: Py<PyAny>,
    storage: Py<PyAny>,
    tensor_body: usize,
    storage_body: usize,
    keys: u64,
    dtype: u16,
    shape: Vec<i64>,
    stride: Vec<i64>,
    offset: usize,
    address: usize,
    length: usize,
    users: u32,
    version: u32,
    sharing_body: usize,
}

/// Where each field is: in a Python object, a `TensorImpl`, a `StorageImpl` or a version counter.
struct Offsets {
    tensor_type: Py<PyAny>,
    storage_type: Py<PyAny>,
    tensor_body: usize,
    storage_body: usize,
    storage: usize,
    keys: usize,
    dtype: usize,
    rank: usize,
    shape: usize,
    stride: usize,
    offset: usize,
    address: usize,
    length: usize,
    users: usize,
    counter: usize,
    version: usize,
}

static OFFSETS: OnceLock<Offsets> = OnceLock::new();

fn offsets() -> &'static Offsets {
    OFFSETS.get().expect("the fields are found when torch is connected")
}

/// `object + offset` must hold a `T`.
unsafe fn read<T: Copy>(object: usize, offset: usize) -> T {
    // SAFETY: the caller answers for it.
    unsafe { ((object + offset) as *const T).read() }
}

/// The same, for a number that other threads change.
unsafe fn count(object: usize, offset: usize) -> u32 {
    // SAFETY: the caller answers for it.
    unsafe { AtomicU32::from_ptr((object + offset) as *mut u32) }.load(Acquire)
}

/// Finds the fields, once.
pub fn find(py: Python, samples: &[Sample]) -> PyResult<()> {
    let unknown = || PyRuntimeError::new_err("this torch lays out its tensors in a new way");
    let found = search(py, samples).ok_or_else(unknown)?;
    OFFSETS.get_or_init(|| found);
    Ok(())
}

fn search(py: Python, samples: &[Sample]) -> Option<Offsets> {
    fn field<T: Copy + PartialEq>(
        samples: &[Sample],
        known: impl Fn(&Sample) -> (usize, T),
    ) -> Option<usize> {
        // SAFETY: the search ends at the field, which is inside each object.
        let is_at = |offset, (object, value)| unsafe { read::<T>(object, offset) } == value;
        (0..SEARCHED_BYTES)
            .step_by(size_of::<T>())
            .find(|&offset| samples.iter().all(|sample| is_at(offset, known(sample))))
    }
    let storage = field(samples, |it| (it.tensor_body, it.storage_body))?;
    // After the storage, the counter is the next thing that two such tensors point to alike.
    // SAFETY: as above.
    let word = |object, offset| unsafe { read::<usize>(object, offset) };
    let counter = (storage..SEARCHED_BYTES).step_by(size_of::<usize>()).skip(1).find(|&at| {
        let is_shared = |it: &Sample| word(it.tensor_body, at) == word(it.sharing_body, at);
        let differs = word(samples[0].tensor_body, at) != word(samples[1].tensor_body, at);
        differs && samples.iter().all(is_shared)
    })?;
    let type_of = |object: &Py<PyAny>| object.bind(py).get_type().into_any().unbind();
    Some(Offsets {
        tensor_type: type_of(&samples[0].tensor),
        storage_type: type_of(&samples[0].storage),
        tensor_body: field(samples, |it| (it.tensor.as_ptr() as usize, it.tensor_body))?,
        storage_body: field(samples, |it| (it.storage.as_ptr() as usize, it.storage_body))?,
        storage,
        keys: field(samples, |it| (it.tensor_body, it.keys))?,
        dtype: field(samples, |it| (it.tensor_body, it.dtype))?,
        rank: field(samples, |it| (it.tensor_body, it.shape.len()))?,
        shape: field(samples, |it| (it.tensor_body, it.shape[0]))?,
        stride: field(samples, |it| (it.tensor_body, it.stride[0]))?,
        offset: field(samples, |it| (it.tensor_body, it.offset))?,
        address: field(samples, |it| (it.storage_body, it.address))?,
        length: field(samples, |it| (it.storage_body, it.length))?,
        users: field(samples, |it| (it.storage_body, it.users))?,
        counter,
        version: field(samples, |it| (word(it.tensor_body, counter), it.version))?,
    })
}

/// Unlike `isinstance`, this runs no code of a subclass's.
fn is_a(object: &Bound<PyAny>, kind: &Py<PyAny>) -> bool {
    // SAFETY: `kind` is a type.
    unsafe { pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), kind.as_ptr().cast()) != 0 }
}

pub fn is_tensor(object: &Bound<PyAny>) -> bool {
    is_a(object, &offsets().tensor_type)
}

/// The fields of a tensor, until Python next runs.
#[derive(Clone, Copy)]
pub struct TensorFields<'a>(usize, PhantomData<&'a ()>);

// SAFETY, of each read below: the offset was found in objects of this type, and this one is held.
impl<'a> TensorFields<'a> {
    pub fn of(object: &'a Bound<PyAny>) -> Option<Self> {
        let body = || unsafe { read(object.as_ptr() as usize, offsets().tensor_body) };
        is_tensor(object).then(|| Self(body(), PhantomData))
    }

    /// `body` must be a `TensorImpl` that outlives the result.
    pub unsafe fn at(body: usize) -> Self {
        Self(body, PhantomData)
    }

    /// Its dispatch keys and its type's number, which between them say what sort of tensor it is.
    pub fn sort(self) -> (u64, u16) {
        unsafe { (read(self.0, offsets().keys), read(self.0, offsets().dtype)) }
    }

    pub fn shape_and_stride(self) -> (&'a [usize], &'a [usize]) {
        let Offsets { rank, shape, stride, .. } = *offsets();
        unsafe {
            let rank: usize = read(self.0, rank);
            let bytes = rank * size_of::<i64>();
            // With too many dimensions, a pointer to both stands in their place.
            let (shape, stride) = match bytes <= stride - shape {
                true => (self.0 + shape, self.0 + stride),
                false => (read(self.0, shape), read::<usize>(self.0, shape) + bytes),
            };
            let slice = |start| std::slice::from_raw_parts(start as *const usize, rank);
            (slice(shape), slice(stride))
        }
    }

    pub fn offset(self) -> usize {
        unsafe { read(self.0, offsets().offset) }
    }

    /// A tensor that was made in inference mode has no counter, and gives 0.
    pub fn version(self) -> u64 {
        match unsafe { read(self.0, offsets().counter) } {
            0 => 0,
            counter => unsafe { count(counter, offsets().version) }.into(),
        }
    }

    /// Whether C++ holds this very tensor too. It counts references where a storage does.
    pub fn is_shared(self) -> bool {
        unsafe { count(self.0, offsets().users) > 1 }
    }

    pub fn storage(self) -> Option<StorageFields<'a>> {
        let body: usize = unsafe { read(self.0, offsets().storage) };
        (body != 0).then_some(StorageFields(body, PhantomData))
    }
}

/// The fields of a storage, while something holds it.
#[derive(Clone, Copy)]
pub struct StorageFields<'a>(usize, PhantomData<&'a ()>);

// SAFETY, of each read below: as for a tensor's.
impl StorageFields<'_> {
    /// It differs between any two storages that are alive.
    pub fn key(self) -> usize {
        self.0
    }

    /// It is 0 for zeros that torch only pretends to have.
    pub fn address(self) -> usize {
        unsafe { read(self.0, offsets().address) }
    }

    pub fn length(self) -> usize {
        unsafe { read(self.0, offsets().length) }
    }

    /// The tensors on it, and one more if it has a Python object.
    pub fn users(self) -> usize {
        unsafe { count(self.0, offsets().users) as usize }
    }
}

/// An `UntypedStorage`.
pub struct Storage {
    pub object: Py<PyAny>,
    body: usize,
}

impl Storage {
    pub fn new(object: Bound<PyAny>) -> PyResult<Self> {
        if !OFFSETS.get().is_some_and(|offsets| is_a(&object, &offsets.storage_type)) {
            return Err(PyTypeError::new_err("expected a storage, once torch is connected"));
        }
        // SAFETY: as for a tensor's fields.
        let body = unsafe { read(object.as_ptr() as usize, offsets().storage_body) };
        Ok(Self { object: object.unbind(), body })
    }

    pub fn of(tensor: &Bound<PyAny>) -> PyResult<Self> {
        Self::new(tensor.call_method0(pyo3::intern!(tensor.py(), "untyped_storage"))?)
    }

    pub fn fields(&self) -> StorageFields<'_> {
        StorageFields(self.body, PhantomData)
    }

    pub fn clone_ref(&self, py: Python) -> Self {
        Self { object: self.object.clone_ref(py), body: self.body }
    }

    /// Whether NumPy, a file or another process may write to it.
    pub fn is_exposed(&self, py: Python) -> PyResult<bool> {
        Ok(!self.object.bind(py).call_method0(pyo3::intern!(py, "resizable"))?.is_truthy()?)
    }
}
