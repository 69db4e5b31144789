//! Where the bytes of a datatype lie, in a form that can be composed and turned into a layout.

use rankwire::Layout;

use crate::abi::*;
use crate::error::{Result, fail};

/// The most pieces that an irregular datatype is spelt out as.
const MAX_PIECES: usize = 1 << 26;

/// Pieces, repeated along dimensions. Whoever builds one has checked that no offset overflows.
#[derive(Clone, Default)]
pub struct Pattern {
    /// Each an offset and a length, which is not zero.
    pieces: Vec<(isize, usize)>,
    /// Each a count of two or more and a stride, the innermost first.
    dimensions: Vec<(usize, isize)>,
}

impl Pattern {
    pub fn run(len: usize) -> Self {
        Self { pieces: vec![(0, len)], dimensions: Vec::new() }
    }

    pub fn is_one_piece(&self) -> bool {
        self.pieces.len() == 1 && self.dimensions.is_empty()
    }

    pub fn shifted(mut self, by: isize) -> Self {
        self.pieces.iter_mut().for_each(|(offset, _)| *offset += by);
        self
    }

    pub fn repeated(mut self, count: usize, stride: isize) -> Self {
        match count {
            0 => return Self::default(),
            1 => {}
            _ if self.pieces.is_empty() => {}
            _ if self.is_one_piece() && self.pieces[0].1 as isize == stride => {
                self.pieces[0].1 *= count;
            }
            _ => self.dimensions.push((count, stride)),
        }
        self
    }

    /// Puts `other` after this. Repetitions survive only while there is nothing beside them.
    pub fn append(&mut self, other: Self) -> Result {
        if self.pieces.is_empty() {
            *self = other;
        } else if !other.pieces.is_empty() {
            let total = self.piece_count().saturating_add(other.piece_count());
            if total > MAX_PIECES {
                fail!(MPI_ERR_NO_MEM, "the datatype has over {MAX_PIECES} irregular pieces");
            }
            if !self.dimensions.is_empty() {
                let first = std::mem::take(self);
                self.spell_out(&first.pieces, &first.dimensions, 0);
            }
            self.spell_out(&other.pieces, &other.dimensions, 0);
        }
        Ok(())
    }

    fn piece_count(&self) -> usize {
        self.dimensions.iter().fold(self.pieces.len(), |all, (count, _)| all.saturating_mul(*count))
    }

    fn spell_out(&mut self, pieces: &[(isize, usize)], along: &[(usize, isize)], origin: isize) {
        if let Some((&(count, stride), inner)) = along.split_last() {
            return (0..count as isize)
                .for_each(|step| self.spell_out(pieces, inner, origin + step * stride));
        }
        for &(offset, len) in pieces {
            match self.pieces.last_mut() {
                Some((start, run)) if *start + *run as isize == origin + offset => *run += len,
                _ => self.pieces.push((origin + offset, len)),
            }
        }
    }

    pub fn to_layout(&self) -> Result<Layout> {
        let repeat = |layout: Layout, &(count, stride): &_| layout.repeat(count, stride);
        Ok(self.dimensions.iter().try_fold(Layout::pieces(self.pieces.iter().copied())?, repeat)?)
    }
}
