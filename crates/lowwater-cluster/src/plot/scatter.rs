//! Points and edges in the plane.

use std::collections::HashSet;

use crate::{Edge, NOISE};

use super::projection::Projection;
use super::svg::{Drawing, Paths, SIDE};
use super::{Colours, NOISE_COLOUR};

/// Above this many points, the grid's cells are two pixels wide.
const FEW_POINTS: usize = 20_000;
const MOST_EDGES: usize = 20_000;
/// The heaviest hundredth of the edges is red, up to this many.
const MOST_RED_EDGES: usize = 100;

pub fn clusters(drawing: &mut Drawing, projection: &Projection, labels: &[i32], colours: &Colours) {
    let noise = (0..labels.len()).filter(|&row| labels[row] == NOISE);
    dots(drawing, projection, noise.map(|row| (row, NOISE_COLOUR)));
    let members = || (0..labels.len()).filter_map(|row| Some((row, labels[row].try_into().ok()?)));
    dots(drawing, projection, members().map(|(row, label)| (row, colours.of(label))));

    // A ring's mean is not on the ring, so the label goes on the point nearest to it.
    let named = || {
        let named = members().filter(|&(_, label)| colours.ranks[label] < colours.largest.len());
        named.map(|(row, label)| (colours.ranks[label], projection.pixel(row)))
    };
    let mut sums = vec![[0.0; 3]; colours.largest.len()];
    for (rank, [x, y]) in named() {
        sums[rank] = [sums[rank][0] + x, sums[rank][1] + y, sums[rank][2] + 1.0];
    }
    let mut nearest = vec![(f64::INFINITY, [-SIDE; 2]); sums.len()];
    for (rank, [x, y]) in named() {
        let [sum_x, sum_y, count] = sums[rank];
        let distance = (x - sum_x / count).powi(2) + (y - sum_y / count).powi(2);
        if distance < nearest[rank].0 {
            nearest[rank] = (distance, [x, y]);
        }
    }
    nearest.iter().zip(&colours.largest).for_each(|(&(_, at), &label)| drawing.tag(at, label));
}

/// Draws the heaviest edges that are long enough to see, and the very heaviest in red.
pub fn tree(drawing: &mut Drawing, projection: &Projection, edges: &[Edge]) {
    let points = (0..projection.count()).map(|row| (row, "#56b4e9"));
    dots(drawing, projection, points);
    let heavy = edges.len().div_ceil(100).min(MOST_RED_EDGES);
    let (mut paths, mut seen) = ([Paths::default(), Paths::default()], HashSet::new());
    for (rank, edge) in edges.iter().rev().enumerate() {
        let ends = edge.ends.map(|end| projection.pixel(end as usize).map(|at| at.round() as i32));
        let [[x, y], [to_x, to_y]] = ends;
        if ends[0] != ends[1] && seen.insert(ends) {
            let (layer, colour) = if rank < heavy { (1, "#d7191c") } else { (0, "#1f3044") };
            paths[layer].add(colour, &format!("M{x} {y}L{to_x} {to_y}"));
        }
        if seen.len() == MOST_EDGES {
            break;
        }
    }
    let [light, heavy] = paths;
    drawing.stroke(light, 1.0, if seen.len() > MOST_EDGES / 4 { 0.4 } else { 0.9 }, "round");
    drawing.stroke(heavy, 1.0, 1.4, "round");
}

/// Each cell of a grid takes the colour of its last point, and a run of cells is one stroke.
fn dots(
    drawing: &mut Drawing,
    projection: &Projection,
    points: impl Iterator<Item = (usize, &'static str)>,
) {
    let unit = if projection.count() > FEW_POINTS { 2.0 } else { 1.0 };
    let side = (SIDE / unit) as usize + 1;
    let mut grid = vec![None; side * side];
    for (row, colour) in points {
        let pixel = projection.pixel(row);
        if pixel.iter().all(|at| (0.0..SIDE).contains(at)) {
            let [x, y] = pixel.map(|at| (at / unit).round() as usize);
            grid[y * side + x] = Some(colour);
        }
    }
    let mut paths = Paths::default();
    for (y, line) in grid.chunks(side).enumerate() {
        let mut x = 0;
        for run in line.chunk_by(|a, b| a == b) {
            run[0].inspect(|colour| paths.add(colour, &format!("M{x} {y}h{}", run.len() - 1)));
            x += run.len();
        }
    }
    let diameter = (40.0 / (projection.count() as f64).powf(0.3)).clamp(2.4, 8.0);
    drawing.stroke(paths, unit, (10.0 * diameter / unit).round() / 10.0, "round");
}
