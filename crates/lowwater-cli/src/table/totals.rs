//! A last row that sums up the others.

/// With this many rows above it, a row of their sums is a total, whatever it is called.
const LEAST_TOTALLED_ROWS: usize = 4;
/// A total may differ from the sum of the rounded numbers above it by this share.
const TOTAL_TOLERANCE: f64 = 1e-3;

/// What is wrong with such a row.
pub const TOTAL: &str = "this row sums up the others; delete it, or move it up if it is data";

/// Whether a cell is what a spreadsheet calls its last row.
pub fn is_total_label(cell: &str) -> bool {
    let label = cell.trim_end_matches([':', 's', 'S']).to_lowercase();
    ["total", "grand total", "sum", "mean", "average"].contains(&label.as_str())
}

/// Whether each number in the last row of `values` is the sum of those above it.
pub fn ends_with_sums(values: &[f64], width: usize) -> bool {
    let (above, last) = values.split_at(values.len() - width);
    let mut is_no_accident = false;
    for (at, &total) in last.iter().enumerate().filter(|(_, total)| total.is_finite()) {
        let column = above.iter().skip(at).step_by(width).filter(|value| value.is_finite());
        let (sum, largest) =
            column.fold((0.0, 0.0), |(sum, most), it| (sum + it, it.abs().max(most)));
        if (total - sum).abs() > TOTAL_TOLERANCE * total.abs() {
            return false;
        }
        // Small whole numbers of both signs often add up to another of them.
        is_no_accident |= total.abs() > largest || total.fract() != 0.0;
    }
    is_no_accident && above.len() >= LEAST_TOTALLED_ROWS * width
}
