//! A tensor as the recorder sees it: what sort it is, and how it lies on its storage.

use std::ops::Range;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use super::fields::{Storage, StorageFields, TensorFields};
use super::torch::{torch, untraced};

/// The attributes of `lowwater.torch.recording.bindings.Sort`, which documents them.
#[derive(FromPyObject)]
pub struct Sort {
    dtype: Py<PyAny>,
    pub itemsize: usize,
    pub is_strided: bool,
    is_stored: bool,
    pub is_on_host: bool,
    pub is_zeros: bool,
    is_conjugated: bool,
    is_negated: bool,
}

impl Sort {
    /// Python is asked once for each sort, and a process meets only a few.
    pub fn of(tensor: &Bound<PyAny>) -> PyResult<Option<&'static Self>> {
        static KNOWN: Mutex<Vec<((u64, u16), &Sort)>> = Mutex::new(Vec::new());
        let Some(key) = TensorFields::of(tensor).map(TensorFields::sort) else { return Ok(None) };
        if let Some(&(_, sort)) = KNOWN.lock().iter().find(|(known, _)| *known == key) {
            return Ok(Some(sort));
        }
        let describe = torch(tensor.py())?.sort_of.bind(tensor.py());
        let sort = &*Box::leak(Box::new(untraced(describe, (tensor,))?.extract()?));
        KNOWN.lock().push((key, sort));
        Ok(Some(sort))
    }
}

/// A tensor that lies on one storage in a way that a window describes.
pub struct Stored<'py> {
    pub tensor: Bound<'py, PyAny>,
    pub sort: &'static Sort,
}

impl<'py> Stored<'py> {
    /// There is none for a sparse, nested, quantised, meta or wrapper tensor.
    pub fn of(tensor: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        // A subclass may run any code when it is asked what it is, even ours.
        if torch(tensor.py())?.intercepts_calls(&tensor.get_type()) {
            return Ok(None);
        }
        let has_storage = TensorFields::of(tensor).is_some_and(|it| it.storage().is_some());
        let sort = Sort::of(tensor)?.filter(|sort| sort.is_stored && has_storage);
        Ok(sort.map(|sort| Self { tensor: tensor.clone(), sort }))
    }

    fn fields(&self) -> TensorFields<'_> {
        TensorFields::of(&self.tensor).expect("it is a tensor")
    }

    pub fn storage(&self) -> StorageFields<'_> {
        self.fields().storage().expect("it was seen to have one")
    }

    pub fn key(&self) -> usize {
        self.storage().key()
    }

    pub fn window(&self) -> Window {
        let (shape, stride) = self.fields().shape_and_stride();
        let dims = shape.iter().chain(stride).copied().collect();
        Window { sort: self.sort, dims, offset: self.fields().offset() }
    }
}

/// How a tensor lies on its storage.
#[derive(Clone)]
pub struct Window {
    pub sort: &'static Sort,
    /// The shape, and then the strides.
    dims: SmallVec<[usize; 8]>,
    offset: usize,
}

impl Window {
    pub fn shape(&self) -> &[usize] {
        &self.dims[..self.dims.len() / 2]
    }

    fn stride(&self) -> &[usize] {
        &self.dims[self.dims.len() / 2..]
    }

    pub fn elements(&self) -> u64 {
        self.shape().iter().product::<usize>() as u64
    }

    pub fn bytes(&self) -> u64 {
        self.elements() * self.sort.itemsize as u64
    }

    /// A new tensor on `storage`, which lacks the first `skipped` bytes of the original.
    pub fn on<'py>(
        &self,
        py: Python<'py>,
        storage: &Storage,
        skipped: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Sort { is_conjugated, is_negated, .. } = *self.sort;
        let arguments = (&storage.object, skipped, self.layout(py)?, is_conjugated, is_negated);
        untraced(torch(py)?.window.bind(py), arguments)
    }

    /// The same in a fraction of the time, if `other` is a tensor of this sort on `storage`.
    pub fn beside<'py>(
        &self,
        other: &Bound<'py, PyAny>,
        storage: &Storage,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = other.py();
        let is_alike =
            |it: &Stored| std::ptr::eq(it.sort, self.sort) && it.key() == storage.fields().key();
        let Some(other) = Stored::of(other)?.filter(is_alike) else { return Ok(None) };
        let (shape, stride) = (PyTuple::new(py, self.shape())?, PyTuple::new(py, self.stride())?);
        let skipped = self.offset as i64 - other.fields().offset() as i64;
        torch(py)?.reinterpret.bind(py).call1((other.tensor, shape, stride, skipped)).map(Some)
    }

    /// Its type, offset, shape and strides.
    pub fn layout<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let (shape, stride) = (PyTuple::new(py, self.shape())?, PyTuple::new(py, self.stride())?);
        (&self.sort.dtype, self.offset, shape, stride).into_pyobject(py)
    }

    pub fn is_plain(&self) -> bool {
        !(self.sort.is_conjugated || self.sort.is_negated)
    }

    /// The bytes from the first that it touches through the last.
    pub fn span(&self) -> Range<usize> {
        if self.elements() == 0 {
            return 0..0;
        }
        let steps = self.shape().iter().zip(self.stride()).map(|(size, step)| (size - 1) * step);
        let (last, item) = (steps.sum::<usize>(), self.sort.itemsize);
        self.offset * item..(self.offset + last + 1) * item
    }
}
