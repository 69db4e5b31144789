//! Sizes and figures as text.

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// No buffer is larger, so that sums and products of sizes cannot overflow.
const MAX_SIZE: u64 = 1 << 40;

pub fn parse_size(text: &str) -> Result<usize, String> {
    match rankwire::parse_size(text).map_err(|error| error.to_string())? {
        size @ 1..=MAX_SIZE => Ok(size as usize),
        _ => Err("a size is from 1 byte to 1 TiB".to_owned()),
    }
}

/// In the largest binary unit that divides it.
pub fn show_size(bytes: usize) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(4) };
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// With three significant digits or more, and never an exponent.
pub fn show_figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    format!("{value:.0$}", decimals as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_shown_exactly() {
        assert_eq!(
            [0, 1000, 3 << 10, 1536 << 10].map(show_size),
            ["0 B", "1000 B", "3 KiB", "1536 KiB"]
        );
    }

    #[test]
    fn small_figures_keep_their_digits() {
        assert_eq!(
            [0.000_123_4, 0.15, 45.84, 1434.2].map(show_figure),
            ["0.000123", "0.150", "45.8", "1434"]
        );
    }
}
