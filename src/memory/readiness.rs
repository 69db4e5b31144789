//! Waits for the device work that was queued before a request.

use std::collections::VecDeque;
use std::sync::Arc;

use super::accelerator::{Device, Mark, StreamId};
use crate::Result;

/// A user's stream.
#[derive(Clone)]
pub(crate) struct Queue {
    pub device: Device,
    pub stream: StreamId,
}

impl PartialEq for Queue {
    fn eq(&self, other: &Self) -> bool {
        self.stream == other.stream && Arc::ptr_eq(&self.device, &other.device)
    }
}

/// Waiters of type `T`, each behind a mark. Only the oldest mark of each stream is polled.
pub(crate) struct Readiness<T> {
    streams: Vec<(Queue, VecDeque<(Mark, T)>)>,
}

impl<T> Default for Readiness<T> {
    fn default() -> Self {
        Self { streams: Vec::new() }
    }
}

impl<T> Readiness<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.streams.is_empty()
    }

    pub fn push(&mut self, queue: &Queue, mark: Mark, waiter: T) {
        match self.streams.iter_mut().find(|(known, _)| known == queue) {
            Some((_, waiters)) => waiters.push_back((mark, waiter)),
            None => self.streams.push((queue.clone(), VecDeque::from([(mark, waiter)]))),
        }
    }

    /// A waiter whose mark has passed, or failed.
    pub fn pop(&mut self) -> Option<(Queue, T, Result<()>)> {
        let (at, outcome) =
            self.streams.iter().enumerate().find_map(|(at, (queue, waiters))| {
                let passed = queue.device.has_passed(&waiters.front()?.0);
                (!matches!(passed, Ok(false))).then(|| (at, passed.map(drop)))
            })?;
        let (queue, waiters) = &mut self.streams[at];
        let (queue, (mark, waiter)) = (queue.clone(), waiters.pop_front()?);
        queue.device.recycle(mark);
        if waiters.is_empty() {
            self.streams.swap_remove(at);
        }
        Some((queue, waiter, outcome))
    }
}

impl<T> Drop for Readiness<T> {
    fn drop(&mut self) {
        for (queue, waiters) in self.streams.drain(..) {
            waiters.into_iter().for_each(|(mark, _)| queue.device.recycle(mark));
        }
    }
}
