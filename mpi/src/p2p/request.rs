//! What a request handle stands for.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rankwire::{Operation, RawBuffer, RawReceive, Request, Source, Tag};

use super::batch::Batch;
use super::start::Plan;
use super::status::{Outcome, Role};
use crate::abi::*;
use crate::comm::{CommRef, Communicator};
use crate::error::Result;
use crate::table::{Guarded, Slots, calls_are_concurrent, lock};

/// Stands for every send that had ended when it was started, so that those need no entry.
pub const SENT: RequestHandle = RequestHandle(MPI_REQUEST_NULL.0 + 1);

/// How long `MPI_Finalize` waits for freed receives, once every rank has made all its sends.
const GRACE: Duration = Duration::from_secs(2);

/// The passes of progress in which a rank can ask itself something and hear the answer.
const ROUND_TRIP: usize = 3;

pub type Entries = Slots<RequestHandle, Entry>;

pub static REQUESTS: Guarded<Requests> =
    Guarded::holding(Requests { batch: Batch::new(), table: Slots::new() });

/// The operations whose handles were freed before they ended. Dropping a receive would cancel it.
static FREED: Mutex<Vec<Arc<dyn Part>>> = Mutex::new(Vec::new());

/// Every request that has a handle.
pub struct Requests {
    /// Stays empty if calls can overlap.
    batch: Batch,
    table: Entries,
}

impl Requests {
    #[inline(always)]
    pub fn get(&mut self, handle: RequestHandle) -> Result<&mut Entry> {
        self.table_with(handle).get(handle)
    }

    /// Takes the entry out, and makes the handle null.
    #[inline(always)]
    pub fn free(&mut self, handle: &mut RequestHandle) -> Result<Entry> {
        self.table_with(*handle).free(handle)
    }

    /// See [`Batch::wait`].
    #[inline(always)]
    pub fn wait_for_batch(
        &mut self,
        handles: &mut [RequestHandle],
        statuses: &mut [Status],
    ) -> Option<usize> {
        self.batch.wait(&mut self.table, handles, statuses)
    }

    #[inline(always)]
    fn table_with(&mut self, handle: RequestHandle) -> &mut Entries {
        if self.table.find(handle).is_none() {
            self.batch.enter_all(&mut self.table);
        }
        &mut self.table
    }
}

/// Starts a receive into the `room` bytes of `buffer`, and gives it a handle.
#[inline(always)]
pub fn publish_receive(
    comm: CommRef,
    buffer: &mut RawBuffer,
    room: usize,
    (from, tag): (Source, Tag),
    out: &mut RequestHandle,
) -> Result {
    if calls_are_concurrent() {
        return publish_receive_in_table(comm, buffer, room, from, tag, out);
    }
    // SAFETY: calls are serial, and starting a receive neither calls the program nor uses a request.
    let Requests { batch, table } = unsafe { &mut *REQUESTS.as_ptr() };
    *out = batch.start(table, comm, buffer, room, (from, tag))?;
    Ok(())
}

/// A device's stream can block the start, so the table is not locked for it.
#[cold]
#[inline(never)]
fn publish_receive_in_table(
    comm: CommRef,
    buffer: &mut RawBuffer,
    room: usize,
    from: Source,
    tag: Tag,
    out: &mut RequestHandle,
) -> Result {
    // SAFETY: it goes into an entry with `comm`.
    let activity = unsafe { Activity::receive(&comm, buffer, room, (from, tag)) }?;
    Entry::publish(comm, activity, out)
}

/// # Safety
/// `comm` lives until the result has been waited for, dropped or made into a request, as it does when
/// both go into an [`Entry`].
#[inline(always)]
pub unsafe fn start_receive(
    comm: &Communicator,
    buffer: &mut RawBuffer,
    (from, tag): (Source, Tag),
) -> Result<RawReceive<'static>> {
    // SAFETY: the caller's promise.
    let comm = unsafe { &*std::ptr::from_ref(&comm.public) };
    Ok(comm.irecv_raw(buffer, from, tag)?)
}

pub struct Entry {
    /// `None` while a persistent request is inactive. It is first, as it may borrow from `comm`.
    pub activity: Option<Activity>,
    pub comm: CommRef,
    /// What a persistent request starts.
    pub plan: Option<Arc<Plan>>,
}

impl Entry {
    #[inline]
    pub fn publish(comm: CommRef, activity: Activity, out: &mut RequestHandle) -> Result {
        *out = match activity {
            Activity::Over(Outcome::Empty) => SENT,
            _ => Self { comm, activity: Some(activity), plan: None }.insert()?,
        };
        Ok(())
    }

    #[inline(always)]
    pub fn insert(self) -> Result<RequestHandle> {
        REQUESTS.with(|requests| requests.table.insert(self))
    }
}

/// A transfer that a thread can wait for while it stays in the table, where another may cancel it.
pub trait Part: Operation + Send + Sync {
    fn is_over(&self) -> bool;
    fn cancel(&self);
    /// Waits, and gives the result if nobody else holds it.
    fn finish(self: Arc<Self>) -> Option<rankwire::Result<rankwire::Status>>;
}

impl<B: Send + Sync> Part for Request<B> {
    fn is_over(&self) -> bool {
        self.test()
    }

    fn cancel(&self) {
        Request::cancel(self);
    }

    fn finish(self: Arc<Self>) -> Option<rankwire::Result<rankwire::Status>> {
        let shared = Arc::try_unwrap(self).map(|request| request.wait().result);
        shared.map_err(|request| rankwire::wait_any([&*request])).ok()
    }
}

/// An operation that has been started. It is kept small, because moving it about costs as much as a
/// small message.
pub enum Activity {
    Over(Outcome),
    /// The common case, which allocates nothing.
    Receive {
        receive: RawReceive<'static>,
        /// The length of the buffer.
        room: usize,
    },
    /// The first part gives the outcome, unless a later one fails.
    Parts {
        parts: Vec<Arc<dyn Part>>,
        role: Role,
        cancellable: bool,
    },
}

impl Activity {
    /// One transfer, of any kind.
    pub fn of(part: impl Part + 'static, role: Role) -> Self {
        Self::Parts { parts: vec![Arc::new(part)], role, cancellable: true }
    }

    pub fn send(request: Request<RawBuffer>) -> Self {
        match request.is_known_ended() {
            true => Self::Over(Outcome::of(request.wait().result, Role::Send)),
            false => Self::of(request, Role::Send),
        }
    }

    /// Starts a receive into the `room` bytes of `buffer`.
    ///
    /// # Safety
    /// As for [`start_receive`].
    #[inline(always)]
    pub unsafe fn receive(
        comm: &Communicator,
        buffer: &mut RawBuffer,
        room: usize,
        pattern: (Source, Tag),
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self::Receive { receive: unsafe { start_receive(comm, buffer, pattern) }?, room })
    }

    #[inline(always)]
    pub fn wait(self) -> Outcome {
        match self {
            Self::Over(outcome) => outcome,
            Self::Receive { receive, room } => Outcome::of(receive.wait(), Role::Receive(room)),
            Self::Parts { parts, role, .. } => {
                let results = parts.into_iter().filter_map(Part::finish);
                let result = results.reduce(|first, next| first.and_then(|it| next.map(|_| it)));
                result.map_or(Outcome::Empty, |result| Outcome::of(result, role))
            }
        }
    }

    /// Makes progress, and says whether [`wait`](Self::wait) would return at once.
    #[inline]
    pub fn is_over(&self) -> bool {
        match self {
            Self::Over(_) => true,
            Self::Receive { receive, .. } => rankwire::test_all([receive]),
            Self::Parts { parts, .. } => parts.iter().all(|part| part.is_over()),
        }
    }

    pub fn cancel(&self) {
        match self {
            Self::Receive { receive, .. } => receive.cancel(),
            Self::Parts { parts, cancellable: true, .. } => parts.iter().for_each(|it| it.cancel()),
            _ => {}
        }
        // Programs expect the very next test to know the fate of a send to their own rank.
        (0..ROUND_TRIP).take_while(|_| !self.is_over()).for_each(drop);
    }

    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Over(Outcome::Empty))
    }

    /// The outcome of one that is over, which stays to be asked again.
    pub fn peek(&mut self) -> Outcome {
        let outcome = self.take().wait();
        *self = Self::Over(outcome.clone());
        outcome
    }

    pub fn into_parts(self) -> Vec<Arc<dyn Part>> {
        match self {
            Self::Over(_) => Vec::new(),
            Self::Receive { receive, .. } => vec![Arc::new(receive.into_request())],
            Self::Parts { parts, .. } => parts,
        }
    }

    /// Makes progress, and gives a part that still runs, to wait for outside the table's lock.
    pub fn running_part(&mut self) -> Option<Arc<dyn Part>> {
        match *self {
            Self::Parts { ref parts, .. } => parts.iter().find(|part| !part.is_over()).cloned(),
            Self::Receive { room, .. } if !self.is_over() => {
                let parts = self.take().into_parts();
                let running = parts.first().cloned();
                *self = Self::Parts { parts, role: Role::Receive(room), cancellable: true };
                running
            }
            _ => None,
        }
    }

    /// Lets it run to its end with nobody to wait for it.
    pub fn release(self) {
        if matches!(self, Self::Receive { .. } | Self::Parts { role: Role::Receive(_), .. }) {
            let mut freed = lock(&FREED);
            if freed.len() == freed.capacity() {
                freed.retain(|part| !part.is_over());
                let left = freed.len();
                freed.reserve(left);
            }
            freed.extend(self.into_parts());
        }
    }
}

/// Gives the freed receives time to match what has been sent, and cancels the rest.
pub fn finish_freed() {
    let parts = std::mem::take(&mut *lock(&FREED));
    rankwire::wait_all_until(parts.iter().map(Arc::as_ref), Instant::now() + GRACE);
}
