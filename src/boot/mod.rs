//! How the ranks of a job find each other.

use std::io;
use std::time::Duration;

/// A way for the ranks of a job to swap a few hundred bytes at start-up.
///
/// Implement it over what a program already has, such as a key-value store or an RPC layer, to form
/// a group with no launcher. The job's secret passes through it, so only the job should read it.
pub trait Exchange: Send {
    /// This process's rank, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Contributes `mine` and returns every rank's contribution, in rank order. All ranks call this
    /// the same number of times.
    ///
    /// # Errors
    /// If a rank has not contributed within `timeout`, with a message that names it where possible.
    fn allgather(&mut self, mine: &[u8], timeout: Duration) -> io::Result<Vec<Vec<u8>>>;
}
