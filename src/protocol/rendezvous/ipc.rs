//! `cuda-ipc`: one rank lends its device buffer, and the other maps it and makes a single copy.
//!
//! In a *push* the sender copies, and in a *pull* the receiver does.

use std::time::Duration;

use super::layout_cache::{LayoutCache, MAX_PIECES};
use super::{PathState, Transfer, revoked};
use crate::accelerator::IpcHandle;
use crate::memory::Memory;
use crate::memory::region::{DeviceIndex, Region};
use crate::memory::registry::{Registration, Registry};
use crate::protocol::pipeline::{At, CopyJob, Next, Signal};
use crate::protocol::request::State;
use crate::protocol::wire::{Frame, MAX_PAYLOAD, RemoteBuffer};
use crate::protocol::{ANY, Delivery, Protocol, RequestId, Violation};
use crate::transport::Fabric;
use crate::types::Peer;
use crate::{Layout, Path};

/// The side whose buffer the peer copies to or from.
#[derive(Debug)]
pub(in crate::protocol) struct Lender {
    /// Whether the peer may be using the buffer.
    pub lent: bool,
    /// For a sender: whether the receiver pulls only because it makes the copies on a shared GPU.
    pub reversible: bool,
}

/// The side that makes the copy.
#[derive(Clone, Debug, Default)]
pub(in crate::protocol) struct Copier {
    /// The peer's buffer and its layout. `None` until they are known, and for a send to this rank.
    remote: Option<(RemoteBuffer, Option<Layout>)>,
}

/// The one stage of this path: the copy.
pub(in crate::protocol) struct Stage {
    peer: Peer,
    job: CopyJob,
    mapping: Option<Registration>,
}

/// How this rank shares device memory with one peer.
pub(in crate::protocol) struct DeviceSharing {
    /// Why it cannot be done, once that has been found.
    pub fault: Option<String>,
    /// Whether this rank makes the copies in both directions, where the two share a GPU.
    pub copier: bool,
    /// This rank's device on the GPU that the two were last seen to share.
    pub gpu: Option<DeviceIndex>,
    pub layouts: LayoutCache,
}

impl DeviceSharing {
    pub fn new(copier: bool) -> Self {
        Self { fault: None, copier, gpu: None, layouts: LayoutCache::default() }
    }
}

impl<N: Fabric, M: Memory> Protocol<N, M> {
    /// The handle by which a peer can map `region`, or why there is none.
    pub(in crate::protocol) fn export(
        &mut self,
        region: &Region,
    ) -> Result<IpcHandle, &'static str> {
        let device =
            region.device.filter(|_| region.len > 0).ok_or("the buffer is not on a device")?;
        if region.layout.as_ref().is_some_and(|layout| layout.shape().pieces.len() > MAX_PIECES) {
            return Err("the layout has too many pieces to share");
        }
        let handle = self.memory.registry().export(device, region.hull())?;
        match self.one_sided.withholds(&handle) {
            true => Err("the program has forbidden peers to map the allocation"),
            false => Ok(handle),
        }
    }

    /// Describes `region` for `peer`, first sending its layout if the peer lacks it.
    pub(super) fn lend(&mut self, peer: Peer, handle: IpcHandle, region: &Region) -> RemoteBuffer {
        let layout = region.layout.as_ref().map(|layout| {
            let shape = layout.shape();
            let (slot, new) = self.endpoint(peer).sharing.layouts.slot_for(shape.id);
            if new {
                let pieces = shape.pieces.spelt_out();
                let mut put = |last, part| {
                    self.net.send(peer, Frame::Layout { slot, last }.encode().as_bytes(), part)
                };
                bytemuck::cast_slice(&pieces).chunks(MAX_PAYLOAD).for_each(|part| put(false, part));
                put(true, bytemuck::cast_slice(&shape.dimensions));
            }
            slot
        });
        RemoteBuffer { handle, origin: region.base.wrapping_sub(handle.span.address), layout }
    }

    /// Takes the buffer that `peer` lends for a copy of `len` bytes.
    pub(super) fn borrow(
        &mut self,
        peer: Peer,
        buffer: Option<RemoteBuffer>,
        len: u64,
    ) -> Result<Copier, Violation> {
        if peer == self.rank {
            return Ok(Copier::default());
        }
        let buffer = buffer.ok_or("a direct copy with no buffer")?;
        let layouts = &self.endpoint(peer).sharing.layouts;
        let layout = buffer.layout.map(|slot| {
            let layout = layouts.get(slot).filter(|layout| layout.bytes() as u64 >= len);
            layout.cloned().ok_or("a buffer with an unknown layout")
        });
        Ok(Copier { remote: Some((buffer, layout.transpose()?)) })
    }

    /// Makes this rank the one that copies between it and the peer of `id`, whose buffer is about to
    /// be ready after work that ran on its GPU. If the two share that GPU, it is now in this rank's
    /// context, and a copy by the peer would have to switch it. Only speed depends on this.
    pub fn take_over_copying(&mut self, id: RequestId) {
        let Some(request) = self.requests.get(id) else { return };
        let (peer, waiting) = (request.envelope.peer, !request.ready && !self.has_ended(id));
        if peer == ANY || peer == self.rank || request.region.device.is_none() || !waiting {
            return;
        }
        let endpoint = self.endpoint(peer);
        if endpoint.is_network() || endpoint.gone.is_some() {
            return;
        }
        // Only a rank that has given the role up takes it, so two claims never cross.
        if !std::mem::replace(&mut endpoint.sharing.copier, true) {
            self.tell(peer, Frame::Copier);
        }
        if let Some((transfer, PathState::Lender(Lender { reversible: true, .. }))) =
            self.transfer(id)
            && transfer.is_live()
        {
            self.ask_to_retry(id, "");
        }
    }

    /// How long a stream should stay parked now that `id` has ended, if the peer has that buffer's GPU
    /// in its context. The GPU turns to the process whose stream is released first, and should stay
    /// where it is. Only speed depends on this.
    pub fn head_start(&self, id: RequestId) -> Option<Duration> {
        let request = self.requests.get(id)?;
        let State::Ended(Ok(Delivery { envelope, path, .. })) = &request.state else { return None };
        let sharing = &self.endpoints.get(envelope.peer)?.sharing;
        if envelope.peer == self.rank || sharing.copier || sharing.gpu? != request.region.device? {
            return None;
        }
        match path {
            // The peer has ended already, but only by about 0.3 µs.
            Path::CudaIpc => Some(Duration::from_micros(3)),
            // In an exchange, the peer's own receive may end after this one.
            Path::ShmPipeline => Some(Duration::from_micros(10)),
            _ => None,
        }
    }

    /// Lets the receiver of a pull read the send buffer.
    pub(super) fn lend_source(&mut self, id: RequestId) {
        let Some((transfer, PathState::Lender(lender))) = self.transfer(id) else { return };
        let (peer, recv, region) = (transfer.peer, transfer.remote, transfer.region.clone());
        lender.lent = true;
        match self.export(&region) {
            Ok(handle) => {
                let buffer = Some(self.lend(peer, handle, &region));
                self.tell(peer, Frame::Go { recv, buffer });
            }
            Err(cause) => self.choose_again(id, cause),
        }
    }

    /// Starts the one copy of a push or a pull.
    pub(super) fn copy_directly(&mut self, id: RequestId) {
        let Some((transfer, PathState::Copier(copier))) = self.transfer(id) else { return };
        let Transfer { peer, sending, remote, .. } = *transfer;
        let (len, Some(device)) = (transfer.region.len, transfer.region.device) else { return };
        let (other, mapping) = match copier.remote.take() {
            None => match self.requests.get(RequestId(remote)) {
                Some(own_receive) => (own_receive.region.first(len), None),
                None => return,
            },
            Some((buffer, layout)) => {
                let mapping = match self.memory.registry().open_device(device, peer, &buffer.handle)
                {
                    Ok(mapping) => mapping,
                    Err(error) => return self.choose_again(id, &error.to_string()),
                };
                let Some(other) = mapping.region.inner(buffer.origin, len, layout) else {
                    self.memory.registry().release(mapping);
                    return self.expel(peer, "a buffer outside its allocation");
                };
                (other, Some(mapping))
            }
        };
        if sending && !self.net.begin_writing(peer) {
            mapping.into_iter().for_each(|mapping| self.memory.registry().release(mapping));
            return self.fail(id, revoked(peer));
        }
        self.transfer(id).into_iter().for_each(|(transfer, _)| transfer.touching += 1);
        self.spawn(id, 0, Stage { peer, job: CopyJob::whole(other), mapping });
    }

    pub(in crate::protocol) fn poll_ipc(
        &mut self,
        at: &mut At,
        stage: Stage,
        signal: Option<Signal>,
    ) -> Next<Stage> {
        let Some(outcome) = self.copy(at, &stage.job, signal) else { return Next::Wait(stage) };
        if self.is_send(at.request) {
            self.net.end_writing(stage.peer);
        }
        stage.mapping.into_iter().for_each(|mapping| self.memory.registry().release(mapping));
        self.let_go(at.request, outcome.map(|()| stage.job.other.len));
        Next::Done
    }

    /// Stops sharing device memory with a transfer's peer, and has its path chosen again.
    fn choose_again(&mut self, id: RequestId, cause: &str) {
        let Some((&mut Transfer { peer, sending, offer, .. }, _)) = self.transfer(id) else {
            return;
        };
        self.stop_sharing(peer, cause);
        if sending { self.ask_to_retry(id, cause) } else { self.accept(id, offer) }
    }

    pub(in crate::protocol) fn stop_sharing(&mut self, peer: Peer, cause: &str) {
        if self.endpoint(peer).sharing.fault.replace(cause.to_owned()).is_none() {
            self.recorder.tell_user(&format!(
                "cannot share device memory with rank {peer}, so its messages go through host memory: {cause}"
            ));
        }
    }
}
