//! Fresh worlds of the same two ranks, since a world's settings are fixed when it starts.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use rankwire::{Config, Exchange, Profile};

use crate::bench::pair::Pair;

/// Starts a world over another, which reports a lost peer, so no timeout is needed.
struct Over(Pair);

impl Exchange for Over {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn size(&self) -> usize {
        2
    }

    fn allgather(&mut self, mine: &[u8], _: Duration) -> io::Result<Vec<Vec<u8>>> {
        self.0.share(mine.to_vec()).map(Vec::from).map_err(io::Error::other)
    }
}

/// A profile in a file that has no name, so that an interrupted run leaves nothing behind.
pub struct ProfileFile(File);

impl ProfileFile {
    pub fn new(profile: &Profile) -> Result<Self> {
        let file =
            tempfile::tempfile().and_then(|mut file| write!(file, "{profile}").map(|()| file));
        file.map(Self).context("could not write a temporary file")
    }

    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.0.as_raw_fd())
    }
}

/// Makes a world that has `config`, and `profile` in place of any other.
pub fn make(first: &Pair, config: &Config, profile: &Profile) -> Result<Pair> {
    let file = first.agree(ProfileFile::new(profile))?;
    let made = config.clone().profile(file.path()).stats(false).init_with(Over(first.clone()));
    Pair::new(first.agree(made.map_err(Into::into))?)
}
