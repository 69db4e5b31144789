//! The thread that drives when no caller does.
//!
//! It drives at full speed for pending futures, for stream-ordered batches, and with
//! `RANKWIRE_BACKGROUND` for every request. Otherwise it looks in at intervals, so that a rank that
//! computes holds up no peer for long, and takes over a transfer that the callers have left alone.
//! While memory is registered it takes over whenever they have left, and sleeps until a peer comes.

use std::thread;
use std::time::{Duration, Instant};

use super::wait::{Driver, TICK};
use super::{Call, Engine, State};
use crate::boot::supervisor::{self, LISTED, Snapshot, Supervisor};
use crate::protocol::{ANY, Envelope};
use crate::topology;

/// The interval while requests are open or frames unsent.
const ATTENTIVE: Duration = Duration::from_millis(10);

/// The interval while callers drive and memory is registered. Waking the thread after every call
/// would cost each of them a system call.
const SERVING: Duration = Duration::from_micros(200);

/// The most passes in one look, so that a flood cannot keep the callers from the lock.
const CATCH_UP: usize = 256;

impl Engine {
    pub(super) fn serve(&self, supervised: bool) {
        let mut supervisor = supervised.then(Supervisor::connect).flatten();
        let mut guard = self.lock();
        let mut passes = guard.passes;
        while !guard.stopped {
            let (news, activity) = (guard.protocol.news, guard.activity);
            if let Some(cpus) = guard.move_to.take() {
                topology::bind_thread(&cpus);
            }
            let neglected = passes == guard.passes && guard.driver == Driver::None;
            if neglected {
                (0..CATCH_UP).take_while(|_| guard.progress()).for_each(drop);
            }
            if guard.driver == Driver::None
                && (guard.wants_driving() || neglected && guard.has_work())
            {
                guard.driver = Driver::Background;
                guard.drive(None, &mut false, &mut |state| {
                    supervisor
                        .iter_mut()
                        .for_each(|supervisor| supervisor.tick(|| state.snapshot()));
                    !state.wants_driving() && !state.has_work()
                });
                if guard.driver == Driver::Background {
                    guard.driver = Driver::None;
                }
            }
            guard.tick_if_due(Instant::now());
            supervisor.iter_mut().for_each(|supervisor| supervisor.tick(|| guard.snapshot()));
            passes = guard.passes;
            guard.background_awake = false;
            if guard.stopped {
                break;
            }
            let attentive =
                !guard.resting && (guard.protocol.has_open_requests() || guard.protocol.is_busy());
            guard.background_near = !guard.resting && guard.protocol.is_serving();
            let interval = match (guard.background_near, attentive) {
                (true, _) => SERVING,
                (false, true) => ATTENTIVE,
                (false, false) => TICK,
            };
            let pause = || thread::park_timeout(interval);
            match (news, activity) == (guard.protocol.news, guard.activity)
                && guard.mail.is_empty()
                && guard.resting
            {
                true => guard.unlocked_quietly(pause),
                false => guard.unlocked(pause),
            }
        }
    }
}

impl State {
    /// Whether something can advance with no further call on any rank.
    pub(super) fn is_moving(&self) -> bool {
        self.protocol.is_busy() || self.waits_for_streams()
    }

    /// Whether the background thread should drive when no caller does.
    pub(super) fn has_work(&self) -> bool {
        self.is_moving() || self.protocol.is_serving()
    }

    fn snapshot(&self) -> Snapshot {
        let describe = |what, Envelope { context, peer, tag }, bytes| {
            let named = |field| (field != ANY).then_some(field);
            // A collective's own context would mean nothing to a reader.
            let (part_of, context) = match self.protocol.collective_of(context) {
                Some((name, communicator)) => (name.to_owned(), communicator | 1),
                None => (String::new(), if context & 1 == 1 { 1 } else { context }),
            };
            supervisor::Envelope {
                what,
                peer: named(peer),
                tag: named(tag),
                context,
                bytes,
                part_of,
            }
        };
        let calls =
            || self.blocked.iter().map(|(_, call)| call).filter(|call| call.deadline.is_none());
        let probes = calls().filter_map(|call| Some(describe("probe", call.probe?, 0)));
        let requests = self.protocol.unmatched_requests();
        let requests = requests.map(|(sending, envelope, len)| {
            describe(if sending { "send" } else { "recv" }, envelope, len)
        });
        let name = |call: &Call| match self.protocol.is_finalizing() {
            true => "finalize",
            false => call
                .request
                .and_then(|id| self.protocol.collective_named_by(id))
                .unwrap_or(call.name),
        };
        Snapshot {
            activity: self.activity,
            in_flight: self.is_moving() || !self.triggers.is_empty(),
            blocked_threads: calls().count(),
            calls: calls().map(name).collect(),
            waiting: probes.chain(requests).take(LISTED).collect(),
            unmatched: self
                .protocol
                .unreceived()
                .map(|(envelope, len)| describe("message", envelope, len))
                .take(LISTED)
                .collect(),
        }
    }
}
