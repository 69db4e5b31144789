//! Measures settings against each other, each in worlds of its own.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rankwire::{Config, Path, Profile};

use super::noise::Runs;
use super::setting::Setting;
use super::world;
use crate::bench::pair::{Pair, say};
use crate::bench::shape::Shape;
use crate::bench::timing::quantile;
use crate::bench::traffic::{Buffers, Step, Verdict};
use crate::bench::units::MIB;

/// Less than `bench bw` keeps in flight, so that a slow network is tuned in time too.
const WINDOW_BYTES: usize = 64 * MIB;

/// How long one figure of one run takes, unless a single step is longer.
const SLICE: f64 = 0.005;

pub const MIN_RUNS: usize = 2;
const MAX_RUNS: usize = 9;

/// The traffic to tune for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Favour {
    /// Half of the bytes each way
    Both,
    /// Windows of messages, as in `bench bw`
    Stream,
    /// One message at a time, as in `bench latency`
    Lone,
}

/// One run's GB/s at one size.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    pub stream: f64,
    pub lone: f64,
}

impl Favour {
    pub fn score(self, Speed { stream, lone }: Speed) -> f64 {
        match self {
            Self::Both => 2.0 / (1.0 / stream + 1.0 / lone),
            Self::Stream => stream,
            Self::Lone => lone,
        }
    }
}

/// A setting to measure, and for each size to measure it at, the runs so far.
pub struct Candidate {
    pub setting: Setting,
    pub speeds: BTreeMap<usize, Vec<Speed>>,
}

impl Candidate {
    pub fn new(setting: Setting, sizes: impl IntoIterator<Item = usize>) -> Self {
        Self { setting, speeds: sizes.into_iter().map(|bytes| (bytes, Vec::new())).collect() }
    }

    pub fn runs(&self, bytes: usize, favour: Favour) -> Option<Runs> {
        Some(self.speeds.get(&bytes)?.iter().map(|&speed| favour.score(speed)).collect())
    }
}

pub fn window(bytes: usize) -> usize {
    Step::OneWay.window(bytes).min((WINDOW_BYTES / bytes).max(1))
}

/// The means to measure one path. Both ranks make the same calls, and get rank 0's figures.
pub struct Rig<'a> {
    pub first: &'a Pair,
    pub config: Config,
    pub buffers: &'a mut Buffers,
    pub path: Path,
    /// Whether either side is device memory.
    pub device: bool,
    /// The seconds of a step, by message size and window, when it was first tried.
    pub paces: BTreeMap<(usize, usize), f64>,
}

impl Rig<'_> {
    pub fn world(&self, setting: &Setting) -> Result<Pair> {
        let mut profile = Profile::new();
        setting.enter(&mut profile, self.path, self.device)?;
        world::make(self.first, &self.config, &profile)
    }

    /// Sends one message of `bytes`, and gives its path.
    pub fn path_of(&mut self, world: &Pair, bytes: usize) -> Result<Option<Path>> {
        let mut seen = Vec::new();
        let mut traffic = self.buffers.traffic(Shape::Contiguous, bytes, 1)?;
        traffic.step(world, Step::OneWay, Some(&mut seen))?;
        let name = Verdict::of(world, &seen, None)?.path;
        Ok(Path::ALL.iter().copied().find(|path| path.name() == name))
    }

    pub fn speed(&mut self, world: &Pair, bytes: usize) -> Result<Speed> {
        let lone = self.gbps(world, bytes, 1)?;
        let stream =
            if window(bytes) == 1 { lone } else { self.gbps(world, bytes, window(bytes))? };
        Ok(Speed { stream, lone })
    }

    /// About how long [`speed`](Self::speed) takes, once it has been called.
    pub fn seconds_at(&self, bytes: usize) -> f64 {
        self.paces.range((bytes, 0)..(bytes + 1, 0)).map(|(_, pace)| pace.max(SLICE)).sum()
    }

    fn gbps(&mut self, world: &Pair, bytes: usize, window: usize) -> Result<f64> {
        let steps = self.paces.get(&(bytes, window)).map_or(2, |pace| (SLICE / pace) as usize);
        let mut traffic = self.buffers.traffic(Shape::Contiguous, bytes, window)?;
        let mut samples = vec![0.0; steps.max(1)];
        for sample in &mut samples {
            let start = Instant::now();
            traffic.step(world, Step::OneWay, None)?;
            *sample = start.elapsed().as_secs_f64();
        }
        // Of two steps the faster counts, since the first may have set something up.
        let seconds = quantile(&mut samples, 0.499);
        // As bits, so that both ranks come to the very same decisions.
        let seconds = f64::from_bits(world.follow(seconds.to_bits())?);
        self.paces.entry((bytes, window)).or_insert(seconds);
        Ok((bytes * window) as f64 / 1e9 / seconds)
    }

    /// Connects a fresh world, and has it touch the staging memory that messages of `bytes` use.
    fn warm_up(&mut self, world: &Pair, bytes: usize) -> Result<()> {
        let bytes = bytes.min(WINDOW_BYTES);
        self.buffers.traffic(Shape::Contiguous, bytes, window(bytes))?.step(
            world,
            Step::OneWay,
            None,
        )
    }

    /// Gives the candidates runs in turn, so that a drift hits all alike, for about `time`.
    pub fn compare(
        &mut self,
        what: &str,
        candidates: &mut [Candidate],
        time: Duration,
    ) -> Result<()> {
        let start = Instant::now();
        for run in 1..=MAX_RUNS {
            if self.first.leads() {
                say(&format!("{}: {what}, {} settings, run {run}", self.path, candidates.len()));
            }
            for Candidate { setting, speeds } in &mut *candidates {
                let world = self.world(setting)?;
                speeds.keys().last().map_or(Ok(()), |&largest| self.warm_up(&world, largest))?;
                for (&bytes, runs) in speeds {
                    runs.push(self.speed(&world, bytes)?);
                }
            }
            let another_fits = start.elapsed().mul_f64(1.0 + 1.0 / run as f64) < time;
            if run >= MIN_RUNS && !self.first.follow(another_fits)? {
                break;
            }
        }
        Ok(())
    }

    /// Fails unless `setting` delivers every byte.
    pub fn verify(&mut self, setting: &Setting, sizes: &[usize]) -> Result<()> {
        let world = self.world(setting)?;
        for &bytes in sizes {
            let verdict =
                self.buffers.traffic(Shape::Contiguous, bytes, 1)?.verify(&world, Step::OneWay)?;
            world.agree(verdict.fault.map_or(Ok(()), |fault| Err(anyhow!(fault))))?;
        }
        Ok(())
    }
}
