//! Spanning trees and HDBSCAN. Arrays come in as buffers, and go out as the bytes of int64 or float64.

use std::num::NonZeroUsize;

use lowwater_cluster::{
    Coordinate, Dendrogram, Edge, Error, Members, Options, Points, Selection, Settings,
};
use pyo3::buffer::{Element, PyBuffer};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::{bad_input, interruptible};

type Array<'py> = Bound<'py, PyByteArray>;

#[derive(IntoPyObject)]
pub struct Clustered<'py> {
    labels: Array<'py>,
    probabilities: Array<'py>,
    outlier_scores: Array<'py>,
    tree: (Array<'py>, Array<'py>),
    centroids: Option<Array<'py>>,
    medoids: Option<Array<'py>>,
}

/// The ends and the weights of the edges.
#[pyfunction]
pub fn spanning_tree<'py>(
    points: &Bound<'py, PyAny>,
    k: usize,
    threads: Option<NonZeroUsize>,
) -> PyResult<(Array<'py>, Array<'py>)> {
    edge_arrays(points.py(), &from_edges(points, k, threads, |edges| edges)?)
}

/// SciPy's linkage matrix.
#[pyfunction]
pub fn linkage<'py>(
    points: &Bound<'py, PyAny>,
    k: usize,
    threads: Option<NonZeroUsize>,
) -> PyResult<Array<'py>> {
    let dendrogram = from_edges(points, k, threads, |edges| Dendrogram::new(&edges))?;
    array(points.py(), dendrogram.merges(), |merge| {
        let [a, b] = merge.children.map(f64::from);
        [a, b, merge.height, merge.size.into()].map(f64::to_ne_bytes)
    })
}

/// The parents and the heights of the nodes. The root's parent is -1.
#[pyfunction]
pub fn dendrogram<'py>(
    points: &Bound<'py, PyAny>,
    k: usize,
    threads: Option<NonZeroUsize>,
) -> PyResult<(Array<'py>, Array<'py>)> {
    let (parents, heights) = from_edges(points, k, threads, |edges| {
        let dendrogram = Dendrogram::new(&edges);
        let parents = dendrogram.parents().into_iter().map(i64::from).chain([-1]);
        (parents.collect::<Vec<_>>(), dendrogram.heights())
    })?;
    Ok((integers(points.py(), &parents)?, floats(points.py(), &heights)?))
}

#[pyfunction]
#[pyo3(signature = (
    points, k, threads, *, min_cluster_size, max_cluster_size, epsilon, leaf, allow_single_cluster,
    centroids, medoids,
))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
pub fn hdbscan<'py>(
    points: &Bound<'py, PyAny>,
    k: usize,
    threads: Option<NonZeroUsize>,
    min_cluster_size: usize,
    max_cluster_size: Option<usize>,
    epsilon: f64,
    leaf: bool,
    allow_single_cluster: bool,
    centroids: bool,
    medoids: bool,
) -> PyResult<Clustered<'py>> {
    fn fit<'py, T: Coordinate + Element>(
        py: Python<'py>,
        points: &PyBuffer<T>,
        settings: &Settings,
        options: Options,
        [centroids, medoids]: [bool; 2],
    ) -> PyResult<Clustered<'py>> {
        let (found, centroids, medoids) = on_rows(py, points, options, |rows, width, options| {
            let found = lowwater_cluster::hdbscan(rows, width, settings, options)?;
            let members = (centroids || medoids).then(|| Members::new(rows, width, &found));
            let centroids = members.as_ref().filter(|_| centroids).map(Members::centroids);
            let medoids = members.filter(|_| medoids).map(|all| all.medoids(options.cancel));
            Ok((found, centroids, medoids.transpose()?))
        })?;
        Ok(Clustered {
            labels: integers(py, &found.labels)?,
            probabilities: floats(py, &found.probabilities)?,
            outlier_scores: floats(py, &found.outlier_scores)?,
            tree: edge_arrays(py, &found.edges)?,
            centroids: centroids.map(|rows| floats(py, &rows)).transpose()?,
            medoids: medoids.map(|rows| floats(py, &rows)).transpose()?,
        })
    }
    let selection = if leaf { Selection::Leaf } else { Selection::ExcessOfMass };
    let settings =
        Settings { min_cluster_size, max_cluster_size, epsilon, selection, allow_single_cluster };
    let (py, options) = (points.py(), Options { k, threads, ..Options::default() });
    match PyBuffer::<f32>::get(points) {
        Ok(points) => fit(py, &points, &settings, options, [centroids, medoids]),
        Err(_) => fit(py, &PyBuffer::<f64>::get(points)?, &settings, options, [centroids, medoids]),
    }
}

/// The labels of DBSCAN*, from a tree that [`hdbscan`] returned.
#[pyfunction]
pub fn cut<'py>(
    py: Python<'py>,
    ends: PyBuffer<i64>,
    weights: PyBuffer<f64>,
    distance: f64,
    min_size: usize,
) -> PyResult<Array<'py>> {
    let (ends, weights) = (ends.to_vec(py)?, weights.to_vec(py)?);
    let labels = py.detach(|| {
        let edge = |(ends, weight): (&[i64; 2], f64)| Edge { ends: ends.map(|e| e as u32), weight };
        let edges: Vec<_> = ends.as_chunks().0.iter().zip(weights).map(edge).collect();
        lowwater_cluster::cut(&edges, distance, min_size)
    });
    integers(py, &labels)
}

/// Finds the spanning tree of float32 or float64 points, and gives its edges to `finish`.
fn from_edges<R: Send>(
    points: &Bound<PyAny>,
    k: usize,
    threads: Option<NonZeroUsize>,
    finish: fn(Vec<Edge>) -> R,
) -> PyResult<R> {
    fn span<T: Coordinate + Element, R: Send>(
        py: Python,
        points: &PyBuffer<T>,
        options: Options,
        finish: fn(Vec<Edge>) -> R,
    ) -> PyResult<R> {
        on_rows(py, points, options, |rows, width, options| {
            Ok(finish(lowwater_cluster::spanning_tree(Points::new(rows, width)?, options)?.edges))
        })
    }
    let (py, options) = (points.py(), Options { k, threads, ..Options::default() });
    match PyBuffer::<f32>::get(points) {
        Ok(points) => span(py, &points, options, finish),
        Err(_) => span(py, &PyBuffer::<f64>::get(points)?, options, finish),
    }
}

/// Runs `work` on a matrix's own memory and its width, without the interpreter's lock.
fn on_rows<T: Coordinate + Element, R: Send>(
    py: Python,
    points: &PyBuffer<T>,
    options: Options,
    work: impl FnOnce(&[T], usize, &Options) -> Result<R, Error> + Send,
) -> PyResult<R> {
    let (Some(rows), &[_, width]) = (points.as_slice_ptr(), points.shape()) else {
        return Err(bad_input("the points must be a contiguous matrix"));
    };
    // SAFETY: `points` keeps the aligned memory alive and in place. As for any NumPy function that
    // releases the lock, the caller must not write to it meanwhile.
    let rows = unsafe { rows.as_ref() };
    let result = interruptible::run(py, None, |cancel, _| {
        work(rows, width, &Options { cancel: Some(cancel), ..options })
    });
    result?.map_err(bad_input)
}

fn edge_arrays<'py>(py: Python<'py>, edges: &[Edge]) -> PyResult<(Array<'py>, Array<'py>)> {
    let ends = array(py, edges, |edge| edge.ends.map(|end| i64::from(end).to_ne_bytes()))?;
    Ok((ends, array(py, edges, |edge| [edge.weight.to_ne_bytes()])?))
}

fn integers<'py>(py: Python<'py>, values: &[impl Copy + Into<i64>]) -> PyResult<Array<'py>> {
    array(py, values, |&value| [value.into().to_ne_bytes()])
}

fn floats<'py>(py: Python<'py>, values: &[f64]) -> PyResult<Array<'py>> {
    array(py, values, |value| [value.to_ne_bytes()])
}

fn array<'py, T, const COLUMNS: usize>(
    py: Python<'py>,
    items: &[T],
    row: impl Fn(&T) -> [[u8; 8]; COLUMNS],
) -> PyResult<Array<'py>> {
    PyByteArray::new_with(py, items.len() * COLUMNS * 8, |bytes| {
        for (place, item) in bytes.chunks_exact_mut(COLUMNS * 8).zip(items) {
            place.copy_from_slice(row(item).as_flattened());
        }
        Ok(())
    })
}
