//! Byte counts as people write and read them.

/// Text that is not a byte count.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a size: {cause}")]
pub struct SizeError {
    text: String,
    cause: &'static str,
}

/// Reads a size such as `4096`, `512mib` or `1.5 GB`. `GB` is 1000³ and `GiB` is 1024³.
///
/// ```
/// assert_eq!(lowwater::size::parse("2GiB"), Ok(2 << 30));
/// ```
pub fn parse(text: &str) -> Result<u64, SizeError> {
    let refuse = |cause| SizeError { text: text.into(), cause };
    let text = text.trim();
    if text.starts_with('-') {
        return Err(refuse("it is negative"));
    }
    // Whoever writes 0.5 means a share or forgot the unit, and does not want it rounded to a byte.
    if text.parse::<f64>().is_ok_and(|number| number.is_finite() && number.fract() != 0.0) {
        return Err(refuse("a fraction needs a unit, as in 1.5GiB"));
    }
    parse_size::parse_size(text).map_err(|error| match error {
        parse_size::Error::PosOverflow => refuse("it overflows 64 bits"),
        _ => refuse("write bytes, or a number and a unit, as in 4096, 512MiB or 1.5GB"),
    })
}

/// Writes `bytes` rounded to one decimal of a binary unit, as in `1.5 GiB`.
pub fn show(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// Writes `bytes` rounded up to three digits or four, so that the text is safe to use as a budget.
///
/// ```
/// assert_eq!(lowwater::size::show_at_least((5 << 20) + 1), "5.01 MiB");
/// ```
pub fn show_at_least(bytes: u64) -> String {
    let power = bytes.checked_ilog(1024).unwrap_or(0);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
    let decimals = match bytes >> (10 * power) {
        ..10 if power > 0 => 2,
        ..100 if power > 0 => 1,
        _ => 0,
    };
    let scale = 10_u32.pow(decimals);
    // A fraction of a byte is read as the nearest whole, so the count that a text gives keeps it.
    let halves = (2 * u128::from(bytes)).saturating_sub(1);
    let digits = (halves * u128::from(scale)).div_ceil(2 << (10 * power));
    format!("{:.*} {unit}", decimals as usize, digits as f64 / f64::from(scale))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_decimal_and_binary_units() {
        let cases = [
            ("4096", 4096),
            ("0", 0),
            ("2GiB", 2 << 30),
            ("1.5 GB", 1_500_000_000),
            (" 512mib ", 512 << 20),
            ("9007199254740993", (1 << 53) + 1),
            ("18446744073709551615", u64::MAX),
        ];
        for (text, bytes) in cases {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn names_the_cause_of_a_refusal() {
        let cases = [
            ("-1GiB", "negative"),
            ("18446744073709551616", "overflows"),
            ("16EiB", "overflows"),
            ("1e400", "overflows"),
            ("0.5", "needs a unit"),
            ("1,5GB", "a number and a unit"),
            ("", "a number and a unit"),
            ("GiB", "a number and a unit"),
            ("NaN", "a number and a unit"),
            ("2 gallons", "a number and a unit"),
        ];
        for (text, cause) in cases {
            let message = parse(text).expect_err(text).to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_size_rounded_up_reads_back_as_no_less_and_then_stays() {
        let mut rng = fastrand::Rng::with_seed(0);
        for bytes in (0..20_000).chain((0..20_000).map(|_| rng.u64(..) >> rng.u32(2..64))) {
            let rounded = parse(&show_at_least(bytes)).unwrap();
            assert!((bytes..=bytes + bytes / 100 + 1).contains(&rounded), "{bytes}");
            assert_eq!(parse(&show_at_least(rounded)), Ok(rounded), "{bytes}");
        }
    }

    #[test]
    fn shows_binary_units() {
        assert_eq!([0, 1023, 3 << 29].map(show), ["0 B", "1023 B", "1.5 GiB"]);
    }
}
