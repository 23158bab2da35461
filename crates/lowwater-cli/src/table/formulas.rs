//! Keeps text from becoming a formula when a spreadsheet opens it.

use std::borrow::Cow;

const FORMULA_STARTS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];

/// A cell to write. Text that starts like a formula gets an apostrophe.
pub fn as_text(cell: &str) -> Cow<'_, str> {
    let is_formula = cell.starts_with(FORMULA_STARTS) && !cell.parse().is_ok_and(f64::is_finite);
    if is_formula { format!("'{cell}").into() } else { cell.into() }
}

/// A cell that was read, less that apostrophe.
pub fn unguard(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| rest.starts_with(FORMULA_STARTS)).unwrap_or(cell)
}
