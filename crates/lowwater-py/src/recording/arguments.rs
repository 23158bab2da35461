//! A call's arguments with windows in place of tensors, so that it can be made again.

use std::hash::{Hash, Hasher};

use lowwater_record::{Few, ValueId};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::fields::is_tensor;
use super::tensors::Window;
use super::torch::{torch, untraced};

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
        if is_tensor(object) {
            return convert(object);
        }
        match members(object) {
            Some(members) if members.iter().any(is_tensor) => {
                let members = members.iter().map(|member| Self::of(member, convert));
                Ok(Self::List(members.collect::<PyResult<_>>()?))
            }
            _ => Ok(Self::Plain(object.clone().unbind())),
        }
    }

    /// Hashes all of it that the size of a result can depend on, but for a tensor's contents.
    pub fn hash_sizes(&self, py: Python, hasher: &mut impl Hasher) -> PyResult<()> {
        match self {
            Self::Plain(object) => object.bind(py).repr()?.hash()?.hash(hasher),
            Self::Tensor(_, window) => (window.shape(), window.sort.itemsize).hash(hasher),
            Self::List(members) => members.iter().try_for_each(|it| it.hash_sizes(py, hasher))?,
        }
        Ok(())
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

fn members<'py>(object: &Bound<'py, PyAny>) -> Option<Few<Bound<'py, PyAny>>> {
    match object.cast::<PyList>() {
        Ok(list) => Some(list.iter().collect()),
        Err(_) => object.cast::<PyTuple>().ok().map(|tuple| tuple.iter().collect()),
    }
}

/// Adds `object` to `found` or, if it is a list or a tuple, all that it holds.
pub fn flatten<'py>(object: &Bound<'py, PyAny>, found: &mut Few<Bound<'py, PyAny>>) {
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
    pub places: Few<usize>,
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
