//! Refuses numbers that may be no coordinates: an id or a class would outweigh the rest.

use std::collections::HashSet;

use super::cells::TELLING_ROWS;
use super::columns::{Names, Role};
use super::layout::SAMPLE_ROWS;

/// Fewer rows than this do not show that a column counts them.
const COUNTED_ROWS: usize = 3;

/// What one column's first values are like.
struct Column {
    role: Role,
    is_whole: bool,
    distinct: usize,
    /// From each value to the next.
    steps: Vec<f64>,
}

impl Column {
    fn new(values: impl Iterator<Item = f64>, role: Role) -> Self {
        let values: Vec<_> = values.take(SAMPLE_ROWS).filter(|value| value.is_finite()).collect();
        Self {
            role,
            // By value, since NumPy writes an id as `1.000e+00`.
            is_whole: values.iter().all(|value| value.fract() == 0.0),
            distinct: values.iter().map(|value| value.to_bits()).collect::<HashSet<_>>().len(),
            steps: values.array_windows().map(|[a, b]| b - a).collect(),
        }
    }

    fn rows(&self) -> usize {
        self.steps.len() + 1
    }

    fn has_few_values(&self) -> bool {
        self.distinct * self.distinct <= 2 * self.rows() && 2 * self.distinct <= self.rows()
    }
}

/// `values` has the `chosen` columns, row after row.
pub fn check_whole_numbers(values: &[f64], names: &Names, chosen: &[usize]) -> Result<(), String> {
    let width = chosen.len();
    let column = |at: usize| {
        Column::new(values[at..].iter().copied().step_by(width), names.role(chosen[at]))
    };
    let columns: Vec<_> = (0..width).map(column).collect();
    let count = |test: fn(&Column) -> bool| columns.iter().filter(|it| test(it)).count();
    let (whole, axes) = (count(|it| it.is_whole), count(|it| it.role == Role::Axis));
    // A narrow grid of whole numbers has one long side.
    let has_many_values = count(|it| !it.has_few_values()) > usize::from(whole == width);
    let is_short = values.len() < TELLING_ROWS * width;
    let is_typed = is_short && names.header.is_none();
    let is_line = count(|it| it.steps.array_windows().all(|[a, b]| a == b)) == width;
    let are_plainly_points =
        count(|it| it.distinct > 1) < 2 || whole == width && (is_line || is_typed && width == 2);

    for (at, it) in columns.iter().enumerate().filter(|(_, it)| it.is_whole) {
        let is_distinct = it.distinct == it.rows();
        let counts_rows = it.rows() >= COUNTED_ROWS && it.steps.iter().all(|&step| step == 1.0);
        let leads = at == 0
            && !is_short
            && (whole == 1 || width > 2 && it.steps.iter().all(|&step| step > 0.0));
        let is_beside_axes = width > 2 && axes == width - 1;
        let doubt = match it.role {
            Role::Axis => continue,
            Role::Doubtful => "has whole numbers, and is named like an id or a class",
            _ if is_distinct
                && (is_beside_axes && (!is_short || at == 0)
                    || !are_plainly_points && (counts_rows || leads)) =>
            {
                "has a different whole number in each row, and may be an id"
            }
            _ if it.distinct > 1 && it.has_few_values() && has_many_values && !is_typed => {
                "has only a few different whole numbers, and may be a class"
            }
            _ => continue,
        };
        return Err(format!(
            "column {:.60} {doubt}; choose the coordinates with --columns, by name or by position from 1",
            names.of(chosen[at])
        ));
    }
    Ok(())
}
