//! The streams on which rankwire copies, and the copies pending on them.

use std::collections::VecDeque;

use crate::accelerator::{Device, End, Event, StreamId};
use crate::types::Token;
use crate::{Error, Result};

/// Each direction has its own stream, because the hardware runs them side by side.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    ToHost,
    FromHost,
    OnDevice,
}

impl Direction {
    pub const ALL: [Self; 3] = [Self::ToHost, Self::FromHost, Self::OnDevice];

    /// Whether a prompt event shows the end of a copy of `len` bytes sooner than an ordinary one does.
    pub fn suits_prompt_event(self, len: u64) -> bool {
        matches!(self, Self::OnDevice) || len <= 32 << 10
    }
}

struct Queue {
    stream: StreamId,
    /// In the order recorded. An entry with no token stands for work that copies on another stream
    /// wait for, so its failure is theirs too.
    pending: VecDeque<(Event, Option<Token>, Result<()>)>,
}

impl Queue {
    /// Reports the entries that have ended, in order. The last may be left to the next call.
    ///
    /// A driver takes as long to say "complete" as to queue a copy, and a fifth of that to say "not
    /// yet". So in a long queue the middle event is queried first, which answers for those before it.
    fn take_ended(&mut self, device: &Device, mut report: impl FnMut(Option<Token>, Result<()>)) {
        // How many entries at the front are known to be complete.
        let mut known = 0;
        while let Some((event, ..)) = self.pending.front() {
            let half = self.pending.len() / 2;
            if known == 0
                && half > 1
                && matches!(device.is_complete(&self.pending[half - 1].0), Ok(true))
            {
                known = half;
            }
            let complete = match known {
                0 => device.is_complete(event),
                1 => Ok(true),
                _ => device.is_complete_before(event, &self.pending[known - 1].0),
            };
            let Some((event, token, queued)) =
                self.pending.pop_front_if(|_| !matches!(complete, Ok(false)))
            else {
                return;
            };
            known = known.saturating_sub(1);
            device.recycle_event(event);
            report(token, queued.and(complete.map(drop)));
            // The last copy has likely just begun, and a query would hold up this report.
            if token.is_some() && self.pending.len() == 1 && self.pending[0].1.is_some() {
                return;
            }
        }
    }
}

/// One device's streams.
pub(crate) struct CopyStreams {
    pub device: Device,
    queues: Vec<Queue>,
    /// Copies that have failed because no event could be recorded for them.
    unrecorded: Vec<(Token, Result<()>)>,
    /// An error that no single copy can be blamed for. It fails all that follow.
    fault: Option<Error>,
}

impl CopyStreams {
    pub fn new(device: Device) -> Result<Self> {
        let mut streams = Self { device, queues: Vec::new(), unrecorded: Vec::new(), fault: None };
        for _ in Direction::ALL {
            streams.queues.push(Queue {
                stream: streams.device.create_stream(true)?,
                pending: VecDeque::new(),
            });
        }
        Ok(streams)
    }

    pub fn stream(&self, direction: Direction) -> StreamId {
        self.queues[direction as usize].stream
    }

    /// How many entries of `direction` have not been seen to end.
    pub fn pending(&self, direction: Direction) -> usize {
        self.queues[direction as usize].pending.len()
    }

    /// Queues a copy.
    ///
    /// # Safety
    /// As for [`Accelerator::copy`](crate::accelerator::Accelerator::copy).
    pub unsafe fn copy(
        &self,
        direction: Direction,
        to: End<'_>,
        from: End<'_>,
        len: u64,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.copy(self.stream(direction), to, from, len) }
    }

    /// Makes [`poll`](Self::poll) report `token` once the work now queued in `direction` has ended.
    /// The outcome is `queued`, or a later error. `prompt` says that a caller is probably waiting.
    pub fn report(&mut self, direction: Direction, token: Token, queued: Result<()>, prompt: bool) {
        let queue = &mut self.queues[direction as usize];
        // Behind a longer queue, more work is likely to follow.
        let event = match prompt && queue.pending.len() <= 1 {
            true => self.device.record_event_promptly(queue.stream),
            false => self.device.record_event(queue.stream),
        };
        match event {
            Ok(event) => queue.pending.push_back((event, Some(token), queued)),
            Err(error) => {
                // Whatever this returns, nothing runs on the stream afterwards.
                drop(self.device.synchronize(queue.stream));
                self.unrecorded.push((token, queued.and(Err(error))));
            }
        }
    }

    /// Makes later work on `direction` wait for the present work of `other`.
    pub fn order(&mut self, direction: Direction, other: Direction) -> Result<()> {
        let event = self.device.record_event(self.stream(other))?;
        let ordered = self.device.wait_event(self.stream(direction), &event);
        self.queues[other as usize].pending.push_back((event, None, Ok(())));
        ordered
    }

    /// Fails every copy from now on.
    pub fn fail_all(&mut self, error: Error) {
        self.fault.get_or_insert(error);
    }

    pub fn poll(&mut self, ended: &mut Vec<(Token, Result<()>)>) {
        let first = ended.len();
        ended.append(&mut self.unrecorded);
        // The on-device stream is polled last. A copy that waited for it is therefore never reported
        // before a failure of that stream is known.
        for queue in &mut self.queues {
            queue.take_ended(&self.device, |token, outcome| match token {
                Some(token) => ended.push((token, outcome)),
                None => self.fault = self.fault.take().or(outcome.err()),
            });
        }
        if let Some(fault) = &self.fault {
            ended[first..].iter_mut().for_each(|(_, outcome)| *outcome = Err(fault.clone()));
        }
    }
}

impl Drop for CopyStreams {
    fn drop(&mut self) {
        for queue in self.queues.drain(..) {
            drop(self.device.synchronize(queue.stream));
            queue.pending.into_iter().for_each(|(event, ..)| self.device.recycle_event(event));
            self.device.destroy_stream(queue.stream);
        }
    }
}

#[cfg(test)]
mod tests;
