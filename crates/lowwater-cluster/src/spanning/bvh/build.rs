//! Builds the tree: Morton cells at the top, and median splits into full leaves inside them.

use rayon::prelude::*;

use super::morton::{self, Cell, Keyed};
use super::{Bvh, LANES, LEAF, Node, Sketch};
use crate::metric::Ruler;
use crate::spanning::prefetch::prefetch;
use crate::{Coordinate, Metric, Points};

/// Coordinates are scaled to about 2 to this power. Sums of squares then cannot overflow, and
/// small differences are as far from underflow as they can be.
const SCALED_EXPONENT: i32 = 470;
const POINTS_FOR_ONE_THREAD: usize = 4096;
const EMPTY: [f64; 2] = [f64::INFINITY, f64::NEG_INFINITY];

impl Bvh {
    pub fn new<T: Coordinate>(points: Points<T>, metric: Metric) -> Self {
        let (count, dimensions) = (points.count(), points.dimensions());
        let whole = bounds_of_all(points);
        let scale = scale_for(&whole);
        let whole: Vec<_> = whole.iter().map(|ends| ends.map(|end| end * scale)).collect();
        let (mut order, root) = morton::divide(points, scale, &whole);
        let mut nodes = vec![Node::default(); 2 * root.leaves - 1];
        let mut bounds = vec![[0.0; 2]; nodes.len() * dimensions];
        let mut coordinates = vec![0.0; (count + LANES) * dimensions];
        let part = Part {
            start: 0,
            order: &mut order,
            nodes: &mut nodes,
            bounds: &mut bounds,
            coordinates: &mut coordinates,
        };
        Builder { points, scale }.fill(part, Some(&root));
        let rows = order.par_iter().map(|keyed| keyed.row() as u32).collect();
        let ruler = Ruler { metric, scale };
        let bvh = Self { dimensions, ruler, rows, nodes, bounds, coordinates, sketch: None };
        Self { sketch: Sketch::new(&bvh, Sketch::FOR_PACKETS), ..bvh }
    }
}

/// What one subtree reads and writes.
struct Part<'a> {
    start: usize,
    order: &'a mut [Keyed],
    nodes: &'a mut [Node],
    bounds: &'a mut [[f64; 2]],
    coordinates: &'a mut [f64],
}

struct Builder<'a, T> {
    points: Points<'a, T>,
    scale: f64,
}

impl<T: Coordinate> Builder<'_, T> {
    fn fill(&self, part: Part, cell: Option<&Cell>) {
        let Part { start, order, nodes, bounds, coordinates } = part;
        let (count, dimensions) = (order.len(), self.points.dimensions());
        let (own, below) = bounds.split_at_mut(dimensions);
        nodes[0] = Node { start: start as u32, end: (start + count) as u32, ..Node::default() };
        let halves = cell.and_then(|cell| cell.halves.as_deref());
        let (axis, middle, left_leaves) = match halves {
            Some(halves) => (halves.axis, halves.cells[0].points, halves.cells[0].leaves),
            None => {
                if cell.is_some() {
                    order.iter().for_each(|keyed| prefetch(self.points.row(keyed.row())));
                }
                self.measure(order, own);
                if count <= LEAF {
                    self.arrange(order, own);
                    return self.copy(order, coordinates);
                }
                let axis = widest(own.iter().map(|[low, high]| high - low));
                let left_leaves = count.div_ceil(LEAF) / 2;
                self.select(order, axis, left_leaves * LEAF);
                (axis, left_leaves * LEAF, left_leaves)
            }
        };
        let left_nodes = 2 * left_leaves - 1;
        (nodes[0].axis, nodes[0].right) = (axis as u32, 1 + left_nodes as u32);

        let order = order.split_at_mut(middle);
        let (node, nodes) = nodes.split_at_mut(1);
        let nodes = nodes.split_at_mut(left_nodes);
        let bounds = below.split_at_mut(left_nodes * dimensions);
        let coordinates = coordinates.split_at_mut(middle * dimensions);
        let part = |start, order, nodes, bounds, coordinates| Part {
            start,
            order,
            nodes,
            bounds,
            coordinates,
        };
        let left = part(start, order.0, nodes.0, bounds.0, coordinates.0);
        let right = part(start + middle, order.1, nodes.1, bounds.1, coordinates.1);
        let left = || self.fill(left, halves.map(|halves| &halves.cells[0]));
        let right = || self.fill(right, halves.map(|halves| &halves.cells[1]));
        if count > POINTS_FOR_ONE_THREAD {
            rayon::join(left, right);
        } else {
            left();
            right();
        }
        if halves.is_some() {
            own.copy_from_slice(&below[..dimensions]);
            join(own, &below[left_nodes * dimensions..]);
        }
        // Of equal points the lower rows are on the left, and their edges come first. A search that
        // began on the right would find a better edge in every leaf.
        let [low, high] = own[axis];
        let border = below[left_nodes * dimensions + axis][0];
        node[0].border = if low == high { f64::INFINITY } else { border };
    }

    /// Splits a leaf on into runs. Only the first axis is measured: each later one is a guess.
    fn arrange(&self, order: &mut [Keyed], bounds: &mut [[f64; 2]]) {
        if bounds.iter().all(|[low, high]| low == high) {
            order.sort_unstable_by_key(|keyed| keyed.row());
        } else if order.len() > LANES {
            let axis = widest(bounds.iter().map(|[low, high]| high - low));
            let middle = order.len().div_ceil(LANES) / 2 * LANES;
            self.select(order, axis, middle);
            let whole @ [low, high] = bounds[axis];
            bounds[axis] = [low, low.midpoint(high)];
            let (left, right) = order.split_at_mut(middle);
            self.arrange(left, bounds);
            self.arrange(right, bounds);
            bounds[axis] = whole;
        }
    }

    fn measure(&self, order: &[Keyed], bounds: &mut [[f64; 2]]) {
        bound(order.iter().map(|keyed| self.points.row(keyed.row())), bounds);
        bounds.iter_mut().flatten().for_each(|end| *end *= self.scale);
    }

    /// Puts the `middle` rows that are lowest on `axis` first. The key is the high half of the
    /// offset from one of the rows, which is fine where most of them lie, whatever the outliers.
    fn select(&self, order: &mut [Keyed], axis: usize, middle: usize) {
        let value = |keyed: Keyed| self.points.row(keyed.row())[axis].into();
        let origin = value(order[middle]);
        for keyed in order.iter_mut() {
            let bits = ((value(*keyed) - origin).to_bits() >> 32) as i32;
            *keyed = Keyed::new((bits ^ (bits >> 31 | i32::MIN)) as u32, keyed.row());
        }
        order.select_nth_unstable(middle);
    }

    fn copy(&self, order: &[Keyed], coordinates: &mut [f64]) {
        for (keyed, copy) in order.iter().zip(coordinates.chunks_mut(self.points.dimensions())) {
            for (copy, &value) in copy.iter_mut().zip(self.points.row(keyed.row())) {
                *copy = value.into() * self.scale;
            }
        }
    }
}

pub fn widest(sides: impl Iterator<Item = f64>) -> usize {
    sides.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(axis, _)| axis)
}

fn bound<'a, T: Coordinate + 'a>(points: impl Iterator<Item = &'a [T]>, bounds: &mut [[f64; 2]]) {
    /// With the length known, the bounds stay in registers.
    fn fixed<'a, T: Coordinate + 'a, const N: usize>(
        points: impl Iterator<Item = &'a [T]>,
    ) -> [[f64; 2]; N] {
        points.fold([EMPTY; N], |mut bounds, point| {
            include(&mut bounds, &point[..N]);
            bounds
        })
    }
    match bounds.len() {
        2 => bounds.copy_from_slice(&fixed::<T, 2>(points)),
        3 => bounds.copy_from_slice(&fixed::<T, 3>(points)),
        _ => {
            bounds.fill(EMPTY);
            points.for_each(|point| include(bounds, point));
        }
    }
}

#[inline(always)]
fn include<T: Coordinate>(bounds: &mut [[f64; 2]], point: &[T]) {
    for ([low, high], &value) in bounds.iter_mut().zip(point) {
        // `f64::min` would spend time on NaN, which is not here.
        let value: f64 = value.into();
        *low = if value < *low { value } else { *low };
        *high = if value > *high { value } else { *high };
    }
}

fn join(bounds: &mut [[f64; 2]], other: &[[f64; 2]]) {
    for (ends, other) in bounds.iter_mut().zip(other) {
        *ends = [ends[0].min(other[0]), ends[1].max(other[1])];
    }
}

pub fn bounds_of_all<T: Coordinate>(points: Points<T>) -> Vec<[f64; 2]> {
    let empty = || vec![EMPTY; points.dimensions()];
    let starts = (0..points.count()).into_par_iter().step_by(POINTS_FOR_ONE_THREAD);
    let parts = starts.map(|start| {
        let rows = start..points.count().min(start + POINTS_FOR_ONE_THREAD);
        let mut bounds = empty();
        bound(rows.map(|row| points.row(row)), &mut bounds);
        bounds
    });
    parts.reduce(empty, |mut bounds, other| {
        join(&mut bounds, &other);
        bounds
    })
}

/// A power of two, so that scaling rounds nothing.
pub fn scale_for(bounds: &[[f64; 2]]) -> f64 {
    const BIAS: i32 = f64::MAX_EXP - 1;
    let largest = bounds.iter().flatten().fold(0.0, |most: f64, end| most.max(end.abs()));
    let exponent = (largest.to_bits() >> 52) as i32 - BIAS;
    f64::from_bits((((SCALED_EXPONENT - exponent).min(BIAS) + BIAS) as u64) << 52)
}
