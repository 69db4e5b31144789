//! Lets the messages of a burst share one query of their stream.
//!
//! A driver takes ten times as long to say that a stream is idle as to record an event on it. So each
//! message only records where the stream is, and the next pass asks about the last event. Work that is
//! queued after a message was started therefore never holds it up.

use std::thread::{self, ThreadId};

use super::State;
use super::streams::Waiter;
use crate::accelerator::Event;
use crate::memory::readiness::{Queue, Turn};
use crate::protocol::RequestId;

/// A longer message takes so long that a query of its own does not matter.
pub(super) const LONGEST: u64 = 1 << 20;

/// So many messages, or so many bytes, make a pass. The peer can then begin on them while more are started.
const MOST: usize = 32;
const MOST_BYTES: u64 = 1 << 20;

/// A message counts for at most this many bytes, since it takes a number of them to share anything.
const COUNTED: u64 = MOST_BYTES / 16;

struct Unasked {
    id: RequestId,
    queue: Queue,
    event: Event,
    turn: Turn,
    /// Only one thread's events are sure to be listed in the order of their stream.
    thread: ThreadId,
}

/// The requests whose streams have not been asked about, in the order of their start.
#[derive(Default)]
pub(super) struct SharedQuery {
    requests: Vec<Unasked>,
    bytes: u64,
}

impl SharedQuery {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }
}

impl Drop for SharedQuery {
    fn drop(&mut self) {
        self.requests.drain(..).for_each(|it| it.queue.device.recycle_event(it.event));
    }
}

impl State {
    /// Has the next pass find out whether the buffer of `id` is ready. This thread has recorded `event`.
    pub(super) fn ask_later(&mut self, id: RequestId, len: u64, queue: Queue, event: Event) {
        let (turn, thread) = (Turn::draw(), thread::current().id());
        let SharedQuery { requests, bytes } = &mut self.unasked;
        requests.push(Unasked { id, queue, event, turn, thread });
        *bytes += len.min(COUNTED);
        if requests.len() >= MOST || *bytes >= MOST_BYTES {
            self.progress();
        }
    }

    /// Tells each such request that it is ready, or else lets it wait like any other. Says if there were any.
    pub(super) fn ask_streams(&mut self) -> bool {
        if self.unasked.is_empty() {
            return false;
        }
        let unasked = std::mem::take(&mut self.unasked.requests);
        self.unasked.bytes = 0;
        let mut answers = Vec::with_capacity(unasked.len());
        for run in unasked.chunk_by(|a, b| a.thread == b.thread && a.queue == b.queue) {
            let [earlier @ .., Unasked { queue, event: last, .. }] = run else { continue };
            let answer = queue.device.is_complete(last);
            answers.extend(earlier.iter().map(|it| match answer {
                Ok(true) => queue.device.is_complete_before(&it.event, last),
                _ => queue.device.is_complete(&it.event),
            }));
            answers.push(answer);
        }
        for (Unasked { id, queue, event, turn, .. }, answer) in unasked.into_iter().zip(answers) {
            if let Ok(false) = answer {
                self.streams.wait_for(&queue, event, turn, Waiter::One(id));
            } else {
                queue.device.recycle_event(event);
                let outcome = self.streams.poison(&queue).map_or(answer.map(drop), Err);
                self.protocol.buffer_ready(id, outcome);
            }
            self.protocol.end_hold(id);
        }
        // As in `poll_readiness`.
        self.protocol.news += u64::from(self.streams.is_poisoned());
        self.protocol.start_things();
        true
    }
}
