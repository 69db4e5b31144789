//! Turns a caller's buffer into a request.

use std::sync::atomic::Ordering;

use super::streams::Waiter;
use super::{Action, BufferDesc, Engine, Guard, State, shared_query};
use crate::accelerator::Device;
use crate::memory::buffers::Buffers;
use crate::memory::readiness::{Queue, Turn};
use crate::memory::region::{DeviceIndex, Extent, Region};
use crate::protocol::{ChannelKey, Key, Operand, RequestId};
use crate::{Result, topology};

/// When a request's stream is asked whether it is idle.
#[derive(Clone, Copy, PartialEq)]
enum Query {
    /// Before the request starts.
    First,
    /// While the send's offer is on its way, since the peer takes about as long to answer as the driver.
    AfterOffer,
    /// In the next pass; see [`shared_query`].
    Shared,
}

impl Engine {
    /// Starts a request, and gives it with the lock still held.
    ///
    /// # Safety
    /// The bytes of `storage` stay valid until the request has ended. Until then nothing else
    /// writes them or, if it is a receive, reads them.
    #[inline]
    pub unsafe fn post(
        &self,
        action: Action,
        storage: BufferDesc,
    ) -> Result<(Guard<'_>, RequestId)> {
        if storage.location.is_some() {
            // SAFETY: the caller's promise.
            return unsafe { self.post_on_device(action, storage) };
        }
        let mut guard = self.lock();
        // SAFETY: the caller's promise.
        let id = unsafe { guard.post(action, storage, true) }?;
        Ok((guard, id))
    }

    /// Lets peers use `buffers`, which are contiguous and have one location, after the work on their
    /// stream.
    ///
    /// # Safety
    /// They stay valid until the request has ended. Until then no reference points into them.
    pub unsafe fn register(
        &self,
        key: Key,
        buffers: &[BufferDesc],
        writable: bool,
    ) -> Result<RequestId> {
        if let Some(queue) = buffers.first().and_then(BufferDesc::queue) {
            queue.check_not_capturing().and_then(|()| queue.device.synchronize(queue.stream))?;
        }
        let mut guard = self.lock();
        guard.check_open()?;
        let location = buffers.first().and_then(|it| it.location.as_ref()).filter(|it| !it.host);
        let device = location.map(|location| guard.attach(&location.device)).transpose()?;
        let extent = |it: &BufferDesc| Extent { base: it.base, len: it.len, layout: None, device };
        // SAFETY: the caller's promise.
        let parts = buffers.iter().map(|buffer| unsafe { Region::new(extent(buffer)) }).collect();
        guard.needs_driver = true;
        guard.protocol.offer_memory(
            key,
            Buffers::new(parts).expect("the parts are alike"),
            writable,
        )
    }

    /// Lets a part of a channel move, after the work that is on `queue`.
    pub fn mark_part(&self, key: ChannelKey, part: usize, queue: Option<Queue>) -> Result<()> {
        queue.iter().try_for_each(Queue::check_not_capturing)?;
        let event = queue.as_ref().map_or(Ok(None), Queue::unless_idle)?;
        let mut guard = self.lock();
        if let Some(error) = queue.as_ref().and_then(|queue| guard.streams.poison(queue)) {
            guard.protocol.fail_channel(key, error);
        }
        let marked = guard
            .check_open()
            .and_then(|()| guard.protocol.mark_in_round(key, part, event.is_none()));
        match (&marked, queue.zip(event)) {
            (Ok(()), Some((queue, event))) => {
                guard.streams.wait_for(&queue, event, Turn::draw(), Waiter::Part(key, part))
            }
            (Err(_), Some((queue, event))) => queue.device.recycle_event(event),
            (_, None) => {}
        }
        guard.progress();
        marked
    }

    /// # Safety
    /// As for [`post`](Self::post).
    unsafe fn post_on_device(
        &self,
        action: Action,
        storage: BufferDesc,
    ) -> Result<(Guard<'_>, RequestId)> {
        // A call on a stream can block while that stream is full, so it is made without the lock.
        let queue = storage.queue();
        queue.iter().try_for_each(Queue::check_not_capturing)?;
        let len = storage.len;
        let query = if queue.is_some() { self.plan_query(&action, &storage) } else { Query::First };
        if let (Query::AfterOffer, Some(queue)) = (query, &queue) {
            // SAFETY: the caller's promise.
            return unsafe { self.offer_then_ask(action, storage, queue) };
        }
        let shares = query == Query::Shared;
        let event = queue.as_ref().map_or(Ok(None), |queue| match shares {
            true => queue.device.record_event(queue.stream).map(Some),
            false => queue.unless_idle(),
        });
        let mut guard = self.lock();
        let fault = event.as_ref().err().cloned().or_else(|| guard.streams.poison(queue.as_ref()?));
        let (event, shares) = (event.unwrap_or_default(), shares && fault.is_none());
        let action = match action {
            Action::Send(envelope) if shares => Action::HeldSend(envelope),
            other => other,
        };
        // SAFETY: the caller's promise.
        let id = unsafe { guard.post(action, storage, event.is_none() && fault.is_none()) };
        if let (Ok(id), Some(fault)) = (&id, fault) {
            guard.protocol.buffer_ready(*id, Err(fault));
        }
        match (&id, queue.zip(event)) {
            (Ok(id), Some((queue, event))) if shares => guard.ask_later(*id, len, queue, event),
            (Ok(id), Some((queue, event))) => {
                guard.streams.wait_for(&queue, event, Turn::draw(), Waiter::One(*id))
            }
            (Err(_), Some((queue, event))) => queue.device.recycle_event(event),
            (_, None) => {}
        }
        Ok((guard, id?))
    }

    fn plan_query(&self, action: &Action, storage: &BufferDesc) -> Query {
        // While threads queue for the lock, one more turn with it costs more than a query does.
        if self.wanted.load(Ordering::Relaxed) > 0 {
            return Query::First;
        }
        let short = storage.len <= shared_query::LONGEST;
        match action {
            Action::Recv(_) if short && self.lock().protocol.is_amid_burst(false) => Query::Shared,
            Action::Send(to) => {
                let on_device = storage.location.as_ref().is_some_and(|it| !it.host);
                let guard = self.lock();
                if short && guard.protocol.is_amid_burst(true) {
                    Query::Shared
                } else if guard.settings.background {
                    // Its thread would be woken for the offer, and take over from a caller that waits.
                    Query::First
                } else if guard.protocol.may_offer_early(to.peer, storage.len, on_device) {
                    Query::AfterOffer
                } else {
                    Query::First
                }
            }
            _ => Query::First,
        }
    }

    /// Starts a send as not ready, and then finds out whether it is. Work that is queued after this call
    /// does not hold it up.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    unsafe fn offer_then_ask(
        &self,
        send: Action,
        storage: BufferDesc,
        queue: &Queue,
    ) -> Result<(Guard<'_>, RequestId)> {
        let mut guard = self.lock();
        // SAFETY: the caller's promise.
        let id = unsafe { guard.post(send, storage, false) }?;
        match guard.unlocked(|| queue.unless_idle()) {
            Ok(Some(event)) => guard.streams.wait_for(queue, event, Turn::draw(), Waiter::One(id)),
            idle => {
                let outcome = idle.and_then(|_| guard.streams.poison(queue).map_or(Ok(()), Err));
                guard.protocol.buffer_ready(id, outcome);
                guard.protocol.start_things();
            }
        }
        Ok((guard, id))
    }
}

impl State {
    /// # Safety
    /// As for [`Engine::post`]. A buffer that is not `ready` need be valid only from when it is.
    #[inline]
    pub(super) unsafe fn post(
        &mut self,
        action: Action,
        storage: BufferDesc,
        ready: bool,
    ) -> Result<RequestId> {
        self.check_open()?;
        self.activity += 1;
        let BufferDesc { base, len, layout, location, .. } = storage;
        let device = location
            .filter(|location| !location.host)
            .map(|location| self.attach(&location.device))
            .transpose()?;
        // SAFETY: the caller's promise.
        let region = unsafe { Region::new(Extent { base, len, layout, device }) };
        let operand = Operand { region, ready };
        // An accept and its first grants leave together, as do the device payloads that a send finds
        // copied.
        if device.is_some() || matches!(action, Action::Recv(_) | Action::Access(_)) {
            self.protocol.net.cork(true);
        }
        let id = match action {
            Action::Send(envelope) => self.protocol.send(envelope, operand, false),
            Action::HeldSend(envelope) => self.protocol.send_held(envelope, operand.region),
            Action::SyncSend(envelope) => self.protocol.send(envelope, operand, true),
            Action::Recv(pattern) => self.protocol.recv(pattern, operand),
            Action::RecvClaimed(id) => {
                self.protocol.recv_claimed(id, operand);
                Ok(id)
            }
            Action::Access(access) => self.protocol.access(*access, operand),
            Action::OpenChannel(key, parts) => {
                self.protocol.open_channel(key, operand.region, parts)
            }
            Action::Round(key, tag, whole) => self.protocol.start_round(key, tag, whole, ready),
        };
        self.protocol.start_things();
        self.protocol.net.cork(false);
        id
    }

    pub(super) fn attach(&mut self, device: &Device) -> Result<DeviceIndex> {
        let (index, new) = self.protocol.memory.attach(device)?;
        if let (0, true, Some(address)) = (index, new, &device.identity().pci_address) {
            let near = topology::near_device(address);
            if let Some(node) = near.numa_node {
                self.staging.iter().for_each(|&span| topology::prefer_node(span, node));
                self.move_to = Some(near.cpus);
            }
        }
        Ok(index)
    }
}
