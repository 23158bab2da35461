//! Exact spanning trees of points, and the clusterings that follow from them.
//!
//! ```
//! use lowwater_cluster::{NOISE, Options, Settings, hdbscan};
//!
//! let line = [0.0, 1.0, 2.0, 5.0, 8.0, 9.0, 10.0];
//! let settings = Settings { min_cluster_size: 3, ..Settings::default() };
//! let found = hdbscan(&line, 1, &settings, &Options { k: 2, ..Options::default() })?;
//! assert_eq!(found.labels, [0, 0, 0, NOISE, 1, 1, 1]);
//! # Ok::<(), lowwater_cluster::Error>(())
//! ```

mod dendrogram;
mod distances;
mod error;
mod hdbscan;
mod metric;
mod options;
pub mod plot;
mod points;
mod spanning;

pub use dendrogram::{Dendrogram, Merge, NOISE, cut};
pub use distances::Distances;
pub use error::Error;
pub use hdbscan::{
    Cluster, Clustering, CondensedTree, INFINITE, MISSING, Members, Prediction, Predictor,
    Selection, Settings, hdbscan,
};
pub use metric::Metric;
pub use options::{Device, Options};
pub use points::{Coordinate, Points};
pub use spanning::{Edge, SpanningTree, spanning_tree};
