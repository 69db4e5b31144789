//! Puts one peer's packets back in the order sent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How far ahead of a missing packet another may be.
const MAX_LEAD: u32 = 4096;

type Outcome = Result<(), &'static str>;

#[derive(Default)]
pub(super) struct Order {
    delivered: u64,
    early: BTreeMap<u64, Vec<u8>>,
    /// The packet that was missing when [`gap_age`](Self::gap_age) last looked, and since when.
    gap: Option<(u64, Instant)>,
}

impl Order {
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Takes the packet whose number ends in `sequence`, and delivers all whose turn has come.
    #[inline]
    pub fn accept(
        &mut self,
        sequence: u32,
        packet: &[u8],
        mut deliver: impl FnMut(&[u8]) -> Outcome,
    ) -> Outcome {
        let lead = sequence.wrapping_sub(self.delivered as u32);
        if lead > 0 {
            let number = self.delivered + u64::from(lead);
            let kept = lead <= MAX_LEAD && self.early.insert(number, packet.to_vec()).is_none();
            return if kept {
                Ok(())
            } else {
                Err("its messages were lost or repeated on the way")
            };
        }
        deliver(packet)?;
        self.delivered += 1;
        while let Some(packet) = self.early.remove(&self.delivered) {
            deliver(&packet)?;
            self.delivered += 1;
        }
        Ok(())
    }

    /// For how long the calls of this method have seen the same packet hold up later ones.
    pub fn gap_age(&mut self, now: Instant) -> Duration {
        let same = self.gap.filter(|&(missing, _)| missing == self.delivered);
        self.gap = (!self.early.is_empty()).then(|| same.unwrap_or((self.delivered, now)));
        self.gap.map_or(Duration::ZERO, |(_, since)| now - since)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_arrival_order_is_undone_across_the_wrap(
            arrivals in Just((0..40).collect::<Vec<u8>>()).prop_shuffle(),
        ) {
            let start = u32::MAX - 20;
            let mut order = Order { delivered: start.into(), ..Order::default() };
            let mut seen = Vec::new();
            for number in arrivals {
                let outcome = order.accept(start.wrapping_add(number.into()), &[number], |packet| {
                    seen.push(packet[0]);
                    Ok(())
                });
                prop_assert!(outcome.is_ok());
            }
            prop_assert!(seen.into_iter().eq(0..40));
        }
    }

    #[test]
    fn repeats_and_wild_numbers_are_refused() {
        let mut order = Order::default();
        let accepted = [0, 0, 2, 2, MAX_LEAD + 2].map(|n| order.accept(n, &[], |_| Ok(())).is_ok());
        assert_eq!(accepted, [true, false, true, false, false]);
    }

    #[test]
    fn a_gap_ages_until_it_is_filled() {
        let (mut order, start, second) = (Order::default(), Instant::now(), Duration::from_secs(1));
        order.accept(1, &[], |_| Ok(())).unwrap();
        assert_eq!(order.gap_age(start), Duration::ZERO);
        assert_eq!(order.gap_age(start + second), second);
        order.accept(0, &[], |_| Ok(())).unwrap();
        assert_eq!(order.gap_age(start + 2 * second), Duration::ZERO);
    }
}
