//! From points in any dimension to a panel's pixels.

use std::ops::Range;

use super::svg::{Axis, SIDE, round_numbers};

/// The directions and the view are judged by about this many coordinates, of evenly spread rows.
const SAMPLE_VALUES: usize = 1 << 20;
const LEAST_SAMPLE_ROWS: usize = 500;
const POWER_ITERATIONS: usize = 40;

/// Coordinates of either precision, row after row.
pub struct Table<'a> {
    pub value: &'a dyn Fn(usize) -> f64,
    pub len: usize,
    pub columns: &'a [String],
}

impl Table<'_> {
    pub fn count(&self) -> usize {
        self.len / self.dimensions()
    }

    fn dimensions(&self) -> usize {
        self.columns.len()
    }

    fn row(&self, row: usize) -> impl Iterator<Item = f64> {
        (row * self.dimensions()..(row + 1) * self.dimensions()).map(self.value)
    }
}

/// One dimension goes against the row, two stay, and more give their two principal components.
pub struct Projection<'a> {
    table: &'a Table<'a>,
    /// The mean and the two directions, above two dimensions.
    principal: Option<(Vec<f64>, [Vec<f64>; 2])>,
    view: [Range<f64>; 2],
}

impl<'a> Projection<'a> {
    pub fn new(table: &'a Table<'a>) -> Self {
        let principal = (table.dimensions() > 2).then(|| principal_components(table));
        let mut projection = Self { table, principal, view: [0.0..1.0, 0.0..1.0] };
        let mut extents = [0, 1].map(|axis| {
            let values = (0..table.count()).map(|row| projection.plane(row)[axis]);
            extent(values.filter(|value| value.is_finite()).collect())
        });
        // Distances must look alike in both directions.
        if table.dimensions() > 1 {
            let radius = extents[0].1.max(extents[1].1);
            extents = extents.map(|(centre, _)| (centre, radius));
        }
        projection.view = extents.map(|(centre, radius)| {
            let radius = if radius > 0.0 { radius * 1.05 } else { centre.abs().max(1.0) };
            centre - radius..centre + radius
        });
        projection
    }

    pub fn count(&self) -> usize {
        self.table.count()
    }

    /// Where a row is drawn. It may be outside the panel, or NaN.
    pub fn pixel(&self, row: usize) -> [f64; 2] {
        let plane = self.plane(row);
        [0, 1].map(|axis| self.scale(axis, plane[axis]))
    }

    pub fn axes(&self) -> [Axis; 2] {
        let mut names = match self.table.columns {
            [x] => [name(x), "row".into()],
            [x, y] => [name(x), name(y)],
            all => {
                ["first", "second"].map(|nth| format!("{nth} principal component of {}", all.len()))
            }
        };
        let is_outside = |pixel: &[f64; 2]| {
            pixel.iter().all(|at| at.is_finite())
                && pixel.iter().any(|at| !(0.0..SIDE).contains(at))
        };
        let outside = (0..self.count()).map(|row| self.pixel(row)).filter(is_outside).count();
        if outside > 0 {
            names[0] += &format!(" (far points not shown: {outside})");
        }
        [0, 1].map(|axis| {
            let ticks = round_numbers(self.view[axis].clone()).into_iter();
            let ticks = ticks.map(|(value, text)| (self.scale(axis, value), text)).collect();
            Axis { name: names[axis].clone(), ticks }
        })
    }

    fn scale(&self, axis: usize, value: f64) -> f64 {
        let Range { start, end } = self.view[axis];
        let share = (value - start) / (end - start);
        SIDE * if axis == 0 { share } else { 1.0 - share }
    }

    fn plane(&self, row: usize) -> [f64; 2] {
        let Some((mean, directions)) = &self.principal else {
            let mut values = self.table.row(row);
            return [(); 2].map(|()| values.next().unwrap_or(row as f64));
        };
        let offsets = || self.table.row(row).zip(mean).map(|(value, mean)| value - mean);
        directions.each_ref().map(|direction| offsets().zip(direction).map(|(a, b)| a * b).sum())
    }
}

fn name(column: &str) -> String {
    if column.parse::<usize>().is_ok() {
        format!("column {column}")
    } else {
        format!("{column:.60}")
    }
}

/// The centre and the radius of the values, but for a few far ones that would squash the others.
fn extent(mut values: Vec<f64>) -> (f64, f64) {
    let Some(last) = values.len().checked_sub(1) else { return (0.0, 0.0) };
    let mut nth = |index| *values.select_nth_unstable_by(index, f64::total_cmp).1;
    let (low, high) = (nth(last / 200), nth(last - last / 200));
    let is_squashed = high > low && nth(last) - nth(0) > 5.0 * (high - low);
    let reach = if is_squashed { 0.5 * (high - low) } else { f64::INFINITY };
    let near = values.into_iter().filter(|value| (low - reach..=high + reach).contains(value));
    let (low, high) =
        near.fold((low, high), |(low, high), value| (low.min(value), high.max(value)));
    (low / 2.0 + high / 2.0, high / 2.0 - low / 2.0)
}

fn principal_components(table: &Table) -> (Vec<f64>, [Vec<f64>; 2]) {
    let (count, dimensions) = (table.count(), table.dimensions());
    let step = count.div_ceil((SAMPLE_VALUES / dimensions).max(LEAST_SAMPLE_ROWS));
    let finite = (0..count).filter(|&row| table.row(row).all(f64::is_finite));
    let mut sample: Vec<Vec<f64>> =
        finite.step_by(step).map(|row| table.row(row).collect()).collect();
    let mut mean = vec![0.0; dimensions];
    sample.iter().for_each(|row| add_scaled(&mut mean, 1.0 / sample.len() as f64, row));
    sample.iter_mut().for_each(|row| add_scaled(row, -1.0, &mean));
    let directions = [(); 2].map(|()| {
        // The longest row is not at right angles to all the others, as a fixed start could be.
        let longest = sample.iter().max_by(|a, b| dot(a, a).total_cmp(&dot(b, b)));
        let mut direction = unit(longest.cloned().unwrap_or_default());
        for _ in 0..POWER_ITERATIONS {
            let mut next = vec![0.0; dimensions];
            sample.iter().for_each(|row| add_scaled(&mut next, dot(row, &direction), row));
            direction = unit(next);
        }
        for row in &mut sample {
            let along = dot(row, &direction);
            add_scaled(row, -along, &direction);
        }
        direction
    });
    // For points on a line, what is left is rounding error, in any direction.
    let [first, mut second] = directions;
    let along = dot(&second, &first);
    add_scaled(&mut second, -along, &first);
    (mean, [first, second])
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sums: &mut [f64], factor: f64, values: &[f64]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

fn unit(vector: Vec<f64>) -> Vec<f64> {
    let length = vector.iter().fold(f64::MIN_POSITIVE, |length, value| length.hypot(*value));
    vector.into_iter().map(|value| value / length).collect()
}
