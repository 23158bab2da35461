//! Exact spanning trees of points, and the clusterings that follow from them.

mod dendrogram;
mod error;
mod hdbscan;
mod points;
mod spanning;

pub use dendrogram::{Dendrogram, Merge, NOISE, cut};
pub use error::Error;
pub use hdbscan::{
    Cluster, Clustering, CondensedTree, INFINITE, MISSING, Members, Selection, Settings, hdbscan,
};
pub use points::{Coordinate, Points};
pub use spanning::{Edge, Options, SpanningTree, spanning_tree};
