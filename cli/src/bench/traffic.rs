//! A window of messages, each with a buffer of its own, and the ways to send and to check it.

use std::collections::BTreeSet;

use anyhow::Result;
use rankwire::{RawBuffer, Status};

use super::memory::{Arena, Memory};
use super::pair::{Pair, TAG_DATA};
use super::pattern;
use super::shape::{Move, Shape};

const MAX_WINDOW: usize = 64;
const WINDOW_BYTES: usize = 256 << 20;

/// What one timed step does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// One message there and one back, with blocking calls.
    PingPong,
    /// A window of messages from rank 0, and then an acknowledgement.
    OneWay,
    /// A window from each rank at once, and then an acknowledgement.
    BothWays,
}

impl Step {
    /// The messages in flight each way, if each has a buffer of `extent`.
    pub fn window(self, extent: usize) -> usize {
        if self == Self::PingPong { 1 } else { (WINDOW_BYTES / extent).clamp(1, MAX_WINDOW) }
    }

    pub fn directions(self) -> usize {
        if self == Self::OneWay { 1 } else { 2 }
    }

    pub fn sends(self, pair: &Pair) -> bool {
        self != Self::OneWay || pair.leads()
    }

    pub fn receives(self, pair: &Pair) -> bool {
        self != Self::OneWay || !pair.leads()
    }

    /// Leaves out the direction that this rank has no part in.
    pub fn sides<'a>(
        self,
        pair: &Pair,
        sends: &'a [RawBuffer],
        receives: &'a mut [RawBuffer],
    ) -> (&'a [RawBuffer], &'a mut [RawBuffer]) {
        (
            if self.sends(pair) { sends } else { &[] },
            if self.receives(pair) { receives } else { &mut [] },
        )
    }
}

/// The memory that a rank sends from and receives into.
pub struct Buffers {
    pub outgoing: Arena,
    pub incoming: Arena,
    /// How often they have been given fresh data.
    round: u64,
}

impl Buffers {
    /// Allocates `len` bytes for each direction, and touches every page.
    pub fn new(pair: &Pair, memory: &Memory, len: usize) -> Result<Self> {
        let both = memory.allocate(len).and_then(|first| Ok((first, memory.allocate(len)?)));
        let (mut outgoing, mut incoming) = pair.agree(both)?;
        pattern::fill(&mut outgoing, len, 0)?;
        pattern::fill(&mut incoming, len, 0)?;
        Ok(Self { outgoing, incoming, round: 0 })
    }

    /// Lays out `window` messages of `bytes` each way.
    pub fn traffic(&mut self, shape: Shape, bytes: usize, window: usize) -> Result<Traffic<'_>> {
        let (extent, geometry) = (shape.extent(bytes)?, shape.geometry(bytes)?);
        // SAFETY: `Traffic` borrows the arenas. Each step ends its requests before it returns, and
        // only between steps are the arenas used otherwise.
        let carve = |arena: &Arena, layout| unsafe { arena.buffers(window, extent, layout) };
        Ok(Traffic {
            sends: carve(&self.outgoing, &geometry.send)?,
            receives: carve(&self.incoming, &geometry.receive)?,
            buffers: self,
            extent,
            moves: geometry.moves,
        })
    }
}

pub struct Traffic<'a> {
    pub sends: Vec<RawBuffer>,
    pub receives: Vec<RawBuffer>,
    pub buffers: &'a mut Buffers,
    /// The distance between the buffers of two messages.
    pub extent: usize,
    moves: Vec<Move>,
}

/// What a step on fresh data showed, on either rank.
#[derive(Debug)]
pub struct Verdict {
    /// The paths that the messages took, with `+` between.
    pub path: String,
    /// Where the data was wrong, if it was.
    pub fault: Option<String>,
}

impl Verdict {
    /// Joins what the two ranks found.
    pub fn of(pair: &Pair, seen: &[Status], fault: Option<String>) -> Result<Self> {
        let paths = seen.iter().filter_map(|status| Some(status.path?.to_string()));
        let [(paths, fault), (other_paths, other_fault)] =
            pair.share((BTreeSet::from_iter(paths), fault))?;
        let path = Vec::from_iter(paths.union(&other_paths).map(String::as_str)).join("+");
        Ok(Self { path, fault: fault.or(other_fault) })
    }
}

impl Traffic<'_> {
    /// Runs one step. `seen`, if there is one, gets the status of each receive.
    #[inline]
    pub fn step(&mut self, pair: &Pair, step: Step, seen: Option<&mut Vec<Status>>) -> Result<()> {
        let Pair { comm, peer, .. } = pair;
        if step == Step::PingPong {
            if pair.leads() {
                comm.send(&self.sends[0], *peer, TAG_DATA)?;
            }
            let status = comm.recv(&mut self.receives[0], *peer, TAG_DATA)?;
            if !pair.leads() {
                comm.send(&self.sends[0], *peer, TAG_DATA)?;
            }
            seen.into_iter().for_each(|seen| seen.push(status));
            return Ok(());
        }
        let (sends, receives) = step.sides(pair, &self.sends, &mut self.receives);
        exchange(pair, TAG_DATA, sends, receives, seen)?;
        Ok(pair.acknowledge()?)
    }

    /// Runs `step` once on fresh data, and checks every byte of the receive buffers.
    pub fn verify(&mut self, pair: &Pair, step: Step) -> Result<Verdict> {
        self.verify_with(pair, step, |traffic, seen| traffic.step(pair, step, Some(seen)))
    }

    /// The same for another way to do what `step` does.
    pub fn verify_with(
        &mut self,
        pair: &Pair,
        step: Step,
        run: impl FnOnce(&mut Self, &mut Vec<Status>) -> Result<()>,
    ) -> Result<Verdict> {
        let (window, extent) = (self.sends.len(), self.extent);
        self.buffers.round += 1;
        let seeds = [0, 1, 2].map(|offset| 3 * self.buffers.round + offset);
        if step.sends(pair) {
            pattern::fill(&mut self.buffers.outgoing, window * extent, seeds[pair.rank])?;
        }
        if step.receives(pair) {
            pattern::fill(&mut self.buffers.incoming, window * extent, seeds[2])?;
        }
        let mut seen = Vec::new();
        run(self, &mut seen)?;
        let moves = (0..window).flat_map(|index| {
            let base = index * extent;
            self.moves.iter().map(move |it| Move { from: base + it.from, to: base + it.to, ..*it })
        });
        let read = |at, bytes: &mut [u8]| self.buffers.incoming.read(at, bytes);
        let len = if step.receives(pair) { window * extent } else { 0 };
        let wrong = pattern::first_wrong(read, len, [seeds[2], seeds[pair.peer]], moves)?;
        let fault = wrong.map(|at| {
            let (rank, message, byte) = (pair.rank, at / extent, at % extent);
            format!(
                "rank {rank} found wrong data at byte {byte} of the buffer of message {message}"
            )
        });
        Verdict::of(pair, &seen, fault)
    }
}

/// Posts all the receives, then all the sends, and waits for them.
#[inline]
pub fn exchange(
    pair: &Pair,
    tag: u32,
    sends: &[RawBuffer],
    receives: &mut [RawBuffer],
    seen: Option<&mut Vec<Status>>,
) -> rankwire::Result<()> {
    pair.comm.scope(|scope| {
        let mut kept = Vec::new();
        for buffer in receives {
            let pending = scope.irecv(buffer, pair.peer, tag);
            if seen.is_some() {
                kept.push(pending);
            }
        }
        for buffer in sends {
            scope.isend(buffer, pair.peer, tag);
        }
        if let Some(seen) = seen {
            for pending in kept {
                seen.push(pending.wait()?);
            }
        }
        Ok(())
    })
}
