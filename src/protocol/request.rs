//! Requests, their states, and the table that holds them.

use super::context;
use super::matching::{Envelope, Ticket};
use super::wire::{Key, Offer};
use crate::memory::pool::Slot;
use crate::memory::region::Region;
use crate::types::Peer;
use crate::{Error, ErrorKind, Path, Result};

/// A receive's index is its transfer id on the network, which has this many values.
const MAX_REQUESTS: usize = 1 << 24;

/// Names a request. It is safe to look up a stale one, or one that a peer made up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RequestId(pub(super) u64);

impl RequestId {
    #[inline]
    pub(super) fn index(self) -> u32 {
        self.0 as u32
    }
}

/// How a request ended well. `len` is the whole message's, and may exceed a receive's `room`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Delivery {
    pub envelope: Envelope,
    pub len: u64,
    pub room: u64,
    pub path: Path,
    pub sent: bool,
}

impl Delivery {
    /// The error of a receive that was too short.
    #[inline(always)]
    pub fn truncation(&self) -> Option<Error> {
        (self.len > self.room)
            .then(|| truncated(self.envelope.peer, self.envelope.tag, self.len, self.room))
    }
}

#[cold]
fn truncated(peer: u32, tag: u32, len: u64, room: u64) -> Error {
    let message = format!(
        "the message from rank {peer} with tag {tag} has {len} bytes, but the receive buffer \
                 only {room}; use a longer buffer, or `mprobe` to learn the length first"
    );
    Error::new(ErrorKind::Truncated, message).with_peer(peer)
}

/// A message as its receiver first sees it.
#[derive(Debug)]
pub(super) enum Arrival {
    Eager(Box<[u8]>),
    Offer(Offer),
    /// It fails the receive that it matches, so that later messages keep their places.
    Failed(Error),
}

impl Arrival {
    pub fn len(&self) -> u64 {
        match self {
            Self::Eager(payload) => payload.len() as u64,
            Self::Offer(offer) => offer.len,
            Self::Failed(_) => 0,
        }
    }
}

#[derive(Debug)]
pub(super) struct Request {
    /// A receive's wildcards are filled in when it matches.
    pub envelope: Envelope,
    pub region: Region,
    pub sending: bool,
    /// Whether the device work queued before the call has finished.
    pub ready: bool,
    /// Whether its end is announced in [`Protocol::ended`](super::Protocol::ended).
    pub watched: bool,
    pub state: State,
}

#[derive(Debug)]
pub(super) enum State {
    /// A send whose envelope waits its turn in the endpoint's outbox.
    Queued(Queued),
    /// A send that awaits an answer. `starved` is as in [`Queued::Offer`].
    Offered {
        offer: Offer,
        starved: Option<u64>,
    },
    Posted(Ticket),
    /// A message that a matched probe took, and that has no buffer yet.
    Claimed(Arrival),
    /// A receive that awaits its buffer's readiness, a staging slot or the sender's ring.
    Matched(Arrival),
    /// An eager payload of this length is on its way to the device.
    Unloading(u64),
    /// A rendezvous under way, and its key in the table of transfers.
    Moving(usize),
    /// It stands for a whole collective, whose sends and receives are requests of their own.
    Collective(context::Key),
    /// A one-sided read or write.
    Access,
    /// Memory that peers may read or write.
    Registered(Key),
    /// A persistent channel, or one round of it, and whether it sends.
    Channel(bool),
    Round(bool),
    /// A wait for something other than data: a peer, or a message to probe.
    Waiting,
    Ended(Result<Delivery>),
}

#[derive(Debug)]
pub(super) enum Queued {
    /// `starved` is when it was found that it could not go eagerly, though small enough.
    Offer {
        starved: Option<u64>,
    },
    /// Small enough to go eagerly, and waiting to hear whether it gets the credit.
    AwaitingCredit,
    /// Small enough too, and waiting to hear whether its buffer is ready.
    Held,
    /// Eager from host memory. Like the two below, it has paid its credit.
    Host,
    /// Eager, and on its way from the device.
    Copying,
    Staged(Slot, Result<()>),
    /// Its buffer never became ready.
    Failed(Error),
}

#[derive(Default)]
pub(super) struct Requests {
    entries: Vec<(u32, Option<Request>)>,
    vacant: Vec<u32>,
    /// How many have not ended.
    pub open: usize,
}

impl Requests {
    /// The id that the next [`insert`](Self::insert) will give.
    #[inline(always)]
    pub fn next_id(&mut self) -> Result<RequestId> {
        let index = match self.vacant.last() {
            Some(&index) => index,
            None => self.grow()?,
        };
        Ok(RequestId(u64::from(self.entries[index as usize].0) << 32 | u64::from(index)))
    }

    #[inline(always)]
    pub fn insert(&mut self, id: RequestId, request: Request) {
        self.insert_with(id, || request);
    }

    /// Finds the entry first, so that the request can be built there.
    #[inline(always)]
    pub fn insert_with(&mut self, id: RequestId, make: impl FnOnce() -> Request) {
        self.vacant.pop();
        let (place, request) = (&mut self.entries[id.index() as usize].1, make());
        self.open += usize::from(!matches!(request.state, State::Ended(_)));
        // The entry is empty, and dropping it would cost a copy of the request.
        std::mem::forget(place.replace(request));
    }

    fn grow(&mut self) -> Result<u32> {
        let index = self.entries.len();
        if index == MAX_REQUESTS {
            let problem = format!("{MAX_REQUESTS} requests are open; wait for some of them first");
            return Err(Error::new(ErrorKind::System, problem));
        }
        self.entries.push((0, None));
        self.vacant.push(index as u32);
        Ok(index as u32)
    }

    #[inline]
    pub fn get(&self, id: RequestId) -> Option<&Request> {
        let (generation, request) = self.entries.get(id.index() as usize)?;
        request.as_ref().filter(|_| u64::from(*generation) == id.0 >> 32)
    }

    #[inline]
    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Request> {
        let (generation, request) = self.entries.get_mut(id.index() as usize)?;
        request.as_mut().filter(|_| u64::from(*generation) == id.0 >> 32)
    }

    /// Removes a request that has ended.
    #[inline(always)]
    pub fn take_ended(&mut self, id: RequestId) -> Option<Result<Delivery>> {
        let State::Ended(outcome) = &self.get(id)?.state else { return None };
        let outcome = outcome.clone();
        let (generation, request) = &mut self.entries[id.index() as usize];
        (*generation, *request) = (generation.wrapping_add(1), None);
        self.vacant.push(id.index());
        Some(outcome)
    }

    /// Removes a request on a contiguous buffer that has ended well and whole.
    #[inline(always)]
    pub fn take_delivered(&mut self, id: RequestId) -> Option<Delivery> {
        let (generation, place) = self.entries.get_mut(id.index() as usize)?;
        let Some(Request { state: State::Ended(Ok(delivery)), region, .. }) = place else {
            return None;
        };
        let delivery = *delivery;
        if u64::from(*generation) != id.0 >> 32
            || region.layout.is_some()
            || delivery.len > delivery.room
        {
            return None;
        }
        *generation = generation.wrapping_add(1);
        // It owns nothing, and finding that out again is a call.
        std::mem::forget(place.take());
        self.vacant.push(id.index());
        Some(delivery)
    }

    /// The requests that have not ended.
    pub fn open(&self) -> impl Iterator<Item = (RequestId, &Request)> {
        self.entries.iter().zip(0..).filter_map(|((generation, request), index)| {
            let request = request.as_ref().filter(|it| !matches!(it.state, State::Ended(_)))?;
            Some((RequestId(u64::from(*generation) << 32 | index), request))
        })
    }
}

impl Request {
    #[inline(always)]
    pub fn new(
        envelope: Envelope,
        region: Region,
        sending: bool,
        ready: bool,
        state: State,
    ) -> Self {
        Self { envelope, region, sending, ready, watched: false, state }
    }
}

/// The most bytes of a cause that are sent, or kept.
pub(super) const MAX_CAUSE: usize = 1024;

/// The cause that a receiver is given for a send that was cancelled after it had matched.
pub(super) const WITHDRAWN: &str = "it withdrew the send";

pub(super) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the request was cancelled")
}

fn quoting(kind: ErrorKind, peer: Peer, what: &str, cause: &[u8]) -> Error {
    let cause = String::from_utf8_lossy(&cause[..cause.len().min(MAX_CAUSE)]);
    Error::new(kind, format!("rank {peer} {what} the transfer: {cause}")).with_peer(peer)
}

pub(super) fn peer_failed(peer: Peer, cause: &[u8]) -> Error {
    quoting(ErrorKind::PeerFailed, peer, "gave up", cause)
}

pub(super) fn peer_refused(peer: Peer, cause: &[u8]) -> Error {
    quoting(ErrorKind::Refused, peer, "refused", cause)
}

/// Names the peer in an error of this rank's own.
pub(super) fn involving(peer: Peer, sending: bool, error: Error) -> Error {
    if error.peer().is_some() {
        return error;
    }
    let doing = if sending { "sending to" } else { "receiving from" };
    Error::new(error.kind(), format!("while {doing} rank {peer}: {error}")).with_peer(peer)
}
