//! Exact spanning trees of points, and the clusterings that follow from them.

mod error;
mod points;
mod spanning;

pub use error::Error;
pub use points::{Coordinate, Points};
pub use spanning::{Edge, Options, SpanningTree, spanning_tree};
