//! Order with the user's streams: requests that wait for them, and batches that they wait for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::buffer::queues_of;
use super::watchdog::Watchdog;
use super::{Engine, Entry, Hook, State};
use crate::accelerator::parking::{self, Parked};
use crate::accelerator::{Device, Event, Gate};
use crate::memory::readiness::{Queue, Readiness, Turn};
use crate::protocol::{ChannelKey, Delivery, RequestId};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// A stream that takes this long to reach an event has run a kernel, or switched the GPU's context to
/// run one. A shorter wait may be for the event alone.
const KERNEL_WAIT: Duration = Duration::from_micros(100);

pub(super) enum Waiter {
    One(RequestId),
    Many(Vec<RequestId>),
    Part(ChannelKey, usize),
}

struct Batch {
    gates: Vec<(Queue, Gate)>,
    parked: Option<Parked>,
    outcomes: Vec<Option<Result<Delivery>>>,
    open: usize,
    /// How long its gates stay shut after its end, for a peer on the same GPU to open its own.
    head_start: Option<Duration>,
    /// Whether nobody will ask for the outcomes.
    abandoned: bool,
}

#[derive(Default)]
pub(super) struct Streams {
    readiness: Readiness<(Waiter, Instant)>,
    /// When a gate was last opened. Until then, the events behind it waited for no kernel.
    released: Option<Instant>,
    batches: Slab<Batch>,
    open_batches: usize,
    /// The streams on which a batch has failed, and so whose later work may have read garbage.
    poisoned: Vec<(Queue, Error)>,
    /// From when a stream is first parked until shutdown.
    pub watchdog: Option<Watchdog>,
}

impl Streams {
    pub fn is_poisoned(&self) -> bool {
        !self.poisoned.is_empty()
    }

    pub fn wait_for(&mut self, queue: &Queue, event: Event, turn: Turn, waiter: Waiter) {
        self.readiness.push(queue, event, turn, (waiter, Instant::now()));
    }

    pub fn poison(&self, queue: &Queue) -> Option<Error> {
        let (_, cause) = self.poisoned.iter().find(|(known, _)| known == queue)?;
        Some(after_failure(cause))
    }
}

/// The error of a transfer that follows a failed one on its stream.
pub(super) fn after_failure(cause: &Error) -> Error {
    let error =
        Error::new(cause.kind(), format!("an earlier transfer on this stream failed: {cause}"));
    cause.peer().into_iter().fold(error, |error, peer| error.with_peer(peer as u32))
}

impl Engine {
    /// Queues requests behind the work on their buffers' streams, and later work behind them.
    ///
    /// # Safety
    /// Each storage has a stream, and is valid, and for a receive otherwise unused, from the present
    /// end of that stream's work until the work queued after this call begins.
    pub unsafe fn enqueue(&self, entries: Vec<Entry>) -> Result<usize> {
        let queues = queues_of(entries.iter().flat_map(Entry::buffers));
        for queue in &queues {
            queue.check_not_capturing()?;
            self.prepare_to_park(&queue.device)?;
        }
        let parked = Parked::announce();
        // All events come before any gate: two streams may share a hardware queue.
        let (mut events, mut gates) = (Vec::new(), Vec::new());
        let recorded = queues.iter().try_for_each(|it| {
            it.device.record_event_promptly(it.stream).map(|event| events.push(event))
        });
        let turn = Turn::draw();
        let park =
            |it: &Queue| it.device.park(it.stream).map(|gate| gates.push((it.clone(), gate)));
        let queued = recorded.and_then(|()| queues.iter().try_for_each(park));

        let mut guard = self.lock();
        if let Err(error) = queued.and_then(|()| guard.check_open()) {
            queues.iter().zip(events).for_each(|(queue, event)| queue.device.recycle_event(event));
            gates.into_iter().for_each(|(queue, gate)| queue.device.release(gate));
            return Err(error);
        }
        // A failure of this batch must not reach the requests before it.
        guard.ask_streams();
        let batch = Batch {
            gates,
            parked: Some(parked),
            outcomes: vec![None; entries.len()],
            open: entries.len() + 1,
            head_start: None,
            abandoned: false,
        };
        let batch = guard.streams.batches.insert(batch);
        guard.streams.open_batches += 1;
        let (mut waiters, mut own) = (vec![Vec::new(); queues.len()], Vec::new());
        for (entry, operation) in entries.into_iter().enumerate() {
            let uses = |&at: &usize| operation.buffers().iter().any(|it| it.is_on(&queues[at]));
            own.clear();
            own.extend((0..queues.len()).filter(uses));
            // SAFETY: the caller's promise.
            let posted = unsafe {
                match operation {
                    Entry::Message(action, storage) => guard.post(action, storage, false),
                    Entry::Collective(collective) => guard.post_collective(collective, own.len()),
                }
            };
            match posted {
                Ok(id) => {
                    own.iter().for_each(|&at| waiters[at].push(id));
                    guard.hook(id, Hook::Batch(batch, entry));
                }
                Err(error) => guard.close_entry(batch, Some((entry, Err(error)))),
            }
        }
        for ((queue, event), ids) in queues.iter().zip(events).zip(waiters) {
            guard.streams.wait_for(queue, event, turn, Waiter::Many(ids));
        }
        guard.close_entry(batch, None);
        Ok(batch)
    }

    /// Does what could deadlock, or be slower, if it came after the parking. While streams are parked,
    /// only a device's first batch takes the engine's lock here, which the driving thread must give up.
    fn prepare_to_park(&self, device: &Device) -> Result<()> {
        device.prepare()?;
        let prepared = lock(&self.prepared).iter().any(|known| Arc::ptr_eq(known, device));
        if prepared && !parking::is_clear() {
            return Ok(());
        }
        let mut guard = self.lock();
        guard.check_open()?;
        // The copies of a burst share a call only while nothing is parked.
        guard.ask_streams();
        if !prepared {
            guard.streams.watchdog.get_or_insert_with(Watchdog::start);
            guard.attach(device)?;
            lock(&self.prepared).push(device.clone());
        }
        Ok(())
    }
}

impl State {
    /// Whether a request waits to hear of its stream.
    #[inline]
    pub(super) fn waits_for_streams(&self) -> bool {
        !self.streams.readiness.is_empty() || !self.unasked.is_empty()
    }

    pub(super) fn poll_readiness(&mut self) -> bool {
        let mut found = None;
        while let Some((queue, (waiter, since), outcome)) = self.streams.readiness.pop() {
            let now = *found.get_or_insert_with(Instant::now);
            let outcome = self.streams.poison(&queue).map_or(outcome, Err);
            let ids = match &waiter {
                Waiter::One(id) => std::slice::from_ref(id),
                Waiter::Many(ids) => ids,
                &Waiter::Part(key, part) => {
                    self.protocol.part_ready(key, part, outcome.clone());
                    &[][..]
                }
            };
            self.protocol.recorder.waited_for_streams += (now - since) * ids.len() as u32;
            let since = self.streams.released.map_or(since, |released| released.max(since));
            if outcome.is_ok() && now - since >= KERNEL_WAIT {
                ids.iter().for_each(|&id| self.protocol.take_over_copying(id));
            }
            ids.iter().for_each(|&id| self.protocol.buffer_ready(id, outcome.clone()));
        }
        let moved = found.is_some();
        // `take_stream_fault` may wait for these events alone, whose requests have ended already.
        self.protocol.news += u64::from(moved && self.streams.is_poisoned());
        moved
    }

    pub(super) fn end_batch_entry(&mut self, batch: usize, entry: usize, id: RequestId) {
        let longest = &mut self.streams.batches[batch].head_start;
        *longest = self.protocol.head_start(id).max(*longest);
        let outcome = self.protocol.take(id).map(|outcome| (entry, outcome));
        self.close_entry(batch, outcome);
    }

    fn close_entry(&mut self, key: usize, outcome: Option<(usize, Result<Delivery>)>) {
        let Streams { batches, open_batches, poisoned, released, .. } = &mut self.streams;
        let batch = &mut batches[key];
        if let Some((entry, outcome)) = outcome {
            batch.outcomes[entry] = Some(outcome);
        }
        batch.open -= 1;
        if batch.open > 0 {
            return;
        }
        let failure = batch.outcomes.iter().flatten().find_map(|outcome| match outcome {
            Ok(delivery) => delivery.truncation(),
            Err(error) => Some(error.clone()),
        });
        if let Some(head_start) = batch.head_start {
            let now = Instant::now();
            // Between batches that follow each other sooner, the GPU has not switched.
            let switched = released.is_none_or(|at| now - at >= KERNEL_WAIT);
            while switched && now.elapsed() < head_start {
                std::hint::spin_loop();
            }
        }
        for (queue, gate) in batch.gates.drain(..) {
            if let Some(error) =
                failure.clone().filter(|_| poisoned.iter().all(|(known, _)| *known != queue))
            {
                poisoned.push((queue.clone(), error));
            }
            queue.device.release(gate);
        }
        *released = Some(Instant::now());
        batch.parked = None;
        *open_batches -= 1;
        self.protocol.news += 1;
        if batch.abandoned {
            batches.remove(key);
        }
    }

    pub fn batch_has_ended(&self, batch: usize) -> bool {
        self.streams.batches[batch].open == 0
    }

    /// Forgets a batch, and gives its outcomes if it has ended.
    pub fn leave_batch(&mut self, batch: usize) -> Vec<Result<Delivery>> {
        if self.batch_has_ended(batch) {
            return self.streams.batches.remove(batch).outcomes.into_iter().flatten().collect();
        }
        self.streams.batches[batch].abandoned = true;
        Vec::new()
    }

    /// Once no batch is open, gives the first failure of any, and lets their streams be used again.
    pub fn take_stream_fault(&mut self) -> Option<Result<()>> {
        // A request still behind a failed batch must hear of the failure.
        let behind = self.streams.is_poisoned() && self.waits_for_streams();
        if self.streams.open_batches > 0 || behind && !self.stopped {
            return None;
        }
        Some(self.streams.poisoned.drain(..).next().map_or(Ok(()), |(_, error)| Err(error)))
    }

    /// Describes a failed batch that no caller has been told of.
    pub(super) fn untold_stream_fault(&self) -> Option<Error> {
        let (_, cause) = self.streams.poisoned.first()?;
        Some(Error::new(ErrorKind::Leftovers, format!("a stream-ordered transfer failed: {cause}")))
    }
}
