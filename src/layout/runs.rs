//! Walks a byte range of a message as runs of adjacent bytes in the buffer.

use super::{Layout, MAX_DIMENSIONS, Shape};

/// Yields the `(offset, length)` of each run.
pub(crate) struct Runs<'a> {
    shape: &'a Shape,
    /// The place along each dimension, and the offset that they add up to.
    steps: [u64; MAX_DIMENSIONS],
    origin: i64,
    piece: usize,
    /// Message bytes into the current repetition of the pieces.
    within: u64,
    left: u64,
}

impl Layout {
    /// How many runs the whole message has.
    pub(crate) fn run_count(&self) -> usize {
        self.0.dimensions.iter().fold(self.0.pieces.len(), |runs, by| runs * by.count as usize)
    }

    /// The runs that hold message bytes `skip..skip + len`, cut short at the layout's end.
    pub(crate) fn runs(&self, skip: u64, len: u64) -> Runs<'_> {
        let shape = &*self.0;
        let left = len.min(shape.bytes.saturating_sub(skip));
        let mut runs =
            Runs { shape, steps: [0; MAX_DIMENSIONS], origin: 0, piece: 0, within: 0, left };
        if left > 0 {
            let mut repetition = skip / shape.unit();
            runs.within = skip % shape.unit();
            runs.piece = shape.pieces.holder_of(runs.within);
            for (step, dimension) in runs.steps.iter_mut().zip(&shape.dimensions) {
                *step = repetition % dimension.count;
                repetition /= dimension.count;
                runs.origin += *step as i64 * dimension.stride;
            }
        }
        runs
    }
}

impl Runs<'_> {
    #[inline]
    fn next_repetition(&mut self) {
        (self.piece, self.within) = (0, 0);
        for (step, dimension) in self.steps.iter_mut().zip(&self.shape.dimensions) {
            if *step + 1 < dimension.count {
                *step += 1;
                self.origin += dimension.stride;
                return;
            }
            self.origin -= *step as i64 * dimension.stride;
            *step = 0;
        }
    }
}

impl Iterator for Runs<'_> {
    type Item = (i64, u64);

    #[inline(always)]
    fn next(&mut self) -> Option<(i64, u64)> {
        if self.left == 0 {
            return None;
        }
        let pieces = &self.shape.pieces;
        let (offset, bytes) = pieces.get(self.piece);
        let offset = self.origin + offset + (self.within - bytes.start) as i64;
        let len = (bytes.end - self.within).min(self.left);
        self.left -= len;
        self.within = bytes.end;
        self.piece += 1;
        if self.piece == pieces.len() {
            self.next_repetition();
        }
        Some((offset, len))
    }
}
