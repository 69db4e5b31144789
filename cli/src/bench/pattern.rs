//! Data whose every byte follows from a seed and its offset, so that any part can be checked.

use anyhow::Result;

use super::memory::Arena;
use super::shape::Move;

/// Arenas are written and read in blocks that stay in the cache.
const BLOCK: usize = 1 << 20;

#[inline]
fn word(seed: u64, index: usize) -> [u8; 8] {
    let mixed = (index as u64 ^ seed << 40).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 29 ^ seed.wrapping_mul(0x0101_0101_0101_0101)).to_le_bytes()
}

/// Gives `bytes` the pattern's part from offset `at` on.
fn generate(seed: u64, at: usize, bytes: &mut [u8]) {
    let (head, rest) = bytes.split_at_mut((at.next_multiple_of(8) - at).min(bytes.len()));
    head.copy_from_slice(&word(seed, at / 8)[at % 8..][..head.len()]);
    let (words, tail) = rest.as_chunks_mut();
    let first = at.div_ceil(8);
    tail.copy_from_slice(&word(seed, first + words.len())[..tail.len()]);
    words.iter_mut().zip(first..).for_each(|(bytes, index)| *bytes = word(seed, index));
}

/// Writes the pattern over the first `len` bytes.
pub fn fill(arena: &mut Arena, len: usize, seed: u64) -> Result<()> {
    let mut block = vec![0; BLOCK.min(len)];
    (0..len).step_by(BLOCK).try_for_each(|at| {
        let block = &mut block[..BLOCK.min(len - at)];
        generate(seed, at, block);
        arena.write(at, block)
    })
}

/// Finds the first wrong byte among the first `len`. They should hold the pattern `before`, except
/// where `moves`, which are in the order of `to`, brought the pattern `sent`.
pub fn first_wrong(
    read: impl Fn(usize, &mut [u8]) -> Result<()>,
    len: usize,
    [before, sent]: [u64; 2],
    moves: impl Iterator<Item = Move>,
) -> Result<Option<usize>> {
    let (mut expected, mut found) = (vec![0; BLOCK.min(len)], vec![0; BLOCK.min(len)]);
    let mut moves = moves.peekable();
    for start in (0..len).step_by(BLOCK) {
        let end = len.min(start + BLOCK);
        let (expected, found) = (&mut expected[..end - start], &mut found[..end - start]);
        let mut at = start;
        while let Some(&Move { from, to, len }) = moves.peek().filter(|piece| piece.to < end) {
            let (first, last) = (to.max(start), end.min(to + len));
            generate(before, at, &mut expected[at - start..first - start]);
            generate(sent, from + first - to, &mut expected[first - start..last - start]);
            at = last;
            if last < to + len {
                break;
            }
            moves.next();
        }
        generate(before, at, &mut expected[at - start..]);
        read(start, found)?;
        if expected != found {
            return Ok(expected.iter().zip(found).position(|(a, b)| a != b).map(|at| start + at));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_byte_is_found_inside_and_outside_the_message() {
        let len = BLOCK + 100;
        let moves = [Move { from: 13, to: 3, len: 2 }, Move { from: 1, to: BLOCK - 9, len: 30 }];
        let (mut source, mut right) = (vec![0; 64], vec![0; len]);
        generate(2, 0, &mut source);
        generate(1, 0, &mut right);
        for Move { from, to, len } in moves {
            right[to..][..len].copy_from_slice(&source[from..][..len]);
        }
        for spoilt in [None, Some(0), Some(4), Some(BLOCK + 20), Some(len - 1)] {
            let mut bytes = right.clone();
            spoilt.into_iter().for_each(|at| bytes[at] ^= 1);
            let read = |at: usize, part: &mut [u8]| {
                part.copy_from_slice(&bytes[at..][..part.len()]);
                Ok(())
            };
            assert_eq!(first_wrong(read, len, [1, 2], moves.into_iter()).unwrap(), spoilt);
        }
    }
}
