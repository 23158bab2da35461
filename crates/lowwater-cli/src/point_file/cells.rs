//! What a cell holds, before the file's decimal mark is known.

use crate::table::{DecimalMark, parse_real};

/// How spreadsheets, R, pandas and databases write a value that they lack.
const MISSING: [&str; 9] = ["", "?", "NA", "N/A", "#N/A", "<NA>", "null", "none", "\\N"];
/// A column like `$5`, `5%`, `5-` or `[5` is refused for its first cell, not dropped as text.
const DECORATIONS: &str = "$€£¥%°()[]{}' \u{a0}-−";

pub const ROUNDED: &str = "a whole number above 2^53 that would be rounded; subtract an offset";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Missing,
    Number,
    Text,
}

impl Kind {
    pub fn of(cell: &str) -> Self {
        let bare = cell.trim_matches(|c| DECORATIONS.contains(c));
        if is_missing(cell) {
            Self::Missing
        } else if readings(bare) != [None; 2] {
            Self::Number
        } else {
            Self::Text
        }
    }
}

pub fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

/// Whether a cell is a number with a fraction, whatever the decimal mark.
pub fn has_fraction(cell: &str) -> bool {
    let least = readings(cell).into_iter().flatten().map(|it| it.fract().abs()).reduce(f64::min);
    least > Some(0.0)
}

/// `1.2.3`, `-2O`, `<0.5` or a spreadsheet's `#DIV/0!`.
pub fn is_spoilt_number(cell: &str) -> bool {
    cell.trim_start_matches(['-', '+', '.', '<', '>', '~'])
        .starts_with(|c: char| c.is_ascii_digit())
        || (cell.starts_with('#') && cell.ends_with(['!', '?']))
}

/// The number with a decimal point, and with a decimal comma.
pub fn readings(cell: &str) -> [Option<f64>; 2] {
    [DecimalMark::Point, DecimalMark::Comma].map(|mark| parse_real(cell, mark))
}

/// Whether `cell`, which was read as `value`, is a whole number that lost digits.
pub fn is_rounded(cell: &str, value: f64, mark: DecimalMark) -> bool {
    let digits =
        || cell.trim_start_matches(['-', '+', '0']).replace(|c: char| !c.is_ascii_digit(), "");
    value.abs() >= (1u64 << f64::MANTISSA_DIGITS) as f64
        && value.is_finite()
        && !cell.contains([if mark == DecimalMark::Point { '.' } else { ',' }, 'e', 'E'])
        && digits() != format!("{:.0}", value.abs())
}
