//! Rendezvous: a message waits at its sender until a receive is ready for it, and then takes a path.
//!
//! [`handshake`] agrees on the path. Each path has a file, which holds its state and its stages.
//! This file holds what they share: the [`Transfer`], and how it ends on both sides.
//!
//! A side ends when nothing touches its buffer any more, and then says `End` unless the peer has.
//! Only the side that saw the last byte arrive declares success.

mod gpudirect;
mod handshake;
pub(super) mod ipc;
mod layout_cache;
pub(super) mod network;
mod ring;
pub(super) mod staged;

pub(super) use self::ipc::DeviceSharing;
pub(super) use self::staged::PeerMemory;
use super::pipeline::{At, Next, Signal};
use super::request::{Arrival, Queued, State, WITHDRAWN, involving, peer_failed};
use super::wire::{Frame, Offer};
use super::{ChannelKey, Envelope, Protocol, RequestId, Violation};
use crate::memory::region::Region;
use crate::memory::{Copying, Memory};
use crate::transport::Fabric;
use crate::types::Peer;
use crate::{Error, ErrorKind, Path, Result};

/// One side of a matched rendezvous, whatever its path.
#[derive(Debug)]
pub(super) struct Transfer {
    pub peer: Peer,
    /// The peer's request.
    pub remote: u64,
    sending: bool,
    offer: Offer,
    path: Path,
    /// The part of this side's buffer that moves.
    region: Region,
    /// Whether both buffers are ready. The sender cannot withdraw after this.
    pub committed: bool,
    /// The things that use the buffer or may come to. The request cannot end before they have.
    touching: u32,
    /// The bytes that are known to be in the receive buffer.
    moved: u64,
    /// Whether [`Memory::settle`] has yet to be called for it.
    unsettled: bool,
    peer_ended: bool,
    error: Option<Error>,
}

impl Transfer {
    /// Whether neither side has given it up or ended it. Only then may it start or change its path.
    fn is_live(&self) -> bool {
        self.error.is_none() && !self.peer_ended
    }

    /// Whether it may begin more chunks.
    fn is_running(&self) -> bool {
        self.committed && self.is_live()
    }
}

/// What one side of a transfer keeps for its path.
#[derive(Debug)]
pub(super) enum PathState {
    StagedSender(staged::Sender),
    StagedReceiver(staged::Receiver),
    Network(network::Network),
    Lender(ipc::Lender),
    Copier(ipc::Copier),
}

impl PathState {
    /// Whether this side sees the last byte arrive.
    fn declares_success(&self, sending: bool) -> bool {
        match self {
            Self::StagedReceiver(_) | Self::Copier(_) => true,
            Self::StagedSender(_) | Self::Lender(_) => false,
            Self::Network(_) => !sending,
        }
    }

    /// Whether the peer may be using this side's buffer.
    fn is_lent(&self) -> bool {
        matches!(self, Self::Lender(ipc::Lender { lent: true, .. }))
    }

    /// Notes that the peer has stopped using this side's buffer.
    fn end_loan(&mut self) {
        if let Self::Lender(lender) = self {
            lender.lent = false;
        }
    }
}

/// The error of a transfer whose peer has taken its memory back. The transport soon reports the same.
pub(super) fn revoked(peer: Peer) -> Error {
    Error::new(ErrorKind::PeerLost, format!("rank {peer} is lost: it gave this rank up"))
        .with_peer(peer)
}

/// The stage that waits for [`Memory::settle`].
pub(super) struct Settle;

impl<N: Fabric, M: Memory> Protocol<N, M> {
    fn transfer(&mut self, id: RequestId) -> Option<(&mut Transfer, &mut PathState)> {
        let State::Moving(key) = self.requests.get(id)?.state else { return None };
        let (transfer, state) = &mut self.transfers[key];
        Some((transfer, state))
    }

    /// The transfer that `peer` names by `id`, if it is one of that peer's.
    fn transfer_named_by(
        &mut self,
        peer: Peer,
        id: u64,
        sending: bool,
    ) -> Option<(&mut Transfer, &mut PathState)> {
        self.transfer(RequestId(id)).filter(|(it, _)| it.peer == peer && it.sending == sending)
    }

    /// The bytes that the open transfers have received from `peer`.
    pub(super) fn bytes_arrived_from(&self, peer: Peer) -> u64 {
        self.transfers
            .iter()
            .filter(|(_, (it, _))| it.peer == peer)
            .map(|(_, (it, _))| it.moved)
            .sum()
    }

    /// Lets the path begin its work, now that both buffers are ready.
    fn start(&mut self, id: RequestId) {
        match self.transfer(id) {
            Some((_, PathState::StagedSender(_))) => self.pump_staged(id),
            Some((_, PathState::Network(_))) => self.start_network(id),
            Some((_, PathState::Copier(_))) => self.copy_directly(id),
            Some((Transfer { sending: true, .. }, PathState::Lender(_))) => self.lend_source(id),
            Some((_, PathState::StagedReceiver(_) | PathState::Lender(_))) | None => {}
        }
    }

    pub(super) fn on_end(
        &mut self,
        peer: Peer,
        id: u64,
        cause: Option<&[u8]>,
    ) -> Result<(), Violation> {
        let id = RequestId(id);
        let Some(request) = self.requests.get(id).filter(|it| it.envelope.peer == peer) else {
            return Ok(());
        };
        match (&request.state, cause.map(|cause| peer_failed(peer, cause))) {
            (&State::Moving(key), failure) => {
                let (transfer, state) = &mut self.transfers[key];
                let awaited = transfer.committed && !state.declares_success(transfer.sending);
                if failure.is_none() && !awaited {
                    return Err("an early end");
                }
                transfer.peer_ended = true;
                state.end_loan();
                match failure {
                    Some(error) => self.fail(id, error),
                    None => self.conclude(id),
                }
            }
            (&State::Offered { offer, .. }, None) => {
                let path = self.staged_path(peer);
                self.end(id, Ok((offer.len, path)));
            }
            (State::Offered { .. } | State::Matched(Arrival::Offer(_)), Some(error)) => {
                self.end(id, Err(error))
            }
            _ => {}
        }
        Ok(())
    }

    /// Fails a transfer. It ends once its buffer is out of use.
    pub(super) fn fail(&mut self, id: RequestId, error: Error) {
        let Some((transfer, _)) = self.transfer(id) else { return };
        transfer.error.get_or_insert(error);
        self.answer_grants(id);
        self.conclude(id);
    }

    /// Fails a transfer whose peer is lost.
    pub(super) fn lose_transfer(&mut self, id: RequestId, error: &Error) {
        // A side that has heard the peer's `End` only awaits its own completions.
        let Some((transfer, state)) = self.transfer(id).filter(|(it, _)| !it.peer_ended) else {
            return;
        };
        transfer.peer_ended = true;
        // A peer that only reads finds out afterwards that its access was revoked.
        if transfer.sending {
            state.end_loan();
        } else if state.is_lent() {
            self.revoking.push(id);
        }
        self.fail(id, error.clone());
    }

    /// Ends the receives whose lost senders can no longer be writing to them.
    pub(super) fn take_back_lent_buffers(&mut self) {
        for id in std::mem::take(&mut self.revoking) {
            let Some(peer) = self.transfer(id).map(|(transfer, _)| transfer.peer) else { continue };
            if self.net.may_be_writing(peer) {
                self.revoking.push(id);
            } else if let Some((_, state)) = self.transfer(id) {
                state.end_loan();
                self.conclude(id);
            }
        }
    }

    /// Fails a request whose buffer never became ready, and with it the other side.
    pub(super) fn abandon(&mut self, id: RequestId, error: Error) {
        let Some(request) = self.requests.get(id) else { return };
        let (Envelope { context, peer, tag }, cause) = (request.envelope, error.to_string());
        match &request.state {
            State::Moving(_) => return self.fail(id, error),
            State::Access => return self.stop_access(id, error),
            &State::Round(sending) => {
                return self.fail_channel(ChannelKey::of(request.envelope, sending), error);
            }
            State::Waiting => {}
            State::Posted(ticket) => drop(self.posted.remove(*ticket)),
            State::Offered { .. } => {
                self.explain(peer, Frame::Cancel { context, tag, send: id.0 }, &cause)
            }
            State::Queued(Queued::Offer { .. } | Queued::Held) => {
                self.set_state(id, State::Queued(Queued::Failed(error)));
                return self.flush_outbox(peer);
            }
            State::Matched(Arrival::Offer(offer)) => {
                self.explain(peer, Frame::End { request: offer.send, failed: true }, &cause);
            }
            State::Matched(Arrival::Eager(payload)) => self.consume(peer, payload.len() as u64),
            _ => return,
        }
        self.end(id, Err(error));
    }

    /// Ends a thing's use of the buffer, with the bytes that it is known to have delivered.
    fn let_go(&mut self, id: RequestId, moved: Result<u64>) {
        let Some((transfer, _)) = self.transfer(id) else { return };
        transfer.touching -= 1;
        match moved {
            Ok(bytes) => {
                transfer.moved += bytes;
                self.conclude(id);
            }
            Err(error) => self.fail(id, error),
        }
    }

    /// Ends a transfer if it has come to its end.
    fn conclude(&mut self, id: RequestId) {
        let Some((transfer, state)) = self.transfer(id) else { return };
        let Transfer { peer, sending, remote, peer_ended, .. } = *transfer;
        let complete = match state.declares_success(sending) {
            true => transfer.moved == transfer.region.len,
            false => peer_ended,
        };
        if transfer.touching > 0 || state.is_lent() || !complete && transfer.error.is_none() {
            return;
        }
        if std::mem::take(&mut transfer.unsettled) {
            transfer.touching += 1;
            return self.spawn(id, 0, Settle);
        }
        let read_peer =
            !sending && matches!(state, PathState::StagedReceiver(_) | PathState::Copier(_));
        let mut outcome =
            transfer.error.take().map_or(Ok((transfer.offer.len, transfer.path)), Err);
        // The sender may have reused the memory that was read.
        if read_peer && outcome.is_ok() && self.net.is_revoked_by(peer) {
            outcome = Err(revoked(peer));
        }
        match &outcome {
            _ if peer_ended => {}
            Ok(_) => self.tell(peer, Frame::End { request: remote, failed: false }),
            Err(error) => {
                let withdrawn = error.kind() == ErrorKind::Cancelled;
                let cause = if withdrawn { WITHDRAWN.to_owned() } else { error.to_string() };
                self.explain(peer, Frame::End { request: remote, failed: true }, &cause);
            }
        }
        self.end(id, outcome.map_err(|error| involving(peer, sending, error)));
    }

    pub(super) fn poll_settle(
        &mut self,
        at: &mut At,
        _: Settle,
        signal: Option<Signal>,
    ) -> Next<Settle> {
        let outcome = match signal {
            Some(Signal::Copied(outcome)) => outcome,
            _ => match self.memory.settle(at.request.0, at.id.to_bits()) {
                Copying::Pending => return Next::Wait(Settle),
                Copying::Done => Ok(()),
            },
        };
        self.let_go(at.request, outcome.map(|()| 0));
        Next::Done
    }
}
