//! Vectors whose memory is used again if they are long.
//!
//! A page list is new for every transfer. Allocators give that much memory back to the system, and to
//! fault it in again takes longer than all else in starting the transfer.

use std::ops::{Deref, DerefMut, RangeInclusive};
use std::sync::LazyLock;

use crossbeam::queue::ArrayQueue;

/// The capacities that are kept, in entries.
const KEPT: RangeInclusive<usize> = 1 << 12..=1 << 18;

/// The vectors of one type that wait to be used again.
pub(crate) struct Shelf<T>(LazyLock<ArrayQueue<Vec<T>>>);

impl<T> Shelf<T> {
    pub const fn new() -> Self {
        Self(LazyLock::new(|| ArrayQueue::new(4)))
    }

    /// An empty vector with room for what `entries` will give, unless that claims to be huge.
    pub fn with_room_for(&'static self, entries: &impl Iterator) -> Kept<T> {
        let (least, most) = entries.size_hint();
        let room = most.filter(|&most| most <= 1 << 20).unwrap_or(least.min(1 << 20));
        let spare = KEPT.contains(&room).then(|| self.0.pop()).flatten();
        let fitting = spare.filter(|it| (room..=4 * room).contains(&it.capacity()));
        Kept { entries: fitting.unwrap_or_else(|| Vec::with_capacity(room)), shelf: self }
    }
}

#[derive(Clone)]
pub(crate) struct Kept<T: 'static> {
    entries: Vec<T>,
    shelf: &'static Shelf<T>,
}

impl<T> Drop for Kept<T> {
    fn drop(&mut self) {
        if KEPT.contains(&self.entries.capacity()) {
            self.entries.clear();
            self.shelf.0.force_push(std::mem::take(&mut self.entries));
        }
    }
}

impl<T> Deref for Kept<T> {
    type Target = Vec<T>;

    #[inline]
    fn deref(&self) -> &Vec<T> {
        &self.entries
    }
}

impl<T> DerefMut for Kept<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.entries
    }
}
