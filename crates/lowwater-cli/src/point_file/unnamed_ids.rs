//! Finds an id that no name gives away. As a coordinate, it would outweigh the real ones.

use std::collections::HashSet;

use super::cells::TELLING_ROWS;
use super::columns::Names;
use super::layout::SAMPLE_ROWS;

/// Fewer rows than this do not show that a column counts them.
const COUNTED_ROWS: usize = 3;

/// The columns that would be the coordinates.
pub struct Numbers<'a> {
    /// Row after row.
    pub values: &'a [f64],
    pub names: &'a Names<'a>,
    pub chosen: &'a [usize],
}

impl Numbers<'_> {
    pub fn check(&self) -> Result<(), String> {
        let width = self.chosen.len();
        let is_axis = |at: usize| self.names.is_axis(self.chosen[at]);
        let rows = self.values.len() / width;
        let is_telling = rows >= TELLING_ROWS;
        let count = |test: &dyn Fn(usize) -> bool| (0..width).filter(|&at| test(at)).count();

        let whole = count(&|at| self.is_whole(at));
        let is_among_axes = width > 2 && count(&is_axis) == width - 1;
        let is_typed_pairs = self.names.header.is_none() && width == 2 && !is_telling;
        let is_line =
            count(&|at| self.steps(at).zip(self.steps(at).skip(1)).any(|(a, b)| a != b)) == 0;
        let are_plainly_points = count(&|at| self.steps(at).any(|step| step != 0.0)) < 2
            || (whole == width && (is_typed_pairs || is_line));
        let stands_out = |at| {
            let counts_rows = rows >= COUNTED_ROWS && self.steps(at).all(|step| step == 1.0);
            if is_among_axes {
                return counts_rows || is_telling || (at == 0 && rows > 1);
            }
            let rises = || width > 2 && self.steps(at).all(|step| step > 0.0);
            !are_plainly_points
                && (counts_rows || (at == 0 && is_telling && (whole == 1 || rises())))
        };
        let is_suspect = |&at: &usize| {
            !is_axis(at) && stands_out(at) && self.is_whole(at) && self.is_distinct(at)
        };
        match (0..width).find(is_suspect) {
            Some(at) => Err(format!(
                "column {:.60} has a different whole number in each row, and may be an id; \
                 choose the coordinates with --columns, by name or by position from 1",
                self.names.of(self.chosen[at])
            )),
            None => Ok(()),
        }
    }

    fn column(&self, at: usize) -> impl Iterator<Item = f64> {
        self.values[at..].iter().step_by(self.chosen.len()).copied()
    }

    /// From each row to the next.
    fn steps(&self, at: usize) -> impl Iterator<Item = f64> {
        self.column(at).zip(self.column(at).skip(1)).map(|(a, b)| b - a)
    }

    /// By value, since NumPy writes an id as `1.000e+00`.
    fn is_whole(&self, at: usize) -> bool {
        let mut values = self.column(at).take(SAMPLE_ROWS).filter(|value| value.is_finite());
        values.all(|value| value.fract() == 0.0)
    }

    fn is_distinct(&self, at: usize) -> bool {
        let mut seen = HashSet::new();
        self.column(at).take(SAMPLE_ROWS).all(|value| seen.insert(value.to_bits()))
    }
}
