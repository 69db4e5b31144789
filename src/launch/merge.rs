//! Merges the ranks' streams into one, in whole lines. Touches no descriptor and no clock.
//!
//! An unfinished line is kept back, unless it stays unfinished for [`PROMPT`]: then it is shown,
//! and the other ranks wait for its end, though for no longer than [`HOLD`].

use std::time::{Duration, Instant};

const PROMPT: Duration = Duration::from_millis(100);
const HOLD: Duration = Duration::from_secs(1);
/// The most that is kept back for one rank.
const BACKLOG: usize = 1 << 20;
/// C's stdio writes to a pipe in blocks of this size, which end in mid-line.
const STDIO_BLOCK: usize = 4096;

#[derive(Clone, Default)]
struct Stream {
    pending: Vec<u8>,
    /// When the unfinished line at the end of `pending` is to be shown anyway.
    due: Option<Instant>,
    closed: bool,
}

pub(super) struct Merger {
    streams: Vec<Stream>,
    tagged: bool,
    /// The rank whose unfinished line ends the output, and until when the others wait for it.
    open: Option<(usize, Instant)>,
}

impl Merger {
    pub(super) fn new(ranks: usize, tagged: bool) -> Self {
        Self { streams: vec![Stream::default(); ranks], tagged, open: None }
    }

    pub(super) fn has_room(&self, rank: usize) -> bool {
        self.streams[rank].pending.len() < BACKLOG
    }

    pub(super) fn push(&mut self, rank: usize, bytes: &[u8], now: Instant) {
        let stream = &mut self.streams[rank];
        stream.pending.extend_from_slice(bytes);
        stream.due = match stream.due {
            _ if bytes.ends_with(b"\n") || bytes.len().is_multiple_of(STDIO_BLOCK) => None,
            Some(due) if !bytes.contains(&b'\n') => Some(due),
            _ => Some(now + PROMPT),
        };
    }

    pub(super) fn close(&mut self, rank: usize) {
        self.streams[rank].closed = true;
    }

    /// Appends to `out` all that may be shown now.
    pub(super) fn drain(&mut self, now: Instant, out: &mut Vec<u8>) {
        if let Some((rank, _)) = self.open {
            let pending = &self.streams[rank].pending;
            let end = pending.iter().position(|&byte| byte == b'\n');
            self.show(rank, end.map_or(pending.len(), |end| end + 1), now, out);
        }
        // Whole lines go first, because an unfinished one makes the rest wait.
        for unfinished_too in [false, true] {
            for rank in 0..self.streams.len() {
                if self.held_until().is_some_and(|until| now < until) {
                    return;
                }
                let Stream { pending, due, closed } = &self.streams[rank];
                let overdue = *closed || !self.has_room(rank) || due.is_some_and(|due| due <= now);
                let length = if unfinished_too && overdue {
                    pending.len()
                } else {
                    pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1)
                };
                self.show(rank, length, now, out);
            }
        }
    }

    /// Ends an unfinished line, so that something else can be printed.
    pub(super) fn break_line(&mut self, out: &mut Vec<u8>) {
        if self.open.take().is_some() {
            out.push(b'\n');
        }
    }

    /// When [`drain`](Self::drain), which was last called at `now`, has more to show unprompted.
    pub(super) fn next_due(&self, now: Instant) -> Option<Instant> {
        let held = self.held_until().filter(|&until| now < until);
        held.or_else(|| self.streams.iter().filter_map(|stream| stream.due).min())
    }

    fn held_until(&self) -> Option<Instant> {
        self.open.filter(|&(rank, _)| !self.streams[rank].closed).map(|(_, until)| until)
    }

    fn show(&mut self, rank: usize, length: usize, now: Instant, out: &mut Vec<u8>) {
        if length == 0 {
            return;
        }
        if self.open.is_some_and(|(owner, _)| owner != rank) {
            self.break_line(out);
        }
        let stream = &mut self.streams[rank];
        let tag = if self.tagged { format!("[{rank}] ") } else { String::new() };
        for line in stream.pending[..length].split_inclusive(|&byte| byte == b'\n') {
            if self.open.is_none() {
                out.extend_from_slice(tag.as_bytes());
            }
            out.extend_from_slice(line);
            let unfinished = !line.ends_with(b"\n");
            self.open = unfinished.then(|| self.open.unwrap_or((rank, now + HOLD)));
        }
        stream.pending.drain(..length);
        if stream.pending.is_empty() {
            stream.due = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn drained(merger: &mut Merger, now: Instant) -> String {
        let mut out = Vec::new();
        merger.drain(now, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_prompt_shows_and_others_wait_for_its_end() {
        let (mut merger, start) = (Merger::new(2, true), Instant::now());
        merger.push(0, b"name? ", start);
        assert_eq!(drained(&mut merger, start), "");
        assert_eq!(merger.next_due(start), Some(start + PROMPT));
        assert_eq!(drained(&mut merger, start + PROMPT), "[0] name? ");
        merger.push(1, b"hello\n", start + PROMPT);
        assert_eq!(drained(&mut merger, start + PROMPT), "");
        merger.push(0, b"thanks\n", start + PROMPT);
        assert_eq!(drained(&mut merger, start + PROMPT), "thanks\n[1] hello\n");
    }

    #[test]
    fn an_unanswered_prompt_does_not_silence_the_others() {
        let (mut merger, start) = (Merger::new(2, false), Instant::now());
        merger.push(0, b"name? ", start);
        assert_eq!(drained(&mut merger, start + PROMPT), "name? ");
        merger.push(1, b"hello\n", start + PROMPT);
        let due = merger.next_due(start + PROMPT).unwrap();
        assert_eq!(drained(&mut merger, due), "\nhello\n");
        assert_eq!(merger.next_due(due), None);
    }

    #[test]
    fn the_end_of_a_stdio_block_is_not_a_prompt() {
        let (mut merger, start) = (Merger::new(2, false), Instant::now());
        merger.push(0, &[b'x'; STDIO_BLOCK], start);
        assert_eq!(drained(&mut merger, start + 10 * HOLD), "");
    }

    proptest! {
        #[test]
        fn lines_stay_whole_and_in_order(
            writes in prop::collection::vec((0..3usize, "[ab\n]{1,9}"), 0..40),
        ) {
            let (mut merger, now) = (Merger::new(3, true), Instant::now());
            let mut written = vec![String::new(); 3];
            let mut merged = String::new();
            for (rank, text) in &writes {
                written[*rank] += text;
                merger.push(*rank, text.as_bytes(), now);
                merged += &drained(&mut merger, now);
            }
            (0..3).for_each(|rank| merger.close(rank));
            merged += &drained(&mut merger, now);
            for (rank, text) in written.iter().enumerate() {
                let tag = format!("[{rank}] ");
                let shown: Vec<_> = merged.lines().filter_map(|line| line.strip_prefix(&tag)).collect();
                prop_assert_eq!(shown, text.lines().collect::<Vec<_>>());
            }
        }
    }
}
