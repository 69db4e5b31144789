//! `batch`: several threads that each send batches of blocks through one communicator.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rankwire::{RawBuffer, Status};

use super::pair::{Pair, TAG_FREE};
use super::record::Record;
use super::session::Session;
use super::timing::{Timing, cpu_seconds};
use super::traffic::{Buffers, Step, Traffic, exchange};

/// Measures `threads` threads with batches of `blocks`, at each block size.
pub fn run(session: &mut Session, threads: usize, blocks: usize, sizes: &[usize]) -> Result<()> {
    let Session { pair, memory, shape, duration, .. } = *session;
    let largest = sizes.iter().max().unwrap_or(&0);
    let mut buffers = Buffers::new(pair, memory, largest.saturating_mul(threads * blocks))?;
    for &bytes in sizes {
        let mut traffic = buffers.traffic(shape, bytes, threads * blocks)?;
        all_threads(pair, &mut traffic, blocks, duration / 10, None)?;
        pair.comm.barrier()?;
        let (start, cpu) = (Instant::now(), cpu_seconds());
        let samples = all_threads(pair, &mut traffic, blocks, duration, None)?;
        let seconds = start.elapsed().as_secs_f64();
        let timing = Timing::of(pair, samples, cpu_seconds() - cpu)?;
        let per_second = (timing.samples * blocks) as f64 / seconds;
        let record = Record {
            window: blocks,
            threads: Some(threads),
            latency_us: Some(timing.median * 1e6),
            p99_us: Some(timing.p99 * 1e6),
            messages_per_s: Some(per_second),
            gbps: Some(per_second * bytes as f64 / 1e9),
            ..Record::timed(bytes, blocks, timing)
        };
        let verdict = traffic.verify_with(pair, Step::OneWay, |traffic, seen| {
            all_threads(pair, traffic, blocks, Duration::ZERO, Some(seen)).map(drop)
        })?;
        session.report(record, verdict)?;
    }
    Ok(())
}

/// Gives the seconds of every batch. Each thread does at least one.
fn all_threads(
    pair: &Pair,
    traffic: &mut Traffic,
    blocks: usize,
    duration: Duration,
    mut seen: Option<&mut Vec<Status>>,
) -> Result<Vec<f64>> {
    let shares = traffic.sends.chunks(blocks).zip(traffic.receives.chunks_mut(blocks));
    let watched = seen.is_some();
    thread::scope(|scope| {
        let start = shares.zip(TAG_FREE..).map(|((sends, receives), tag)| {
            let (sends, receives) = Step::OneWay.sides(pair, sends, receives);
            let body = move || one_thread(pair, tag, sends, receives, duration, watched);
            thread::Builder::new().spawn_scoped(scope, body).context("could not start a thread")
        });
        let mut all = Vec::new();
        for thread in start.collect::<Result<Vec<_>>>()? {
            let (samples, statuses) =
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            all.extend(samples);
            seen.iter_mut().for_each(|seen| seen.extend(&statuses));
        }
        Ok(all)
    })
}

/// Before each batch rank 0 says whether it is the last; after it rank 1 says that it has arrived.
fn one_thread(
    pair: &Pair,
    tag: u32,
    sends: &[RawBuffer],
    receives: &mut [RawBuffer],
    duration: Duration,
    watched: bool,
) -> Result<(Vec<f64>, Vec<Status>)> {
    let Pair { ref comm, peer, .. } = *pair;
    let tell = |teller: usize, word: &mut [u8; 1]| match teller == peer {
        true => comm.recv(word, peer, tag).map(drop),
        false => comm.send(&*word, peer, tag),
    };
    let (begin, mut samples, mut seen) = (Instant::now(), Vec::new(), Vec::new());
    loop {
        let start = Instant::now();
        let mut last = [u8::from(start - begin >= duration)];
        tell(0, &mut last)?;
        exchange(pair, tag, sends, receives, watched.then_some(&mut seen))?;
        tell(1, &mut [0])?;
        samples.push(start.elapsed().as_secs_f64());
        if last != [0] {
            return Ok((samples, seen));
        }
    }
}
