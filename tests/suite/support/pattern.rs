//! The bytes that test messages carry. They are windows on a table of random bytes, so that filling
//! and checking are `memcpy` and `memcmp` even in an unoptimised build.

use std::sync::LazyLock;

/// A prime, so that no misplaced chunk or page lands on equal bytes.
const PERIOD: usize = 262_147;

/// One period, twice over.
static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut period);
    period.repeat(2)
});

/// Writes the bytes from offset `at` on of the message `seed`.
pub fn fill(out: &mut [u8], seed: u64, at: usize) {
    let start = (seed as usize % PERIOD * 7919 + at) % PERIOD;
    for part in out.chunks_mut(PERIOD) {
        part.copy_from_slice(&TABLE[start..start + part.len()]);
    }
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed, 0);
    bytes
}

/// Fails with the place and extent of any difference. The slices start at byte `at` of `what`.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], at: usize, what: &str) {
    assert_eq!(found.len(), expected.len(), "the length of {what}");
    if found == expected {
        return;
    }
    let wrong = || (0..found.len()).filter(|&index| found[index] != expected[index]);
    let (first, last) = (wrong().next().unwrap(), wrong().next_back().unwrap());
    let sample = first..found.len().min(first + 16);
    panic!(
        "{} bytes of {what} are wrong, from {} to {}: found {:02x?}, expected {:02x?}",
        wrong().count(),
        at + first,
        at + last,
        &found[sample.clone()],
        &expected[sample],
    );
}

#[track_caller]
pub fn assert_pattern(found: &[u8], seed: u64) {
    assert_same(found, &pattern(seed, found.len()), 0, "the message");
}
