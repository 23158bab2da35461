//! A call as torch's dispatcher holds it: a stack of `c10::IValue`s.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};

use super::fields::TensorFields;

// The tags of `IValue`.
const NONE: u32 = 0;
const TENSOR: u32 = 1;
const DOUBLE: u32 = 3;
const INT: u32 = 5;
const BOOL: u32 = 10;
const LIST: u32 = 14;

/// `THPVariable_Wrap`, which gives a tensor's Python object.
pub type Wrap = unsafe extern "C-unwind" fn(*const u64) -> *mut pyo3::ffi::PyObject;

/// `c10::IValue`. Only torch makes one, so its payload is what its tag says.
#[repr(C)]
pub struct Value {
    payload: u64,
    tag: u32,
}

/// `std::vector<c10::IValue>`.
#[repr(C)]
pub struct Values {
    start: *const Value,
    end: *const Value,
}

/// `c10::detail::ListImpl`, after its table and its count of references.
#[repr(C)]
struct List([usize; 2], Values);

impl Values {
    pub fn all(&self) -> &[Value] {
        match self.start.is_null() {
            true => &[],
            // SAFETY: a vector's elements lie between those two.
            false => unsafe {
                std::slice::from_raw_parts(self.start, self.end.offset_from_unsigned(self.start))
            },
        }
    }

    /// A call's arguments end the stack, and so do its results once it has run.
    pub fn last(&self, count: usize) -> &[Value] {
        &self.all()[self.all().len() - count..]
    }
}

impl Value {
    fn tensor(&self) -> Option<TensorFields<'_>> {
        // SAFETY: it holds the tensor.
        (self.tag == TENSOR).then(|| unsafe { TensorFields::at(self.payload as usize) })
    }

    fn members(&self) -> &[Self] {
        match self.tag {
            // SAFETY: it holds the list.
            LIST => unsafe { &*(self.payload as *const List) }.1.all(),
            _ => &[],
        }
    }

    /// The tensor that it is, or those that it lists.
    pub fn tensors(&self) -> impl Iterator<Item = TensorFields<'_>> {
        std::iter::once(self).chain(self.members()).filter_map(Self::tensor)
    }

    /// What Python would be given, if it is of the commonest kinds.
    pub fn to_python<'py>(&self, py: Python<'py>, wrap: Wrap) -> Option<Bound<'py, PyAny>> {
        match self.tag {
            NONE => Some(py.None().into_bound(py)),
            // SAFETY: the payload is an `at::Tensor`, and the function gives a new reference.
            TENSOR => unsafe { Bound::from_owned_ptr_or_err(py, wrap(&self.payload)) }.ok(),
            DOUBLE => f64::from_bits(self.payload).into_bound_py_any(py).ok(),
            INT => (self.payload as i64).into_bound_py_any(py).ok(),
            BOOL => (self.payload as u8 != 0).into_bound_py_any(py).ok(),
            LIST => {
                Some(PyList::new(py, all_to_python(py, self.members(), wrap)?).ok()?.into_any())
            }
            _ => None,
        }
    }
}

pub fn all_to_python<'py>(
    py: Python<'py>,
    values: &[Value],
    wrap: Wrap,
) -> Option<lowwater_record::Few<Bound<'py, PyAny>>> {
    values.iter().map(|value| value.to_python(py, wrap)).collect()
}

/// The attributes of `lowwater.torch.compat.dispatcher.Signature`, which documents them.
#[derive(FromPyObject)]
pub struct Signature {
    pub handle: Py<PyAny>,
    positional: usize,
    keywords: Vec<Py<PyString>>,
    enumerated: Vec<usize>,
    pub results: usize,
}

impl Signature {
    pub fn arguments<'a>(&self, stack: &'a Values) -> &'a [Value] {
        stack.last(self.positional + self.keywords.len())
    }

    /// The arguments and keywords that a mode would be given, unless only torch can tell.
    pub fn to_python<'py>(
        &self,
        py: Python<'py>,
        stack: &Values,
        wrap: Wrap,
    ) -> Option<(Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>)> {
        let arguments = self.arguments(stack);
        // A tensor with no dimensions may stand for a Python number.
        let mut tensors = arguments.iter().flat_map(Value::tensors);
        if tensors.any(|tensor| tensor.shape_and_stride().0.is_empty())
            || self.enumerated.iter().any(|&at| arguments[at].tag != NONE)
        {
            return None;
        }
        let mut converted = all_to_python(py, arguments, wrap)?.into_iter();
        let args = PyTuple::new(py, converted.by_ref().take(self.positional)).ok()?;
        let kwargs = (!self.keywords.is_empty()).then(|| PyDict::new(py));
        for (name, value) in self.keywords.iter().zip(converted) {
            kwargs.as_ref()?.set_item(name, value).ok()?;
        }
        Some((args, kwargs))
    }
}
