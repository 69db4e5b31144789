//! Owns a rank's protocol and back ends behind one lock, and decides which thread drives them.
//!
//! A waiting caller drives; other callers sleep until it tells them. A background thread drives
//! when something depends on that, and otherwise only looks in now and then.

mod addresses;
mod agent;
mod agreement;
mod background;
mod buffer;
mod collective;
mod fast_path;
#[cfg(test)]
mod large_jobs;
mod node;
mod post;
mod rounds;
mod router;
mod shared_query;
mod shutdown;
mod start;
mod streams;
mod triggers;
mod wait;
mod watchdog;

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::task::Waker;
use std::thread::{self, JoinHandle, Thread};
use std::time::Instant;

use rustc_hash::FxHashMap;
use rustix::event::{EventfdFlags, eventfd};

pub(crate) use self::addresses::AddressBook;
#[cfg(fuzzing)]
pub(crate) use self::agent::fuzz_address;
pub(crate) use self::buffer::{Action, BufferDesc, CollectiveDesc, Combine, Entry, MemoryLocation};
pub(crate) use self::node::Neighbourhood;
use self::router::Router;
use self::shared_query::SharedQuery;
use self::start::Started;
use self::streams::Streams;
pub(crate) use self::triggers::TriggerMemory;
use self::triggers::{FailedTrigger, Trigger};
pub(crate) use self::wait::Call;
use self::wait::{Driver, Follower};
use crate::accelerator::Device;
use crate::boot::{self, Directory};
use crate::config::Settings;
use crate::memory::copy_engine::CopyEngine;
use crate::protocol::{Protocol, RequestId};
use crate::sync::lock;
use crate::types::{Peer, Span};
use crate::{Config, Error, ErrorKind, Result};

/// For how many pauses a thread tries for the lock before it sleeps on it. The holder is usually a
/// driver, which lets go within one pass.
const LOCK_SPINS: usize = 2000;

/// Each try takes the lock's cache line from its holder, so a thread that is behind others tries less often.
const PAUSES_PER_WAITER: usize = 16;

thread_local! {
    /// Whether this thread is in a waker or a destructor that an engine has called.
    static DELIVERING: Cell<bool> = const { Cell::new(false) };
}

/// Runs someone else's code on a thread that may be driving for all.
fn deliver(action: impl FnOnce()) {
    let outer = DELIVERING.replace(true);
    // The panic hook has reported a panic by the time it is caught.
    drop(catch_unwind(AssertUnwindSafe(action)));
    DELIVERING.set(outer);
}

pub(crate) struct Engine {
    state: Mutex<State>,
    /// The threads that are waiting for the lock.
    wanted: AtomicUsize,
    /// Wakes the thread that rests on the transport's descriptors.
    kick: OwnedFd,
    background: OnceLock<Thread>,
    /// The devices on which a batch can park a stream.
    prepared: Mutex<Vec<Device>>,
    /// Locked for the whole of a shutdown.
    running: Mutex<Option<JoinHandle<()>>>,
    /// Whether the host has fewer cores than ranks, so that spinning would keep a peer waiting.
    crowded: bool,
    pub rank: usize,
    pub neighbourhood: Neighbourhood,
    pub addresses: Arc<AddressBook>,
    job: u64,
    /// `None` for a rank.
    host: Option<Arc<agent::Host>>,
}

/// What happens when a request ends with no caller waiting for it.
enum Hook {
    Wake(Waker),
    /// The request was dropped. Its buffer lives here until it ends.
    Orphan(Box<dyn Send>),
    /// It is entry `.1` of the stream-ordered batch `.0`.
    Batch(usize, usize),
}

pub(crate) struct State {
    pub protocol: Protocol<Router, CopyEngine>,
    /// The staging pools.
    staging: [Span; 2],
    settings: Arc<Settings>,
    streams: Streams,
    unasked: SharedQuery,
    triggers: Vec<Trigger>,
    failed_triggers: Vec<FailedTrigger>,
    hooks: FxHashMap<RequestId, Hook>,
    /// The hooks and triggers whose owners count on a thread to drive.
    demand: usize,
    /// Hooks to run once the lock is released.
    mail: Vec<Hook>,
    /// The first failure of a send that nobody waited for, and how many there were.
    unsent: Option<(Error, usize)>,
    driver: Driver,
    followers: Vec<Follower>,
    /// The value of `protocol.news` that the followers have been told of.
    told: u64,
    /// The calls that have waited long, by thread.
    blocked: Vec<(thread::ThreadId, Call)>,
    /// Whether a thread rests on the descriptors, and whether it has been woken.
    resting: bool,
    kicked: bool,
    background_awake: bool,
    /// Whether the background thread will soon look in with no summons.
    background_near: bool,
    /// Whether a call that leaves no hook behind may have to summon the background thread.
    needs_driver: bool,
    /// The CPUs that the background thread should move to.
    move_to: Option<Vec<usize>>,
    passes: u64,
    activity: u64,
    last_tick: Instant,
    /// Until when a waiting thread takes it that another wants its core.
    shares_core_until: Option<Instant>,
    /// Whether something came with the first yield after the last whole spin.
    yield_helped: bool,
    closed: bool,
    stopped: bool,
}

impl Engine {
    /// Joins the job through `directory`, or else through the launcher.
    pub fn start(config: &Config, directory: Option<Box<dyn Directory>>) -> Result<Arc<Self>> {
        crate::standard_streams::reserve()?;
        let settings = start::settings_of(config);
        let supervised = directory.is_none();
        let directory = match directory {
            Some(directory) => directory,
            None => boot::join(settings.as_ref().map_err(Error::clone)?.startup_timeout)?,
        };
        let started = start::start(settings, directory)?;
        // No kernel can be waiting for a job that has only just formed, and later one may be.
        if supervised {
            crate::accelerator::back_ends::warm_up();
        }
        Self::launch(started, None, supervised)
    }

    fn launch(
        started: Started,
        host: Option<Arc<agent::Host>>,
        supervised: bool,
    ) -> Result<Arc<Self>> {
        let Started { protocol, staging, settings, neighbourhood, addresses, job } = started;
        let state = State {
            needs_driver: settings.background,
            protocol,
            staging,
            settings,
            streams: Streams::default(),
            unasked: SharedQuery::default(),
            triggers: Vec::new(),
            failed_triggers: Vec::new(),
            hooks: FxHashMap::default(),
            demand: 0,
            mail: Vec::new(),
            unsent: None,
            driver: Driver::None,
            followers: Vec::new(),
            told: 0,
            blocked: Vec::new(),
            resting: false,
            kicked: false,
            background_awake: false,
            background_near: false,
            move_to: None,
            passes: 0,
            activity: 0,
            last_tick: Instant::now(),
            shares_core_until: None,
            yield_helped: false,
            closed: false,
            stopped: false,
        };
        let engine = Arc::new(Self {
            state: Mutex::new(state),
            wanted: AtomicUsize::new(0),
            kick: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .map_err(|error| Error::system("make an eventfd", error))?,
            background: OnceLock::new(),
            prepared: Mutex::default(),
            running: Mutex::new(None),
            crowded: wait::is_crowded(neighbourhood.local_size),
            rank: addresses.rank,
            neighbourhood,
            addresses,
            job,
            host,
        });
        let shared = engine.clone();
        let thread = thread::Builder::new().name("rankwire-drive".into());
        let thread = thread
            .spawn(move || shared.serve(supervised))
            .map_err(|error| Error::system("start a thread", error))?;
        engine.background.get_or_init(|| thread.thread().clone());
        *lock(&engine.running) = Some(thread);
        Ok(engine)
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_> {
        Guard {
            engine: self,
            state: Some(self.state.try_lock().unwrap_or_else(|refusal| self.contend(refusal))),
        }
    }

    #[cold]
    fn contend<'a>(
        &'a self,
        refusal: TryLockError<MutexGuard<'a, State>>,
    ) -> MutexGuard<'a, State> {
        if let TryLockError::Poisoned(_) = refusal {
            abort_after_panic();
        }
        let pauses = 1 + PAUSES_PER_WAITER * self.wanted.fetch_add(1, Ordering::Relaxed);
        let tries = if self.crowded { 0 } else { LOCK_SPINS / pauses };
        let spun = (0..tries).find_map(|_| {
            (0..pauses).for_each(|_| std::hint::spin_loop());
            self.state.try_lock().ok()
        });
        let guard =
            spun.unwrap_or_else(|| self.state.lock().unwrap_or_else(|_| abort_after_panic()));
        self.wanted.fetch_sub(1, Ordering::Relaxed);
        guard
    }
}

/// A panic under the lock, as of a `tracing` subscriber, leaves requests that can never be ended.
/// Unwinding would free the buffers that they still use.
#[cold]
fn abort_after_panic() -> ! {
    crate::logging::warn_user(
        "a panic interrupted transfers that use the program's buffers; aborting",
    );
    std::process::abort()
}

/// The lock. Releasing it wakes whoever must hear of what was done under it.
pub(crate) struct Guard<'a> {
    engine: &'a Engine,
    /// Empty only while the lock is let go.
    state: Option<MutexGuard<'a, State>>,
}

impl Guard<'_> {
    /// Runs `action` without the lock.
    fn unlocked<T>(&mut self, action: impl FnOnce() -> T) -> T {
        self.release();
        let value = action();
        self.state = self.engine.lock().state.take();
        value
    }

    /// Like [`unlocked`](Self::unlocked), for a thread that has done nothing that others must hear of.
    fn unlocked_quietly<T>(&mut self, action: impl FnOnce() -> T) -> T {
        self.state = None;
        self.unlocked(action)
    }

    #[inline(always)]
    fn release(&mut self) {
        let Some(state) = self.state.take() else { return };
        let quiet = state.hooks.is_empty() && state.mail.is_empty() && state.followers.is_empty();
        if !quiet || state.resting || state.needs_driver {
            self.release_and_tell(state);
        }
    }

    #[inline(never)]
    fn release_and_tell(&self, mut state: MutexGuard<'_, State>) {
        state.run_hooks();
        state.tell_followers();
        let kick = state.resting && !std::mem::replace(&mut state.kicked, true);
        let summon = state.driver == Driver::None
            && (state.wants_driving() || state.protocol.is_serving() && !state.background_near)
            && !std::mem::replace(&mut state.background_awake, true);
        let mail = std::mem::take(&mut state.mail);
        drop(state);
        if kick {
            // It fails only if the counter is full, and then the sleeper is awake already.
            let _ = rustix::io::write(&self.engine.kick, &1u64.to_ne_bytes());
        }
        self.engine.background.get().filter(|_| summon).into_iter().for_each(Thread::unpark);
        for hook in mail {
            deliver(|| match hook {
                Hook::Wake(waker) => waker.wake(),
                Hook::Orphan(buffer) => drop(buffer),
                Hook::Batch(..) => {}
            });
        }
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        self.state.as_deref().expect("the lock is held")
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_deref_mut().expect("the lock is held")
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.release();
        if self.engine.state.is_poisoned() {
            abort_after_panic();
        }
    }
}

impl State {
    /// Makes one pass over everything that can move. Says if anything did.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.passes += 1;
        if self.stopped {
            return false;
        }
        self.protocol.net.cork(true);
        let on_device = self.waits_for_streams() || !self.triggers.is_empty();
        let moved = (on_device && self.poll_readiness() | self.poll_triggers())
            | self.protocol.progress()
            | (on_device && self.ask_streams());
        self.protocol.net.cork(false);
        if on_device {
            self.answer_triggers();
        }
        // Shutdown also waits for what makes no news, such as the last frame leaving.
        self.protocol.news += u64::from(self.closed && (moved || self.protocol.is_closing_due()));
        if moved {
            self.activity += 1;
            if !self.protocol.ended.is_empty() {
                self.run_hooks();
            }
        }
        moved
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        if self.closed {
            Err(Error::new(ErrorKind::ShutDown, "this rank has shut down"))
        } else {
            Ok(())
        }
    }

    /// Gives up on `peer`. It works during a shutdown too, which may be waiting for that peer.
    pub fn evict(&mut self, peer: Peer) -> Result<()> {
        if self.stopped {
            return self.check_open();
        }
        self.protocol.evict(peer);
        self.progress();
        Ok(())
    }

    fn wants_driving(&self) -> bool {
        self.demand > 0 || self.settings.background && self.protocol.has_open_requests()
    }

    /// Has `waker` woken when the open request `id` ends.
    pub fn wake_on_end(&mut self, id: RequestId, waker: Waker) {
        self.hook(id, Hook::Wake(waker));
    }

    /// Lets the request `id` run on with nobody to wait for it, keeping `buffer` until it ends.
    pub fn orphan(&mut self, id: RequestId, buffer: Box<dyn Send>) {
        self.hook(id, Hook::Orphan(buffer));
    }

    fn hook(&mut self, id: RequestId, hook: Hook) {
        self.demand += usize::from(!matches!(hook, Hook::Orphan(_)));
        if let Some(Hook::Wake(old)) = self.hooks.insert(id, hook) {
            self.demand -= 1;
            self.mail.push(Hook::Orphan(Box::new(old)));
        }
        self.protocol.watch(id);
    }

    fn run_hooks(&mut self) {
        while let Some(id) = self.protocol.ended.pop() {
            let Some(hook) = self.hooks.remove(&id) else { continue };
            self.demand -= usize::from(!matches!(hook, Hook::Orphan(_)));
            match hook {
                Hook::Batch(batch, entry) => self.end_batch_entry(batch, entry, id),
                Hook::Wake(_) => self.mail.push(hook),
                Hook::Orphan(_) => {
                    self.bury(id);
                    self.mail.push(hook);
                }
            }
        }
    }

    fn bury(&mut self, id: RequestId) {
        let sending = self.protocol.is_send(id);
        if let (true, Some(Err(error))) = (sending, self.protocol.take(id)) {
            self.unsent.get_or_insert((error, 0)).1 += 1;
        }
    }
}
