//! Waiting: spin briefly, then yield, then sleep on something that wakes the thread.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::{Guard, State};
use crate::Result;
use crate::protocol::{Delivery, Envelope, RequestId};
use crate::transport::{Rest, Transport};

/// How long after the last movement a driver spins, and how long it then yields. It spins longer
/// while a transfer is under way, whose end is near. On a crowded host it does not spin.
const SPIN: Duration = Duration::from_micros(100);
const SPIN_MOVING: Duration = Duration::from_micros(500);
const YIELD: Duration = Duration::from_millis(3);
const YIELD_CROWDED: Duration = Duration::from_micros(200);

/// What does not come during a whole spin, but does with the first yield, may be from a peer that the
/// system has put on this core. After that has happened twice in a row, nobody spins for this long.
const SHARING: Duration = Duration::from_millis(10);

/// A device announces nothing, so its work is polled after naps of a sixteenth of the time waited.
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// How often the slow checks run.
pub(super) const TICK: Duration = Duration::from_millis(100);

/// Callers whose passes come closer together than this are polling, and need no other driver.
const POLLING: Duration = Duration::from_micros(50);

/// A spinning driver reads the clock once in this many passes.
const PASSES_PER_LOOK: u32 = 64;

thread_local! {
    /// Whether this thread's waits are slices of one wait that has no deadline.
    static IN_SLICES: Cell<bool> = const { Cell::new(false) };
}

/// While this lives, its thread stays blocked from one wait to the next.
pub(crate) struct Slices<'a> {
    engine: &'a super::Engine,
    nested: bool,
}

impl Drop for Slices<'_> {
    fn drop(&mut self) {
        IN_SLICES.set(false);
        self.engine.lock().note_blocked(None);
        IN_SLICES.set(self.nested);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Driver {
    None,
    Caller,
    Background,
}

/// What a caller waits in.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub name: &'static str,
    pub deadline: Option<Instant>,
    /// The one request that it waits for, if so.
    pub request: Option<RequestId>,
    /// Whether it waits for more of that request than its end.
    pub wakes_on_any_news: bool,
    /// The message that it probes for, if so.
    pub probe: Option<Envelope>,
}

impl Call {
    #[inline]
    pub fn new(name: &'static str, deadline: Option<Instant>) -> Self {
        Self { name, deadline, request: None, wakes_on_any_news: false, probe: None }
    }
}

/// A caller that sleeps while another drives.
pub(super) struct Follower {
    thread: Thread,
    request: Option<RequestId>,
}

pub(super) fn is_crowded(ranks_on_host: usize) -> bool {
    // SAFETY: `sysconf` takes no pointer.
    let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    // A rank with fewer CPUs than there are ranks may be bound to its own, if the host has enough.
    allowed < ranks_on_host && allowed * ranks_on_host > online
}

impl State {
    /// Wakes the followers that may be done, and one more if nobody drives.
    pub(super) fn tell_followers(&mut self) {
        if std::mem::replace(&mut self.told, self.protocol.news) != self.protocol.news {
            let concerned = |follower: &mut Follower| {
                follower.request.is_none_or(|id| self.protocol.has_ended(id))
            };
            self.followers.extract_if(.., concerned).for_each(|follower| follower.thread.unpark());
        }
        if self.driver != Driver::Caller && !self.followers.is_empty() {
            self.followers.remove(0).thread.unpark();
        }
    }

    pub(super) fn tick_if_due(&mut self, now: Instant) {
        if now.duration_since(self.last_tick) >= TICK && !self.stopped {
            self.last_tick = now;
            self.protocol.tick();
            for (_, call) in self.blocked.iter().filter(|(_, call)| call.deadline.is_none()) {
                call.request.into_iter().for_each(|id| self.protocol.review_blocked(id));
                call.probe.into_iter().for_each(|pattern| self.protocol.ask_if_finalizing(pattern));
            }
            if !self.protocol.memory.has_stood_still() {
                self.streams.watchdog.iter().for_each(|watchdog| watchdog.pulse());
            }
            self.protocol.memory.registry.tidy(&mut self.protocol.net);
            self.run_hooks();
        }
    }

    fn note_blocked(&mut self, call: Option<Call>) {
        let (me, in_slices) = (thread::current().id(), IN_SLICES.get());
        if in_slices && call.is_none() {
            return;
        }
        let call = call.map(|it| Call { deadline: it.deadline.filter(|_| !in_slices), ..it });
        self.blocked.retain(|(thread, _)| *thread != me);
        self.blocked.extend(call.map(|call| (me, call)));
        self.activity += u64::from(!in_slices);
    }
}

impl Guard<'_> {
    /// Whether spinning is likely to keep no peer from its core.
    #[inline(always)]
    pub(super) fn may_spin(&self) -> bool {
        !self.engine.crowded && self.shares_core_until.is_none()
    }

    /// Waits until `done` gives a value, or the deadline of `call` has passed. `done` is asked again
    /// only after there has been news. A deadline in the past still allows one pass.
    #[inline(always)]
    pub fn wait<T>(
        &mut self,
        call: Call,
        mut done: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut value = done(self);
        if value.is_none() {
            self.wait_for(call, &mut |state| {
                value = done(state);
                value.is_some()
            });
        }
        value
    }

    /// Waits for a request, and takes its outcome unless `deadline` passes first.
    #[inline(always)]
    pub fn finish_by(
        &mut self,
        name: &'static str,
        id: RequestId,
        deadline: Option<Instant>,
    ) -> Option<Result<Delivery>> {
        if !self.protocol.has_ended(id) {
            let call = Call { request: Some(id), ..Call::new(name, deadline) };
            self.wait_for(call, &mut |state| state.protocol.has_ended(id));
        }
        self.protocol.take(id)
    }

    #[inline(always)]
    pub fn finish(&mut self, name: &'static str, id: RequestId) -> Result<Delivery> {
        self.finish_by(name, id, None).expect("only its owner takes a request's outcome")
    }

    fn wait_for(&mut self, call: Call, done: &mut dyn FnMut(&mut State) -> bool) {
        let mut noted = false;
        loop {
            if self.driver != Driver::Caller {
                self.driver = Driver::Caller;
                self.drive(Some(call), &mut noted, done);
                self.driver = Driver::None;
                break;
            }
            let left =
                call.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                break;
            }
            if !std::mem::replace(&mut noted, true) {
                self.note_blocked(Some(call));
            }
            let me = thread::current();
            let request = call.request.filter(|_| !call.wakes_on_any_news);
            self.followers.push(Follower { thread: me.clone(), request });
            self.unlocked(|| left.map_or_else(thread::park, thread::park_timeout));
            self.followers.retain(|follower| follower.thread.id() != me.id());
            if done(self) {
                break;
            }
        }
        if noted {
            self.note_blocked(None);
        }
    }

    /// Drives until `done`. With no `call` this is the background thread, whose `done` is asked only
    /// before a rest, and which gives way to any caller that waits or polls.
    pub(super) fn drive(
        &mut self,
        call: Option<Call>,
        noted: &mut bool,
        done: &mut dyn FnMut(&mut State) -> bool,
    ) {
        let (engine, deadline) = (self.engine, call.and_then(|call| call.deadline));
        let patience = if engine.crowded { YIELD_CROWDED } else { YIELD };
        let (mut news, mut idle_since, mut descriptors) = (self.protocol.news, None, Vec::new());
        let (mut yielded, mut first_yield) = (false, None::<Instant>);
        let mut lingers = call.is_none() && self.wants_driving();
        let mut until_look =
            if deadline.is_some() || !self.may_spin() { 1 } else { PASSES_PER_LOOK };
        let (mut passes, mut last_call) = (self.passes, None::<Instant>);
        loop {
            if call.is_none() && self.passes != passes && !self.wants_driving() {
                let now = Instant::now();
                if last_call.replace(now).is_some_and(|last| now - last < POLLING) {
                    return;
                }
            }
            let moved = self.progress();
            passes = self.passes;
            if let Some(when) = first_yield.take()
                && std::mem::replace(&mut self.yield_helped, moved)
                && moved
            {
                self.shares_core_until = Some(when + SHARING);
            }
            if std::mem::replace(&mut news, self.protocol.news) != news
                && call.is_some()
                && done(self)
            {
                return;
            }
            if moved {
                (idle_since, yielded) = (None, false);
            }
            let untold = !self.followers.is_empty() && self.told != self.protocol.news;
            if untold || !self.mail.is_empty() || engine.wanted.load(Ordering::Relaxed) > 0 {
                self.unlocked(|| engine.give_way());
            }
            // Where futures or batches were driven, more are likely soon, so the thread lingers.
            lingers |= call.is_none() && self.wants_driving();
            if call.is_none() && (self.driver != Driver::Background || !lingers && !self.has_work())
            {
                return;
            }
            until_look -= 1;
            if until_look > 0 {
                continue;
            }
            let now = Instant::now();
            self.tick_if_due(now);
            if deadline.is_some_and(|deadline| now >= deadline) {
                done(self);
                return;
            }
            let idle = now - *idle_since.get_or_insert(now);
            self.shares_core_until.take_if(|until| now >= *until);
            let spin = match self.may_spin() {
                true if self.is_moving() => SPIN_MOVING,
                true => SPIN,
                false => Duration::ZERO,
            };
            until_look = if idle < spin { PASSES_PER_LOOK } else { 1 };
            if moved || idle < spin || news != self.protocol.news {
                continue;
            }
            if idle < patience || self.resting {
                self.unlocked(thread::yield_now);
                first_yield =
                    (!std::mem::replace(&mut yielded, true) && !spin.is_zero()).then_some(now);
                continue;
            }
            match call {
                None if done(self) => return,
                Some(call) if !std::mem::replace(noted, true) => self.note_blocked(Some(call)),
                _ => {}
            }
            let limit = deadline.map_or(TICK, |deadline| TICK.min(deadline - now));
            self.rest(limit, (idle / 16).min(LONGEST_NAP), &mut descriptors);
        }
    }

    fn rest(&mut self, limit: Duration, nap: Duration, descriptors: &mut Vec<RawFd>) {
        if self.stopped {
            return self.unlocked(|| thread::sleep(nap));
        }
        descriptors.clear();
        let on_device = self.waits_for_streams()
            || !self.triggers.is_empty()
            || self.protocol.memory.is_copying();
        let timeout = match self.protocol.net.prepare_rest(descriptors) {
            Rest::None => Duration::ZERO,
            _ if self.protocol.has_ready() || !self.mail.is_empty() => Duration::ZERO,
            Rest::Sleep if !on_device => limit,
            _ => nap.min(limit),
        };
        let engine = self.engine;
        (self.resting, self.kicked) = (true, false);
        self.unlocked_quietly(|| {
            // SAFETY: the transport keeps them open until it closes, which waits for `resting`.
            let borrowed =
                descriptors.iter().map(|&descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) });
            let all = borrowed.chain([engine.kick.as_fd()]);
            let mut polled: Vec<_> =
                all.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
            // An interrupted sleep is only a short one.
            let _ = rustix::event::poll(&mut polled, Timespec::try_from(timeout).ok().as_ref());
            if polled.last().is_some_and(|kick| !kick.revents().is_empty()) {
                let _ = rustix::io::read(&engine.kick, &mut [0; 8]);
            }
        });
        self.resting = false;
        self.protocol.net.end_rest();
    }
}

impl super::Engine {
    pub fn begin_slices(&self) -> Slices<'_> {
        Slices { engine: self, nested: IN_SLICES.replace(true) }
    }

    /// Lets a thread that wants the lock have it before this one tries again.
    fn give_way(&self) {
        for turn in 0..200 {
            match self.wanted.load(Ordering::Relaxed) {
                0 => return,
                _ if turn < 100 && !self.crowded => std::hint::spin_loop(),
                _ => thread::yield_now(),
            }
        }
    }
}
