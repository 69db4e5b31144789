//! `read` and `write`: rank 0 moves batches of blocks to or from the registered memory of rank 1.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rankwire::{Agent, Layout, RawBuffer, Registered, Remote, Status};

use super::arguments::Blocks;
use super::memory::Arena;
use super::pair::{Pair, TAG_ACK};
use super::pattern;
use super::record::Record;
use super::session::Session;
use super::shape::Move;
use super::timing::{Timing, cpu_seconds, quantile};
use super::traffic::Verdict;

/// What rank 0 works with. On both sides, each thread has twice as many blocks as it moves.
struct Transfers<'a> {
    agent: &'a Agent,
    cache: &'a Registered<RawBuffer>,
    remote: Remote,
    write: bool,
    blocks: &'a Blocks,
    bytes: usize,
}

/// The seconds that one transfer took to submit and in all, building its layouts included.
type Sample = (f64, f64, Status);

impl Transfers<'_> {
    /// The block numbers that `seed` gives a thread, here and at the owner.
    fn pick(&self, thread: usize, seed: u64) -> [Vec<usize>; 2] {
        let (count, mut random) =
            (self.blocks.batch_size, fastrand::Rng::with_seed(seed << 8 | thread as u64));
        [(); 2].map(|()| {
            let mut numbers = Vec::from_iter(2 * count * thread..2 * count * (thread + 1));
            random.shuffle(&mut numbers);
            numbers.truncate(count);
            numbers
        })
    }

    fn once(&self, [mine, theirs]: &[Vec<usize>; 2]) -> Result<Sample> {
        let start = Instant::now();
        let (part, lease) = (
            self.remote.part(&Layout::pages(self.bytes, theirs.iter().copied())?),
            self.cache.lease(self.bytes, mine.iter().copied())?,
        );
        let request =
            if self.write { self.agent.iwrite(lease, part) } else { self.agent.iread(part, lease) };
        let submitted = start.elapsed();
        let done = request.wait();
        Ok((submitted.as_secs_f64(), start.elapsed().as_secs_f64(), done.result?))
    }

    /// Each thread makes at least one transfer, with the seed 0. Rank 1 only sleeps meanwhile.
    fn for_a_while(&self, pair: &Pair, duration: Duration) -> Result<Vec<Sample>> {
        if !pair.leads() {
            while pair.comm.try_probe(pair.peer, TAG_ACK)?.is_none() {
                thread::sleep(Duration::from_millis(20));
            }
            pair.comm.recv(&mut [0u8], pair.peer, TAG_ACK)?;
            return Ok(Vec::new());
        }
        let start = Instant::now();
        let work = |thread| {
            let seeds = (0..).take_while(|&seed| seed == 0 || start.elapsed() < duration);
            seeds.map(|seed| self.once(&self.pick(thread, seed))).collect::<Result<Vec<_>>>()
        };
        let samples = thread::scope(|scope| {
            let spawn = |thread| thread::Builder::new().spawn_scoped(scope, move || work(thread));
            let threads = (0..self.blocks.threads).map(spawn).collect::<Result<Vec<_>, _>>();
            let threads = threads.context("could not start a thread")?.into_iter();
            threads
                .map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect::<Result<Vec<_>>>()
        })?;
        pair.comm.send(&[0u8], pair.peer, TAG_ACK)?;
        Ok(samples.concat())
    }

    /// Makes one more transfer on each thread, with fresh data, and checks every byte at its end.
    fn verify(&self, pair: &Pair, arena: &mut Arena, len: usize) -> Result<Verdict> {
        let (receives, seeds) = (pair.leads() != self.write, [1, 2]);
        pattern::fill(arena, len, seeds[usize::from(!receives)])?;
        pair.comm.barrier()?;
        let statuses =
            Vec::from_iter(self.for_a_while(pair, Duration::ZERO)?.into_iter().map(|it| it.2));
        let picks = (0..self.blocks.threads).map(|thread| self.pick(thread, 0));
        let pairs = picks.flat_map(|[mine, theirs]| {
            if self.write { mine.into_iter().zip(theirs) } else { theirs.into_iter().zip(mine) }
        });
        let mut moves = Vec::from_iter(pairs.map(|(from, to)| Move {
            from: from * self.bytes,
            to: to * self.bytes,
            len: self.bytes,
        }));
        moves.sort_unstable_by_key(|it| it.to);
        let read = |at, bytes: &mut [u8]| arena.read(at, bytes);
        let wrong =
            pattern::first_wrong(read, if receives { len } else { 0 }, seeds, moves.into_iter())?;
        Verdict::of(
            pair,
            &statuses,
            wrong.map(|at| format!("rank {} found wrong data at byte {at}", pair.rank)),
        )
    }
}

pub fn run(session: &mut Session, write: bool, blocks: &Blocks, sizes: &[usize]) -> Result<()> {
    let Session { pair, memory, duration, .. } = *session;
    let (agent, &Blocks { threads, batch_size, .. }) = (&pair.comm.agent(), blocks);
    for &bytes in sizes {
        let len = bytes.saturating_mul(2 * threads * batch_size);
        let mut arena = pair.agree(memory.allocate(len))?;
        pattern::fill(&mut arena, len, 0)?;
        // SAFETY: the arena is used only between transfers, and is dropped after it has been retired.
        let cache =
            agent.register_mut(unsafe { arena.buffers(1, len, &Layout::pieces([(0, len)])?) }?)?;
        let mut measure = || {
            let remote = agent.open(pair.peer, &pair.share(cache.descriptor())?[pair.peer])?;
            let transfers = Transfers { agent, cache: &cache, remote, write, blocks, bytes };
            transfers.for_a_while(pair, duration / 10)?;
            let cpu = cpu_seconds();
            let samples = transfers.for_a_while(pair, duration)?;
            let (mut submits, totals): (Vec<_>, Vec<_>) =
                samples.iter().map(|it| (it.0, it.1)).unzip();
            let timing = Timing::of(pair, totals, cpu_seconds() - cpu)?;
            let record = Record {
                window: batch_size,
                threads: Some(threads),
                enqueue_us: Some(quantile(&mut submits, 0.5) * 1e6),
                latency_us: Some(timing.median * 1e6),
                p99_us: Some(timing.p99 * 1e6),
                gbps: Some((len / 2) as f64 / 1e9 / timing.median),
                ..Record::timed(bytes, batch_size, timing)
            };
            anyhow::Ok((record, transfers.verify(pair, &mut arena, len)?))
        };
        let measured = measure();
        cache.retire().expect("every lease has ended with its transfer").wait().result?;
        let (record, verdict) = measured?;
        session.report(record, verdict)?;
    }
    Ok(())
}
