//! A call's arguments with windows in place of tensors, so that it can be made again.

use std::ops::Range;

use lowwater_record::ValueId;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::torch::{torch, untraced};

/// How a tensor lies on its storage.
pub struct Window {
    dtype: Py<PyAny>,
    shape: Py<PyAny>,
    stride: Py<PyAny>,
    offset: usize,
    is_conjugated: bool,
    is_negated: bool,
}

impl Window {
    pub fn of(tensor: &Bound<PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        Ok(Self {
            dtype: tensor.getattr(intern!(py, "dtype"))?.unbind(),
            shape: tensor.getattr(intern!(py, "shape"))?.unbind(),
            stride: tensor.call_method0(intern!(py, "stride"))?.unbind(),
            offset: tensor.call_method0(intern!(py, "storage_offset"))?.extract()?,
            is_conjugated: tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?,
            is_negated: tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?,
        })
    }

    /// A new tensor on `storage`, which lacks the first `skipped` bytes of the original.
    pub fn on<'py>(
        &self,
        storage: &Bound<'py, PyAny>,
        skipped: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = storage.py();
        let arguments = (storage, skipped, self.layout(py)?, self.is_conjugated, self.is_negated);
        untraced(torch(py)?.window.bind(py), arguments)
    }

    /// Its type, offset, shape and strides.
    pub fn layout<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        (&self.dtype, self.offset, &self.shape, &self.stride).into_pyobject(py)
    }

    pub fn is_plain(&self) -> bool {
        !(self.is_conjugated || self.is_negated)
    }

    pub fn clone_ref(&self, py: Python) -> Self {
        let (dtype, shape, stride) = (&self.dtype, &self.shape, &self.stride);
        Self {
            dtype: dtype.clone_ref(py),
            shape: shape.clone_ref(py),
            stride: stride.clone_ref(py),
            ..*self
        }
    }

    /// The bytes from the first that it touches through the last.
    pub fn span(&self, py: Python) -> PyResult<Range<usize>> {
        let item: usize = self.dtype.getattr(py, intern!(py, "itemsize"))?.extract(py)?;
        let (shape, stride): (Vec<usize>, Vec<usize>) =
            (self.shape.extract(py)?, self.stride.extract(py)?);
        if shape.contains(&0) {
            return Ok(0..0);
        }
        let last: usize = shape.iter().zip(stride).map(|(size, step)| (size - 1) * step).sum();
        Ok(self.offset * item..(self.offset + last + 1) * item)
    }

    pub fn shape_hash(&self, py: Python) -> PyResult<isize> {
        self.shape.bind(py).hash()
    }
}

pub enum Argument {
    Plain(Py<PyAny>),
    Tensor(ValueId, Window),
    List(Vec<Argument>),
}

type Lookup<'a, 'py> = dyn FnMut(ValueId, &Window) -> PyResult<Bound<'py, PyAny>> + 'a;

impl Argument {
    /// `convert` gives the argument for each tensor in `object`.
    pub fn of<'py>(
        object: &Bound<'py, PyAny>,
        convert: &mut impl FnMut(&Bound<'py, PyAny>) -> PyResult<Self>,
    ) -> PyResult<Self> {
        let torch = torch(object.py())?;
        if torch.is_tensor(object) {
            return convert(object);
        }
        match members(object) {
            Some(members) if members.iter().any(|member| torch.is_tensor(member)) => {
                let members = members.iter().map(|member| Self::of(member, convert));
                Ok(Self::List(members.collect::<PyResult<_>>()?))
            }
            _ => Ok(Self::Plain(object.clone().unbind())),
        }
    }

    fn bind<'py>(
        &self,
        py: Python<'py>,
        lookup: &mut Lookup<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Plain(object) => Ok(object.bind(py).clone()),
            Self::Tensor(value, window) => lookup(*value, window),
            Self::List(members) => {
                let members = members.iter().map(|member| member.bind(py, lookup));
                Ok(PyList::new(py, members.collect::<PyResult<Vec<_>>>()?)?.into_any())
            }
        }
    }
}

fn members<'py>(object: &Bound<'py, PyAny>) -> Option<Vec<Bound<'py, PyAny>>> {
    match object.cast::<PyList>() {
        Ok(list) => Some(list.iter().collect()),
        Err(_) => object.cast::<PyTuple>().ok().map(|tuple| tuple.iter().collect()),
    }
}

/// Adds `object` to `found` or, if it is a list or a tuple, all that it holds.
pub fn flatten<'py>(object: &Bound<'py, PyAny>, found: &mut Vec<Bound<'py, PyAny>>) {
    match members(object) {
        Some(members) => members.iter().for_each(|member| flatten(member, found)),
        None => found.push(object.clone()),
    }
}

/// All that it takes to repeat a call.
pub struct Recipe {
    /// The operator as torch dispatched it.
    pub function: Py<PyAny>,
    pub kernel: Py<PyAny>,
    /// torch's default, which decides the type of some results.
    pub dtype: Py<PyAny>,
    pub args: Vec<Argument>,
    pub kwargs: Vec<(Py<PyAny>, Argument)>,
    /// For each fresh result, its place among the things returned.
    pub places: Vec<usize>,
    /// Their layouts, unless they are too small ever to be made in pieces.
    pub layouts: Vec<Window>,
}

impl Recipe {
    pub fn run<'py>(
        &self,
        args: Bound<'py, PyTuple>,
        kwargs: Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, torch) = (args.py(), torch(args.py())?);
        let now = torch.default_dtype.call0(py)?;
        let set = |dtype| match now.is(&self.dtype) {
            true => Ok(()),
            false => untraced(torch.set_default_dtype.bind(py), (dtype,)).map(drop),
        };
        set(&self.dtype)?;
        let outcome = self.kernel.bind(py).call(args, Some(&kwargs));
        set(&now).and(outcome)
    }

    pub fn bind<'py>(
        &self,
        py: Python<'py>,
        lookup: &mut Lookup<'_, 'py>,
    ) -> PyResult<(Bound<'py, PyTuple>, Bound<'py, PyDict>)> {
        let args: PyResult<Vec<_>> = self.args.iter().map(|arg| arg.bind(py, lookup)).collect();
        let kwargs = PyDict::new(py);
        for (name, arg) in &self.kwargs {
            kwargs.set_item(name, arg.bind(py, lookup)?)?;
        }
        Ok((PyTuple::new(py, args?)?, kwargs))
    }
}
