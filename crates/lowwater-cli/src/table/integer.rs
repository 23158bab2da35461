//! Whole numbers as spreadsheets write them.

/// Marks that can only group thousands.
const GROUPERS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\'', '’', '_'];
const NOT_WHOLE: &str = "is not a whole number";

/// Reads `1024`, `1024.0`, `1.024e3`, `1 024` or `1,048,576`. The error says what else `text` is.
///
/// `1.024` and `1,024` have two readings, and are refused unless the file is known to use a decimal
/// point: then the comma groups.
pub fn parse_integer(text: &str, has_decimal_point: bool) -> Result<i64, &'static str> {
    let (is_negative, number) = without_sign(text);
    let digits = match number.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => without_exponent(mantissa, exponent)?,
        None => without_marks(number, has_decimal_point)?,
    };
    let magnitude: i64 = digits.parse().map_err(|_| "is too large")?;
    Ok(if is_negative { -magnitude } else { magnitude })
}

/// Reads `4 KiB` or `1.5 MiB`. One that is no whole number of bytes was rounded, and is refused.
pub fn parse_size(text: &str, has_decimal_point: bool) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let unit = lowwater::size::parse(&format!("1{unit}")).map_err(|_| "is not a size")?;
    let (number, decimals) = match number.trim_end().split_once('.') {
        Some((whole, decimals)) if has_decimal_point && unit > 1 && is_digits(decimals) => {
            ([whole, decimals].concat(), decimals.len() as u32)
        }
        _ => (number.trim_end().into(), 0),
    };
    let count = u128::try_from(parse_integer(&number, has_decimal_point)?);
    let scaled = count.map_err(|_| "is negative")? * u128::from(unit);
    let scale = 10u128.checked_pow(decimals).filter(|&scale| scaled.is_multiple_of(scale));
    let bytes = scaled / scale.ok_or("is no whole number of bytes, and may have been rounded")?;
    bytes.try_into().map_err(|_| "is too large")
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
    (groups.iter().all(|it| is_digits(it)) && (is_grouped || mark.is_none())).then_some(groups)
}

fn without_marks(number: &str, has_decimal_point: bool) -> Result<String, &'static str> {
    let whole = match number.rsplit_once(['.', ',']) {
        Some((whole, zeros)) if zeros.len() != 3 && zeros.bytes().all(|b| b == b'0') => whole,
        _ => number,
    };
    let groups = digit_groups(whole).ok_or(NOT_WHOLE)?;
    let may_be_fraction = whole.contains('.') || (whole.contains(',') && !has_decimal_point);
    if groups.len() == 2 && whole == number && may_be_fraction {
        return Err("could be a fraction or thousands; write only digits");
    }
    Ok(groups.concat())
}

/// Spreadsheets save a large number as they show it, rounded, so every digit must be there.
fn without_exponent(mantissa: &str, exponent: &str) -> Result<String, &'static str> {
    let (units, decimals) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let shift: usize = exponent.parse().map_err(|_| NOT_WHOLE)?;
    if !is_digits(units) || !(decimals.is_empty() || is_digits(decimals)) {
        return Err(NOT_WHOLE);
    }
    match decimals.split_at_checked(shift) {
        Some((whole, rest)) if rest.bytes().all(|b| b == b'0') => Ok([units, whole].concat()),
        Some(_) => Err(NOT_WHOLE),
        None => Err("has an exponent, and may have lost digits; write them all"),
    }
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit())
}
