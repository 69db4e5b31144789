//! Keeps count of which parts of a channel are ready, and which messages that lets go.
//!
//! Each side cuts its buffer into equal *parts*. A *message* carries one of the sender's parts, so at
//! the receiver it may fill several parts, or some of one.

use std::collections::VecDeque;
use std::ops::Range;

#[derive(Clone, Default)]
struct Part {
    /// How often the program has marked it ready, and how many of those transfers have ended.
    marked: u64,
    done: u64,
    /// The messages of its present transfer that have not ended.
    missing: u32,
}

pub(super) struct Parts {
    parts: Vec<Part>,
    /// For each message, how many of its parts are ready. Empty until their number is known.
    ready: Vec<u32>,
    /// How many parts have a transfer that has not ended.
    pub busy: usize,
    /// The messages that may go now.
    pub due: VecDeque<usize>,
}

/// Those of `others` equal shares of a whole that meet share `index` of `own`.
fn meeting(index: usize, own: usize, others: usize) -> Range<usize> {
    index * others / own..((index + 1) * others).div_ceil(own)
}

impl Parts {
    pub fn new(count: usize) -> Self {
        Self {
            parts: vec![Part::default(); count],
            ready: Vec::new(),
            busy: 0,
            due: VecDeque::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.parts.len()
    }

    pub fn set_messages(&mut self, count: usize) {
        self.ready = vec![0; count];
        (0..self.len()).for_each(|part| self.begin(part));
    }

    /// How often a part has been marked, and how many of those transfers have ended.
    pub fn counts(&self, part: usize) -> (u64, u64) {
        (self.parts[part].marked, self.parts[part].done)
    }

    /// Adds a transfer of `part`. It begins once the earlier ones have ended.
    pub fn mark(&mut self, part: usize) {
        let Part { marked, done, .. } = &mut self.parts[part];
        self.busy += usize::from(marked == done);
        *marked += 1;
        self.begin(part);
    }

    fn begin(&mut self, part: usize) {
        let (parts, messages) = (self.len(), self.ready.len());
        let Part { marked, done, missing: missing @ 0 } = &mut self.parts[part] else { return };
        if marked == done {
            return;
        }
        for message in meeting(part, parts, messages) {
            *missing += 1;
            self.ready[message] += 1;
            if self.ready[message] as usize == meeting(message, messages, parts).len() {
                self.ready[message] = 0;
                self.due.push_back(message);
            }
        }
    }

    pub fn message_ended(&mut self, message: usize) {
        for index in meeting(message, self.ready.len(), self.len()) {
            let part = &mut self.parts[index];
            part.missing -= 1;
            if part.missing == 0 {
                part.done += 1;
                self.busy -= usize::from(part.done == part.marked);
                self.begin(index);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Bytes are the model: a message may go only when all its bytes are ready, and a part is done only
    /// when all its bytes have moved.
    #[test]
    fn messages_and_parts_agree_with_their_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (count, messages, rounds) = (random.usize(1..7), random.usize(1..7), 3);
            let (mut parts, mut moved) = (Parts::new(count), vec![0; messages]);
            let mut marks = Vec::from_iter((0..count * rounds).map(|mark| mark % count));
            random.shuffle(&mut marks);
            marks.drain(..random.usize(..count)).for_each(|part| parts.mark(part));
            parts.set_messages(messages);
            while !marks.is_empty() || !parts.due.is_empty() {
                match random.choice(0..parts.due.len()).filter(|_| random.bool()) {
                    Some(at) => {
                        let message = parts.due.remove(at).unwrap();
                        moved[message] += 1;
                        parts.message_ended(message);
                    }
                    None => marks.pop().into_iter().for_each(|part| parts.mark(part)),
                }
                for byte in 0..count * messages {
                    let ((marked, done), message) = (parts.counts(byte / messages), byte / count);
                    let begun = moved[message] + u64::from(parts.due.contains(&message));
                    assert!(done <= moved[message] && begun <= marked);
                }
            }
            assert_eq!((parts.busy, moved), (0, vec![rounds as u64; messages]));
        }
    }
}
