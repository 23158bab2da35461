//! Whole numbers as spreadsheets write them.

/// Marks that can only group thousands.
const GROUPERS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\'', '’', '_'];
const NOT_WHOLE: &str = "is not a whole number";

/// Reads `1024`, `1024.0`, `1.024e3`, `1 024`, `1,048,576` or, as a size, `1.5 MiB`. The error says
/// what else `text` is.
///
/// `1.024` and `1,024` have two readings, and are refused unless the file is known to use a decimal
/// point: then the comma groups.
pub fn parse_integer(text: &str, is_size: bool, has_point: bool) -> Result<i64, &'static str> {
    let (is_negative, text) = without_sign(text);
    let has_unit = is_size && text.ends_with('B');
    let number = text.trim_end_matches(|c: char| has_unit && c.is_alphabetic());
    let unit = lowwater::size::parse(&["1", &text[number.len()..]].concat());
    let unit = unit.map_err(|_| "is not a size")?;
    let (number, shift) = match number.trim_end().split_once(['e', 'E']) {
        Some((number, exponent)) => (number, Some(exponent.parse().map_err(|_| NOT_WHOLE)?)),
        None => (number.trim_end(), None),
    };

    // Three digits after a mark are a group, but not in `1.024e3` or `2.048 kB`.
    let is_scaled = shift.is_some() || unit > 1 && has_point && number.matches('.').count() == 1;
    let parts = number.rsplit_once(['.', ',']).filter(|(_, rest)| rest.len() != 3 || is_scaled);
    let (whole, decimals) = parts.unwrap_or((number, ""));
    let groups = digit_groups(whole).filter(|_| is_digits(decimals)).ok_or(NOT_WHOLE)?;
    let may_be_fraction = whole.contains('.') || whole.contains(',') && !has_point;
    if groups.len() == 2 && parts.is_none() && may_be_fraction {
        return Err("could be a fraction or thousands; write only digits");
    }
    // Spreadsheets save a large number as they show it, rounded, so every digit must be there.
    let places = decimals.len().checked_sub(shift.unwrap_or(0));
    let places = places.ok_or("has an exponent, and may have lost digits; write them all")?;
    let digits = (groups.concat() + decimals).parse::<u128>().ok();
    let digits = digits.and_then(|it| it.checked_mul(unit.into())).ok_or("is too large")?;
    let scale = 10u128.checked_pow(places as u32).filter(|&scale| digits.is_multiple_of(scale));
    let cause =
        if has_unit { "is no whole number of bytes, and may have been rounded" } else { NOT_WHOLE };
    let magnitude = i64::try_from(digits / scale.ok_or(cause)?).map_err(|_| "is too large")?;
    Ok(if is_negative { -magnitude } else { magnitude })
}

/// Whether `text` is negative, and what follows its sign.
pub(super) fn without_sign(text: &str) -> (bool, &str) {
    let unsigned = || (false, text.strip_prefix('+').unwrap_or(text));
    text.strip_prefix(['-', '−']).map_or_else(unsigned, |rest| (true, rest))
}

/// The digits of `1024`, or the groups of `1,024` or `1 024`.
pub(super) fn digit_groups(whole: &str) -> Option<Vec<&str>> {
    let mark = whole.chars().find(|c| GROUPERS.contains(c) || ",.".contains(*c));
    let groups: Vec<_> = whole.split(mark.unwrap_or(',')).collect();
    let is_grouped = groups[0].len() <= 3 && groups[1..].iter().all(|group| group.len() == 3);
    let is_number = !groups[0].is_empty() && groups.iter().all(|group| is_digits(group));
    (is_number && (is_grouped || mark.is_none())).then_some(groups)
}

/// Whether `text` has nothing but digits.
pub fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}
