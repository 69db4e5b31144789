//! Helper threads that share a long host copy, or many shorter ones, with the thread that asked.
//!
//! One core copies at a fraction of what the memory and the bus can carry. The caller copies too,
//! and takes every part that no helper has taken, so a helper that is slow to wake costs nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender, TryRecvError};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Move;
use super::host;
use super::region::Region;
use super::slot_stores::SlotStores;
use crate::types::Token;

/// A message this long would push itself out of the cache, so it is received past the cache.
const BYPASS_CACHE_FROM: u64 = 4 << 20;

/// A shorter message is over before a sleeping helper could join in.
const SHARED_FROM: u64 = 1 << 20;

/// Messages from this length are gathered, and are shared if they come to so many bytes.
const GATHERED_FROM: u64 = 16 << 10;
const GATHERED_SHARED_FROM: u64 = 256 << 10;

/// What one thread takes at a time.
const SHARE: u64 = 32 << 10;

/// Bounds the queue. A longer copy has longer shares.
const MAX_SHARES: usize = 64;

/// How long a helper watches for more work before it sleeps.
const LINGER: Duration = Duration::from_micros(200);

/// How often the caller looks for the helpers' last shares before it offers them its core.
const SPINS: u32 = 4000;

/// Part of a [`Move`] between a host buffer and a staging slot.
struct Share {
    buffer: Region,
    skip: u64,
    len: u64,
    slot: u64,
    inward: bool,
    /// Whether an inward copy writes past the cache.
    bypass: bool,
}

impl Share {
    fn of(job: &Move<'_>, at: u64, len: u64) -> Self {
        Self {
            buffer: job.buffer.clone(),
            skip: job.skip + at,
            len,
            slot: job.other.base + at,
            inward: job.inward,
            bypass: job.total >= BYPASS_CACHE_FROM,
        }
    }

    /// # Safety
    /// As for [`CopyThreads::copy`], whose job it is part of.
    unsafe fn copy(self, stores: &mut SlotStores) {
        let Self { buffer, skip, len, slot, inward, bypass } = self;
        // SAFETY: the caller's promise.
        unsafe {
            match inward {
                true => host::scatter(&buffer, skip, slot as *const u8, len, bypass),
                false if host::has_long_runs(&buffer) => stores.fill(len, |at, len, streamed| {
                    host::gather((slot + at) as *mut u8, &buffer, skip + at, len, streamed);
                }),
                false => host::gather(slot as *mut u8, &buffer, skip, len, false),
            }
        }
    }
}

/// The shares that no thread has taken, and the number of those that are not finished.
#[derive(Clone)]
struct Backlog {
    untaken: Receiver<Share>,
    unfinished: Arc<AtomicUsize>,
}

impl Backlog {
    fn finish(&self, share: Share, stores: &mut SlotStores) {
        // SAFETY: only `Helpers::copy` queues shares, and it does not return while one is unfinished.
        unsafe { share.copy(stores) };
        self.unfinished.fetch_sub(1, Ordering::Release);
    }

    /// The next share. `None` once the helpers are stopped.
    fn next(&self) -> Option<Share> {
        let since = Instant::now();
        while since.elapsed() < LINGER {
            match self.untaken.try_recv() {
                Err(TryRecvError::Empty) => (0..16).for_each(|_| std::hint::spin_loop()),
                taken => return taken.ok(),
            }
        }
        self.untaken.recv().ok()
    }
}

struct Helpers {
    queue: Sender<Share>,
    backlog: Backlog,
    threads: Vec<JoinHandle<()>>,
}

impl Helpers {
    fn start(count: u32, cpus: CpuSet) -> Self {
        let (queue, untaken) = channel::bounded(MAX_SHARES);
        let backlog = Backlog { untaken, unfinished: Arc::default() };
        let start = |_| {
            let backlog = backlog.clone();
            let help = move || {
                // Where this fails, the thread has the CPUs of the one that started it.
                let _ = sched_setaffinity(None, &cpus);
                let stores = &mut SlotStores::default();
                std::iter::from_fn(|| backlog.next()).for_each(|it| backlog.finish(it, stores));
            };
            let thread = thread::Builder::new().name("rankwire-copy".into()).spawn(help);
            thread.inspect_err(|error| tracing::warn!("a copy thread did not start: {error}")).ok()
        };
        Self { threads: (0..count).filter_map(start).collect(), queue, backlog }
    }

    /// # Safety
    /// As for [`CopyThreads::copy`], for each share.
    unsafe fn copy(&self, shares: impl Iterator<Item = Share>, stores: &mut SlotStores) {
        let Self { queue, backlog, .. } = self;
        for share in shares {
            backlog.unfinished.fetch_add(1, Ordering::Relaxed);
            if let Err(refused) = queue.try_send(share) {
                backlog.finish(refused.into_inner(), stores);
            }
        }
        backlog.untaken.try_iter().for_each(|share| backlog.finish(share, stores));
        let mut spins = 0..SPINS;
        while backlog.unfinished.load(Ordering::Acquire) > 0 {
            spins.next().map_or_else(thread::yield_now, |_| std::hint::spin_loop());
        }
    }
}

/// Copies between host buffers and staging slots. Its helpers start when they are first of use.
pub(crate) struct CopyThreads {
    /// The rank's CPUs at start-up. By the first long message, OpenMP may have pinned the caller.
    cpus: CpuSet,
    /// Gives the number of threads that copy, the caller included, for a number of CPUs.
    size: Box<dyn Fn(usize) -> u32 + Send>,
    helpers: Option<Helpers>,
    gathered: Vec<(Share, Token)>,
    stores: SlotStores,
}

impl CopyThreads {
    pub fn new(size: impl Fn(usize) -> u32 + Send + 'static) -> Self {
        let cpus = sched_getaffinity(None).unwrap_or_default();
        let stores = SlotStores::default();
        Self { cpus, size: Box::new(size), helpers: None, gathered: Vec::new(), stores }
    }

    /// The helpers if they are `wanted` and there are any, and the caller's stores.
    fn copiers(&mut self, wanted: bool) -> (Option<&Helpers>, &mut SlotStores) {
        let count = || (self.size)(self.cpus.count() as usize).saturating_sub(1);
        let start = || Helpers::start(count(), self.cpus);
        let helpers = wanted.then(|| &*self.helpers.get_or_insert_with(start));
        (helpers.filter(|it| !it.threads.is_empty()), &mut self.stores)
    }

    /// Makes the whole copy before it returns.
    ///
    /// # Safety
    /// Both ends of `job` are valid host memory, `job.other` is contiguous, and during the call
    /// nothing else writes the source or uses the destination.
    pub(super) unsafe fn copy(&mut self, job: &Move<'_>) {
        let long = job.total >= SHARED_FROM && job.len > SHARE;
        let (helpers, stores) = self.copiers(long);
        let Some(helpers) = helpers else {
            // SAFETY: the caller's promise.
            return unsafe { Share::of(job, 0, job.len).copy(stores) };
        };
        let len = job.len.div_ceil(MAX_SHARES as u64).next_multiple_of(SHARE);
        let share = |at| Share::of(job, at, len.min(job.len - at));
        // SAFETY: the caller's promise.
        unsafe { helpers.copy((0..job.len).step_by(len as usize).map(share), stores) }
    }

    /// Keeps the copy of a whole message for [`flush`](Self::flush), if helpers may then take it.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), until that flush has returned.
    pub(super) unsafe fn gather(&mut self, job: &Move<'_>, token: Token) -> bool {
        let alone = self.helpers.as_ref().is_some_and(|it| it.threads.is_empty());
        let worth =
            !alone && job.len == job.total && (GATHERED_FROM..SHARED_FROM).contains(&job.len);
        self.gathered.extend(worth.then(|| (Share::of(job, 0, job.len), token)));
        worth
    }

    /// Makes the gathered copies, and adds their tokens to `ended`.
    #[inline]
    pub(super) fn flush(&mut self, ended: &mut Vec<Token>) {
        if self.gathered.is_empty() {
            return;
        }
        let mut gathered = std::mem::take(&mut self.gathered);
        let many = gathered.iter().map(|(share, _)| share.len).sum::<u64>() >= GATHERED_SHARED_FROM;
        ended.extend(gathered.iter().map(|(_, token)| token));
        let shares = gathered.drain(..).map(|(share, _)| share);
        // SAFETY: the promise made to `gather`.
        unsafe {
            match self.copiers(many) {
                (Some(helpers), stores) => helpers.copy(shares, stores),
                (None, stores) => shares.for_each(|share| share.copy(stores)),
            }
        }
        self.gathered = gathered;
    }

    /// Ends the helpers.
    pub(super) fn stop(&mut self) {
        if let Some(Helpers { queue, threads, .. }) = self.helpers.take() {
            drop(queue);
            threads.into_iter().for_each(|thread| drop(thread.join()));
        }
    }
}

impl Drop for CopyThreads {
    fn drop(&mut self) {
        self.stop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;
    use crate::memory::region::Extent;

    fn on_host(base: *const u8, len: usize, layout: Option<Layout>) -> Region {
        // SAFETY: each test keeps its buffers until its copies have ended.
        unsafe { Region::new(Extent { base: base as u64, len: len as u64, layout, device: None }) }
    }

    /// Copies all of `buffer` but its first `skip` bytes.
    fn copy(
        copy_threads: &mut CopyThreads,
        buffer: &Region,
        skip: u64,
        slot: &mut [u8],
        inward: bool,
    ) {
        let (len, total) = (buffer.len - skip, buffer.len);
        let other = &on_host(slot.as_mut_ptr(), len as usize, None);
        assert_eq!(slot.len() as u64, len);
        // SAFETY: each test keeps the buffer, and both ends have that length.
        unsafe {
            copy_threads.copy(&Move {
                buffer,
                skip,
                len,
                other,
                inward,
                message: 0,
                total,
                chunk: len,
                amid_others: false,
            });
        }
    }

    #[test]
    fn shared_copies_move_the_same_bytes_as_a_plain_one() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut pools = [1, 2, 5].map(|size| CopyThreads::new(move |_| size));
        for round in 0..36 {
            let (page, skip) = (random.usize(3000..70_000), random.usize(..5000));
            let count = random.usize(SHARED_FROM as usize..5 << 20).div_ceil(page);
            let mut order = Vec::from_iter(0..count);
            let paged = random.bool();
            if paged {
                random.shuffle(&mut order);
            }
            let mut source = vec![0; count * page];
            random.fill(&mut source);
            let pages = order.iter().map(|&index| &source[index * page..][..page]);
            let message = pages.collect::<Vec<_>>().concat();
            let region = |base: *const u8| {
                let layout = paged.then(|| Layout::pages(page, order.iter().copied()).unwrap());
                on_host(base, message.len(), layout)
            };
            let (copy_threads, mut slot) = (&mut pools[round % 3], vec![0; message.len() - skip]);
            copy(copy_threads, &region(source.as_ptr()), skip as u64, &mut slot, false);
            assert!(slot == message[skip..], "round {round}: the slot is wrong");

            let mut sink = vec![0; source.len()];
            copy(copy_threads, &region(sink.as_mut_ptr()), skip as u64, &mut slot, true);
            let mut expected = source.clone();
            (0..skip).for_each(|at| expected[order[at / page] * page + at % page] = 0);
            assert!(sink == expected, "round {round}: the buffer is wrong");
        }
        assert_eq!(
            pools.each_ref().map(|it| it.helpers.as_ref().unwrap().threads.len()),
            [0, 1, 4]
        );
    }

    #[test]
    fn gathered_copies_move_each_its_own_bytes_at_the_flush() {
        let len = GATHERED_FROM as usize;
        for (size, count, helpers) in [(4, 3, 0), (4, 100, 3), (1, 100, 0)] {
            let mut copy_threads = CopyThreads::new(move |_| size);
            let source = Vec::from_iter((0..count * len).map(|_| fastrand::u8(..)));
            let (mut slots, mut ended) = (vec![0; source.len()], Vec::new());
            for (nth, (from, to)) in source.chunks(len).zip(slots.chunks_mut(len)).enumerate() {
                let (buffer, other) =
                    (&on_host(from.as_ptr(), len, None), &on_host(to.as_mut_ptr(), len, None));
                let (skip, len, inward, message) = (0, len as u64, false, 0);
                let (total, chunk, amid_others) = (len, len, true);
                let job =
                    Move { buffer, skip, len, other, inward, message, total, chunk, amid_others };
                // SAFETY: both ends outlive the flush.
                assert!(unsafe { copy_threads.gather(&job, nth as Token) });
            }
            copy_threads.flush(&mut ended);
            assert!(slots == source && ended == Vec::from_iter(0..count as Token));
            assert_eq!(copy_threads.helpers.as_ref().map_or(0, |it| it.threads.len()), helpers);
        }
    }

    #[test]
    fn a_short_message_starts_no_thread() {
        let (mut copy_threads, source) =
            (CopyThreads::new(|_| 4), vec![7; SHARED_FROM as usize - 1]);
        let mut slot = vec![0; source.len()];
        let region = on_host(source.as_ptr(), source.len(), None);
        copy(&mut copy_threads, &region, 0, &mut slot, false);
        assert!(slot == source && copy_threads.helpers.is_none());
    }
}
