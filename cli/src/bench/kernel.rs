//! `kernel`: rounds of kernel, send, receive, kernel, stream-ordered and host-synchronised.
//!
//! Each round adds one to every word of a rank's state, swaps the result with the peer, and adds one
//! again. A single transfer or kernel out of order therefore shows in the state at the end.

use std::time::Instant;

use anyhow::Result;
use rankwire::{Layout, RawBuffer, Status};

use super::launcher::{Launcher, Words};
use super::memory::{Arena, Memory};
use super::pair::{Pair, TAG_DATA};
use super::record::Record;
use super::session::Session;
use super::timing::{measure, quantile};
use super::traffic::Verdict;

struct Rounds<'a> {
    pair: &'a Pair,
    launcher: &'a Launcher,
    bytes: usize,
    /// For each round of a batch, the buffer to send and the one to receive.
    buffers: Vec<RawBuffer>,
    /// Those buffers, and then the state.
    arena: Arena,
    played: u64,
    /// The seconds of each call of `enqueue`.
    enqueues: Vec<f64>,
}

/// Measures batches of `rounds` at each size, which is a multiple of 8.
pub fn run(session: &mut Session, rounds: usize, sizes: &[usize]) -> Result<()> {
    let Session { pair, memory, duration, .. } = *session;
    let launcher = pair.agree(Launcher::new(memory))?;
    for &bytes in sizes {
        let mut batch = pair.agree(Rounds::new(pair, memory, &launcher, bytes, rounds))?;
        let synchronised = measure(pair, duration, || batch.play(false, None))?;
        let ordered = measure(pair, duration, || batch.play(true, None))?;
        let mut seen = Vec::new();
        batch.play(true, Some(&mut seen))?;
        let each = |seconds: f64| Some(seconds * 1e6 / rounds as f64);
        let record = Record {
            window: rounds,
            stream_ordered_us: each(ordered.median),
            p99_us: each(ordered.p99),
            host_synchronised_us: each(synchronised.median),
            enqueue_us: Some(quantile(&mut batch.enqueues, 0.5) * 1e6 / 2.0),
            ..Record::timed(bytes, 2 * rounds, ordered)
        };
        session.report(record, Verdict::of(pair, &seen, batch.fault()?)?)?;
    }
    Ok(())
}

/// The state that started on `rank`, after `rounds`.
fn state(rank: usize, bytes: usize, rounds: u64) -> Vec<u8> {
    let start = |index: usize| ((2 * index + rank) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let mut state = vec![0; bytes];
    for (index, word) in state.as_chunks_mut().0.iter_mut().enumerate() {
        *word = start(index).wrapping_add(2 * rounds).to_le_bytes();
    }
    state
}

impl<'a> Rounds<'a> {
    fn new(
        pair: &'a Pair,
        memory: &Memory,
        launcher: &'a Launcher,
        bytes: usize,
        rounds: usize,
    ) -> Result<Self> {
        let mut arena = memory.allocate((2 * rounds + 1) * bytes)?;
        arena.write(2 * rounds * bytes, &state(pair.rank, bytes, 0))?;
        // SAFETY: `Self` owns the arena, which is used and freed only in the order of its stream.
        let buffers =
            unsafe { arena.buffers(2 * rounds, bytes, &Layout::strided(0, bytes, &[])?) }?;
        Ok(Self { pair, launcher, bytes, buffers, arena, played: 0, enqueues: Vec::new() })
    }

    /// Plays one batch and waits for its end. `seen` gets the statuses of an `ordered` one.
    fn play(&mut self, ordered: bool, seen: Option<&mut Vec<Status>>) -> Result<()> {
        let Pair { ref comm, peer, .. } = *self.pair;
        let words = |index: usize| Words::dense(&self.arena, index * self.bytes);
        let state = words(self.buffers.len());
        // SAFETY: the arena belongs to the stream, and every transfer is ordered with it or over.
        let add_one = |to, from| unsafe { self.launcher.add(to, from, self.bytes / 8, 1) };
        let mut kept = Vec::new();
        for (round, [send, receive]) in self.buffers.as_chunks_mut().0.iter_mut().enumerate() {
            add_one(words(2 * round), state)?;
            if ordered {
                let start = Instant::now();
                let enqueued = comm.enqueue(|batch| {
                    batch.recv(receive, peer, TAG_DATA);
                    batch.send(&*send, peer, TAG_DATA);
                })?;
                kept.extend(seen.is_some().then_some(enqueued));
                self.enqueues.push(start.elapsed().as_secs_f64());
            } else {
                comm.sendrecv(&*send, peer, TAG_DATA, receive, peer, TAG_DATA)?;
            }
            add_one(state, words(2 * round + 1))?;
            self.played += 1;
        }
        comm.synchronize()?;
        self.launcher.stream.synchronize()?;
        if let Some(seen) = seen {
            for enqueued in kept {
                seen.extend(enqueued.wait()?);
            }
        }
        Ok(())
    }

    fn fault(&self) -> Result<Option<String>> {
        let mut found = vec![0; self.bytes];
        self.arena.read(self.buffers.len() * self.bytes, &mut found)?;
        let (rank, played) = (self.pair.rank, self.played);
        let expected = state((rank + played as usize) % 2, self.bytes, played);
        let wrong = found.iter().zip(expected).position(|(&found, expected)| found != expected);
        Ok(wrong
            .map(|at| format!("rank {rank} found wrong data at byte {at} after {played} rounds")))
    }
}
