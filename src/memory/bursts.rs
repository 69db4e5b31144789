//! Gathers the short copies that begin together, or that would wait for each other anyway, so that they
//! share one launch and one event.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::copy_streams::{CopyStreams, Direction};
use crate::Result;
use crate::accelerator::{MAX_BURST, SHARED_CALL_FROM, ShortCopy};
use crate::types::Token;

/// While a stream has this many entries, the device has work for as long as the host needs to add one.
const BUSY: usize = 2;

/// A longer copy to or from the host takes the bus for longer than its call takes the host.
const LONGEST_WITH_HOST: u64 = 64 << 10;

/// A burst to or from the host ends at this length, so that its first messages need not wait long.
const BYTES_WITH_HOST: u64 = 1 << 20;

/// One device's gathered copies.
#[derive(Default)]
pub(super) struct Bursts {
    /// By direction.
    gathered: [Gathered; 3],
    /// The other copies of each launched burst, by the token of its last.
    riders: FxHashMap<Token, Vec<Token>>,
    contention: Contention,
}

#[derive(Default)]
struct Gathered {
    copies: Vec<ShortCopy>,
    tokens: Vec<Token>,
    bytes: u64,
    /// Whether a copy has come since the last flush.
    grown: bool,
}

impl Bursts {
    /// Takes `copy` into the next burst, unless it is too long.
    ///
    /// # Safety
    /// Its ends are as [`Accelerator::copy_many`](crate::accelerator::Accelerator::copy_many) requires,
    /// until `token` has been reported.
    pub unsafe fn gather(
        &mut self,
        streams: &mut CopyStreams,
        direction: Direction,
        copy: ShortCopy,
        token: Token,
    ) -> bool {
        let (longest, most) = match direction {
            Direction::OnDevice => (ShortCopy::LONGEST, u64::MAX),
            _ => (LONGEST_WITH_HOST, BYTES_WITH_HOST),
        };
        if !(1..=longest).contains(&copy.len) {
            return false;
        }
        let Gathered { copies, tokens, bytes, grown, .. } = &mut self.gathered[direction as usize];
        *grown = true;
        copies.push(copy);
        tokens.push(token);
        *bytes += copy.len;
        if copies.len() == MAX_BURST || *bytes >= most {
            self.launch(streams, direction);
        }
        true
    }

    /// See [`Memory::flush`](super::Memory::flush). A burst also waits while its stream is busy.
    pub fn flush(&mut self, streams: &mut CopyStreams, more: bool) {
        for direction in Direction::ALL {
            let Gathered { tokens, grown, .. } = &mut self.gathered[direction as usize];
            let growing = std::mem::take(grown) && more;
            if !tokens.is_empty() && !growing && streams.pending(direction) < BUSY {
                self.launch(streams, direction);
            }
        }
    }

    /// Queues what has been gathered for `direction`.
    pub fn launch(&mut self, streams: &mut CopyStreams, direction: Direction) {
        let Gathered { copies, tokens, bytes, .. } = &mut self.gathered[direction as usize];
        let Some(last) = tokens.pop() else { return };
        let hosts =
            [matches!(direction, Direction::ToHost), matches!(direction, Direction::FromHost)];
        let (device, stream) = (&streams.device, streams.stream(direction));
        // Only copies from the host have a choice.
        let contended = hosts[1]
            && copies.len() >= SHARED_CALL_FROM
            && !self.contention.try_sharing(last, Instant::now());
        // SAFETY: the promise made to `gather`.
        let queued = unsafe { device.copy_many(stream, hosts, copies, contended) };
        let prompt = copies.last().is_some_and(|it| direction.suits_prompt_event(it.len));
        copies.clear();
        *bytes = 0;
        streams.report(direction, last, queued, prompt);
        if !tokens.is_empty() {
            self.riders.insert(last, std::mem::take(tokens));
        }
    }

    /// Like [`CopyStreams::poll`].
    pub fn poll(&mut self, streams: &mut CopyStreams, ended: &mut Vec<(Token, Result<()>)>) {
        let (first, asked) = (ended.len(), self.contention.watched.map(|_| Instant::now()));
        streams.poll(ended);
        if let Some(asked) = asked {
            self.contention.review(asked, ended[first..].iter().map(|(token, _)| *token));
        }
        if !self.riders.is_empty() {
            for (token, outcome) in ended.split_off(first) {
                let all = self.riders.remove(&token).into_iter().flatten().chain([token]);
                ended.extend(all.map(|token| (token, outcome.clone())));
            }
        }
    }
}

/// Notices that bursts wait for another process to give up the device. A call for each copy, which does
/// not, is then sooner.
#[derive(Default)]
struct Contention {
    /// A burst that has not ended, and when it was launched.
    watched: Option<(Token, Instant)>,
    last_late: Option<Instant>,
    paused_until: Option<Instant>,
}

impl Contention {
    /// Less than a GPU takes to switch between processes, and more than any burst takes by itself.
    const LATE: Duration = Duration::from_micros(120);

    /// One late burst may have won the device for this process. A second within this time has not.
    const REPEATED: Duration = Duration::from_millis(5);

    const PAUSE: Duration = Duration::from_millis(100);

    /// Whether the burst `token` should be one call.
    fn try_sharing(&mut self, token: Token, now: Instant) -> bool {
        if self.paused_until.is_some_and(|until| now < until) {
            return false;
        }
        self.watched.get_or_insert((token, now));
        true
    }

    /// Takes the copies that had `ended` when the device was `asked`.
    fn review(&mut self, asked: Instant, mut ended: impl Iterator<Item = Token>) {
        let Some((token, launched)) = self.watched else { return };
        if ended.any(|ended| ended == token) {
            self.watched = None;
        } else if asked > launched + Self::LATE {
            self.watched = None;
            let last = self.last_late.replace(asked);
            if last.is_some_and(|last| launched < last + Self::REPEATED) {
                self.paused_until = Some(asked + Self::PAUSE);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bursts_that_are_late_twice_in_a_short_time_bring_a_pause() {
        let (mut contention, start) = (Contention::default(), Instant::now());
        let mut burst = |launched, asked, has_ended: bool| {
            let at = |micros| start + Duration::from_micros(micros);
            let shared = contention.try_sharing(7, at(launched));
            contention.review(at(asked), has_ended.then_some(7).into_iter());
            shared
        };
        // The host may have been away, so an end that is seen late says nothing.
        assert!(burst(0, 900, true) && burst(1000, 1900, true));
        assert!(burst(2000, 2200, false) && burst(20_000, 20_200, false));
        assert!(burst(20_300, 20_310, true) && burst(20_400, 20_600, false));
        assert!(!burst(20_700, 20_710, true) && !burst(120_000, 120_010, true));
        assert!(burst(121_000, 121_010, true));
    }
}
