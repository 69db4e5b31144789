//! The eager paths, `shm-eager` and `ofi-eager`: the envelope carries the payload.
//!
//! ```text
//! from a device:  copy out to a slot → leave in turn
//! to a device:    alloc, unless a slot is free on arrival → copy in
//! ```
//! Host memory needs no thing at either end.

use super::credit::ENTRY_COST;
use super::pipeline::{At, CopyJob, Next, Signal};
use super::request::{Arrival, Queued, Request, State, involving};
use super::staging::{RECV_POOL, SEND_POOL};
use super::{Envelope, Protocol, RequestId, Violation, wire};
use crate::memory::Memory;
use crate::memory::pool::{Claim, Slot};
use crate::memory::region::Region;
use crate::transport::Fabric;
use crate::types::Peer;

pub(super) enum Stage {
    CopyOut(Slot, CopyJob),
    Alloc,
    CopyIn(Slot, CopyJob),
}

impl<N: Fabric, M: Memory> Protocol<N, M> {
    /// Pays for the small send `id`, and starts to copy it out if it is on a device. Gives how it
    /// waits in the outbox, or `None` if it must be offered instead.
    pub(super) fn admit(&mut self, id: RequestId, peer: Peer, region: &Region) -> Option<Queued> {
        let (len, cost) = (region.len, region.len + ENTRY_COST);
        if cost > self.endpoint(peer).credit.available {
            return self.ask_credit(peer, cost).then_some(Queued::AwaitingCredit);
        }
        let mut queued = Queued::Host;
        if region.device.is_some() && len > 0 {
            let pool = &mut self.staging.pools.get_mut(&SEND_POOL)?.slots;
            let slot =
                (len <= pool.largest_slot()).then(|| pool.try_take(Claim::new(peer, len)))??;
            let job = CopyJob::whole(self.staging.region(&slot));
            self.spawn(id, 0, Stage::CopyOut(slot, job));
            queued = Queued::Copying;
        }
        self.endpoint(peer).credit.available -= cost;
        Some(queued)
    }

    #[inline(always)]
    pub(super) fn put_eager(&mut self, Envelope { context, peer, tag }: Envelope, from: &Region) {
        let head = wire::encode_eager(context, tag);
        self.net.send(peer, bytemuck::bytes_of(&head), self.memory.read(from));
    }

    #[inline(always)]
    pub(super) fn on_eager(&mut self, envelope: Envelope, payload: &[u8]) -> Result<(), Violation> {
        let len = payload.len() as u64;
        let path = self.charge(envelope.peer, len).ok_or("an eager message beyond its credit")?;
        let id = self.posted.take(envelope);
        match id.and_then(|id| Some((id, self.requests.get_mut(id)?))) {
            Some((id, request)) if request.ready && request.region.device.is_none() => {
                request.envelope = envelope;
                self.memory
                    .write(&request.region, &payload[..len.min(request.region.len) as usize]);
                self.end(id, Ok((len, path)));
                self.consume(envelope.peer, len);
            }
            _ => self.stage_or_keep(id, envelope, payload),
        }
        Ok(())
    }

    /// A payload goes straight into a slot if its receive on a device is ready. Any other waits on the heap.
    fn stage_or_keep(&mut self, id: Option<RequestId>, envelope: Envelope, payload: &[u8]) {
        if let Some(id) = id
            && let Some(request) = self.requests.get_mut(id).filter(|request| request.ready)
            && let fit @ 1.. = request.region.len.min(payload.len() as u64)
            && let Some(pool) = self.staging.pools.get_mut(&RECV_POOL)
            && let Some(slot) = pool.slots.try_take(Claim::new(envelope.peer, fit))
        {
            request.envelope = envelope;
            let staged = self.staging.region(&slot);
            self.memory.write(&staged, &payload[..fit as usize]);
            let stage = self.begin_copy_in(id, slot, staged, payload.len() as u64);
            return self.spawn(id, 0, stage);
        }
        self.place(id, envelope, Arrival::Eager(payload.into()));
    }

    /// Puts a payload that has waited into the buffer of its receive, which is ready.
    pub(super) fn deliver_eager(&mut self, id: RequestId) {
        let Some(Request {
            envelope, region, state: State::Matched(Arrival::Eager(payload)), ..
        }) = self.requests.get(id)
        else {
            return;
        };
        let (peer, len) = (envelope.peer, payload.len() as u64);
        match len.min(region.len) {
            0 => {}
            _ if region.device.is_some() => return self.spawn(id, 0, Stage::Alloc),
            fit => self.memory.write(region, &payload[..fit as usize]),
        }
        let path = self.endpoint(peer).eager_path;
        self.end(id, Ok((len, path)));
        self.consume(peer, len);
    }

    pub(super) fn poll_eager(
        &mut self,
        at: &mut At,
        stage: Stage,
        signal: Option<Signal>,
    ) -> Next<Stage> {
        match stage {
            Stage::CopyOut(slot, job) => {
                let Some(outcome) = self.copy(at, &job, signal) else {
                    return Next::Wait(Stage::CopyOut(slot, job));
                };
                let peer = slot.peer;
                self.set_state(at.request, State::Queued(Queued::Staged(slot, outcome)));
                self.flush_outbox(peer);
            }
            Stage::Alloc => return self.stage_payload(at, signal),
            Stage::CopyIn(slot, job) => {
                let Some(outcome) = self.copy(at, &job, signal) else {
                    return Next::Wait(Stage::CopyIn(slot, job));
                };
                let (peer, path) = (slot.peer, self.endpoint(slot.peer).eager_path);
                self.release(slot);
                if let Some(&Request { state: State::Unloading(len), .. }) =
                    self.requests.get(at.request)
                {
                    let outcome = outcome.map_err(|error| involving(peer, false, error));
                    self.end(at.request, outcome.map(|()| (len, path)));
                }
            }
        }
        Next::Done
    }

    /// Moves a payload for a device into a slot, from where the device can copy it.
    fn stage_payload(&mut self, at: &At, signal: Option<Signal>) -> Next<Stage> {
        let slot = signal.and_then(Signal::into_slot);
        let Some(Request {
            envelope, region, state: State::Matched(Arrival::Eager(payload)), ..
        }) = self.requests.get(at.request)
        else {
            self.release(slot);
            return Next::Done;
        };
        let (peer, len) = (envelope.peer, payload.len() as u64);
        let claim = Claim::new(peer, len.min(region.len));
        let Some(slot) = slot.or_else(|| self.staging.take(at, RECV_POOL, claim)) else {
            return Next::Wait(Stage::Alloc);
        };
        let staged = self.staging.region(&slot);
        self.memory.write(&staged, &payload[..staged.len as usize]);
        Next::Then(self.begin_copy_in(at.request, slot, staged, len))
    }

    /// `staged` is the memory of `slot`, which holds what fits of a payload of `len` bytes.
    fn begin_copy_in(&mut self, id: RequestId, slot: Slot, staged: Region, len: u64) -> Stage {
        self.set_state(id, State::Unloading(len));
        self.consume(slot.peer, len);
        Stage::CopyIn(slot, CopyJob::whole(staged))
    }
}
