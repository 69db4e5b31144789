//! What every benchmark works with, and where it hands its figures in.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rankwire::Fallback;

use super::ceiling::Ceilings;
use super::memory::Memory;
use super::output::Output;
use super::pair::Pair;
use super::record::Record;
use super::shape::Shape;
use super::traffic::Verdict;

pub struct Session<'a> {
    pub benchmark: &'static str,
    pub pair: &'a Pair,
    pub memory: &'a Memory,
    pub shape: Shape,
    /// For each figure.
    pub duration: Duration,
    /// Only rank 0 has one.
    pub output: Option<Output>,
    /// `None` if no figure is to be compared with one.
    pub ceilings: Option<Ceilings<'a>>,
    /// The counts when the last figure was handed in.
    pub fallbacks: Vec<Fallback>,
}

impl Session<'_> {
    /// Completes and prints `record`. Wrong data ends the run.
    pub fn report(&mut self, record: Record, verdict: Verdict) -> Result<()> {
        let ceiling =
            self.ceilings.as_mut().map(|all| all.of(&verdict.path)).transpose()?.flatten();
        let record = Record {
            ceiling_gbps: ceiling.as_ref().map(|it| it.gbps),
            ceiling_share: ceiling.as_ref().zip(record.gbps).map(|(it, gbps)| gbps / it.gbps),
            ceiling: ceiling.map(|it| it.name),
            benchmark: self.benchmark,
            memory: self.memory.kinds.to_vec(),
            layout: self.shape.to_string(),
            path: verdict.path,
            verified: verdict.fault.is_none(),
            fallbacks: self.new_fallbacks()?,
            ..record
        };
        let printed = self.output.as_mut().map_or(Ok(()), |output| output.add(record));
        self.pair.agree(verdict.fault.map_or(printed, |fault| Err(anyhow!(fault))))
    }

    /// Those that either rank has met since the last figure.
    fn new_fallbacks(&mut self) -> Result<Vec<String>> {
        let before = std::mem::replace(&mut self.fallbacks, self.pair.comm.stats().fallbacks);
        let new = self.fallbacks.iter().filter(|fallback| !before.contains(fallback));
        let new: Vec<_> = new.map(|it| format!("{}, because {}", it.what, it.reason)).collect();
        Ok(BTreeSet::from_iter(self.pair.share(new)?.concat()).into_iter().collect())
    }
}
