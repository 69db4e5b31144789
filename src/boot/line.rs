//! Lines of `key=value` words, as PMI-1 and the launcher's own channel send them.

use std::io;
use std::str::FromStr;

/// The longest line that is read. PMI-1's own lines stay near 1 KiB.
pub(crate) const MAX_LINE: usize = 64 << 10;

/// One line, such as `cmd=get kvsname=job key=address`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Line(String);

impl Line {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(String::from_utf8_lossy(bytes).trim().to_owned())
    }

    /// The value of the first word with this key.
    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        let mut pairs = self.0.split(' ').filter_map(|word| word.split_once('='));
        pairs.find_map(|(name, value)| (name == key).then_some(value))
    }

    pub(crate) fn number<T: FromStr>(&self, key: &str) -> Option<T> {
        self.get(key)?.parse().ok()
    }

    /// The items of a comma-separated value.
    pub(crate) fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.get(key).unwrap_or_default().split(',').filter(|item| !item.is_empty())
    }

    pub(crate) fn command(&self) -> &str {
        self.get("cmd").unwrap_or_default()
    }

    /// The start of the line, for an error message.
    pub(crate) fn excerpt(&self) -> String {
        self.0.chars().take(80).flat_map(char::escape_debug).collect()
    }
}

/// Cuts a byte stream into lines.
#[derive(Default)]
pub(crate) struct Lines {
    bytes: Vec<u8>,
    taken: usize,
}

impl Lines {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.bytes.drain(..self.taken);
        self.taken = 0;
        self.bytes.extend_from_slice(bytes);
    }

    /// The next whole line, if one has arrived. Fails on a line longer than [`MAX_LINE`].
    pub(crate) fn pop(&mut self) -> io::Result<Option<Line>> {
        let rest = &self.bytes[self.taken..];
        let end = rest.iter().position(|&byte| byte == b'\n');
        if end.unwrap_or(rest.len()) > MAX_LINE {
            let message = format!("a PMI line is longer than {MAX_LINE} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        Ok(end.map(|end| {
            self.taken += end + 1;
            Line::new(&rest[..end])
        }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn cut(stream: &[u8], step: usize) -> Vec<Line> {
        let mut lines = Lines::default();
        let mut found = Vec::new();
        for piece in stream.chunks(step) {
            lines.push(piece);
            found.extend(std::iter::from_fn(|| lines.pop().unwrap()));
        }
        found
    }

    proptest! {
        #[test]
        fn words_read_back(pairs in prop::collection::btree_map("[a-z_]{1,8}", "[!-~]{0,20}", 0..8)) {
            let text: String = pairs.iter().map(|(key, value)| format!("{key}={value}  ")).collect();
            let line = Line::new(text.as_bytes());
            for (key, value) in &pairs {
                prop_assert_eq!(line.get(key), Some(value.as_str()));
            }
            prop_assert_eq!(line.get("0"), None);
        }

        #[test]
        fn any_bytes_give_the_same_lines_however_they_arrive(
            stream in prop::collection::vec(prop_oneof![Just(b'\n'), Just(b'='), any::<u8>()], 0..300),
            step in 1..40usize,
        ) {
            let lines = cut(&stream, step);
            prop_assert_eq!(lines.len(), stream.iter().filter(|&&byte| byte == b'\n').count());
            prop_assert_eq!(lines, cut(&stream, 300));
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        let mut lines = Lines::default();
        lines.push(&[b'x'; MAX_LINE]);
        assert_eq!(lines.pop().unwrap(), None);
        lines.push(b"x");
        assert!(lines.pop().is_err());
    }
}
