//! CSV as people and spreadsheets save it: its rows, its numbers and its totals.

mod formulas;
mod integer;
mod real;
mod rows;
mod totals;

pub use formulas::as_text;
pub use integer::{is_digits, parse_integer};
pub use real::{DecimalMark, parse_real};
pub use rows::{DELIMITERS, Row, Rows, decode};
pub use totals::{TOTAL, ends_with_sums, is_total_label};

/// How many rows may come before the header.
pub const MOST_TITLE_ROWS: usize = 50;

/// A cell as a message shows it.
pub fn quoted(cell: &str) -> String {
    format!("\"{cell:.60}{}\"", if cell.chars().count() > 60 { "…" } else { "" })
}
