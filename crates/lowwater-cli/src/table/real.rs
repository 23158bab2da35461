//! Real numbers as spreadsheets write them.

use super::integer::{digit_groups, without_sign};

/// What parts a number's whole from its fraction.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum DecimalMark {
    Point,
    Comma,
}

/// Reads `-1.5e3`, `inf`, `NaN` or `1,234.5`, or with a decimal comma `-1,5e3` and `1.234,5`.
pub fn parse_real(text: &str, mark: DecimalMark) -> Option<f64> {
    let decimal = if mark == DecimalMark::Point { '.' } else { ',' };
    if (mark == DecimalMark::Point || !text.contains('.'))
        && let Ok(number) = text.parse()
    {
        return Some(number);
    }
    let (is_negative, number) = without_sign(text);
    let (whole, fraction) = number.split_at(number.find(decimal).unwrap_or(number.len()));
    let groups = digit_groups(whole).filter(|_| !whole.starts_with('0') && !whole.contains('_'));
    let whole = groups.map_or(whole.into(), |groups| groups.concat());
    let sign = if is_negative { "-" } else { "+" };
    let is_plain = !whole.contains('.');
    is_plain.then(|| [sign, &whole, &fraction.replacen(decimal, ".", 1)].concat().parse().ok())?
}
