//! Random layouts, each with a naive list of its bytes to check it against.

use std::ops::Range;

use fastrand::Rng;
use rankwire::Layout;

/// So many runs at most, roughly, to keep the naive copy quick.
const RUNS: usize = 2000;

pub struct Shape {
    pub layout: Layout,
    /// The bytes of the buffer, in the order of the message.
    pub runs: Vec<Range<usize>>,
    pub name: String,
}

impl Shape {
    /// A layout of at least `bytes` bytes, in a buffer a few times as long. Only one for `sending`
    /// may name a byte twice.
    pub fn random(rng: &mut Rng, bytes: usize, sending: bool) -> Self {
        let blocks = [1, 3, 4, 8, 16, 24, 100, 512, 1000, 4096, 16_384, 100_001];
        let fitting = blocks.into_iter().filter(|&block| block <= bytes && block * RUNS >= bytes);
        let Some(block) = rng.choice(fitting.collect::<Vec<_>>()) else {
            return Self::contiguous(rng, bytes);
        };
        let count = bytes.div_ceil(block);
        match rng.usize(..8) {
            0 => Self::contiguous(rng, bytes),
            1 | 2 => Self::pages(rng, block, count),
            3 => Self::uneven(rng, block, bytes),
            4 => Self::uneven(rng, block, bytes.div_ceil(3)).thrice(rng, sending),
            _ => Self::strided(rng, block, count),
        }
    }

    pub fn contiguous(rng: &mut Rng, bytes: usize) -> Self {
        let start = rng.usize(..32);
        let runs = Vec::from_iter(Some(start..start + bytes));
        Self { layout: Layout::ranges(runs.clone()).unwrap(), name: format!("{runs:?}"), runs }
    }

    pub fn pages(rng: &mut Rng, size: usize, count: usize) -> Self {
        let mut indices: Vec<_> = (0..count + count / 8 + 1).collect();
        rng.shuffle(&mut indices);
        indices.truncate(count);
        Self {
            runs: indices.iter().map(|page| page * size..(page + 1) * size).collect(),
            layout: Layout::pages(size, indices).unwrap(),
            name: format!("{count} pages of {size}"),
        }
    }

    /// Some of the ranges are empty, and some touch.
    fn uneven(rng: &mut Rng, typical: usize, bytes: usize) -> Self {
        let (mut runs, mut end, mut total) = (Vec::new(), 0, 0);
        while total < bytes {
            let (start, len) = (end + rng.usize(..3), rng.usize(..=2 * typical).min(bytes - total));
            (end, total) = (start + len, total + len);
            runs.push(start..end);
        }
        rng.shuffle(&mut runs);
        let name = format!("{} ranges of about {typical}", runs.len());
        Self { layout: Layout::ranges(runs.clone()).unwrap(), runs, name }
    }

    fn thrice(self, rng: &mut Rng, sending: bool) -> Self {
        let stride = if sending && rng.bool() { rng.usize(..9) } else { self.room() };
        Self {
            layout: self.layout.repeat(3, stride as isize).unwrap(),
            runs: repeated(&self.runs, 3, stride as isize),
            name: format!("{}, thrice at stride {stride}", self.name),
        }
    }

    /// Up to six dimensions, in any order and direction.
    fn strided(rng: &mut Rng, block: usize, mut count: usize) -> Self {
        let unit = rng.choice([1, block.min(16)]).unwrap();
        let (mut dimensions, mut extent, mut offset) = (Vec::new(), block, unit * rng.usize(..3));
        for left in (0..rng.usize(1..=6)).rev() {
            let steps = if left == 0 { count } else { rng.usize(1..=count.isqrt()) };
            count = count.div_ceil(steps);
            let stride = extent + unit.min(block) * rng.usize(..2);
            extent += stride * (steps - 1);
            let backwards = rng.usize(..4) == 0;
            offset += if backwards { stride * (steps - 1) } else { 0 };
            dimensions.push((steps, if backwards { -(stride as isize) } else { stride as isize }));
        }
        dimensions.reverse();
        if rng.bool() {
            rng.shuffle(&mut dimensions);
        }
        let first = Vec::from_iter(Some(offset..offset + block));
        let along = |runs: Vec<_>, &(count, stride)| repeated(&runs, count, stride);
        Self {
            layout: Layout::strided(offset, block, &dimensions).unwrap(),
            runs: dimensions.iter().rev().fold(first, along),
            name: format!("{block} bytes at {offset} along {dimensions:?}"),
        }
    }

    pub fn bytes(&self) -> usize {
        self.layout.bytes()
    }

    /// The length of a buffer that holds it.
    pub fn room(&self) -> usize {
        self.runs.iter().map(|run| run.end).max().unwrap_or(0)
    }

    /// The message that is sent from a buffer which holds the pattern `seed` from `base` on.
    pub fn gather(&self, seed: u64, base: usize) -> Vec<u8> {
        let mut message = vec![0; self.bytes()];
        let mut rest = &mut message[..];
        for run in &self.runs {
            super::fill(rest.split_off_mut(..run.len()).unwrap(), seed, base + run.start);
        }
        assert!(rest.is_empty());
        message
    }

    /// Receives as much of `message` as fits.
    pub fn scatter(&self, mut message: &[u8], buffer: &mut [u8]) {
        for run in &self.runs {
            let part = message.split_off(..run.len().min(message.len())).unwrap();
            buffer[run.start..run.start + part.len()].copy_from_slice(part);
        }
    }
}

fn repeated(runs: &[Range<usize>], count: usize, stride: isize) -> Vec<Range<usize>> {
    let shifted = |by| {
        runs.iter()
            .map(move |run| run.start.wrapping_add_signed(by)..run.end.wrapping_add_signed(by))
    };
    (0..count as isize).flat_map(|step| shifted(step * stride)).collect()
}
