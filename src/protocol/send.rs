//! Starting and cancelling sends, and the outbox that keeps their envelopes in order.

use super::credit::ENTRY_COST;
use super::request::{Queued, Request, State, cancelled, involving};
use super::wire::Frame;
use super::{ChannelKey, Envelope, Operand, Protocol, RequestId};
use crate::Result;
use crate::memory::Memory;
use crate::memory::region::Region;
use crate::transport::Fabric;
use crate::types::Peer;

/// A burst of small device sends makes a pass once in this many, so that the receiver can copy the
/// first ones in while the sender copies the later ones out.
const BACKLOG: usize = if cfg!(test) { 3 } else { 32 };

impl<N: Fabric, M: Memory> Protocol<N, M> {
    /// Starts a send. A `synchronous` one ends only after it has matched.
    pub fn send(
        &mut self,
        envelope: Envelope,
        operand: Operand,
        synchronous: bool,
    ) -> Result<RequestId> {
        let small = !synchronous && self.is_small(envelope.peer, &operand);
        let (endpoint, region) = (self.endpoint(envelope.peer), &operand.region);
        let backlog = region.device.is_some() && endpoint.outbox.len() % BACKLOG == BACKLOG - 1;
        // Credit may be waiting to be read, or copied payloads to leave.
        if small && (region.len + ENTRY_COST > endpoint.credit.available || backlog) {
            self.progress();
        }
        self.start_send(envelope, operand, synchronous)
    }

    /// Whether the program seems to be starting many messages, so that the next may wait for a pass.
    /// A receive whose message may be here already should answer it at once.
    pub fn is_amid_burst(&self, sending: bool) -> bool {
        self.requests.open >= 2 && (sending || self.unexpected.is_empty())
    }

    /// Whether a send loses nothing if it starts before its buffer is known to be ready. An eager one
    /// would become an offer, and a peer on the network would hold its grants back.
    pub fn may_offer_early(&self, peer: Peer, len: u64, on_device: bool) -> bool {
        self.endpoints.get(peer).is_some_and(|it| !it.is_network() && !it.is_small(len, on_device))
    }

    /// Starts a send whose buffer is not known to be ready. If it could then go eagerly, it and the
    /// later sends to its peer wait for [`end_hold`](Self::end_hold), which must come soon.
    pub fn send_held(&mut self, envelope: Envelope, region: Region) -> Result<RequestId> {
        let operand = Operand { region, ready: true };
        if !self.is_small(envelope.peer, &operand) {
            return self.start_send(envelope, Operand { ready: false, ..operand }, false);
        }
        let (id, held) = (self.requests.next_id()?, State::Queued(Queued::Held));
        self.endpoint(envelope.peer).outbox.push_back(id);
        self.requests.insert(id, Request::new(envelope, operand.region, true, false, held));
        Ok(id)
    }

    /// Lets a held send go: eagerly if its buffer has become ready, and else as an offer.
    pub fn end_hold(&mut self, id: RequestId) {
        let Some(Request { envelope, region, ready, state: State::Queued(Queued::Held), .. }) =
            self.requests.get(id)
        else {
            return;
        };
        let peer = envelope.peer;
        let queued = match ready {
            true => self.admit(id, peer, &region.clone()).unwrap_or_else(|| self.starve()),
            false => Queued::Offer { starved: None },
        };
        self.set_state(id, State::Queued(queued));
        self.flush_outbox(peer);
    }

    /// Whether a send may go eagerly, given the credit.
    fn is_small(&mut self, peer: Peer, Operand { region, ready }: &Operand) -> bool {
        *ready && self.endpoint(peer).is_small(region.len, region.device.is_some())
    }

    /// Like [`send`](Self::send), but makes no pass, so that it can be called from within one.
    pub(super) fn start_send(
        &mut self,
        envelope: Envelope,
        operand: Operand,
        synchronous: bool,
    ) -> Result<RequestId> {
        let (peer, small) = (envelope.peer, !synchronous && self.is_small(envelope.peer, &operand));
        let Operand { region, ready } = operand;
        let id = self.requests.next_id()?;
        let queued = match small {
            true => self.admit(id, peer, &region).unwrap_or_else(|| self.starve()),
            false => Queued::Offer { starved: None },
        };
        self.endpoint(peer).outbox.push_back(id);
        self.requests
            .insert(id, Request::new(envelope, region, true, ready, State::Queued(queued)));
        self.flush_outbox(peer);
        Ok(id)
    }

    /// The state of a small send that cannot go eagerly.
    fn starve(&mut self) -> Queued {
        self.recorder
            .fallback("a small message waited for its receive", "eager credit or staging ran out");
        Queued::Offer { starved: Some(self.recorder.now()) }
    }

    /// Looks again at the sends that wait for credit, after `peer` has answered or gone.
    pub(super) fn admit_waiting(&mut self, peer: Peer) {
        for place in 0..self.endpoint(peer).outbox.len() {
            let id = self.endpoint(peer).outbox[place];
            if let Some(Request { region, state: State::Queued(Queued::AwaitingCredit), .. }) =
                self.requests.get(id)
            {
                let queued = self.admit(id, peer, &region.clone()).unwrap_or_else(|| self.starve());
                self.set_state(id, State::Queued(queued));
            }
        }
        self.flush_outbox(peer);
    }

    /// Sends the envelopes whose turn has come.
    pub(super) fn flush_outbox(&mut self, peer: Peer) {
        while let Some(&id) = self.endpoint(peer).outbox.front() {
            match self.requests.get_mut(id).map(|request| &mut request.state) {
                Some(State::Queued(Queued::Copying | Queued::AwaitingCredit | Queued::Held)) => {
                    return;
                }
                Some(State::Queued(queued)) => {
                    let queued = std::mem::replace(queued, Queued::Host);
                    self.dispatch(id, queued);
                }
                _ => {}
            }
            self.endpoint(peer).outbox.pop_front();
        }
    }

    fn dispatch(&mut self, id: RequestId, queued: Queued) {
        let Some(request) = self.requests.get(id) else { return };
        let (envelope, region) = (request.envelope, request.region.clone());
        let Envelope { context, peer, tag } = envelope;
        let endpoint = self.endpoint(peer);
        let (path, open) = (endpoint.eager_path, endpoint.gone.clone().map_or(Ok(()), Err));
        let (from, slot, readable) = match queued {
            Queued::Offer { starved } if open.is_ok() => return self.offer(id, starved),
            Queued::Staged(slot, copied) => {
                if copied.is_err() {
                    endpoint.credit.refund(region.len + ENTRY_COST);
                }
                (self.staging.region(&slot), Some(slot), copied)
            }
            Queued::Failed(error) => (region, None, Err(error)),
            _ => (region, None, Ok(())),
        };
        match &readable {
            _ if open.is_err() => {}
            Ok(()) => self.put_eager(envelope, &from),
            // This takes the message's place, and fails the receive that it matches.
            Err(error) => self.explain(peer, Frame::Failed { context, tag }, &error.to_string()),
        }
        self.release(slot);
        let outcome = open.and(readable).map_err(|error| involving(peer, true, error));
        self.end(id, outcome.map(|()| (from.len, path)));
    }

    /// Cancels a receive that has not matched, or asks the receiver to drop such a send. Whether
    /// that worked shows in the request's outcome.
    pub fn cancel(&mut self, id: RequestId) {
        let Some(request) = self.requests.get(id) else { return };
        let Envelope { context, peer, tag } = request.envelope;
        match request.state {
            State::Offered { .. } => self.tell(peer, Frame::Cancel { context, tag, send: id.0 }),
            State::Moving(_) => {}
            _ => self.withdraw(id),
        }
    }

    /// Like [`cancel`](Self::cancel), but a send that has not committed ends without waiting for
    /// its receiver. A receive that has matched it meanwhile fails.
    pub fn withdraw(&mut self, id: RequestId) {
        let Some(request) = self.requests.get(id) else { return };
        let peer = request.envelope.peer;
        match request.state {
            State::Posted(ticket) => drop(self.posted.remove(ticket)),
            State::Queued(Queued::Offer { .. } | Queued::AwaitingCredit | Queued::Held) => {
                self.end(id, Err(cancelled()));
                // It may have been all that held the later sends up.
                return self.flush_outbox(peer);
            }
            State::Offered { .. } => self.cancel(id),
            State::Collective(key) => return self.abort_collective(key, cancelled()),
            State::Waiting => {}
            State::Channel(sending) => {
                return self.close_channel(ChannelKey::of(request.envelope, sending));
            }
            State::Round(_) => return self.abandon(id, cancelled()),
            State::Access => return self.stop_access(id, cancelled()),
            State::Registered(key) => return self.retire(key),
            State::Moving(key) if request.sending && !self.transfers[key].0.committed => {
                return self.fail(id, cancelled());
            }
            _ => return,
        }
        self.end(id, Err(cancelled()));
    }

    pub(super) fn on_cancelled(&mut self, peer: Peer, send: u64) {
        if let Some(Request { state: State::Offered { .. }, .. }) = self.named_by(peer, send, true)
        {
            self.end(RequestId(send), Err(cancelled()));
        }
    }
}
