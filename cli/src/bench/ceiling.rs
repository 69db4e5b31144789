//! What the hardware under a path does with no messaging library on it.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rankwire::Config;
use rankwire::device::Placement;
use serde::Serialize;

use super::memory::Memory;
use super::pair::Pair;
use super::timing::quantile;
use super::{launcher, loopback};

/// Both are larger than the caches.
const HOST_BYTES: usize = 64 << 20;
const GPU_BYTES: usize = 256 << 20;

/// A measured limit, in one direction.
#[derive(Clone, Debug, Serialize)]
pub struct Ceiling {
    pub name: String,
    pub gbps: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Limit {
    Memcpy,
    PinnedCopy,
    DeviceCopy,
    Loopback,
}

/// Measures each ceiling when it is first asked for. Both ranks ask alike.
pub struct Ceilings<'a> {
    pair: &'a Pair,
    memory: &'a Memory,
    duration: Duration,
    known: BTreeMap<Limit, Ceiling>,
}

impl<'a> Ceilings<'a> {
    /// `None` across machines, whose link nothing here measures.
    pub fn new(pair: &'a Pair, memory: &'a Memory, duration: Duration) -> Result<Option<Self>> {
        let duration = duration.min(Duration::from_millis(120));
        Ok(pair.on_one_machine()?.then(|| Self { pair, memory, duration, known: BTreeMap::new() }))
    }

    /// The ceiling that suits `path`, if one does.
    pub fn of(&mut self, path: &str) -> Result<Option<Ceiling>> {
        let limit = match path.split('-').next() {
            Some("ofi") => Limit::Loopback,
            _ if !self.memory.kinds.iter().any(|kind| kind.is_on_gpu()) => Limit::Memcpy,
            Some("shm") => Limit::PinnedCopy,
            _ if self.memory.one_device => Limit::DeviceCopy,
            _ => return Ok(None),
        };
        if !self.known.contains_key(&limit) {
            self.known.insert(limit, self.measure(limit)?);
        }
        Ok(self.known.get(&limit).cloned())
    }

    fn measure(&self, limit: Limit) -> Result<Ceiling> {
        let (name, gbps) = match limit {
            Limit::Memcpy => {
                let threads = self
                    .pair
                    .follow(setting("RANKWIRE_COPY_THREADS", |cpus| (cpus / 2).clamp(1, 4)))?;
                (
                    format!("memcpy, {}", counted(threads, "thread")),
                    self.on(0, || self.memcpy(threads))?,
                )
            }
            Limit::DeviceCopy => (
                "device-to-device copy".to_owned(),
                self.on(0, || self.gpu_copy(Placement::Device))?,
            ),
            Limit::PinnedCopy => {
                let mut slowest = f64::INFINITY;
                for rank in (0..2).filter(|&rank| self.memory.kinds[rank].is_on_gpu()) {
                    slowest = slowest.min(self.on(rank, || self.gpu_copy(Placement::Pinned))?);
                }
                ("copy between device and pinned memory".to_owned(), slowest)
            }
            Limit::Loopback => {
                let streams =
                    self.pair.follow(setting("RANKWIRE_RAILS", |cpus| (cpus - 1).clamp(1, 8)))?;
                let cpus = self.pair.share(loopback::own_cpus())?;
                let name = format!("plain loopback TCP, {}", counted(streams, "stream"));
                (name, self.on(0, || loopback::gbps(streams, &cpus, self.duration))?)
            }
        };
        Ok(Ceiling { name, gbps })
    }

    /// Lets `rank` measure while the other waits.
    fn on(&self, rank: usize, measure: impl FnOnce() -> Result<f64>) -> Result<f64> {
        let mine = if self.pair.rank == rank { measure() } else { Ok(0.0) };
        Ok(self.pair.share(self.pair.agree(mine)?)?[rank])
    }

    fn memcpy(&self, threads: usize) -> Result<f64> {
        let (from, mut to) = (vec![1u8; HOST_BYTES], vec![2u8; HOST_BYTES]);
        self.median_gbps(HOST_BYTES, || {
            let share = HOST_BYTES.div_ceil(threads);
            thread::scope(|scope| {
                for (to, from) in to.chunks_mut(share).zip(from.chunks(share)) {
                    scope.spawn(move || black_box(to).copy_from_slice(black_box(from)));
                }
            });
            Ok(())
        })
    }

    /// Between device memory and `other`: out of the device on rank 0, and into it on rank 1.
    fn gpu_copy(&self, other: Placement) -> Result<f64> {
        let stream = self.memory.stream.as_ref().filter(|_| self.memory.kind.is_on_gpu());
        let stream = stream.context("this rank has no GPU to measure")?;
        let buffers = [stream.alloc::<u8>(GPU_BYTES)?, stream.alloc_in(other, GPU_BYTES)?];
        let (from, to) = (buffers[self.pair.rank].address(), buffers[self.pair.peer].address());
        // SAFETY: the stream is a GPU's, and the buffers are this function's own.
        self.median_gbps(GPU_BYTES, || unsafe { launcher::copy(stream, to, from, GPU_BYTES) })
    }

    fn median_gbps(&self, bytes: usize, mut copy: impl FnMut() -> Result<()>) -> Result<f64> {
        let (begin, mut samples) = (Instant::now(), Vec::new());
        while samples.len() < 5 || begin.elapsed() < self.duration {
            let start = Instant::now();
            copy()?;
            samples.push(start.elapsed().as_secs_f64());
        }
        Ok(bytes as f64 / 1e9 / quantile(&mut samples, 0.5))
    }
}

/// The value of a setting that counts threads or, if it is unset, what suits this rank's CPUs.
fn setting(name: &str, default: fn(usize) -> usize) -> usize {
    let settings = Config::new().settings().unwrap_or_default();
    let set = settings.iter().find(|it| it.name == name).and_then(|it| it.value.parse().ok());
    set.unwrap_or_else(|| default(thread::available_parallelism().map_or(1, usize::from)))
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
