//! Sizes and durations as people write them.

use std::time::Duration;

use super::invalid;
use crate::Result;

/// Reads a number of bytes. Every unit is binary, so `4M`, `4MiB`, `4 mb` and `4194304` are equal.
///
/// ```
/// assert_eq!(rankwire::parse_size("1.5 KiB")?, 1536);
/// # Ok::<(), rankwire::Error>(())
/// ```
///
/// # Errors
/// [`InvalidSetting`](crate::ErrorKind::InvalidSetting) if `text` is not a size below 2⁶⁴.
pub fn parse_size(text: &str) -> Result<u64> {
    size(text).ok_or_else(|| {
        invalid(format!("{text:?} is not a size; write one like 4096, 64K, 4MiB or 1.5G"))
    })
}

/// Reads a duration such as `500ms`, `30s`, `2m` or `1.5h`. A bare number is seconds.
///
/// ```
/// assert_eq!(rankwire::parse_duration("2m")?.as_secs(), 120);
/// # Ok::<(), rankwire::Error>(())
/// ```
///
/// # Errors
/// [`InvalidSetting`](crate::ErrorKind::InvalidSetting) if `text` is not a duration.
pub fn parse_duration(text: &str) -> Result<Duration> {
    duration(text).ok_or_else(|| {
        invalid(format!("{text:?} is not a duration; write one like 30, 30s, 500ms or 2m"))
    })
}

pub(super) fn size(text: &str) -> Option<u64> {
    let (number, unit) = split_unit(text);
    let shift = match unit.as_str() {
        // "4.096" is more likely a grouped 4096 than four bytes and a bit.
        "" | "b" | "byte" | "bytes" if !number.contains('.') => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return None,
    };
    scale(number, 1 << shift)
}

pub(super) fn duration(text: &str) -> Option<Duration> {
    let (number, unit) = split_unit(text);
    let micros = match unit.as_str() {
        "us" | "µs" => 1,
        "ms" => 1_000,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1_000_000,
        "m" | "min" | "mins" | "minute" | "minutes" => 60_000_000,
        "h" | "hour" | "hours" => 3_600_000_000,
        _ => return None,
    };
    scale(number, micros).map(Duration::from_micros)
}

/// Splits `text` into its number and its unit, the latter in lower case.
fn split_unit(text: &str) -> (&str, String) {
    let text = text.trim();
    let end = text.find(|c| !matches!(c, '0'..='9' | '.' | '_')).unwrap_or(text.len());
    (&text[..end], text[end..].trim_start().to_lowercase())
}

/// The decimal `number` times `unit`, rounded down. Floats would lose bytes above 2⁵³.
fn scale(number: &str, unit: u64) -> Option<u64> {
    let number = number.replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.checked_mul(unit.into())? / divisor).try_into().ok()
}

/// Writes `bytes` exactly, in the largest unit that divides it.
pub(super) fn show_size(bytes: u64) -> String {
    [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|&(shift, _)| bytes != 0 && bytes.trailing_zeros() >= shift)
        .map_or_else(|| format!("{bytes} B"), |(shift, unit)| format!("{} {unit}", bytes >> shift))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn every_spelling_of_a_size_is_binary() {
        for text in
            ["4M", "4MiB", "4 mb", "4194304", " 4\u{a0}Mi ", "4096k", "4_194_304 B", "4.0M\r"]
        {
            assert_eq!(size(text), Some(4 << 20), "{text:?}");
        }
        assert_eq!(size(".5G"), Some(512 << 20));
        assert_eq!(size("18446744073709551615"), Some(u64::MAX));
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        for text in [
            "",
            "M",
            ".",
            "-1",
            "4.096",
            "4,096",
            "1,5M",
            "1.2.3M",
            "4 4",
            "4Mbit",
            "1e6",
            "0x10",
            "16777216T",
        ] {
            let error = parse_size(text).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{text:?} is not a size")), "{error}");
        }
    }

    #[test]
    fn durations_default_to_seconds() {
        for (text, millis) in
            [("30", 30_000), ("30s", 30_000), ("500ms", 500), ("2m", 120_000), ("0.25 S", 250)]
        {
            assert_eq!(duration(text), Some(Duration::from_millis(millis)), "{text:?}");
        }
        for text in ["", "s", "-1", "inf", "nan", "1m30s", "3 days", "99999999999999999999"] {
            assert!(parse_duration(text).is_err(), "{text:?}");
        }
    }

    proptest! {
        #[test]
        fn a_shown_size_reads_back(number: u64, shift in 0..64_u32) {
            prop_assert_eq!(size(&show_size(number << shift)), Some(number << shift));
        }

        #[test]
        fn padding_never_changes_the_answer(text in "[0-9._]{0,50}\\PC{0,4}") {
            let padded = format!(" {text}\t");
            prop_assert_eq!((size(&text), duration(&text)), (size(&padded), duration(&padded)));
        }
    }
}
