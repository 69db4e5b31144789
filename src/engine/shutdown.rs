//! Leaving the job in good order.

use std::thread;

use super::{Call, DELIVERING, Driver, Engine, State, deliver};
use crate::sync::lock;
use crate::transport::Transport;
use crate::{Error, ErrorKind, Result};

impl Engine {
    /// Finishes what has matched, waits for the sends unless `hurried`, and closes the transports.
    /// It waits for no rank that it has no send for. A second call only waits for the first.
    pub fn shutdown(&self, hurried: bool) -> Result<()> {
        let mut running = match self.running.try_lock() {
            Ok(running) => running,
            // The first call may be waiting for this very thread.
            Err(_) if DELIVERING.get() => return Ok(()),
            Err(_) => lock(&self.running),
        };
        let Some(thread) = running.take() else { return Ok(()) };
        let mut guard = self.lock();
        guard.closed = true;
        // A later batch is then refused before it parks a stream.
        lock(&self.prepared).clear();
        guard.protocol.begin_closing(hurried);
        guard.protocol.news += 1;
        self.host.iter().for_each(|host| guard.unlocked(|| host.close()));
        let mut is_over = |state: &mut State| state.protocol.continue_closing().then_some(());
        guard.wait(Call::new("shutdown", None), &mut is_over);
        // What has arrived by now is worth a mention, and may be owed an answer.
        (0..1000).take_while(|_| guard.progress()).for_each(drop);
        guard.wait(Call::new("shutdown", None), is_over);
        guard.stopped = true;
        guard.protocol.news += 1;
        if guard.driver == Driver::Background {
            guard.driver = Driver::None;
        }
        while guard.resting {
            guard.unlocked(thread::yield_now);
        }
        guard.protocol.net.close();
        guard.protocol.memory.stop_copy_threads();
        guard.streams.watchdog = None;
        let leftovers = guard.report();
        drop(guard);
        thread.thread().unpark();
        if thread.thread().id() != thread::current().id() {
            // A panic there has been reported already.
            drop(thread.join());
        }
        deliver(|| self.addresses.close());
        crate::accelerator::parking::catch_up();
        leftovers
    }
}

impl State {
    fn report(&mut self) -> Result<()> {
        self.run_hooks();
        if self.settings.stats {
            self.protocol.recorder.tell_user(&self.protocol.stats().to_string());
        }
        if let Some(directory) = &self.settings.trace {
            self.protocol.recorder.save_trace(directory);
        }
        let mut problems = Vec::new();
        if let Some((first, count)) = &self.unsent {
            problems.push(format!("{count} message(s) unsent (the first: {first})"));
        }
        // A collective's own messages are left only when it has failed, which its caller has heard.
        let mut unreceived =
            self.protocol.unreceived().filter(|(envelope, _)| envelope.context & 1 == 0);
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
            format!("rank {} shut down with {}", self.protocol.rank(), problems.join(" and "));
        Err(Error::new(ErrorKind::Leftovers, message))
    }
}
