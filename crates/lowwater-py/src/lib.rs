//! `lowwater._core`: the planner, the checker and the command line, for the Python package.

mod cluster;
mod interruptible;
mod offloading;
mod planning;
mod recording;
mod runtime;
mod segmenting;
mod showing;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

fn bad_input(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// Reads a size such as "2GiB" as bytes.
#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    lowwater::size::parse(text).map_err(bad_input)
}

/// Writes a file as the command does.
#[pyfunction]
fn write_file(py: Python, path: std::path::PathBuf, text: &str) -> std::io::Result<()> {
    py.detach(|| lowwater_cli::write_file(&path, text.as_bytes()))
}

/// Runs the `lowwater` command on `argv`, whose first item is the program's name.
#[pyfunction]
#[pyo3(name = "main")]
fn run_command(py: Python, argv: Vec<std::ffi::OsString>) -> i32 {
    py.detach(|| lowwater_cli::run(argv))
}

#[pymodule]
mod _core {
    #[pymodule_export]
    use super::cluster::{Hierarchy, cut, dendrogram, hdbscan, linkage, spanning_tree};
    #[pymodule_export]
    use super::offloading::{Disk, Extent, Extents, Mapped, Parcel, Transit};
    #[pymodule_export]
    use super::planning::{Graph, check, plan};
    #[pymodule_export]
    use super::recording::{
        Account, Course, Guide, Lowered, Needs, Recorder, Saved, Sightings, call_untraced,
        connect_torch, count, count_allocations, pooled, pooled_bytes, release_pool,
        shorten_dispatch, uncount, uncounted, unpack,
    };
    #[pymodule_export]
    use super::runtime::{Output, Runtime};
    #[pymodule_export]
    use super::segmenting::segment;
    #[pymodule_export]
    use super::showing::{report, sweep};
    #[pymodule_export]
    use super::{parse_size, run_command, write_file};
}
