//! `channel`: round trips on persistent channels. Rank 0 starts them in one of four ways, and rank 1
//! sends each message back from its host.
//!
//! Where rank 0's device starts them, it adds one to every word in each round. A single transfer or
//! kernel out of order therefore shows in the words at the end.

use anyhow::{Result, ensure};
use rankwire::{Channel, Layout, RawBuffer, Status, Triggered};

use super::launcher::{Graph, Kernel, Launcher, Words};
use super::memory::{Arena, Memory};
use super::pair::{Pair, TAG_DATA};
use super::record::Record;
use super::session::Session;
use super::timing::measure;
use super::traffic::Verdict;

pub const PTX: &str = concat!(include_str!("channel.ptx"), "\0");

/// So few blocks all fit on a GPU at once, as they must since they wait for each other.
const MAX_BLOCKS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Start {
    Host,
    Stream,
    Graph,
    Kernel,
}

/// The sending end and the receiving one, and what starts them.
enum Ends {
    Host([Channel<RawBuffer>; 2]),
    Device {
        graph: Option<Graph>,
        ends: [Triggered<RawBuffer>; 2],
        launcher: Launcher,
        kernel: Option<Kernel>,
    },
}

struct Rounds<'a> {
    pair: &'a Pair,
    ends: Ends,
    /// The buffer to receive into and, on rank 0, the one to send.
    arena: Arena,
    bytes: usize,
    parts: usize,
    batch: usize,
    /// What the device has added to each word.
    added: u64,
    last: Option<Status>,
}

/// Measures batches of `batch` round trips at each size, which is a multiple of 8 × `parts`.
pub fn run(
    session: &mut Session,
    start: Start,
    parts: usize,
    batch: usize,
    sizes: &[usize],
) -> Result<()> {
    let Session { pair, memory, duration, .. } = *session;
    for &bytes in sizes {
        let own = if pair.leads() { start } else { Start::Host };
        let mut rounds = pair.agree(Rounds::new(pair, memory, own, (bytes, parts), batch))?;
        let timing = measure(pair, duration, || rounds.play())?;
        let method = ["host", "stream", "graph", "kernel"][start as usize];
        let record = Record {
            method: Some(method),
            window: batch,
            ..Record::latency(bytes, 2 * batch, timing)
        };
        let verdict = Verdict::of(pair, rounds.last.as_slice(), rounds.fault()?)?;
        session.report(record, verdict)?;
    }
    Ok(())
}

fn words(bytes: usize, added: u64) -> Vec<u8> {
    let word = |index: u64| (index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(added);
    (0..bytes as u64 / 8).flat_map(|index| word(index).to_le_bytes()).collect()
}

impl<'a> Rounds<'a> {
    fn new(
        pair: &'a Pair,
        memory: &Memory,
        start: Start,
        (bytes, parts): (usize, usize),
        batch: usize,
    ) -> Result<Self> {
        ensure!(
            memory.kind.is_on_gpu() || matches!(start, Start::Host | Start::Stream),
            "a graph or a waiting kernel needs memory of a GPU on rank 0; change --start or --memory"
        );
        let mut arena = memory.allocate(2 * bytes)?;
        arena.write(if start == Start::Host { bytes } else { 0 }, &words(bytes, 0))?;
        // SAFETY: `Self` owns the arena, and drops the channels first.
        let buffers = unsafe { arena.buffers(2, bytes, &Layout::strided(0, bytes, &[])?) }?;
        let Pair { comm, peer, .. } = pair;
        let sender =
            comm.send_channel(buffers[usize::from(pair.leads())].clone(), *peer, TAG_DATA, parts)?;
        let receiver = comm.recv_channel(buffers[0].clone(), *peer, TAG_DATA, parts)?;
        let ends = if start == Start::Host {
            Ends::Host([sender, receiver])
        } else {
            let launcher = Launcher::new(memory)?;
            let load = || Kernel::load(&launcher.stream, PTX, c"rounds");
            let kernel = (start == Start::Kernel).then(load).transpose()?;
            let ends = [sender.into_triggered()?, receiver.into_triggered()?];
            Ends::Device { graph: None, ends, launcher, kernel }
        };
        let mut rounds = Self { pair, ends, arena, bytes, parts, batch, added: 0, last: None };
        if let (Start::Graph, Some(stream)) = (start, &memory.stream) {
            let captured = Graph::capture(stream, || rounds.queue())?;
            if let Ends::Device { graph, .. } = &mut rounds.ends {
                *graph = Some(captured);
            }
        }
        Ok(rounds)
    }

    /// Queues a batch on the stream.
    fn queue(&mut self) -> Result<()> {
        let Self { pair, ref arena, bytes, parts, batch, .. } = *self;
        match &mut self.ends {
            Ends::Host(_) => Ok(()),
            Ends::Device { graph: Some(graph), .. } => graph.launch(),
            Ends::Device { kernel: Some(kernel), ends, .. } => {
                let mut handles = ends.each_ref().map(Triggered::handle);
                let [out, into] = [bytes, 0].map(|at| arena.kernel_address(at, bytes));
                let mut values =
                    [out, into, parts as u64, (bytes / parts / 8) as u64, batch as u64];
                let handles = handles.iter_mut().map(|it| std::ptr::from_mut(it).cast());
                let values = values.iter_mut().map(|it| std::ptr::from_mut(it).cast());
                // SAFETY: these are the kernel's parameters, and `play` waits for its end.
                unsafe {
                    kernel.launch(parts.min(MAX_BLOCKS), &mut Vec::from_iter(handles.chain(values)))
                }
            }
            Ends::Device { ends, launcher, .. } => (0..batch).try_for_each(|_| {
                // SAFETY: the arena belongs to the stream, and the transfers are in its order.
                unsafe {
                    launcher.add(Words::dense(arena, bytes), Words::dense(arena, 0), bytes / 8, 1)
                }?;
                Ok(pair.comm.trigger(&mut *ends)?)
            }),
        }
    }

    /// Plays one batch and waits for its end.
    fn play(&mut self) -> Result<()> {
        self.queue()?;
        match &mut self.ends {
            Ends::Device { ends, launcher, .. } => {
                launcher.stream.synchronize()?;
                self.added += self.batch as u64;
                Ok(ends.iter().try_for_each(Triggered::status)?)
            }
            Ends::Host([sender, receiver]) => (0..self.batch).try_for_each(|_| {
                let sending = self.pair.leads().then(|| sender.start());
                self.last = Some(receiver.start().wait().result?);
                Ok(sending.unwrap_or_else(|| sender.start()).wait().result.map(drop)?)
            }),
        }
    }

    fn fault(&self) -> Result<Option<String>> {
        let added = self.pair.follow(self.added)?;
        let mut found = vec![0; self.bytes];
        self.arena.read(0, &mut found)?;
        let wrong = found.iter().zip(words(self.bytes, added)).position(|(&a, b)| a != b);
        Ok(wrong.map(|at| format!("rank {} found wrong data at byte {at}", self.pair.rank)))
    }
}
