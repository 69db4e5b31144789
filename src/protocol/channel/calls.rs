//! What the program asks of a channel.

use rustc_hash::FxHashSet;

use super::parts::Parts;
use super::{Channel, Round, misuse};
use crate::memory::Memory;
use crate::memory::region::Region;
use crate::protocol::context::ChannelKey;
use crate::protocol::credit::ENTRY_COST;
use crate::protocol::request::{Request, State};
use crate::protocol::wire::Frame;
use crate::protocol::{Protocol, RequestId};
use crate::transport::Fabric;
use crate::{Error, ErrorKind, Result};

impl<N: Fabric, M: Memory> Protocol<N, M> {
    /// `parts` divides the length of `region`, which is touched only between a part's mark and its end.
    /// Cancelling the request closes the channel.
    pub fn open_channel(
        &mut self,
        key: ChannelKey,
        region: Region,
        parts: usize,
    ) -> Result<RequestId> {
        let id = self.requests.next_id()?;
        let state = State::Channel(key.sending);
        self.requests
            .insert(id, Request::new(key.envelope(0), Region::default(), false, true, state));
        let (len, path) = (region.len, self.endpoint(key.peer).eager_path);
        let (messages, open, round, rounds, error, closed) = Default::default();
        let channel = Channel {
            id,
            region,
            parts: Parts::new(parts),
            messages,
            open,
            round,
            rounds,
            path,
            error,
            closed,
        };
        self.channels.open.insert(key, channel);
        if key.sending {
            self.tell(
                key.peer,
                Frame::OpenChannel { context: key.context, len, parts: parts as u32 },
            );
            self.channels.news.entry(key).or_default().opened = Some((len, parts as u32));
        }
        self.advance_channel(key);
        Ok(id)
    }

    /// Gives a channel that has not been started, and whose parts are short, another buffer of its length.
    pub fn rebind_channel(&mut self, key: ChannelKey, region: Region) {
        if let Some(channel) = self.channels.open.get_mut(&key) {
            let len = region.len / channel.messages.len().max(1) as u64;
            (0..)
                .zip(&mut channel.messages)
                .for_each(|(nth, it)| it.region = region.range(nth * len, len));
            channel.region = region;
        }
    }

    /// Begins a round, which ends when every part has moved once. With `whole`, it marks them all.
    /// `tag` is only for its status.
    pub fn start_round(
        &mut self,
        key: ChannelKey,
        tag: u32,
        whole: bool,
        ready: bool,
    ) -> Result<RequestId> {
        // Short rounds end with no pass, so credit may be waiting to be read.
        let cost = |it: &Channel| it.region.len + it.parts.len() as u64 * ENTRY_COST;
        let cost = self.channels.open.get(&key).filter(|_| key.sending).map_or(0, cost);
        if cost > self.endpoint(key.peer).credit.available {
            self.progress();
        }
        let id = self.requests.next_id()?;
        let channel = self.channels.open.get_mut(&key).filter(|it| it.round.is_none());
        let channel =
            channel.ok_or_else(|| misuse("the channel's last round has not ended".into()))?;
        let count = channel.parts.len();
        let (early, unmarked) =
            if whole { (Vec::from_iter(0..count), 0) } else { (Vec::new(), count) };
        (channel.round, channel.rounds) = (
            Some(Round { id, early: Some(early), unmarked, held: FxHashSet::default() }),
            channel.rounds + 1,
        );
        let state = State::Round(key.sending);
        self.requests.insert(
            id,
            Request::new(key.envelope(tag as usize), Region::default(), key.sending, ready, state),
        );
        if ready {
            self.begin_round(key)
        } else {
            self.advance_channel(key)
        }
        Ok(id)
    }

    /// Marks the parts that have waited for the work queued before their round.
    pub(in crate::protocol) fn begin_round(&mut self, key: ChannelKey) {
        if let Some(Channel { round: Some(round), parts, .. }) = self.channels.open.get_mut(&key) {
            round.early.take().into_iter().flatten().for_each(|part| parts.mark(part));
        }
        self.advance_channel(key);
    }

    /// Lets `part` move in the present round: now if it is `ready`, and else after
    /// [`part_ready`](Self::part_ready).
    pub fn mark_in_round(&mut self, key: ChannelKey, part: usize, ready: bool) -> Result<()> {
        let channel = self.channel_with(key, part)?;
        channel.error.clone().map_or(Ok(()), Err)?;
        let marked = channel.parts.counts(part).0 == channel.rounds;
        let round = channel
            .round
            .as_mut()
            .ok_or_else(|| misuse("the channel has not been started".into()))?;
        if marked
            || round.held.contains(&part)
            || round.early.as_ref().is_some_and(|early| early.contains(&part))
        {
            return Err(misuse(format!("part {part} is ready already")));
        }
        if !ready {
            round.held.insert(part);
            return Ok(());
        }
        round.unmarked -= 1;
        match &mut round.early {
            Some(early) => early.push(part),
            None => self.mark(key, part),
        }
        Ok(())
    }

    /// Says that the work before a held part has finished, or failed.
    pub fn part_ready(&mut self, key: ChannelKey, part: usize, outcome: Result<()>) {
        let round = self.channels.open.get_mut(&key).and_then(|channel| channel.round.as_mut());
        if round.is_some_and(|round| round.held.remove(&part))
            && let Err(error) = outcome.and_then(|()| self.mark_in_round(key, part, true))
        {
            self.fail_channel(key, error);
        }
    }

    /// Adds a transfer of `part`, outside any round.
    pub fn mark(&mut self, key: ChannelKey, part: usize) {
        self.channels.open.entry(key).and_modify(|channel| channel.parts.mark(part));
        self.advance_channel(key);
    }

    fn channel_with(&mut self, key: ChannelKey, part: usize) -> Result<&mut Channel> {
        let channel = self.channels.open.get_mut(&key);
        let channel =
            channel.ok_or_else(|| Error::new(ErrorKind::ShutDown, "this rank has shut down"))?;
        match channel.parts.len() {
            count if part >= count => {
                Err(misuse(format!("there is no part {part}: the channel has {count}")))
            }
            _ => Ok(channel),
        }
    }

    /// Whether `part` has moved in the latest round, and whether nothing uses its bytes now.
    pub fn part_state(&mut self, key: ChannelKey, part: usize) -> Result<(bool, bool)> {
        let channel = self.channel_with(key, part)?;
        let (marked, done) = channel.parts.counts(part);
        let early = channel.round.as_ref().is_some_and(|round| round.early.is_some());
        match &channel.error {
            Some(error) if done < channel.rounds => Err(error.clone()),
            _ => Ok((done == channel.rounds, marked == done && !early)),
        }
    }

    /// How many transfers of `part` have ended.
    pub fn transfers_of(&self, key: ChannelKey, part: usize) -> Option<u64> {
        Some(self.channels.open.get(&key)?.parts.counts(part).1)
    }

    /// Whether a round is open.
    pub fn is_in_round(&self, key: ChannelKey) -> bool {
        self.channels.open.get(&key).is_some_and(|channel| channel.round.is_some())
    }

    /// Why the channel has ended, once nothing uses its buffer.
    pub fn channel_error(&self, key: ChannelKey) -> Option<Error> {
        let shut_down = || Some(Error::new(ErrorKind::ShutDown, "this rank has shut down"));
        self.channels
            .open
            .get(&key)
            .map_or_else(shut_down, |it| it.error.clone().filter(|_| it.open == 0))
    }

    /// Ends a channel for good, and stops its messages.
    pub fn fail_channel(&mut self, key: ChannelKey, error: Error) {
        let Some(channel) = self.channels.open.get_mut(&key).filter(|it| it.error.is_none()) else {
            return;
        };
        channel.error = Some(error.clone());
        for request in Vec::from_iter(channel.messages.iter().filter_map(|it| it.request)) {
            self.abort(request, error.clone());
        }
        if !key.sending {
            self.tell_closed(key, &error);
        }
        self.advance_channel(key);
    }

    /// Closes a channel. A round whose parts are all marked may finish first, unless it receives.
    pub(in crate::protocol) fn close_channel(&mut self, key: ChannelKey) {
        self.channels.open.entry(key).and_modify(|channel| channel.closed = true);
        self.advance_channel(key);
    }
}
