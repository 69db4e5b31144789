//! The pieces of a layout. The memory of a long list is used again.
//!
//! A page list is new for every transfer. Allocators give that much memory back to the system, and to
//! fault it in again takes longer than all else in starting the transfer.

use std::ops::{Deref, DerefMut, RangeInclusive};
use std::sync::LazyLock;

use crossbeam::queue::ArrayQueue;

#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Piece {
    pub offset: i64,
    /// The bytes in this piece and all before it.
    pub end: u64,
}

/// The capacities that are kept: from 64 KiB to 4 MiB.
const KEPT: RangeInclusive<usize> = 1 << 12..=1 << 18;

static SPARE: LazyLock<ArrayQueue<Vec<Piece>>> = LazyLock::new(|| ArrayQueue::new(4));

#[derive(Clone)]
pub(crate) struct PieceList(Vec<Piece>);

impl PieceList {
    /// An empty list with room for what `entries` will give, unless that claims to be huge.
    pub fn with_room_for(entries: &impl Iterator) -> Self {
        let (least, most) = entries.size_hint();
        let room = most.filter(|&most| most <= 1 << 20).unwrap_or(least.min(1 << 20));
        let spare = KEPT.contains(&room).then(|| SPARE.pop()).flatten();
        let fitting = spare.filter(|it| (room..=4 * room).contains(&it.capacity()));
        Self(fitting.unwrap_or_else(|| Vec::with_capacity(room)))
    }
}

impl Drop for PieceList {
    fn drop(&mut self) {
        if KEPT.contains(&self.0.capacity()) {
            self.0.clear();
            SPARE.force_push(std::mem::take(&mut self.0));
        }
    }
}

impl Deref for PieceList {
    type Target = Vec<Piece>;

    #[inline]
    fn deref(&self) -> &Vec<Piece> {
        &self.0
    }
}

impl DerefMut for PieceList {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<Piece> {
        &mut self.0
    }
}
