//! Real numbers as spreadsheets write them.

use super::integer::GROUPERS;

/// What parts a number's whole from its fraction.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum DecimalMark {
    Point,
    Comma,
}

/// Reads `-1.5e3`, `inf`, `NaN` or `1,234.5`, or with a decimal comma `-1,5e3` and `1.234,5`.
pub fn parse_real(text: &str, mark: DecimalMark) -> Option<f64> {
    let (decimal, other) = if mark == DecimalMark::Point { ('.', ',') } else { (',', '.') };
    if (mark == DecimalMark::Point || !text.contains('.'))
        && let Ok(number) = text.parse()
    {
        return Some(number);
    }
    let (sign, number) = match text.strip_prefix(['-', '−']) {
        Some(rest) => ("-", rest),
        None => ("+", text.strip_prefix('+').unwrap_or(text)),
    };
    let (whole, fraction) = number.split_once(decimal).unwrap_or((number, ""));
    let point = if whole.len() < number.len() { "." } else { "" };
    let Some(grouper) = whole.chars().find(|&c| c == other || (GROUPERS.contains(&c) && c != '_'))
    else {
        return [sign, whole, point, fraction].concat().parse().ok();
    };
    let groups: Vec<&str> = whole.split(grouper).collect();
    let is_grouped = (1..=3).contains(&groups[0].len())
        && !whole.starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3)
        && groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()));
    is_grouped.then(|| [sign, &groups.concat(), point, fraction].concat().parse().ok())?
}
