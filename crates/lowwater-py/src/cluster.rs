//! Spanning trees and HDBSCAN. Arrays come in as buffers, and go out as the bytes of int64 or float64.

use std::num::NonZeroUsize;

use lowwater_cluster::{
    Clustering, Dendrogram, Distances, Edge, Error, Members, Options, Points, Selection, Settings,
};
use pyo3::buffer::{Element, PyBuffer};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::{bad_input, interruptible};

type Array<'py> = Bound<'py, PyByteArray>;

/// The library's options. With no metric, the input is a matrix of distances.
#[derive(FromPyObject)]
pub struct Request {
    k: usize,
    metric: Option<String>,
    device: String,
    threads: Option<NonZeroUsize>,
}

impl Request {
    /// Runs `work` without the interpreter's lock, until Ctrl-C.
    fn run<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&Options) -> Result<R, Error> + Send,
    ) -> PyResult<R> {
        let options = Options {
            k: self.k,
            metric: self
                .metric
                .as_deref()
                .map_or(Ok(Default::default()), str::parse)
                .map_err(bad_input)?,
            device: self.device.parse().map_err(bad_input)?,
            threads: self.threads,
            ..Options::default()
        };
        let result = interruptible::run(py, None, |cancel, _| {
            work(&Options { cancel: Some(cancel), ..options })
        });
        result?.map_err(|error| match error {
            Error::Gpu(_) => PyRuntimeError::new_err(error.to_string()),
            Error::Memory(_) => PyMemoryError::new_err(error.to_string()),
            _ => bad_input(error),
        })
    }
}

/// A contiguous matrix.
#[derive(FromPyObject)]
pub enum Matrix {
    Single(PyBuffer<f32>),
    Double(PyBuffer<f64>),
}

/// Evaluates `$body` on a [`Matrix`]'s own memory and its width, whichever its type.
macro_rules! on_rows {
    ($matrix:expr, |$rows:ident, $width:ident| $body:expr) => {
        match $matrix {
            Matrix::Single(buffer) => rows(buffer).and_then(|($rows, $width)| $body),
            Matrix::Double(buffer) => rows(buffer).and_then(|($rows, $width)| $body),
        }
    };
}

fn rows<T: Element>(buffer: &PyBuffer<T>) -> PyResult<(&[T], usize)> {
    let (Some(rows), &[_, width]) = (buffer.as_slice_ptr(), buffer.shape()) else {
        return Err(bad_input("the points must be a contiguous matrix"));
    };
    // SAFETY: `buffer` keeps the aligned memory alive and in place. As for any NumPy function that
    // releases the lock, the caller must not write to it meanwhile.
    Ok((unsafe { rows.as_ref() }, width))
}

/// Points or distances.
#[derive(FromPyObject)]
pub enum Input {
    Dense(Matrix),
    /// The starts, the columns and the values of compressed rows.
    Sparse(PyBuffer<usize>, PyBuffer<usize>, PyBuffer<f64>),
}

impl Input {
    fn edges(&self, py: Python, request: &Request) -> PyResult<Vec<Edge>> {
        let tree = match self {
            Self::Dense(matrix) => on_rows!(matrix, |rows, width| {
                request.run(py, |options| match request.metric {
                    Some(_) => lowwater_cluster::spanning_tree(Points::new(rows, width)?, options),
                    None => Distances::dense(rows, width)?.spanning_tree(options),
                })
            }),
            Self::Sparse(starts, columns, values) => {
                let (starts, columns) = (starts.to_vec(py)?, columns.to_vec(py)?);
                let values = values.to_vec(py)?;
                request.run(py, |options| {
                    Distances::sparse(&starts, &columns, &values)?.spanning_tree(options)
                })
            }
        };
        Ok(tree?.edges)
    }
}

/// The ends and the weights of edges that this module returned.
#[derive(FromPyObject)]
pub struct Tree(PyBuffer<i64>, PyBuffer<f64>);

impl Tree {
    fn edges(&self, py: Python) -> PyResult<Vec<Edge>> {
        let (ends, weights) = (self.0.to_vec(py)?, self.1.to_vec(py)?);
        let edge = |(ends, weight): (&[i64; 2], f64)| Edge { ends: ends.map(|e| e as u32), weight };
        Ok(ends.as_chunks().0.iter().zip(weights).map(edge).collect())
    }
}

/// What counts as a cluster.
#[derive(FromPyObject)]
pub struct Rules {
    min_cluster_size: usize,
    max_cluster_size: Option<usize>,
    epsilon: f64,
    leaf: bool,
    allow_single_cluster: bool,
}

impl From<Rules> for Settings {
    fn from(rules: Rules) -> Self {
        let Rules { min_cluster_size, max_cluster_size, epsilon, leaf, allow_single_cluster } =
            rules;
        let selection = if leaf { Selection::Leaf } else { Selection::ExcessOfMass };
        Self { min_cluster_size, max_cluster_size, epsilon, selection, allow_single_cluster }
    }
}

#[derive(IntoPyObject)]
pub struct Clustered<'py> {
    labels: Array<'py>,
    probabilities: Array<'py>,
    outlier_scores: Array<'py>,
    persistence: Array<'py>,
    tree: (Array<'py>, Array<'py>),
    centroids: Option<Array<'py>>,
    medoids: Option<Array<'py>>,
}

/// The ends and the weights of the edges.
#[pyfunction]
pub fn spanning_tree(
    py: Python<'_>,
    input: Input,
    request: Request,
) -> PyResult<(Array<'_>, Array<'_>)> {
    edge_arrays(py, &input.edges(py, &request)?)
}

/// SciPy's linkage matrix.
#[pyfunction]
pub fn linkage(py: Python<'_>, tree: Tree) -> PyResult<Array<'_>> {
    let edges = tree.edges(py)?;
    array(py, py.detach(|| Dendrogram::new(&edges)).merges(), |merge| {
        let [a, b] = merge.children.map(f64::from);
        [a, b, merge.height, merge.size.into()].map(f64::to_ne_bytes)
    })
}

/// The parents and the heights of the nodes. The root's parent is -1.
#[pyfunction]
pub fn dendrogram(py: Python<'_>, tree: Tree) -> PyResult<(Array<'_>, Array<'_>)> {
    let edges = tree.edges(py)?;
    let (parents, heights) = py.detach(|| {
        let dendrogram = Dendrogram::new(&edges);
        let parents = dendrogram.parents().into_iter().map(i64::from).chain([-1]);
        (parents.collect::<Vec<_>>(), dendrogram.heights())
    });
    Ok((integers(py, &parents)?, floats(py, &heights)?))
}

/// The labels of DBSCAN*.
#[pyfunction]
pub fn cut(py: Python<'_>, tree: Tree, distance: f64, min_size: usize) -> PyResult<Array<'_>> {
    let edges = tree.edges(py)?;
    integers(py, &py.detach(|| lowwater_cluster::cut(&edges, distance, min_size)))
}

#[pyfunction]
#[pyo3(signature = (input, request, rules, *, centroids, medoids))]
pub fn hdbscan(
    py: Python<'_>,
    input: Input,
    request: Request,
    rules: Rules,
    centroids: bool,
    medoids: bool,
) -> PyResult<Clustered<'_>> {
    let settings = rules.into();
    let (found, centroids, medoids) = match &input {
        Input::Dense(points) if request.metric.is_some() => on_rows!(points, |rows, width| {
            request.run(py, |options| {
                let found = lowwater_cluster::hdbscan(rows, width, &settings, options)?;
                let members = || Members::new(rows, width, &found).with_metric(options.metric);
                let members = (centroids || medoids).then(members);
                let centroids = members.as_ref().filter(|_| centroids).map(Members::centroids);
                let medoids = members.filter(|_| medoids).map(|all| all.medoids(options.cancel));
                Ok((found, centroids, medoids.transpose()?))
            })
        })?,
        distances => {
            let edges = distances.edges(py, &request)?;
            (request.run(py, |options| Clustering::of_tree(edges, &settings, options))?, None, None)
        }
    };
    Ok(Clustered {
        labels: integers(py, &found.labels)?,
        probabilities: floats(py, &found.probabilities)?,
        outlier_scores: floats(py, &found.outlier_scores)?,
        persistence: floats(py, &found.persistence())?,
        tree: edge_arrays(py, &found.edges)?,
        centroids: centroids.map(|rows| floats(py, &rows)).transpose()?,
        medoids: medoids.map(|rows| floats(py, &rows)).transpose()?,
    })
}

/// The clustering of a fit's finite rows, made again from their tree.
#[pyclass(frozen)]
pub struct Hierarchy(Clustering);

#[pymethods]
impl Hierarchy {
    #[new]
    fn new(py: Python, tree: Tree, request: Request, rules: Rules) -> PyResult<Self> {
        let edges = tree.edges(py)?;
        request.run(py, |options| Clustering::of_tree(edges, &rules.into(), options)).map(Self)
    }

    /// For each cluster but the root, its parent, its birth and its size.
    fn clusters<'py>(&self, py: Python<'py>) -> PyResult<Array<'py>> {
        array(py, &self.0.condensed.clusters[1..], |cluster| {
            [cluster.parent.unwrap_or(0).into(), cluster.birth, cluster.size.into()]
                .map(f64::to_ne_bytes)
        })
    }

    /// For each point, its last cluster and the distance at which it leaves.
    fn exits<'py>(&self, py: Python<'py>) -> PyResult<(Array<'py>, Array<'py>)> {
        Ok((integers(py, &self.0.condensed.homes)?, floats(py, &self.0.condensed.exits)?))
    }

    fn exemplars<'py>(&self, py: Python<'py>) -> PyResult<Vec<Array<'py>>> {
        self.0.exemplars().iter().map(|points| integers(py, points)).collect()
    }

    fn predictor(&self, py: Python, points: Matrix, request: Request) -> PyResult<Predictor> {
        on_rows!(&points, |rows, width| {
            request
                .run(py, |options| lowwater_cluster::Predictor::new(rows, width, &self.0, options))
        })
        .map(Predictor)
    }
}

#[pyclass(frozen)]
pub struct Predictor(lowwater_cluster::Predictor);

#[pymethods]
impl Predictor {
    /// Labels and probabilities.
    fn predict<'py>(
        &self,
        py: Python<'py>,
        points: Matrix,
        request: Request,
    ) -> PyResult<(Array<'py>, Array<'py>)> {
        let found = on_rows!(&points, |rows, _width| request
            .run(py, |options| self.0.predict(rows, options)))?;
        Ok((integers(py, &found.labels)?, floats(py, &found.probabilities)?))
    }

    /// With no points, those of the fitted ones.
    fn memberships<'py>(
        &self,
        py: Python<'py>,
        points: Option<Matrix>,
        request: Request,
    ) -> PyResult<Array<'py>> {
        let shares = match &points {
            Some(points) => on_rows!(points, |rows, _width| {
                request.run(py, |options| self.0.memberships(rows, options))
            }),
            None => request.run(py, |options| self.0.own_memberships(options)),
        };
        floats(py, &shares?)
    }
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
