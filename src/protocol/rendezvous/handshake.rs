//! The handshake that begins a rendezvous: `Offer`, `Accept`, and where the path needs it, `Go`.

use super::{PathState, Transfer, ipc, network, staged};
use crate::Path;
use crate::memory::Memory;
use crate::protocol::pipeline::Chunks;
use crate::protocol::request::{Arrival, Request, State, WITHDRAWN, involving};
use crate::protocol::select::{Choice, MAX_CHUNK, MIN_CHUNK};
use crate::protocol::staging::{SEND_POOL, ring_pool};
use crate::protocol::wire::{Frame, Offer, RemoteBuffer, Route, Terms, Traits};
use crate::protocol::{Envelope, Protocol, RequestId, Violation};
use crate::stats::Stage;
use crate::transport::{Fabric, Locality};
use crate::types::Peer;

impl<N: Fabric, M: Memory> Protocol<N, M> {
    /// Sends the envelope of a message that waits here.
    pub(in crate::protocol) fn offer(&mut self, id: RequestId, starved: Option<u64>) {
        let Some(request) = self.requests.get(id) else { return };
        let (Envelope { context, peer, tag }, region) = (request.envelope, request.region.clone());
        let mut traits = if request.ready { Traits::READY } else { Traits::empty() };
        let endpoint = self.endpoint(peer);
        let (locality, healthy) = (endpoint.locality, endpoint.sharing.fault.is_none());
        let access = self.nic_access(peer, &region);
        traits.set(Traits::ZERO_COPY, access.is_in_place());
        traits.set(Traits::IPC, self.settings.ipc && healthy);
        traits.set(Traits::IPC_BROKEN, !healthy);
        if traits.contains(Traits::IPC) && matches!(locality, Locality::Node { .. }) {
            traits
                .set(Traits::EXPORTABLE, !self.is_serving_with(id) && self.export(&region).is_ok());
        }
        let path = self.staged_path(peer);
        let wish = self.settings.chunk_size(path, region.device.is_some(), region.len);
        let offer = Offer {
            send: id.0,
            len: region.len,
            traits,
            device: region.device.map(|device| self.memory.uuid(device)),
            unit: region.device.unwrap_or(0),
            max_chunk: self.staging.largest_slot(SEND_POOL).min(access.longest_chunk()) as u32,
            wish: wish.unwrap_or(0).min(MAX_CHUNK) as u32,
            rails: self.rails(peer),
        };
        self.set_state(id, State::Offered { offer, starved });
        self.tell(peer, Frame::Offer { context, tag, offer });
    }

    pub(in crate::protocol) fn on_offer(
        &mut self,
        envelope: Envelope,
        offer: Offer,
    ) -> Result<(), Violation> {
        let railless = offer.rails == 0 && self.endpoint(envelope.peer).is_network();
        if u64::from(offer.max_chunk) < MIN_CHUNK || offer.len > isize::MAX as u64 || railless {
            return Err("an offer with impossible sizes");
        }
        self.arrive(envelope, Arrival::Offer(offer));
        Ok(())
    }

    /// Chooses the path and tells the sender. It is called again if that path proves closed.
    pub(in crate::protocol) fn accept(&mut self, id: RequestId, offer: Offer) {
        self.set_state(id, State::Matched(Arrival::Offer(offer)));
        let Some(request) = self.requests.get(id) else { return };
        let (peer, region) = (request.envelope.peer, request.region.clone());
        let (send, recv, len) = (offer.send, id.0, offer.len.min(region.len));
        if len == 0 {
            self.tell(peer, Frame::End { request: send, failed: false });
            let path = self.staged_path(peer);
            return self.end(id, Ok((offer.len, path)));
        }
        let Choice { route, reversible, detour, handle, access } =
            self.choose(id, peer, &offer, &region);
        let window = match route {
            Route::Staged => match self.map_staging(peer) {
                Ok(staging) => staging,
                Err(error) => return self.abandon(id, involving(peer, false, error)),
            },
            Route::Ring => match self.mapped_ring(peer, &offer, &region) {
                Some(ring) => ring,
                None => return self.tell(peer, Frame::AskRing { send, recv }),
            },
            Route::Network | Route::GpuDirect | Route::Push | Route::Pull => Default::default(),
        };
        let on_device = region.device.is_some() || offer.device.is_some();
        let zero_copy = access.is_in_place() && (route == Route::GpuDirect || !on_device);
        let rails = self.rails(peer).min(offer.rails);
        let path = self.path(peer, route, zero_copy && offer.traits.contains(Traits::ZERO_COPY));
        let longest = if route == Route::Ring { window.len / 4 } else { access.longest_chunk() };
        let chunk = self.chunk_size(path, &offer, &region, longest, peer, rails);
        let chunks = Chunks::new(len, chunk, self.depth(path, on_device, rails));
        // The receiver of a push or of staged chunks has nothing to do before the sender's next frame.
        let (state, committed) = match route {
            Route::Staged | Route::Ring => {
                (PathState::StagedReceiver(staged::Receiver { chunks, window }), true)
            }
            Route::Network | Route::GpuDirect => {
                let access = self.fit_to_chunks(access, &region, chunk);
                let state = network::Network::new(chunks, rails, access);
                (PathState::Network(state), offer.traits.contains(Traits::READY))
            }
            Route::Push => (PathState::Lender(ipc::Lender { lent: true, reversible: false }), true),
            Route::Pull => (PathState::Copier(ipc::Copier::default()), false),
        };
        let buffer = handle.map(|handle| self.lend(peer, handle, &region));
        let chunk = chunk as u32;
        let terms = Terms { recv, len, chunk, route, rails, zero_copy, reversible, detour, buffer };
        self.open_transfer(id, offer, &terms, path, state, committed);
        self.tell(peer, Frame::Accept { send, terms });
        if committed {
            self.start(id);
        }
    }

    pub(in crate::protocol) fn on_accept(
        &mut self,
        peer: Peer,
        send: u64,
        terms: Terms,
    ) -> Result<(), Violation> {
        let Terms { recv, len, chunk, route, rails, .. } = terms;
        let Some(request) = self.named_by(peer, send, true) else {
            self.explain(peer, Frame::End { request: recv, failed: true }, WITHDRAWN);
            return Ok(());
        };
        let (region, ready) = (request.region.clone(), request.ready);
        let (offer, starved) = match request.state {
            State::Offered { offer, starved } => (offer, starved),
            // The receiver of a pull could not map the buffer, and has chosen again.
            State::Moving(key) if self.transfers[key].1.is_lent() => {
                (self.transfers[key].0.offer, None)
            }
            _ => return Err("an accept of a send that was not on offer"),
        };
        self.check_terms(peer, &offer, &region, &terms)?;
        let access = self.nic_access(peer, &region);
        let access = self.fit_to_chunks(access, &region, chunk.into());
        let both = offer.traits.contains(Traits::ZERO_COPY) && terms.zero_copy;
        let path = self.path(peer, route, both);
        let chunks =
            Chunks::new(len, chunk.into(), self.depth(path, region.device.is_some(), rails));
        let state = match (route, region.device) {
            (Route::Ring, Some(device)) => {
                PathState::StagedSender(staged::Sender { chunks, pool: ring_pool(device) })
            }
            (Route::Staged | Route::Ring, _) => {
                PathState::StagedSender(staged::Sender { chunks, pool: SEND_POOL })
            }
            (Route::Network | Route::GpuDirect, _) => {
                PathState::Network(network::Network::new(chunks, rails, access))
            }
            (Route::Push, _) => PathState::Copier(self.borrow(peer, terms.buffer, len)?),
            (Route::Pull, _) => {
                if terms.reversible {
                    self.endpoint(peer).sharing.gpu = region.device;
                }
                PathState::Lender(ipc::Lender { lent: false, reversible: terms.reversible })
            }
        };
        if let Some(since) = starved {
            self.recorder.span(Stage::Credit, true, send, 0, since);
        }
        self.open_transfer(RequestId(send), offer, &terms, path, state, false);
        if ready {
            self.commit(RequestId(send));
        }
        Ok(())
    }

    fn open_transfer(
        &mut self,
        id: RequestId,
        offer: Offer,
        terms: &Terms,
        path: Path,
        state: PathState,
        committed: bool,
    ) {
        let Some(&Request { envelope, ref region, sending, .. }) = self.requests.get(id) else {
            return;
        };
        let (peer, region) = (envelope.peer, region.first(terms.len));
        if let Some(detour) = terms.detour {
            self.note_detour(peer, path, detour, &region);
        }
        let transfer = Transfer {
            peer,
            remote: if sending { terms.recv } else { offer.send },
            sending,
            offer,
            path,
            committed,
            touching: 0,
            moved: 0,
            unsettled: region.device.is_some() && region.layout.is_some(),
            region,
            peer_ended: false,
            error: None,
        };
        let key = self.transfers.insert((transfer, state));
        self.set_state(id, State::Moving(key));
    }

    /// Starts an accepted send whose buffer is ready. It can no longer be withdrawn.
    pub(in crate::protocol) fn commit(&mut self, id: RequestId) {
        if let Some((transfer, _)) =
            self.transfer(id).filter(|(it, _)| !it.committed && it.is_live())
        {
            transfer.committed = true;
            self.start(id);
        }
    }

    pub(in crate::protocol) fn on_go(
        &mut self,
        peer: Peer,
        recv: u64,
        buffer: Option<RemoteBuffer>,
    ) -> Result<(), Violation> {
        if self.has_given_up(peer, recv) {
            return Ok(());
        }
        let id = RequestId(recv);
        let awaiting = self
            .transfer_named_by(peer, recv, false)
            .filter(|(it, _)| it.is_live() && !it.committed);
        let (transfer, state) = awaiting.ok_or("a go for a receive that awaits none")?;
        transfer.committed = true;
        if let (len, PathState::Copier(_)) = (transfer.region.len, state) {
            let copier = self.borrow(peer, buffer, len)?;
            self.transfer(id)
                .into_iter()
                .for_each(|(_, state)| *state = PathState::Copier(copier.clone()));
        }
        self.start(id);
        Ok(())
    }

    /// Has the receiver choose the path of the send `id` again. A `cause` rules out device sharing.
    pub(super) fn ask_to_retry(&mut self, id: RequestId, cause: &str) {
        let Some((&mut Transfer { peer, remote, offer, .. }, _)) = self.transfer(id) else {
            return;
        };
        self.set_state(id, State::Offered { offer, starved: None });
        self.explain(peer, Frame::Retry { recv: remote }, cause);
    }

    /// Whether the receive `recv` has failed here, which the sender may not have heard yet.
    pub(super) fn has_given_up(&mut self, peer: Peer, recv: u64) -> bool {
        self.has_ended(RequestId(recv))
            || self.transfer_named_by(peer, recv, false).is_some_and(|(it, _)| it.error.is_some())
    }

    /// The offer of a receive that waits to hear whether its path is open.
    pub(super) fn awaiting_path(
        &self,
        peer: Peer,
        recv: u64,
    ) -> Result<(Offer, &Request), Violation> {
        let request = self.named_by(peer, recv, false).filter(|request| request.ready);
        let request = request.ok_or("a path for no receive")?;
        let offer = match request.state {
            State::Matched(Arrival::Offer(offer)) => Some(offer),
            State::Moving(key) => {
                let (transfer, state) = &self.transfers[key];
                let idle =
                    state.is_lent() || matches!(state, PathState::Copier(_)) && !transfer.committed;
                (idle && transfer.is_live()).then_some(transfer.offer)
            }
            _ => None,
        };
        Ok((offer.ok_or("a path for a receive that has one")?, request))
    }

    pub(in crate::protocol) fn on_retry(
        &mut self,
        peer: Peer,
        recv: u64,
        cause: &[u8],
    ) -> Result<(), Violation> {
        if self.has_given_up(peer, recv) {
            // The sender will not use a buffer that was lent for the old path.
            self.transfer(RequestId(recv)).into_iter().for_each(|(_, state)| state.end_loan());
            self.conclude(RequestId(recv));
            return Ok(());
        }
        let (offer, _) = self.awaiting_path(peer, recv)?;
        if !cause.is_empty() {
            // The sender has given the warning.
            let describe = || String::from_utf8_lossy(cause).into_owned();
            self.endpoint(peer).sharing.fault.get_or_insert_with(describe);
        }
        self.accept(RequestId(recv), offer);
        Ok(())
    }
}
