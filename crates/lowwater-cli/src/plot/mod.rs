//! Pictures of points and their trees. All is drawn on a grid, so a file's size has a bound.

mod hierarchy;
mod projection;
mod scatter;
mod svg;

use lowwater_cluster::{Clustering, Edge};

use self::projection::Projection;
pub use self::svg::Drawing;
use crate::answer::counted;
use crate::point_file::PointFile;

/// The points by cluster, beside the condensed tree.
pub fn clusters(file: &PointFile, found: &Clustering) -> Drawing {
    let (mut drawing, colours) = (Drawing::default(), Colours::new(found));
    let title = format!("{} in {} points", counted(found.chosen.len(), "cluster"), file.count());
    let projection = Projection::new(file);
    drawing.panel(&title, projection.axes(), |drawing| {
        scatter::clusters(drawing, &projection, &found.labels, &colours);
    });
    hierarchy::draw(&mut drawing, found, &colours);
    drawing
}

/// The points and the edges between them.
pub fn tree(file: &PointFile, edges: &[Edge]) -> Drawing {
    let (mut drawing, projection) = (Drawing::default(), Projection::new(file));
    let title = format!("Spanning tree of {} points, the heaviest edges in red", file.count());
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
