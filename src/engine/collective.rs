//! Starts collectives, and runs the reductions that they leave to their callers.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::buffer::queues_of;
use super::streams::Waiter;
use super::{BufferDesc, Call, CollectiveDesc, Combine, Engine, Guard, State};
use crate::memory::readiness::Turn;
use crate::memory::reduction::panicked;
use crate::memory::region::{Extent, Region};
use crate::protocol::RequestId;
use crate::protocol::collective::{Key, Team};
use crate::{Error, Result};

impl Engine {
    /// Starts a collective behind the work on its buffers' streams, and gives its request with the
    /// lock still held.
    ///
    /// # Safety
    /// As for [`post`](Self::post), for each buffer. Those of its outputs count as received into.
    pub unsafe fn post_collective(&self, desc: CollectiveDesc) -> Result<(Guard<'_>, RequestId)> {
        // A call on a stream can block while that stream is full, so it is made without the lock.
        let queues = queues_of(&desc.buffers);
        let events: Vec<_> = queues
            .iter()
            .map(|queue| queue.check_not_capturing().and_then(|()| queue.unless_idle()))
            .collect();
        let mut guard = self.lock();
        // SAFETY: the caller's promise.
        let id = unsafe { guard.post_collective(desc, queues.len()) };
        for (queue, event) in queues.iter().zip(events) {
            match (&id, event) {
                (Ok(id), Ok(Some(event))) => {
                    guard.streams.wait_for(queue, event, Turn::draw(), Waiter::One(*id))
                }
                (Ok(id), idle) => {
                    let outcome = guard.streams.poison(queue).map_or(idle.map(drop), Err);
                    guard.protocol.buffer_ready(*id, outcome);
                }
                (Err(_), event) => {
                    event.into_iter().flatten().for_each(|it| queue.device.recycle_event(it))
                }
            }
        }
        guard.protocol.start_things();
        Ok((guard, id?))
    }

    /// Fails a collective that this rank cannot begin.
    pub fn decline(&self, team: &Team, error: &Error) {
        let mut guard = self.lock();
        if guard.check_open().is_ok() {
            guard.protocol.decline(team, error);
        }
    }
}

impl State {
    /// # Safety
    /// As for [`Engine::post_collective`]. While `unready` streams have yet to be reported, the buffers
    /// need not be valid.
    pub(super) unsafe fn post_collective(
        &mut self,
        CollectiveDesc { team, call, buffers }: CollectiveDesc,
        unready: usize,
    ) -> Result<RequestId> {
        self.check_open()?;
        self.activity += 1;
        // Credit may be waiting to be read, and a collective's sends do not look for it.
        self.progress();
        let region = |BufferDesc { base, len, layout, location, .. }| {
            let on_device = location.filter(|location| !location.host);
            let device = on_device.map(|location| self.attach(&location.device)).transpose()?;
            // SAFETY: the caller's promise.
            Ok(unsafe { Region::new(Extent { base, len, layout, device }) })
        };
        let regions = buffers.into_iter().map(region).collect::<Result<_>>();
        let regions = regions.inspect_err(|error| self.protocol.decline(&team, error))?;
        self.protocol.collective(team, call, regions, unready)
    }
}

impl Guard<'_> {
    /// Waits for the collective `key`, and meanwhile runs its reductions without the lock. A panic in
    /// one fails the collective, and goes on once the buffers are out of use.
    pub fn finish_collective(
        mut self,
        (key, id): (Key, RequestId),
        combine: &mut Combine<'_>,
    ) -> Result<()> {
        let mut panic = None;
        let next = |state: &mut State| match state.protocol.next_for_caller(key) {
            None => state.protocol.has_ended(id).then_some(None),
            reduction => Some(reduction),
        };
        let call = Call { request: Some(id), wakes_on_any_news: true, ..Call::new("wait", None) };
        while let Some((lane, operands)) = self.wait(call, next).flatten() {
            let reduce = AssertUnwindSafe(|| operands.combine_with(&mut *combine));
            let caught = panic.take().map_or_else(|| self.unlocked(|| catch_unwind(reduce)), Err);
            let outcome = caught.unwrap_or_else(|payload| {
                panic = Some(payload);
                Err(panicked())
            });
            self.protocol.combined(key, lane, outcome);
        }
        let outcome = self.finish("wait", id).map(drop);
        drop(self);
        panic.map_or(outcome, |panic| resume_unwind(panic))
    }
}
