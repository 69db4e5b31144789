//! Persistent channels: one buffer that goes to one peer again and again, whole or in parts.
//!
//! A channel has a context of its own, which both sides work out alike, so it is matched once. Each of
//! the sender's parts is a message whose tag is its number. A long one is offered before it is ready, as
//! soon as its last transfer has ended. Its path is then agreed on while the program still computes.
//!
//! Any failure ends the channel for good. Each side then sends one `CloseChannel`: the sender after its last
//! message, and the receiver at once, since it may have lent its buffer for an offer ahead.

mod calls;
mod parts;

use rustc_hash::{FxHashMap, FxHashSet};

use self::parts::Parts;
use super::children::Parent;
use super::context::ChannelKey;
use super::request::{State, involving, peer_failed};
use super::wire::Frame;
use super::{Delivery, Envelope, Operand, Protocol, RequestId, Violation};
use crate::memory::Memory;
use crate::memory::region::Region;
use crate::transport::Fabric;
use crate::types::Peer;
use crate::{Error, ErrorKind, Path, Result};

/// The most parts of one channel.
pub(crate) const MAX_PARTS: usize = 1 << 16;

/// A shorter message is not offered ahead, since it will probably go eagerly.
const OFFERED_AHEAD_FROM: u64 = 8 * 1024 + 1;

impl ChannelKey {
    pub(super) fn of(Envelope { peer, context, .. }: Envelope, sending: bool) -> Self {
        Self { peer, context, sending }
    }

    fn envelope(self, message: usize) -> Envelope {
        Envelope { context: self.context, peer: self.peer, tag: message as u32 }
    }
}

struct Message {
    region: Region,
    request: Option<RequestId>,
    /// Whether the request is an offer ahead. Its failure is not the channel's, whose present round may
    /// still end well.
    ahead: bool,
}

/// One start of a channel.
struct Round {
    id: RequestId,
    /// The parts to mark once its buffer is ready. `None` from then on.
    early: Option<Vec<usize>>,
    unmarked: usize,
    /// The parts that the program has made ready, and that wait for their stream.
    held: FxHashSet<usize>,
}

struct Channel {
    /// Ends once the program has closed the channel, and nothing uses the buffer.
    id: RequestId,
    region: Region,
    parts: Parts,
    /// Empty until the sender's partitioning is known.
    messages: Vec<Message>,
    /// How many messages have a request.
    open: usize,
    round: Option<Round>,
    rounds: u64,
    path: Path,
    /// Once this is set, no message begins.
    error: Option<Error>,
    closed: bool,
}

/// What has passed about a channel, which may not exist here yet or any more.
#[derive(Default)]
struct News {
    /// The sender's length and number of parts.
    opened: Option<(u64, u32)>,
    /// Why the peer's end has closed.
    peer_closed: Option<Error>,
    told_closed: bool,
}

#[derive(Default)]
pub(super) struct Channels {
    open: FxHashMap<ChannelKey, Channel>,
    news: FxHashMap<ChannelKey, News>,
}

impl Channels {
    pub fn forget(&mut self, peer: Peer) {
        self.news.retain(|key, _| key.peer != peer);
    }

    /// Whether a message is for a channel that has closed here.
    pub fn refuses(&self, Envelope { context, peer, .. }: Envelope) -> bool {
        !self.news.is_empty()
            && self
                .news
                .get(&ChannelKey { peer, context, sending: false })
                .is_some_and(|it| it.told_closed)
    }
}

fn misuse(problem: String) -> Error {
    Error::new(ErrorKind::InvalidBuffer, problem)
}

/// What follows from the program's [`calls`], and from the peer's frames.
impl<N: Fabric, M: Memory> Protocol<N, M> {
    pub(super) fn on_open_channel(
        &mut self,
        peer: Peer,
        context: u64,
        len: u64,
        parts: u32,
    ) -> Result<(), Violation> {
        let key = ChannelKey { peer, context, sending: false };
        let sane = (1..=MAX_PARTS).contains(&(parts as usize)) && len.is_multiple_of(parts.into());
        if !sane
            || self.channels.news.entry(key).or_default().opened.replace((len, parts)).is_some()
        {
            return Err("a channel that cannot be");
        }
        self.advance_channel(key);
        Ok(())
    }

    pub(super) fn on_close_channel(
        &mut self,
        peer: Peer,
        context: u64,
        by_sender: bool,
        cause: &[u8],
    ) {
        let key = ChannelKey { peer, context, sending: !by_sender };
        let news = self.channels.news.entry(key).or_default();
        news.peer_closed = Some(peer_failed(peer, cause));
        if news.told_closed && !self.channels.open.contains_key(&key) {
            self.channels.news.remove(&key);
        }
        let messages = self.channels.open.get(&key).into_iter().flat_map(|it| &it.messages);
        for offer in Vec::from_iter(messages.filter(|it| it.ahead).filter_map(|it| it.request)) {
            self.abort(offer, peer_failed(peer, cause));
        }
        self.review_waiting_messages(key);
    }

    /// Lets the channels of `peer` know that it has gone.
    pub(super) fn depart_channels(&mut self, peer: Peer) {
        self.channels.news.retain(|key, news| key.peer != peer || !news.told_closed);
        for key in Vec::from_iter(self.channels.open.keys().copied().filter(|key| key.peer == peer))
        {
            self.advance_channel(key);
        }
    }

    /// Fails a channel that waits for what its closed peer will never do.
    fn review_waiting_messages(&mut self, key: ChannelKey) {
        let unmatched = |message: &Message| {
            let state = message.request.and_then(|id| Some(&self.requests.get(id)?.state));
            !message.ahead && matches!(state, Some(State::Posted(_) | State::Offered { .. }))
        };
        let waits =
            self.channels.open.get(&key).is_some_and(|it| it.messages.iter().any(unmatched));
        match self.channels.news.get(&key).and_then(|news| news.peer_closed.clone()) {
            Some(error) if waits => self.fail_channel(key, error),
            _ => self.advance_channel(key),
        }
    }

    pub(super) fn on_message_ended(
        &mut self,
        key: ChannelKey,
        message: usize,
        outcome: Result<Delivery>,
    ) {
        let Some(channel) = self.channels.open.get_mut(&key) else { return };
        let Message { region, request, ahead } = &mut channel.messages[message];
        (*request, channel.open) = (None, channel.open - 1);
        match outcome {
            _ if *ahead => {}
            Ok(delivery) if delivery.len != region.len => {
                self.fail_channel(
                    key,
                    peer_failed(key.peer, b"it sent a part of the wrong length"),
                );
            }
            // The peer may have closed its end since, which does not undo this.
            Ok(delivery) => {
                channel.path = delivery.path;
                channel.parts.message_ended(message);
                self.offer_ahead(key, message);
            }
            Err(error) => self.fail_channel(key, error),
        }
        self.advance_channel(key);
    }

    fn offer_ahead(&mut self, key: ChannelKey, message: usize) {
        let long =
            |it: &Channel| it.messages[message].region.len >= OFFERED_AHEAD_FROM && !it.closed;
        if key.sending && self.channels.open.get(&key).is_some_and(long) {
            self.launch(key, message, false);
        }
    }

    /// Starts the send or receive of a message, or makes ready the one that was offered ahead.
    fn launch(&mut self, key: ChannelKey, message: usize, ready: bool) {
        let Some(channel) = self.channels.open.get_mut(&key).filter(|it| it.error.is_none()) else {
            return;
        };
        let Message { region, request, ahead } = &mut channel.messages[message];
        *ahead = !ready;
        if let Some(offered) = *request {
            return self.buffer_ready(offered, Ok(()));
        }
        let (envelope, operand) =
            (key.envelope(message), Operand { region: region.clone(), ready });
        let peer_closed = self.channels.news.get(&key).and_then(|news| news.peer_closed.clone());
        if key.sending
            && operand.region.len < OFFERED_AHEAD_FROM
            && peer_closed.is_none()
            && let Some(from) = operand.region.host_span()
            && let Some(path) = self.fast_send(envelope, from)
            && let Some(channel) = self.channels.open.get_mut(&key)
        {
            channel.path = path;
            return channel.parts.message_ended(message);
        }
        let request =
            match peer_closed.filter(|_| key.sending || self.unexpected.peek(envelope).is_none()) {
                Some(error) => Err(error),
                None if key.sending => self.start_send(envelope, operand, false),
                None => self.recv(envelope, operand),
            };
        match (request, self.channels.open.get_mut(&key)) {
            (Ok(request), Some(channel)) => {
                (channel.messages[message].request, channel.open) =
                    (Some(request), channel.open + 1);
                self.adopt(request, Parent::Channel(key, message));
            }
            (outcome, _) => outcome
                .err()
                .filter(|_| ready)
                .into_iter()
                .for_each(|error| self.fail_channel(key, error)),
        }
    }

    /// Cuts the buffer as the sender does, once that is known.
    fn learn_partitioning(&mut self, key: ChannelKey) -> Result<()> {
        let news = self.channels.news.get(&key);
        let (opened, peer_closed) =
            (news.and_then(|it| it.opened), news.and_then(|it| it.peer_closed.clone()));
        let Some((len, count)) = opened else {
            return peer_closed.or(self.endpoint(key.peer).gone.clone()).map_or(Ok(()), Err);
        };
        let Some(Channel { region, messages, parts, .. }) = self.channels.open.get_mut(&key) else {
            return Ok(());
        };
        if len != region.len {
            let problem =
                format!("the channel's sender has {len} bytes, but its receiver {}", region.len);
            return Err(misuse(problem));
        }
        let (count, each) = (u64::from(count), len / u64::from(count));
        messages.extend((0..count).map(|nth| Message {
            region: region.range(nth * each, each),
            request: None,
            ahead: false,
        }));
        parts.set_messages(count as usize);
        (0..count as usize).for_each(|message| self.offer_ahead(key, message));
        Ok(())
    }

    /// Starts the messages that are due, and ends the round and the channel if it is time.
    fn advance_channel(&mut self, key: ChannelKey) {
        if self
            .channels
            .open
            .get(&key)
            .is_some_and(|it| it.messages.is_empty() && it.error.is_none())
            && let Err(error) = self.learn_partitioning(key)
        {
            return self.fail_channel(key, error);
        }
        while let Some(message) =
            self.channels.open.get_mut(&key).and_then(|it| it.parts.due.pop_front())
        {
            self.launch(key, message, true);
        }
        let Some(channel) = self.channels.open.get_mut(&key) else { return };
        self.news += 1;
        let moved = |round: &mut Round| {
            round.unmarked == 0 && round.early.is_none() && channel.parts.busy == 0
        };
        if let Some(round) = channel.round.take_if(moved) {
            let outcome = Ok((channel.region.len, channel.path));
            self.end_uncounted(round.id, outcome);
            return self.advance_channel(key);
        }
        let finishing =
            key.sending && channel.round.as_ref().is_some_and(|round| round.unmarked == 0);
        match channel.error.clone() {
            Some(error) if channel.open == 0 => self.wind_up(key, error),
            None if channel.closed && !finishing => {
                self.fail_channel(key, Error::new(ErrorKind::Cancelled, "the channel was closed"));
            }
            _ => {}
        }
    }

    fn tell_closed(&mut self, key: ChannelKey, error: &Error) {
        let ChannelKey { peer, context, sending } = key;
        if !std::mem::replace(&mut self.channels.news.entry(key).or_default().told_closed, true) {
            self.explain(
                peer,
                Frame::CloseChannel { context, by_sender: sending },
                &error.to_string(),
            );
            if !sending {
                self.discard_messages(peer, &error.to_string(), |it, _| it.context == context);
            }
        }
    }

    /// Ends what is left of a failed channel, whose buffer is out of use.
    fn wind_up(&mut self, key: ChannelKey, error: Error) {
        let Some(channel) = self.channels.open.get_mut(&key) else { return };
        let (round, id, closed) = (channel.round.take(), channel.id, channel.closed);
        round.into_iter().for_each(|it| {
            self.end_uncounted(it.id, Err(involving(key.peer, key.sending, error.clone())))
        });
        self.tell_closed(key, &error);
        let heard = self.channels.news.get(&key).is_some_and(|news| news.peer_closed.is_some());
        if closed {
            self.channels.open.remove(&key);
            self.end_uncounted(id, Ok((0, Path::Own)));
            if heard || self.endpoint(key.peer).gone.is_some() {
                self.channels.news.remove(&key);
            }
        }
    }
}
