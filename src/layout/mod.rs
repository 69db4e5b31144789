//! Which bytes of a buffer make up a message.

mod build;
mod kept;
mod overlap;
mod piece_list;
mod runs;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub(crate) use self::piece_list::{Piece, PieceList};
use crate::{Error, ErrorKind, Result};

/// The most dimensions that a layout keeps; beyond that the innermost are spelt out as pieces.
pub(crate) const MAX_DIMENSIONS: usize = 8;

/// The bytes of a buffer that a message is read from or written to, in message order.
///
/// All offsets, lengths and strides count **bytes** from the start of the buffer, except in
/// [`subarray`](Self::subarray). Sender and receiver may use different layouts. A clone is cheap and
/// shares what was worked out or uploaded for the original, so build a layout once and keep it.
///
/// ```
/// use rankwire::Layout;
///
/// let column = Layout::subarray::<f64>(&[100, 50], &[0..100, 7..8])?;
/// assert_eq!(column.bytes(), 800);
/// let pages = Layout::pages(4096, [9, 2, 5])?;
/// assert_eq!(pages.extent(), 2 * 4096..10 * 4096);
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone)]
pub struct Layout(Arc<Shape>);

/// A list of pieces, repeated along some dimensions.
pub(crate) struct Shape {
    /// Unique in this process.
    pub id: u64,
    /// None is empty.
    pub pieces: PieceList,
    /// Innermost first. Each has a count of two or more.
    pub dimensions: Vec<Dimension>,
    /// The length of every piece, if they are all alike.
    pub uniform: Option<u64>,
    /// A power of two, up to 16, that divides every offset, length and stride.
    pub alignment: u64,
    pub bytes: u64,
    pub extent: Range<i64>,
    /// The caller's index of each piece, where empty entries made the two differ. `None` once a
    /// dimension has been spelt out or merged in, as the pieces are then no longer the caller's.
    entries: Option<Vec<usize>>,
    overlap: OnceLock<Option<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Dimension {
    pub count: u64,
    pub stride: i64,
}

impl Shape {
    /// The bytes in one repetition of the pieces.
    pub fn unit(&self) -> u64 {
        self.pieces.len().checked_sub(1).map_or(0, |last| self.pieces.get(last).1.end)
    }

    /// The offset and length of each piece.
    pub fn spans(&self) -> impl Iterator<Item = (i64, u64)> + '_ {
        (0..self.pieces.len()).map(|index| {
            let (offset, bytes) = self.pieces.get(index);
            (offset, bytes.end - bytes.start)
        })
    }

    /// Calls `is_it` with the offset of each piece from `origin`, in whole pages of `size` bytes. Stops
    /// when that gives true, and gives that piece's index.
    #[inline]
    pub fn find_page(
        &self,
        origin: i64,
        size: u64,
        mut is_it: impl FnMut(usize) -> bool,
    ) -> Option<usize> {
        match &self.pieces {
            PieceList::Pages { size: own, numbers }
                if *own == size && origin.unsigned_abs().is_multiple_of(size) =>
            {
                let first = origin / size as i64;
                numbers.iter().position(|&page| is_it(i64::from(page).abs_diff(first) as usize))
            }
            _ => {
                // Pages are usually a power of two long, and a shift is far quicker than a division.
                let shift = size.is_power_of_two().then(|| size.trailing_zeros());
                let number = |at: u64| shift.map_or_else(|| at / size, |shift| at >> shift);
                self.spans().position(|(at, _)| is_it(number(at.abs_diff(origin)) as usize))
            }
        }
    }

    /// Names a piece as the caller counted it.
    fn entry(&self, piece: usize) -> Option<usize> {
        Some(self.entries.as_ref()?.get(piece).copied().unwrap_or(piece))
    }
}

impl Layout {
    /// The length of a message with this layout.
    pub fn bytes(&self) -> usize {
        self.0.bytes as usize
    }

    /// From the lowest offset used to just past the highest.
    pub fn extent(&self) -> Range<isize> {
        self.0.extent.start as isize..self.0.extent.end as isize
    }

    pub(crate) fn shape(&self) -> &Arc<Shape> {
        &self.0
    }

    /// The offset of the bytes, if they lie in one run.
    pub(crate) fn as_contiguous(&self) -> Option<i64> {
        (self.0.pieces.len() <= 1 && self.0.dimensions.is_empty()).then_some(self.0.extent.start)
    }

    /// Refuses a layout that leaves a buffer of `len` bytes.
    pub(crate) fn check_within(&self, len: u64) -> Result<()> {
        let shape = &*self.0;
        let outside = |start: i64, end: i64| start < 0 || end as u64 > len;
        if !outside(shape.extent.start, shape.extent.end) {
            return Ok(());
        }
        let mut spans = shape.spans().map(|(at, len)| at..at + len as i64).enumerate();
        let (what, bytes) = match spans.find(|(_, span)| outside(span.start, span.end)) {
            Some((piece, span)) => match shape.entry(piece) {
                Some(entry) => (format!("entry {entry}"), span),
                None => ("an inner dimension".to_owned(), span),
            },
            None => (overlap::first_dimension_outside(shape, len), shape.extent.clone()),
        };
        Err(invalid(format!("{what} covers bytes {bytes:?}, but the buffer has {len} bytes")))
    }

    /// Refuses a layout that names a byte twice, as a receive must.
    pub(crate) fn check_disjoint(&self) -> Result<()> {
        match self.0.overlap.get_or_init(|| overlap::find(self)) {
            None => Ok(()),
            Some(found) => {
                Err(invalid(format!("{found}; a receive may write each byte only once")))
            }
        }
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layout")
            .field("bytes", &self.0.bytes)
            .field("extent", &self.0.extent)
            .field("pieces", &self.0.pieces.len())
            .field("dimensions", &self.0.dimensions)
            .finish()
    }
}

pub(crate) fn invalid(problem: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidLayout, format!("invalid layout: {problem}"))
}
