//! Pictures of points and their trees. All is drawn on a grid, so a file's size has a bound.

mod hierarchy;
mod projection;
mod scatter;
mod svg;

use crate::{Clustering, Coordinate, Edge};

use self::projection::{Projection, Table};
pub use self::svg::Drawing;

/// The points by cluster, beside the condensed tree. `values` has a row for each point, with a
/// value for each of the named `columns`.
pub fn clusters<T: Coordinate>(values: &[T], columns: &[String], found: &Clustering) -> Drawing {
    let table = &Table { value: &|at| values[at].into(), len: values.len(), columns };
    let (mut drawing, colours) = (Drawing::default(), Colours::new(found));
    let plural = if found.chosen.len() == 1 { "" } else { "s" };
    let title = format!("{} cluster{plural} in {} points", found.chosen.len(), table.count());
    let projection = Projection::new(table);
    drawing.panel(&title, projection.axes(), |drawing| {
        scatter::clusters(drawing, &projection, &found.labels, &colours);
    });
    hierarchy::draw(&mut drawing, found, &colours);
    drawing
}

/// The points, given as for [`clusters`], and the edges between them.
pub fn tree<T: Coordinate>(values: &[T], columns: &[String], edges: &[Edge]) -> Drawing {
    let table = &Table { value: &|at| values[at].into(), len: values.len(), columns };
    let (mut drawing, projection) = (Drawing::default(), Projection::new(table));
    let title = format!("Spanning tree of {} points, the heaviest edges in red", table.count());
    drawing.panel(&title, projection.axes(), |drawing| scatter::tree(drawing, &projection, edges));
    drawing
}

const NOISE_COLOUR: &str = "#c4c4c4";
const PALETTE: [&str; 12] = [
    "#0072b2", "#e69f00", "#009e73", "#d55e00", "#7b4fb8", "#56b4e9", "#cc79a7", "#8c6d31",
    "#9bb800", "#b2182b", "#17bebb", "#283593",
];
/// This many of the largest clusters have their labels written on them.
const NAMED_CLUSTERS: usize = 24;

/// The largest clusters get different colours, and the rest reuse them.
struct Colours {
    /// For each label, its place by falling size.
    ranks: Vec<usize>,
    largest: Vec<usize>,
}

impl Colours {
    fn new(found: &Clustering) -> Self {
        let sizes = found.sizes();
        let mut largest: Vec<usize> = (0..sizes.len()).collect();
        largest.sort_by_key(|&label| std::cmp::Reverse(sizes[label]));
        let mut ranks = vec![0; sizes.len()];
        largest.iter().enumerate().for_each(|(rank, &label)| ranks[label] = rank);
        // A label on a cluster too small to see would only hide others.
        largest.retain(|&label| sizes[label] * 100 >= found.labels.len());
        largest.truncate(NAMED_CLUSTERS);
        Self { ranks, largest }
    }

    fn of(&self, label: usize) -> &'static str {
        PALETTE[self.ranks[label] % PALETTE.len()]
    }
}
