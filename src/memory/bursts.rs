//! Gathers the short copies that begin together, or that would wait for each other anyway, so that they
//! share one launch and one event.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::copy_streams::{CopyStreams, Direction};
use crate::accelerator::{MAX_BURST, SHARED_CALL_FROM, ShortCopy};
use crate::types::Token;
use crate::{Error, Result};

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
    /// Those that are not queued yet.
    copies: Vec<ShortCopy>,
    /// Of all that have no event yet, queued or not.
    tokens: Vec<Token>,
    /// Why one of those could not be queued.
    failure: Option<Error>,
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
    ///
    /// While a user's stream is `parked`, a lone on-device copy gets its event only at the next flush.
    /// The other copy of an exchange mostly comes while the first is being queued, and then shares it.
    pub fn flush(&mut self, streams: &mut CopyStreams, more: bool, parked: bool) {
        for direction in Direction::ALL {
            let Gathered { copies, tokens, grown, .. } = &mut self.gathered[direction as usize];
            let growing = std::mem::take(grown) && more;
            if tokens.is_empty() || growing || streams.pending(direction) >= BUSY {
                continue;
            }
            match (direction, copies.len(), tokens.len()) {
                (Direction::OnDevice, 1, 1) if parked => self.queue(streams, direction),
                _ => self.launch(streams, direction),
            }
        }
    }

    /// Queues what has been gathered for `direction`, and one event for all of it.
    pub fn launch(&mut self, streams: &mut CopyStreams, direction: Direction) {
        let Gathered { copies, tokens, .. } = &self.gathered[direction as usize];
        let Some(&last) = tokens.last() else { return };
        // The event follows the last copy, so the others' lengths do not matter.
        let prompt = copies.last().is_none_or(|it| direction.suits_prompt_event(it.len));
        self.queue(streams, direction);
        let Gathered { tokens, failure, .. } = &mut self.gathered[direction as usize];
        streams.report(direction, last, failure.take().map_or(Ok(()), Err), prompt);
        tokens.pop();
        if !tokens.is_empty() {
            self.riders.insert(last, std::mem::take(tokens));
        }
    }

    fn queue(&mut self, streams: &CopyStreams, direction: Direction) {
        let Gathered { copies, tokens, failure, bytes, .. } =
            &mut self.gathered[direction as usize];
        let Some(&last) = tokens.last().filter(|_| !copies.is_empty()) else { return };
        let hosts =
            [matches!(direction, Direction::ToHost), matches!(direction, Direction::FromHost)];
        let (device, stream) = (&streams.device, streams.stream(direction));
        // Only copies from the host have a choice.
        let contended = hosts[1]
            && copies.len() >= SHARED_CALL_FROM
            && !self.contention.try_sharing(last, Instant::now());
        // SAFETY: the promise made to `gather`.
        if let Err(error) = unsafe { device.copy_many(stream, hosts, copies, contended) } {
            failure.get_or_insert(error);
        }
        copies.clear();
        *bytes = 0;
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
    use crate::accelerator::Placement;
    use crate::accelerator::contract::rig::Rig;
    use crate::accelerator::contract::tests;

    mod emulated {
        super::tests! {
            emulated,
            #[cfg(test)],
            super::{a_lone_copy_runs_before_it_has_an_event, a_copy_that_was_refused_fails_its_burst},
        }
    }

    mod cuda {
        super::tests! {
            cuda,
            #[ignore = "needs an NVIDIA GPU"],
            super::{a_lone_copy_runs_before_it_has_an_event},
        }
    }

    /// On-device copies while a user's stream is parked.
    struct Exchange(Bursts, CopyStreams);

    impl Exchange {
        fn new(rig: &Rig) -> Self {
            Self(Bursts::default(), CopyStreams::new(rig.device().clone()).unwrap())
        }

        /// Makes a pass, in which one byte may be copied. Gives the number of events after it.
        fn pass(&mut self, copy: Option<(u64, u64, Token)>) -> usize {
            let Self(bursts, streams) = self;
            if let Some((to, from, token)) = copy {
                let copy = ShortCopy { to, from, len: 1 };
                // SAFETY: the bytes last until the process ends. The emulated device checks addresses.
                assert!(unsafe { bursts.gather(streams, Direction::OnDevice, copy, token) });
            }
            bursts.flush(streams, false, true);
            streams.pending(Direction::OnDevice)
        }

        /// Whether each copy of the next burst went well.
        fn outcomes(&mut self) -> Vec<(Token, bool)> {
            let mut ended = Vec::new();
            while ended.is_empty() {
                self.0.poll(&mut self.1, &mut ended);
            }
            ended.into_iter().map(|(token, outcome)| (token, outcome.is_ok())).collect()
        }
    }

    fn a_lone_copy_runs_before_it_has_an_event(rig: &Rig) {
        let (mut exchange, memory) =
            (Exchange::new(rig), rig.holding(Placement::Device, &[7, 0, 0, 0]));
        let copy = |at| Some((memory.address + at, memory.address, at));
        assert_eq!(exchange.pass(copy(1)), 0);
        rig.finish(exchange.1.stream(Direction::OnDevice));
        assert_eq!(rig.read(memory), [7, 7, 0, 0]);
        assert_eq!(exchange.pass(None), 1);
        assert_eq!(exchange.outcomes(), [(1, true)]);
        assert_eq!([2, 3].map(|at| exchange.pass(copy(at))), [0, 1]);
        assert_eq!(exchange.outcomes(), [(2, true), (3, true)]);
        assert_eq!(rig.read(memory), [7; 4]);
    }

    fn a_copy_that_was_refused_fails_its_burst(rig: &Rig) {
        let (mut exchange, at) = (Exchange::new(rig), rig.alloc(Placement::Device, 2).address);
        let (bad, good) = (Some((8, at, 0)), Some((at + 1, at, 1)));
        assert_eq!([bad, good].map(|copy| exchange.pass(copy)), [0, 1]);
        assert_eq!(exchange.outcomes(), [(0, false), (1, false)]);
        assert_eq!([good, None].map(|copy| exchange.pass(copy)), [0, 1]);
        assert_eq!(exchange.outcomes(), [(1, true)]);
    }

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
