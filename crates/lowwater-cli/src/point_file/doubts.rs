//! Refuses whole numbers that may be no coordinates: an id or a class would outweigh the rest.

use std::collections::HashSet;

use super::columns::{Names, Role};
use super::{SAMPLE_ROWS, TELLING_ROWS};

/// What one column's first values are like.
struct Column {
    role: Role,
    is_whole: bool,
    distinct: usize,
    /// From each value to the next.
    rises: Vec<f64>,
}

/// `values` has the `chosen` columns, row after row.
pub fn check_whole_numbers(values: &[f64], names: &Names, chosen: &[usize]) -> Result<(), String> {
    let (width, is_short) = (chosen.len(), values.len() < TELLING_ROWS * chosen.len());
    let column = |at: usize| {
        let first = values[at..].iter().copied().step_by(width).take(SAMPLE_ROWS);
        let first: Vec<_> = first.filter(|value| value.is_finite()).collect();
        Column {
            role: names.role(chosen[at]),
            // By value, since NumPy writes an id as `1.000e+00`.
            is_whole: first.iter().all(|value| value.fract() == 0.0),
            distinct: first.iter().map(|value| value.to_bits()).collect::<HashSet<_>>().len(),
            rises: first.array_windows().map(|[a, b]| b - a).collect(),
        }
    };
    let columns: Vec<_> = (0..width).map(column).collect();
    let count = |test: &dyn Fn(&Column) -> bool| columns.iter().filter(|it| test(it)).count();
    let has_few = |it: &Column| it.distinct * it.distinct.max(4) <= 2 * (it.rises.len() + 1);
    let whole = count(&|it| it.is_whole);
    let is_beside_axes = width > 2 && count(&|it| it.role == Role::Axis) == width - 1;
    // A narrow grid of whole numbers has one long side.
    let others_have_many = count(&|it| !has_few(it)) > usize::from(whole == width);
    let is_typed = is_short && names.header.is_none();
    let is_line = count(&|it| it.rises.array_windows().all(|[a, b]| a == b)) == width;
    let are_plainly_points =
        count(&|it| it.distinct > 1) < 2 || whole == width && (is_line || is_typed && width == 2);

    for (at, it) in columns.iter().enumerate() {
        let counts_rows = it.distinct > 2 && it.rises.iter().all(|&rise| rise == 1.0);
        let leads = at == 0 && !is_short && (whole == 1 || it.rises.iter().all(|&rise| rise > 0.0));
        let is_like_id = is_beside_axes || !are_plainly_points && (counts_rows || leads);
        let doubt = match it.role {
            Role::Id => "has fractions, but is named like an id",
            _ if it.role == Role::Axis || !it.is_whole => continue,
            Role::Doubtful => "has whole numbers, and is named like an id or a class",
            _ if it.distinct > it.rises.len().max(1) && is_like_id => {
                "has a different whole number in each row, and may be an id"
            }
            _ if it.distinct > 1 && has_few(it) && others_have_many && !is_typed => {
                "has only a few different whole numbers, and may be a class"
            }
            _ => continue,
        };
        return Err(format!("column {:.60} {doubt}; {}", names.of(chosen[at]), super::CHOOSE));
    }
    Ok(())
}
