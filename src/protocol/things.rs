//! The table of async things. Each thing is polled by the path whose stage it holds.

use std::convert::Infallible;

use rankwire_progress::{Id, Owner, Step, Things};

use super::one_sided::{mapped, rma};
use super::pipeline::{At, Next, Signal};
use super::rendezvous::{Settle, ipc, network, staged};
use super::{Protocol, RequestId, collective, eager};
use crate::memory::Memory;
use crate::transport::Fabric;
use crate::types::Peer;

/// The things polled in one pass. It bounds how long host copies keep frames waiting.
const THINGS_PER_PASS: usize = 16;

pub(super) struct Thing {
    request: RequestId,
    index: u64,
    since: u64,
    work: Work,
}

impl rankwire_progress::Thing for Thing {
    type Signal = Signal;
    /// A stage that fails ends its own request.
    type Error = Infallible;
}

impl Thing {
    /// Whether it waits for `peer` to finish with a slot.
    pub fn is_lent_to(&self, peer: Peer) -> bool {
        matches!(&self.work, Work::Staged(staged::Stage::Lent(slot)) if slot.peer == peer)
    }
}

/// Lists each kind of stage, with the method that polls it.
macro_rules! stages {
    ($($variant:ident($stage:ty) => $poll:ident,)*) => {
        pub(super) enum Work {
            $($variant($stage),)*
        }

        $(impl From<$stage> for Work {
            fn from(stage: $stage) -> Self {
                Self::$variant(stage)
            }
        })*

        impl<N: Fabric, M: Memory> Protocol<N, M> {
            fn poll_work(&mut self, mut at: At, work: Work, signal: Option<Signal>) -> Step<Thing> {
                match work {
                    $(Work::$variant(stage) => step(self.$poll(&mut at, stage, signal), at),)*
                }
            }
        }
    };
}

stages! {
    Eager(eager::Stage) => poll_eager,
    Staged(staged::Stage) => poll_staged,
    Network(network::Stage) => poll_network,
    Ipc(ipc::Stage) => poll_ipc,
    Mapped(mapped::Stage) => poll_mapped,
    Rma(rma::Stage) => poll_rma,
    Settle(Settle) => poll_settle,
    Collective(collective::Stage) => poll_collective,
}

fn step(next: Next<impl Into<Work>>, At { request, index, since, .. }: At) -> Step<Thing> {
    match next {
        Next::Wait(stage) => Step::Wait(Thing { request, index, since, work: stage.into() }),
        Next::Then(stage) => Step::Next(Thing { request, index, since, work: stage.into() }),
        Next::Done => Step::Done,
    }
}

impl<N: Fabric, M: Memory> Owner<Thing> for Protocol<N, M> {
    fn things(&mut self) -> &mut Things<Thing> {
        &mut self.things
    }

    fn poll(&mut self, id: Id, thing: Thing, signal: Option<Signal>) -> Step<Thing> {
        let Thing { request, index, since, work } = thing;
        let since = if signal.is_none() { self.recorder.now() } else { since };
        self.poll_work(At { id, request, index, since }, work, signal)
    }

    fn failed(&mut self, never: Infallible) {
        match never {}
    }
}

impl<N: Fabric, M: Memory> Protocol<N, M> {
    /// Adds a thing for the chunk `index` of a request.
    pub(super) fn spawn(&mut self, request: RequestId, index: u64, stage: impl Into<Work>) {
        self.things.spawn(Thing { request, index, since: 0, work: stage.into() });
    }

    /// Starts the things that a call has spawned, so that they run while the caller is away.
    #[inline]
    pub fn start_things(&mut self) {
        if self.things.has_ready() {
            self.run_things();
        }
    }

    fn run_things(&mut self) -> bool {
        let polled = rankwire_progress::run(self, THINGS_PER_PASS);
        self.memory.flush(self.things.has_ready());
        polled > 0
    }

    pub(super) fn advance_things(&mut self) -> bool {
        self.memory.poll(&mut self.copies);
        for (token, outcome) in self.copies.drain(..) {
            let woken = self.things.wake(Id::from_bits(token), Signal::Copied(outcome));
            debug_assert!(woken.is_ok(), "a thing waits for each copy");
        }
        self.run_things()
    }
}
