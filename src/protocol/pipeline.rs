//! What the paths build their chunk pipelines from.
//!
//! A chunk is an async thing that passes through stages: get a slot, copy, send or receive. Each
//! path lists its own stages. A stage is polled once with no signal, to start its work, and once
//! more with the signal that ends it.

use rankwire_progress::Id;

use super::{Protocol, RequestId};
use crate::Result;
use crate::memory::pool::Slot;
use crate::memory::region::Region;
use crate::memory::{Copying, Memory, Move};
use crate::stats::Stage;
use crate::transport::Fabric;

/// The live chunks of a transfer lie within one block of this many, so that their tags differ.
/// The simulator's messages would never fill a real one.
pub(super) const TAG_BLOCK: u64 = if cfg!(test) { 32 } else { 1 << 16 };

pub(super) enum Signal {
    Slot(Slot),
    Copied(Result<()>),
    /// The bytes that a chunk has moved over the network, or why it failed.
    Wired(Result<u64, String>),
    /// The receiver has finished with a lent slot, or is lost.
    Returned,
}

impl Signal {
    pub fn into_slot(self) -> Option<Slot> {
        if let Self::Slot(slot) = self { Some(slot) } else { None }
    }
}

/// A thing that is being polled.
pub(super) struct At {
    pub id: Id,
    pub request: RequestId,
    /// The chunk's place in its message.
    pub index: u64,
    /// When this stage began, for the statistics.
    pub since: u64,
}

/// What a poll makes of a thing whose stages are `S`.
pub(super) enum Next<S> {
    Wait(S),
    Then(S),
    Done,
}

/// How a transfer is cut into chunks, and how far one side has come with them.
#[derive(Debug)]
pub(super) struct Chunks {
    len: u64,
    pub size: u64,
    pub depth: u32,
    /// How many have begun.
    pub begun: u64,
    /// How many have begun and not ended.
    pub in_flight: u32,
    /// Whether the next one is waiting for its slot. One at a time does, so transfers take turns.
    pub allocating: bool,
}

impl Chunks {
    pub fn new(len: u64, size: u64, depth: u32) -> Self {
        Self { len, size, depth, begun: 0, in_flight: 0, allocating: false }
    }

    pub fn count(&self) -> u64 {
        self.len.div_ceil(self.size)
    }

    /// The offset and length of a chunk.
    pub fn bounds(&self, index: u64) -> (u64, u64) {
        let offset = index * self.size;
        (offset, self.size.min(self.len - offset))
    }

    /// Whether there is another chunk, and the depth allows it.
    pub fn has_room(&self) -> bool {
        let depth = if self.begun.is_multiple_of(TAG_BLOCK) { 1 } else { self.depth };
        self.begun < self.count() && self.in_flight < depth
    }

    /// Counts a chunk as begun, and gives its index.
    pub fn begin(&mut self) -> u64 {
        self.allocating = false;
        self.in_flight += 1;
        self.begun += 1;
        self.begun - 1
    }

    /// The copy of a chunk, whose other end [`CopyJob::with`] gives.
    pub fn copy(&self, index: u64) -> CopyJob {
        CopyJob {
            other: Region::default(),
            skip: self.bounds(index).0,
            total: self.len,
            chunk: self.size,
        }
    }
}

/// A copy between all of `other` and a request's buffer from `skip` on. See [`Move`].
pub(super) struct CopyJob {
    pub other: Region,
    skip: u64,
    total: u64,
    chunk: u64,
}

impl CopyJob {
    /// The only copy of its message.
    pub fn whole(other: Region) -> Self {
        Self { skip: 0, total: other.len, chunk: other.len, other }
    }

    /// The same copy, when no other chunk of its message is copied.
    pub fn alone(self) -> Self {
        Self { chunk: self.total, ..self }
    }

    pub fn with(self, other: Region) -> Self {
        Self { other, ..self }
    }
}

impl<N: Fabric, M: Memory> Protocol<N, M> {
    /// The copy stage. It gives its outcome once the copy has ended.
    pub(super) fn copy(
        &mut self,
        at: &At,
        job: &CopyJob,
        signal: Option<Signal>,
    ) -> Option<Result<()>> {
        let outcome = match (signal, self.requests.get(at.request)) {
            (Some(Signal::Copied(outcome)), _) => outcome,
            (_, None) => Ok(()),
            (_, Some(request)) => {
                let &CopyJob { ref other, skip, total, chunk } = job;
                let (buffer, inward, message) = (&request.region, !request.sending, at.request.0);
                let job = Move {
                    buffer,
                    skip,
                    len: other.len,
                    other,
                    inward,
                    message,
                    total,
                    chunk,
                    amid_others: self.things.has_ready(),
                };
                (self.memory.copy(job, at.id.to_bits()) == Copying::Done).then_some(Ok(()))?
            }
        };
        self.record(Stage::Copy, at);
        Some(outcome)
    }

    /// Adds the time that a thing has spent in a stage to the statistics.
    pub(super) fn record(&mut self, stage: Stage, at: &At) {
        self.recorder.span(stage, self.is_send(at.request), at.request.0, at.index, at.since);
    }
}
