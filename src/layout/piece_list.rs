//! The pieces of a layout.

use std::borrow::Cow;
use std::ops::Range;

use super::kept::{Kept, Shelf};

#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Piece {
    pub offset: i64,
    /// The bytes in this piece and all before it.
    pub end: u64,
}

pub(super) static PIECES: Shelf<Piece> = Shelf::new();
pub(super) static PAGE_NUMBERS: Shelf<u32> = Shelf::new();

#[derive(Clone)]
pub(crate) enum PieceList {
    Any(Kept<Piece>),
    /// A quarter as long, which matters because a long list takes longer to check and upload than a
    /// GPU takes to copy its pages.
    Pages {
        size: u64,
        numbers: Kept<u32>,
    },
}

impl PieceList {
    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            Self::Any(pieces) => pieces.len(),
            Self::Pages { numbers, .. } => numbers.len(),
        }
    }

    /// The offset of the piece at `index`, and which bytes of them all it holds.
    #[inline(always)]
    pub fn get(&self, index: usize) -> (i64, Range<u64>) {
        match self {
            Self::Any(pieces) => {
                let start = index.checked_sub(1).map_or(0, |before| pieces[before].end);
                (pieces[index].offset, start..pieces[index].end)
            }
            Self::Pages { size, numbers } => {
                let start = index as u64 * size;
                ((u64::from(numbers[index]) * size) as i64, start..start + size)
            }
        }
    }

    /// The index of the piece that holds byte `at` of them all.
    pub fn holder_of(&self, at: u64) -> usize {
        match self {
            Self::Any(pieces) => pieces.partition_point(|piece| piece.end <= at),
            Self::Pages { size, .. } => (at / size) as usize,
        }
    }

    /// The form that peers are sent.
    pub fn spelt_out(&self) -> Cow<'_, Kept<Piece>> {
        match self {
            Self::Any(pieces) => Cow::Borrowed(pieces),
            Self::Pages { size, numbers } => {
                let mut pieces = PIECES.with_room_for(&numbers.iter());
                pieces.extend(numbers.iter().enumerate().map(|(index, &page)| Piece {
                    offset: (u64::from(page) * size) as i64,
                    end: (index as u64 + 1) * size,
                }));
                Cow::Owned(pieces)
            }
        }
    }

    /// The form that the copy kernel reads.
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Any(pieces) => bytemuck::cast_slice(pieces),
            Self::Pages { numbers, .. } => bytemuck::cast_slice(numbers),
        }
    }
}
