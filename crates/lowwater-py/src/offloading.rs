//! A folder as a far place for torch's storages. `lowwater.torch.running.places` has the protocol.

use std::path::{Path, PathBuf};
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use lowwater_disk as disk;
use parking_lot::Mutex;
use pyo3::exceptions::PyOSError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::bad_input;

/// An `OSError` of the right kind, which names the folder.
fn failure(folder: &Path, doing: &str, error: &std::io::Error) -> PyErr {
    let cause = error.to_string();
    let cause = cause.split(" (os error").next().unwrap_or_default();
    let message = format!("cannot {doing} the offload folder {}: {cause}", folder.display());
    let number = std::io::Error::raw_os_error(error).or_else(|| match error.kind() {
        std::io::ErrorKind::NotFound => Some(libc::ENOENT),
        std::io::ErrorKind::PermissionDenied => Some(libc::EACCES),
        _ => None,
    });
    PyOSError::new_err((number.unwrap_or(libc::EIO), message))
}

/// One private file in a folder.
#[pyclass(frozen, weakref, module = "lowwater._core")]
pub struct Disk {
    disk: Arc<disk::Disk>,
    folder: PathBuf,
}

#[pymethods]
impl Disk {
    #[new]
    fn new(folder: PathBuf) -> PyResult<Self> {
        let disk = disk::Disk::new(&folder).map_err(|error| failure(&folder, "use", &error))?;
        Ok(Self { disk, folder })
    }

    fn free_bytes(&self) -> PyResult<u64> {
        self.disk.free_bytes().map_err(|error| failure(&self.folder, "use", &error))
    }

    fn verify(&self) -> PyResult<()> {
        self.disk.verify().map_err(|error| failure(&self.folder, "read from", &error))
    }

    fn reserve(slf: &Bound<Self>, bytes: u64) -> PyResult<Parcel> {
        let Self { disk, folder } = slf.get();
        let parcel = slf.py().detach(|| disk.reserve(bytes));
        let doing = format!("take {bytes} more bytes of");
        let parcel = parcel.map_err(|error| failure(folder, &doing, &error))?;
        Ok(Parcel { parcel, disk: slf.clone().unbind() })
    }
}

/// The bytes of one storage in that file.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Parcel {
    parcel: Arc<disk::Parcel>,
    disk: Py<Disk>,
}

impl Parcel {
    fn start(
        &self,
        storage: &Bound<PyAny>,
        doing: &'static str,
        start: impl FnOnce(*mut [u8]) -> std::io::Result<disk::Transit>,
    ) -> PyResult<Transit> {
        let kind: String = storage.getattr("device")?.getattr("type")?.extract()?;
        if kind != "cpu" {
            return Err(bad_input(format!("a storage on {kind} is not in the host's memory")));
        }
        let number = |method| storage.call_method0(method)?.extract::<usize>();
        let buffer = slice_from_raw_parts_mut(number("data_ptr")? as *mut u8, number("nbytes")?);
        let transit = start(buffer).map_err(bad_input)?;
        let running = Mutex::new(Some((transit, storage.clone().unbind())));
        Ok(Transit { running, disk: self.disk.clone_ref(storage.py()), doing })
    }
}

#[pymethods]
impl Parcel {
    #[pyo3(signature = (storage, start=0))]
    fn write(&self, storage: &Bound<PyAny>, start: usize) -> PyResult<Transit> {
        // SAFETY: the transit holds the storage, and lets go of it only after the transfer.
        self.start(storage, "write to", |buffer| unsafe { self.parcel.write(start, buffer) })
    }

    #[pyo3(signature = (storage, start=0))]
    fn read(&self, storage: &Bound<PyAny>, start: usize) -> PyResult<Transit> {
        // SAFETY: as above, and our callers show the storage to nobody before the wait.
        self.start(storage, "read from", |buffer| unsafe { self.parcel.read(start, buffer) })
    }

    fn mapped(&self) -> PyResult<Mapped> {
        let map =
            self.parcel.map().map_err(|error| failure(&self.disk.get().folder, "map", &error))?;
        Ok(Mapped { map, _parcel: self.parcel.clone() })
    }

    fn trust(&self) {
        self.parcel.trust();
    }
}

/// A parcel's bytes as a buffer. Python's own mappings would each hold a file open.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Mapped {
    map: disk::MmapRaw,
    _parcel: Arc<disk::Parcel>,
}

#[pymethods]
impl Mapped {
    unsafe fn __getbuffer__(
        slf: Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: i32,
    ) -> PyResult<()> {
        let (start, length) = (slf.get().map.as_mut_ptr().cast(), slf.get().map.len() as isize);
        // SAFETY: the view holds this object, and so the mapping.
        match unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), start, length, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(slf.py())),
        }
    }
}

/// A transfer that has started.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Transit {
    /// They are dropped in this order.
    running: Mutex<Option<(disk::Transit, Py<PyAny>)>>,
    disk: Py<Disk>,
    doing: &'static str,
}

#[pymethods]
impl Transit {
    fn wait(&self, py: Python) -> PyResult<()> {
        let Some((transit, _storage)) = self.running.lock().take() else { return Ok(()) };
        let outcome = py.detach(|| transit.wait());
        outcome.map_err(|error| failure(&self.disk.get().folder, self.doing, &error))
    }
}

/// Shares out a pool of memory.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Extents(Arc<disk::Extents>);

/// A part of it, which is free again once this is gone.
#[pyclass(frozen, module = "lowwater._core")]
pub struct Extent(disk::Extent);

#[pymethods]
impl Extents {
    #[new]
    fn new(capacity: u64) -> Self {
        Self(disk::Extents::new(capacity))
    }

    fn take(&self, bytes: u64) -> Option<Extent> {
        self.0.take(bytes).map(Extent)
    }

    fn used_bytes(&self) -> u64 {
        self.0.used_bytes()
    }
}

#[pymethods]
impl Extent {
    #[getter]
    fn start(&self) -> u64 {
        self.0.start()
    }
}
