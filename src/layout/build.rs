//! The constructors of [`Layout`]. All arithmetic is checked here, so that none need be later.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::piece_list::{PAGE_NUMBERS, PIECES};
use super::{Dimension, Layout, MAX_DIMENSIONS, Piece, PieceList, Shape, invalid};
use crate::{Error, Result};

/// No offset, extent or length may pass this, so that the sum of two never overflows.
const LIMIT: i128 = 1 << 61;

/// Stands for a page number that is this or larger.
const LARGE: u32 = u32::MAX;

/// The most pieces that are spelt out for a layout with too many dimensions, and the most page numbers
/// that are taken before any is checked.
const MAX_UNROLLED: u64 = 1 << 26;

impl Layout {
    /// `block` bytes at `offset`, repeated along `dimensions`. Each is a `(count, stride)`, the
    /// outermost first. A stride may be negative.
    ///
    /// # Errors
    /// [`InvalidLayout`](crate::ErrorKind::InvalidLayout) if the layout overflows the address space.
    pub fn strided(offset: usize, block: usize, dimensions: &[(usize, isize)]) -> Result<Self> {
        let mut layout = Self::from_spans([(offset as i128, block as i128)])?;
        for (index, &(count, stride)) in dimensions.iter().enumerate().rev() {
            layout = layout.repeat(count, stride).map_err(|_| {
                invalid(format!("dimension {index} (count {count}, stride {stride}) overflows"))
            })?;
        }
        Ok(layout)
    }

    /// The elements at `ranges` of a row-major array of `T` whose sides are `shape`.
    ///
    /// # Errors
    /// [`InvalidLayout`](crate::ErrorKind::InvalidLayout) if a range leaves the array.
    pub fn subarray<T>(shape: &[usize], ranges: &[Range<usize>]) -> Result<Self> {
        if shape.len() != ranges.len() {
            let (sides, given) = (shape.len(), ranges.len());
            return Err(invalid(format!("the array has {sides} dimensions but {given} ranges")));
        }
        let mut dimensions = vec![(0, 0); shape.len()];
        let (mut stride, mut offset) = (size_of::<T>(), 0);
        for (index, (&side, range)) in shape.iter().zip(ranges).enumerate().rev() {
            if range.start > range.end || range.end > side {
                return Err(invalid(format!("range {index} is {range:?}, outside 0..{side}")));
            }
            let next = stride.checked_mul(side).filter(|&bytes| bytes as i128 <= LIMIT);
            let next = next.ok_or_else(|| invalid(format!("dimension {index} overflows")))?;
            dimensions[index] = (range.len(), stride as isize);
            offset = range.start.saturating_mul(stride).saturating_add(offset);
            stride = next;
        }
        Self::strided(offset, size_of::<T>(), &dimensions)
    }

    /// The pages with these `indices`, in that order, of a buffer cut into `page_size` bytes.
    ///
    /// # Errors
    /// [`InvalidLayout`](crate::ErrorKind::InvalidLayout) if a page overflows the address space.
    pub fn pages(page_size: usize, indices: impl IntoIterator<Item = usize>) -> Result<Self> {
        let (size, indices) = (page_size as u64, indices.into_iter());
        let Some(most) = (LIMIT as u64).checked_div(size) else { return Self::from_spans([]) };
        let span = |page: usize| (i128::from(size).saturating_mul(page as i128), size.into());
        if indices.size_hint().1.is_none_or(|count| count as u64 > MAX_UNROLLED.min(most)) {
            return Self::from_spans(indices.map(span));
        }
        // A page list is new for every transfer and may be long, so this loop has no early exit.
        let (mut numbers, mut large) = (PAGE_NUMBERS.with_room_for(&indices), Vec::new());
        numbers.extend(indices.map(|page| {
            if page >= LARGE as usize {
                large.push(page);
            }
            page.min(LARGE as usize) as u32
        }));
        let widen = |(low, high): (u32, u32), &page: &u32| (low.min(page), high.max(page));
        let (low, high) = numbers.iter().fold((LARGE, 0), widen);
        if !(1..=most).contains(&(numbers.len() as u64)) || high == LARGE || u64::from(high) >= most
        {
            let mut large = large.into_iter();
            let page = |&number| if number == LARGE { large.next() } else { Some(number as usize) };
            return Self::from_spans(numbers.iter().filter_map(page).map(span));
        }
        Ok(Self(Arc::new(Shape {
            id: next_id(),
            extent: (u64::from(low) * size) as i64..((u64::from(high) + 1) * size) as i64,
            bytes: numbers.len() as u64 * size,
            pieces: PieceList::Pages { size, numbers },
            dimensions: Vec::new(),
            uniform: Some(size),
            alignment: alignment(size),
            entries: Some(Vec::new()),
            overlap: OnceLock::new(),
        })))
    }

    /// These byte ranges, in that order.
    ///
    /// # Errors
    /// [`InvalidLayout`](crate::ErrorKind::InvalidLayout) if a range is backwards or overflows.
    pub fn ranges(ranges: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let span =
            |range: Range<usize>| (range.start as i128, range.end as i128 - range.start as i128);
        Self::from_spans(ranges.into_iter().map(span))
    }

    /// These `(offset, length)` pieces, in that order. Offsets below zero are for
    /// [`RawBuffer::with_layout`](crate::RawBuffer::with_layout).
    ///
    /// # Errors
    /// [`InvalidLayout`](crate::ErrorKind::InvalidLayout) if a piece overflows the address space.
    pub fn pieces(pieces: impl IntoIterator<Item = (isize, usize)>) -> Result<Self> {
        Self::from_spans(pieces.into_iter().map(|(offset, len)| (offset as i128, len as i128)))
    }

    /// This layout `count` times, each `stride` bytes after the one before.
    ///
    /// # Errors
    /// [`InvalidLayout`](crate::ErrorKind::InvalidLayout) if the result overflows the address space.
    pub fn repeat(&self, count: usize, stride: isize) -> Result<Self> {
        let shape = &*self.0;
        if count == 1 || shape.bytes == 0 {
            return Ok(self.clone());
        }
        if count == 0 {
            return Self::from_spans([]);
        }
        let reach = (count as i128 - 1) * stride as i128;
        let low = i128::from(shape.extent.start) + reach.min(0);
        let high = i128::from(shape.extent.end) + reach.max(0);
        let bytes = i128::from(shape.bytes) * count as i128;
        if low < -LIMIT || high > LIMIT || bytes > LIMIT {
            return Err(invalid(format!("{count} repeats at stride {stride} overflow")));
        }
        let (count, stride) = (count as u64, stride as i64);
        if let Some(offset) = self.as_contiguous().filter(|_| stride == shape.bytes as i64) {
            let merged = Shape { entries: None, ..Shape::from_spans([(offset.into(), bytes)])? };
            return Ok(Self(Arc::new(merged)));
        }
        let mut dimensions = shape.dimensions.clone();
        match dimensions.last_mut() {
            Some(last) if last.stride.checked_mul(last.count as i64) == Some(stride) => {
                last.count *= count;
            }
            _ if shape.dimensions.len() == MAX_DIMENSIONS => {
                return self.unroll_innermost()?.repeat(count as usize, stride as isize);
            }
            _ => dimensions.push(Dimension { count, stride }),
        }
        Ok(Self(Arc::new(Shape {
            id: next_id(),
            pieces: shape.pieces.clone(),
            dimensions,
            uniform: shape.uniform,
            alignment: alignment(shape.alignment | stride as u64),
            bytes: bytes as u64,
            extent: low as i64..high as i64,
            entries: shape.entries.clone(),
            overlap: OnceLock::new(),
        })))
    }

    /// Rebuilds a layout from another's fields, which may come from a peer.
    pub(crate) fn from_parts(pieces: &[Piece], dimensions: &[Dimension]) -> Result<Self> {
        if dimensions.len() > MAX_DIMENSIONS {
            return Err(invalid("too many dimensions"));
        }
        let spans = pieces.iter().scan(0, |start, piece| {
            let start = std::mem::replace(start, piece.end);
            Some((piece.offset.into(), i128::from(piece.end) - i128::from(start)))
        });
        Self::from_spans(spans)?.along(dimensions)
    }

    fn along(self, dimensions: &[Dimension]) -> Result<Self> {
        let repeat =
            |layout: Self, by: &Dimension| layout.repeat(by.count as usize, by.stride as isize);
        dimensions.iter().try_fold(self, repeat)
    }

    fn unroll_innermost(&self) -> Result<Self> {
        let shape = &*self.0;
        let inner = shape.dimensions[0];
        if inner.count.saturating_mul(shape.pieces.len() as u64) > MAX_UNROLLED {
            return Err(invalid(format!("more than {MAX_DIMENSIONS} dimensions of this size")));
        }
        let spans = (0..inner.count as i64).flat_map(|step| {
            shape.spans().map(move |(at, len)| ((at + step * inner.stride).into(), len.into()))
        });
        let unrolled = Shape { entries: None, ..Shape::from_spans(spans)? };
        Self(Arc::new(unrolled)).along(&shape.dimensions[1..])
    }

    fn from_spans(spans: impl IntoIterator<Item = (i128, i128)>) -> Result<Self> {
        Shape::from_spans(spans).map(|shape| Self(Arc::new(shape)))
    }
}

impl Shape {
    fn from_spans(spans: impl IntoIterator<Item = (i128, i128)>) -> Result<Self> {
        let spans = spans.into_iter();
        let (mut pieces, mut entries) = (PIECES.with_room_for(&spans), Vec::new());
        const MOST: i64 = LIMIT as i64;
        let (mut bytes, mut bits, mut low, mut high) = (0, 0, MOST, -MOST);
        let (mut shortest, mut longest) = (MOST, 0);
        for (entry, (offset, len)) in spans.enumerate() {
            if len == 0 {
                continue;
            }
            // With both within the limit, the sums fit 64 bits, which are quicker.
            let (narrow_offset, narrow_len) = (offset as i64, len as i64);
            if !(0..=LIMIT).contains(&len)
                || !(-LIMIT..=LIMIT).contains(&offset)
                || narrow_offset.max(bytes) + narrow_len > MOST
            {
                return Err(unfit(entry, offset, len));
            }
            let (offset, len) = (narrow_offset, narrow_len);
            if entry != pieces.len() {
                entries.extend(entries.len()..pieces.len());
                entries.push(entry);
            }
            bytes += len;
            pieces.push(Piece { offset, end: bytes as u64 });
            bits |= (offset | len) as u64;
            (low, high) = (low.min(offset), high.max(offset + len));
            (shortest, longest) = (shortest.min(len), longest.max(len));
        }
        Ok(Self {
            id: next_id(),
            extent: if pieces.is_empty() { 0..0 } else { low..high },
            pieces: PieceList::Any(pieces),
            dimensions: Vec::new(),
            uniform: (shortest == longest).then_some(longest as u64),
            alignment: alignment(bits),
            bytes: bytes as u64,
            entries: Some(entries),
            overlap: OnceLock::new(),
        })
    }
}

#[cold]
fn unfit(entry: usize, offset: i128, len: i128) -> Error {
    invalid(match len {
        ..0 => format!("entry {entry} ends before it starts"),
        _ => format!("entry {entry} ({len} bytes at {offset}) overflows"),
    })
}

fn alignment(bits: u64) -> u64 {
    1 << (bits | 16).trailing_zeros()
}

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
