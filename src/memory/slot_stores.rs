//! Chooses between ordinary and non-temporal stores for one thread's copies into staging slots.
//!
//! A slot's lines are in the cache of the core that read them last. Where that core is on another die
//! or socket, taking them back and handing them over again is slower than going through memory. Where
//! it shares a cache with this one, it is faster. A virtual machine hides which is the case, and
//! threads move, so a copy now and then times both kinds of store. The choice holds for all of the
//! thread's destinations, and follows those that get the most bytes.

use std::time::{Duration, Instant};

/// A shorter copy has ordinary stores, and is too short to time.
const STREAMED_FROM: u64 = 16 << 10;

/// The bytes from one trial to the next.
const TRIAL_EVERY: u64 = 2 << 20;

/// The most that a trial copies with each kind of store.
const SAMPLE: u64 = 32 << 10;

/// A trial does not see that non-temporal stores cost the reader a trip to memory. So they must take a
/// third less time, and save the first of these times plus the second for each KiB.
const READERS_COST: Duration = Duration::from_nanos(800);
const READERS_COST_PER_KIB: Duration = Duration::from_nanos(25);

/// This many contrary trials in a row reverse a settled choice, so one interrupted trial cannot.
const MAX_LEAD: i8 = 3;

#[derive(Default)]
pub(super) struct SlotStores {
    since_trial: u64,
    /// The trials that non-temporal stores have won, less those that they have lost.
    lead: i8,
}

impl SlotStores {
    /// Has `copy(at, len, bypass)` copy each byte of `0..len` once.
    #[inline]
    pub fn fill(&mut self, len: u64, mut copy: impl FnMut(u64, u64, bool)) {
        if len < STREAMED_FROM {
            return copy(0, len, false);
        }
        self.since_trial += len;
        let mut done = 0;
        if self.since_trial >= TRIAL_EVERY {
            let sample = SAMPLE.min(len / 2);
            // The first pays for the cold start, so doubt goes to ordinary stores.
            let [streamed, cached] = [true, false].map(|bypass| {
                let start = Instant::now();
                copy(done, sample, bypass);
                done += sample;
                start.elapsed()
            });
            self.judge(sample, streamed, cached);
        }
        copy(done, len - done, self.lead > 0);
    }

    fn judge(&mut self, sample: u64, streamed: Duration, cached: Duration) {
        let margin =
            (streamed / 2).max(READERS_COST + READERS_COST_PER_KIB * (sample >> 10) as u32);
        let vote = if streamed + margin < cached { 1 } else { -1 };
        *self = Self { since_trial: 0, lead: (self.lead + vote).clamp(1 - MAX_LEAD, MAX_LEAD) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The parts of one copy.
    fn parts(stores: &mut SlotStores, len: u64) -> Vec<(u64, u64, bool)> {
        let mut parts = Vec::new();
        stores.fill(len, |at, len, bypass| parts.push((at, len, bypass)));
        parts
    }

    #[test]
    fn the_parts_cover_the_copy_with_or_without_a_trial() {
        let (mut stores, mut trials) = (SlotStores::default(), 0);
        let edges =
            [0, 1, STREAMED_FROM - 1, STREAMED_FROM, STREAMED_FROM + 1, 2 * SAMPLE, 1 << 20];
        for len in edges {
            for since_trial in [0, TRIAL_EVERY - 1] {
                stores.since_trial = since_trial;
                let parts = parts(&mut stores, len);
                let end =
                    parts.iter().try_fold(0, |end, &(at, len, _)| (at == end).then(|| at + len));
                assert_eq!(end, Some(len), "{parts:?}");
                trials += usize::from(parts.len() > 1);
            }
        }
        assert_eq!(trials, 4);
    }

    #[test]
    fn trials_choose_the_kind_of_store_that_does_not_stall() {
        let mut stores = SlotStores::default();
        for quick in [true, false] {
            let stall = |bypass| Duration::from_millis(if bypass == quick { 0 } else { 20 });
            (0..10)
                .for_each(|_| stores.fill(TRIAL_EVERY, |_, _, it| std::thread::sleep(stall(it))));
            assert_eq!(parts(&mut stores, STREAMED_FROM), [(0, STREAMED_FROM, quick)]);
        }
    }

    #[test]
    fn the_choice_follows_clear_and_repeated_wins() {
        let mut stores = SlotStores::default();
        let mut streams_after = |trials, streamed, cached| {
            let [streamed, cached] = [streamed, cached].map(Duration::from_nanos);
            (0..trials).for_each(|_| stores.judge(32 << 10, streamed, cached));
            assert_eq!(parts(&mut stores, 4096), [(0, 4096, false)]);
            parts(&mut stores, STREAMED_FROM)[0].2
        };
        assert!(!streams_after(10, 1300, 2100), "it saves less than it costs the reader");
        assert!(!streams_after(10, 9000, 12_000), "both are slow");
        assert!(!streams_after(1, 1300, 90_000), "one trial was interrupted");
        assert!(streams_after(10, 1300, 6100));
        assert!(streams_after(2, 90_000, 6100), "two trials were interrupted");
        assert!(!streams_after(1, 1300, 2100));
    }
}
