//! Leaving the job in good order.

use std::io::Write;
use std::sync::PoisonError;
use std::thread;

use super::{Call, Driver, Engine, State};
use crate::transport::Transport;
use crate::{Error, ErrorKind, Result};

impl Engine {
    /// Finishes what has matched, waits for the sends unless `hurried`, and closes the transports.
    /// It waits for no rank that it has no send for. A second call does nothing.
    pub fn shutdown(&self, hurried: bool) -> Result<()> {
        let running = self.running.lock().unwrap_or_else(PoisonError::into_inner).take();
        let Some((thread, exchange)) = running else { return Ok(()) };
        let mut guard = self.lock();
        guard.closed = true;
        guard.proto.begin_closing(hurried);
        guard.proto.news += 1;
        let mut is_over = |state: &mut State| state.proto.continue_closing().then_some(());
        guard.wait(Call::new("shutdown", None), &mut is_over);
        // What has arrived by now is worth a mention, and may be owed an answer.
        (0..1000).take_while(|_| guard.progress()).for_each(drop);
        guard.wait(Call::new("shutdown", None), is_over);
        guard.stopped = true;
        guard.proto.news += 1;
        if guard.driver == Driver::Background {
            guard.driver = Driver::None;
        }
        while guard.resting {
            guard.unlocked(thread::yield_now);
        }
        guard.proto.net.close();
        let leftovers = guard.report();
        drop(guard);
        thread.thread().unpark();
        if thread.thread().id() != thread::current().id() {
            // A panic there has been reported already.
            drop(thread.join());
        }
        drop(exchange);
        crate::memory::parking::catch_up();
        leftovers
    }
}

impl State {
    fn report(&mut self) -> Result<()> {
        self.run_hooks();
        if self.settings.stats {
            let table = self.proto.stats().to_string();
            let rank = self.proto.rank();
            let lines: String =
                table.lines().map(|line| format!("rankwire: rank {rank}: {line}\n")).collect();
            // With no stderr there is nobody to tell.
            drop(std::io::stderr().write_all(lines.as_bytes()));
        }
        if let Some(directory) = &self.settings.trace {
            self.proto.recorder.save_trace(directory);
        }
        let mut problems = Vec::new();
        if let Some((first, count)) = &self.unsent {
            problems.push(format!("{count} message(s) unsent (the first: {first})"));
        }
        // A collective's own messages are left only when it has failed, which its caller has heard.
        let mut unreceived =
            self.proto.unreceived().filter(|(envelope, _)| envelope.context & 1 == 0);
        if let Some((first, len)) = unreceived.next() {
            let (count, peer, tag) = (1 + unreceived.count(), first.peer, first.tag);
            problems.push(format!(
                "{count} message(s) unreceived (one from rank {peer}, tag {tag}, {len} bytes)"
            ));
        }
        if problems.is_empty() {
            return self.untold_stream_fault().map_or(Ok(()), Err);
        }
        let message =
            format!("rank {} shut down with {}", self.proto.rank(), problems.join(" and "));
        Err(Error::new(ErrorKind::Leftovers, message))
    }
}
