//! The top of the tree: cells of Morton order.

use rayon::prelude::*;

use crate::{Coordinate, Points};

/// A cell is left whole at this size, which fits the first-level cache.
const CELL_POINTS: usize = 512;
const MOST_BITS_PER_AXIS: usize = 14;

/// What to sort by, above a row's number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Keyed(u64);

impl Keyed {
    pub fn new(key: u32, row: usize) -> Self {
        Self(u64::from(key) << 32 | row as u64)
    }

    fn key(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn row(self) -> usize {
        self.0 as u32 as usize
    }
}

/// A run of rows, and how Morton order divides it.
pub struct Cell {
    pub points: usize,
    pub leaves: usize,
    pub halves: Option<Box<Halves>>,
}

pub struct Halves {
    pub axis: usize,
    pub cells: [Cell; 2],
}

/// The rows in the order of their cells, and those cells.
pub fn divide<T: Coordinate>(
    points: Points<T>,
    scale: f64,
    bounds: &[[f64; 2]],
) -> (Vec<Keyed>, Cell) {
    let most_bits = if points.count() > CELL_POINTS { u32::BITS as usize } else { 0 };
    let axis_of_bit = widest_first(bounds, most_bits, MOST_BITS_PER_AXIS);
    let axes: Vec<Axis> =
        (0..bounds.len()).filter_map(|axis| Axis::new(axis, bounds[axis], &axis_of_bit)).collect();
    let code = |row| {
        let point = points.row(row);
        axes.iter().fold(0, |code, axis| code | axis.bits(point[axis.index].into() * scale))
    };
    let mut rows: Vec<Keyed> =
        (0..points.count()).into_par_iter().map(|row| Keyed::new(code(row), row)).collect();
    let root = split(&mut rows, &axis_of_bit, 0);
    (rows, root)
}

/// The axis of each bit of a code, from the highest. Each halves the longest side that is left, so
/// cells are near to cubes whatever the shape of the data.
pub fn widest_first(bounds: &[[f64; 2]], most_bits: usize, most_per_axis: usize) -> Vec<usize> {
    let mut sides: Vec<f64> = bounds.iter().map(|[low, high]| high - low).collect();
    let mut axes = Vec::new();
    while axes.len() < most_bits {
        let axis = super::build::widest(sides.iter().copied());
        let is_spent = axes.iter().filter(|&&used| used == axis).count() == most_per_axis;
        if sides[axis] == 0.0 || is_spent {
            break;
        }
        sides[axis] /= 2.0;
        axes.push(axis);
    }
    axes
}

/// One dimension's share of a code.
struct Axis {
    index: usize,
    low: f64,
    slices_per_unit: f64,
    bits_of_slice: Vec<u32>,
}

impl Axis {
    fn new(index: usize, [low, high]: [f64; 2], axis_of_bit: &[usize]) -> Option<Self> {
        let mut bits_of_slice = vec![0];
        for bit in (0..axis_of_bit.len()).filter(|&bit| axis_of_bit[bit] == index) {
            bits_of_slice =
                bits_of_slice.iter().flat_map(|&bits| [bits, bits | mask(bit)]).collect();
        }
        let slices_per_unit = bits_of_slice.len() as f64 / (high - low);
        (bits_of_slice.len() > 1).then_some(Self { index, low, slices_per_unit, bits_of_slice })
    }

    #[inline]
    fn bits(&self, value: f64) -> u32 {
        let slice = ((value - self.low) * self.slices_per_unit) as u32 as usize;
        self.bits_of_slice[slice.min(self.bits_of_slice.len() - 1)]
    }
}

fn mask(bit: usize) -> u32 {
    1 << (u32::BITS as usize - 1 - bit)
}

/// A radix sort from the highest bit, which stops at small cells.
fn split(rows: &mut [Keyed], axis_of_bit: &[usize], first_bit: usize) -> Cell {
    let points = rows.len();
    for bit in (first_bit..axis_of_bit.len()).take_while(|_| points > CELL_POINTS) {
        let middle = partition(rows, mask(bit));
        if (1..points).contains(&middle) {
            let (left, right) = rows.split_at_mut(middle);
            let half = |rows| split(rows, axis_of_bit, bit + 1);
            let cells: [Cell; 2] = rayon::join(|| half(left), || half(right)).into();
            let leaves = cells[0].leaves + cells[1].leaves;
            let halves = Box::new(Halves { axis: axis_of_bit[bit], cells });
            return Cell { points, leaves, halves: Some(halves) };
        }
    }
    Cell { points, leaves: points.div_ceil(super::LEAF), halves: None }
}

/// Moves the rows without the bit to the front, with no branch to mispredict, and counts them.
fn partition(rows: &mut [Keyed], mask: u32) -> usize {
    let mut middle = 0;
    for next in 0..rows.len() {
        let is_low = rows[next].key() & mask == 0;
        rows.swap(middle, next);
        middle += usize::from(is_low);
    }
    middle
}
