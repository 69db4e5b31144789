//! Turns a caller's buffer into a request.

use super::streams::Waiter;
use super::{Engine, Guard, State};
use crate::memory::accelerator::{Device, Mark, StreamId};
use crate::memory::readiness::Queue;
use crate::memory::region::{DeviceIndex, Region};
use crate::proto::{Envelope, Operand, RequestId};
use crate::{Layout, Result, topology};

/// A buffer's bytes, and what must happen before they are used.
#[derive(Clone, Default)]
pub struct Storage {
    pub(crate) base: u64,
    /// The length of the message.
    pub(crate) len: u64,
    pub(crate) layout: Option<Layout>,
    /// `None` for ordinary host memory.
    pub(crate) site: Option<Site>,
}

/// The accelerator that a buffer belongs to.
#[derive(Clone)]
pub(crate) struct Site {
    pub device: Device,
    /// The stream whose queued work comes first.
    pub stream: Option<StreamId>,
    /// Whether it is host memory all the same.
    pub host: bool,
}

impl Storage {
    pub(crate) fn queue(&self) -> Option<Queue> {
        let site = self.site.as_ref()?;
        Some(Queue { device: site.device.clone(), stream: site.stream? })
    }
}

/// What a request does.
#[derive(Clone, Copy)]
pub(crate) enum Action {
    Send(Envelope),
    SyncSend(Envelope),
    Recv(Envelope),
    RecvClaimed(RequestId),
}

impl Engine {
    /// Starts a request, and gives it with the lock still held.
    ///
    /// # Safety
    /// The bytes of `storage` stay valid until the request has ended. Until then nothing else
    /// writes them or, if it is a receive, reads them.
    #[inline]
    pub unsafe fn post(&self, action: Action, storage: Storage) -> Result<(Guard<'_>, RequestId)> {
        if storage.site.is_some() {
            return self.post_on_device(action, storage);
        }
        let mut guard = self.lock();
        let id = guard.post(action, storage, true)?;
        Ok((guard, id))
    }

    fn post_on_device(&self, action: Action, storage: Storage) -> Result<(Guard<'_>, RequestId)> {
        // A call on a stream can block while that stream is full, so it is made without the lock.
        let queue = storage.queue();
        let mark: Result<Option<Mark>> =
            queue.as_ref().map_or(Ok(None), |Queue { device, stream }| {
                (!device.is_idle(*stream)?).then(|| device.mark(*stream)).transpose()
            });
        let mut guard = self.lock();
        let fault = mark.as_ref().err().cloned().or_else(|| guard.streams.poison(queue.as_ref()?));
        let mark = mark.unwrap_or_default();
        let id = guard.post(action, storage, mark.is_none() && fault.is_none());
        if let (Ok(id), Some(fault)) = (&id, fault) {
            guard.proto.buffer_ready(*id, Err(fault));
        }
        match (&id, queue.zip(mark)) {
            (Ok(id), Some((queue, mark))) => guard.streams.wait_for(&queue, mark, Waiter::One(*id)),
            (Err(_), Some((queue, mark))) => queue.device.recycle(mark),
            (_, None) => {}
        }
        Ok((guard, id?))
    }
}

impl State {
    #[inline]
    pub(super) fn post(
        &mut self,
        action: Action,
        storage: Storage,
        ready: bool,
    ) -> Result<RequestId> {
        self.check_open()?;
        self.activity += 1;
        let Storage { base, len, layout, site } = storage;
        let device =
            site.filter(|site| !site.host).map(|site| self.attach(&site.device)).transpose()?;
        let operand = Operand { region: Region { base, len, layout, device }, ready };
        let id = match action {
            Action::Send(envelope) => self.proto.send(envelope, operand, false)?,
            Action::SyncSend(envelope) => self.proto.send(envelope, operand, true)?,
            Action::Recv(pattern) => self.proto.recv(pattern, operand)?,
            Action::RecvClaimed(id) => {
                self.proto.recv_claimed(id, operand);
                id
            }
        };
        self.proto.start_things();
        Ok(id)
    }

    /// Sends a small host message on the spot, if it can go so.
    #[inline]
    pub fn send_at_once(&mut self, envelope: Envelope, storage: &Storage) -> Option<crate::Path> {
        let region = Region {
            base: storage.base,
            len: storage.len,
            layout: storage.layout.clone(),
            device: None,
        };
        self.activity += 1;
        (!self.closed).then(|| self.proto.send_at_once(envelope, &region))?
    }

    pub(super) fn attach(&mut self, device: &Device) -> Result<DeviceIndex> {
        let (index, new) = self.proto.memory.attach(device)?;
        if let (0, true, Some(address)) = (index, new, &device.identity().pci_address) {
            let near = topology::near_device(address);
            if let Some(node) = near.numa_node {
                self.backing.staging.iter().for_each(|&span| topology::prefer_node(span, node));
                self.move_to = Some(near.cpus);
            }
        }
        Ok(index)
    }
}
