//! How a job ended.

use std::borrow::Cow;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::io::Errno;

use super::output::Captured;
use super::signals;

/// Why a job failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Rank(usize, ExitStatus),
    Aborted { rank: usize, code: i32 },
    TimedOut(Duration),
    Deadlock,
    Signal(i32),
    Output(Errno),
}

impl Failure {
    fn code(self) -> u8 {
        let code = match self {
            Self::Rank(_, status) => status.code().or(status.signal().map(|signal| 128 + signal)),
            Self::Aborted { code, .. } => Some(code),
            Self::TimedOut(_) => Some(124),
            Self::Deadlock => Some(125),
            Self::Output(_) => Some(1),
            Self::Signal(signal) => Some(128 + signal),
        };
        code.map_or(1, |code| code as u8).max(1)
    }

    pub(crate) fn describe(self) -> String {
        match self {
            Self::Rank(rank, status) => match (status.code(), status.signal()) {
                (_, Some(signal)) => format!("rank {rank} was killed by {}", signals::name(signal)),
                (code, None) => format!("rank {rank} exited with code {}", code.unwrap_or(-1)),
            },
            Self::Aborted { rank, code } => format!("rank {rank} aborted the job with code {code}"),
            Self::TimedOut(limit) => format!("the job timed out after {} s", limit.as_secs_f64()),
            Self::Output(cause) => format!("could not write the ranks' output: {cause}"),
            Self::Deadlock => "the job was ended because it is deadlocked".to_owned(),
            Self::Signal(signal) => format!("the job was ended by {}", signals::name(signal)),
        }
    }
}

/// The result of a job that [`Launch::run`](super::Launch::run) started.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub(crate) failure: Option<Failure>,
    pub(super) statuses: Vec<Option<ExitStatus>>,
    pub(super) captured: Captured,
}

impl Outcome {
    /// Whether every rank exited with code 0 before anything ended the job.
    pub fn success(&self) -> bool {
        self.failure.is_none()
    }

    /// The exit code for the whole job: 0, the first failing rank's code, 128 plus the signal that
    /// killed that rank or ended the job, 124 after the timeout, or 125 after a deadlock.
    pub fn code(&self) -> u8 {
        self.failure.map_or(0, Failure::code)
    }

    /// Why the job failed, such as "rank 2 exited with code 3".
    pub fn failure(&self) -> Option<String> {
        self.failure.map(Failure::describe)
    }

    /// How `rank` ended; `None` if the job has no such rank.
    pub fn status(&self, rank: usize) -> Option<ExitStatus> {
        *self.statuses.get(rank)?
    }

    /// The standard output of `rank`; empty unless it was [captured](super::Launch::capture).
    pub fn stdout(&self, rank: usize) -> Cow<'_, str> {
        self.text(0, rank)
    }

    /// The standard error of `rank`; empty unless it was [captured](super::Launch::capture).
    pub fn stderr(&self, rank: usize) -> Cow<'_, str> {
        self.text(1, rank)
    }

    /// All captured output, rank by rank with each line tagged, then the launcher's own reports.
    pub fn transcript(&self) -> String {
        let mut all = String::new();
        for rank in 0..self.statuses.len() {
            for text in [self.stdout(rank), self.stderr(rank)] {
                all.extend(text.lines().map(|line| format!("[{rank}] {line}\n")));
            }
        }
        all + &self.captured.notes
    }

    fn text(&self, stream: usize, rank: usize) -> Cow<'_, str> {
        String::from_utf8_lossy(self.captured.streams[stream].get(rank).map_or(&[], Vec::as_slice))
    }
}
