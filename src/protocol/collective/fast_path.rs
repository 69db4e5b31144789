//! The fast path, for a blocking collective on a little contiguous host memory.
//!
//! It takes the steps of the usual schedule one after another, with no request and no allocation. At
//! the first step that cannot be done at once, the collective goes on from there in the usual way.

use super::call::{Call, Kind, Team};
use super::part::Part;
use super::run::check_delivery;
use super::schedule::{Schedule, Step};
use super::select;
use crate::Result;
use crate::memory::reduction::{Method, Operands, Reduction};
use crate::memory::region::Region;
use crate::memory::registry::Registration;
use crate::memory::{Memory, Move};
use crate::protocol::context::Key;
use crate::protocol::request::Arrival;
use crate::protocol::{ANY, Delivery, Envelope, Protocol, RequestId};
use crate::transport::Fabric;
use crate::types::{HostSpan, Members};

/// A collective that has no blocks, and whose buffers have one length.
pub(crate) struct Short<'a> {
    pub key: Key,
    pub context: u64,
    pub rank: usize,
    pub members: &'a Members,
    pub kind: Kind,
    pub root: usize,
    pub reduction: Option<Reduction>,
    /// The input and the output. They are the same in place, and where this rank has only one.
    pub buffers: [HostSpan; 2],
}

/// All that the schedule and the signature of a [`Short`] depend on.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    kind: Kind,
    operation: (u8, u8, u64),
    place: [usize; 3],
    len: u64,
    in_place: bool,
}

/// The schedule of the last such collective, since the next one is often like it.
pub(super) struct Recent {
    shape: Shape,
    call: Call,
    signature: u32,
    schedule: Schedule,
    scratch: Option<Registration>,
}

impl Short<'_> {
    /// Whether the fast path takes buffers of this length.
    #[inline(always)]
    pub fn takes(len: u64) -> bool {
        len <= select::SHORT
    }

    #[inline(always)]
    fn shape(&self) -> Shape {
        let [input, output] = self.buffers.map(HostSpan::span);
        Shape {
            kind: self.kind,
            operation: match self.reduction {
                Some(Reduction(Method::Builtin(element, op))) => (element as u8, op as u8, 0),
                other => (u8::MAX, u8::MAX, other.map_or(1, Reduction::unit)),
            },
            place: [self.rank, self.members.len(), self.root],
            len: input.len,
            in_place: input.address == output.address,
        }
    }

    fn call(&self) -> Call {
        let Shape { kind, len, in_place, .. } = self.shape();
        let mut call = Call::new(kind, self.root, self.reduction);
        if self.reduction.is_some() {
            call.inputs.push(Part::new(in_place.into(), 0, len).slice(0, len));
        }
        if kind != Kind::Barrier && (kind != Kind::Reduce || self.rank == self.root) {
            call.outputs.push(Part::new(1, 0, len).slice(0, len));
        }
        call
    }

    fn team(&self) -> Team {
        Team {
            key: self.key,
            context: self.context,
            rank: self.rank,
            members: self.members.clone(),
        }
    }
}

impl<N: Fabric, M: Memory> Protocol<N, M> {
    /// Runs a collective, polling for its messages while `patient`. Unless that ends it, it gives the
    /// request under which it goes on.
    #[inline(always)]
    pub fn fast_collective(
        &mut self,
        short: &Short<'_>,
        mut patient: impl FnMut() -> bool,
    ) -> Result<Option<RequestId>> {
        let recent = match self.collectives.recent.take() {
            Some(recent) if recent.shape == short.shape() => recent,
            other => self.prepare_short(short, other)?,
        };
        let scratch = recent.scratch.as_ref().and_then(|it| it.region.host_span());
        let spans = [short.buffers[0], short.buffers[1], scratch.unwrap_or(HostSpan::EMPTY)];
        let span = |part: Part| {
            spans[part.buffer.min(2) as usize].slice(part.offset, part.len).expect("it is inside")
        };
        let envelope = |rank: usize, tag: u32| {
            let peer = short.members.get(rank).expect("a schedule names only members");
            Envelope { context: short.key.context(0), peer, tag }
        };
        for (index, step) in recent.schedule.steps.iter().enumerate() {
            let outcome = match *step {
                Step::Wait => continue,
                Step::Send(rank, part) => {
                    self.send_soon(envelope(rank, recent.signature), span(part)).then_some(Ok(()))
                }
                Step::Recv(rank, part) => self
                    .recv_soon(envelope(rank, ANY), span(part), &mut patient)
                    .map(|it| check_delivery(&recent.call, recent.signature, &it)),
                Step::Copy { to, from } => {
                    self.copy_on_host(span(to), span(from));
                    continue;
                }
                Step::Combine { to, left, right } => short.reduction.map(|reduction| {
                    let region = |part| Region::host(span(part));
                    let job = Operands { to: region(to), left: region(left), right: region(right) };
                    self.memory.reduce(reduction, &job, 0).map(drop)
                }),
            };
            if !matches!(outcome, Some(Ok(()))) {
                return self.go_on_from(short, recent, index, outcome.unwrap_or(Ok(()))).map(Some);
            }
        }
        self.collectives.recent = Some(recent);
        Ok(None)
    }

    #[inline(never)]
    fn prepare_short(
        &mut self,
        short: &Short<'_>,
        old: Option<Box<Recent>>,
    ) -> Result<Box<Recent>> {
        let (mut schedule, mut scratch) =
            old.map(|it| (it.schedule, it.scratch)).unwrap_or_default();
        let call = short.call();
        let prepared = call.check(short.rank).and_then(|()| {
            select::build(&mut schedule, &call, short.rank, short.members.len(), 0);
            let registry = self.memory.registry();
            self.collectives.scratch.provide(registry, &mut scratch, None, schedule.scratch)
        });
        if let Err(error) = prepared {
            self.collectives.scratch.give_back(scratch);
            self.decline(&short.team(), &error);
            return Err(error);
        }
        let (shape, signature) = (short.shape(), call.signature());
        Ok(Box::new(Recent { shape, call, signature, schedule, scratch }))
    }

    /// Makes an ordinary collective of one whose steps before `next` are done.
    #[inline(never)]
    fn go_on_from(
        &mut self,
        short: &Short<'_>,
        recent: Box<Recent>,
        next: usize,
        outcome: Result<()>,
    ) -> Result<RequestId> {
        let Recent { schedule, mut scratch, .. } = *recent;
        let buffers = short.buffers.map(Region::host).to_vec();
        let opened = self.open_collective(short.team(), short.call(), buffers, 0);
        let mut run = opened.inspect_err(|_| self.collectives.scratch.give_back(scratch.take()))?;
        let lane = &mut run.lanes[0];
        (lane.schedule, lane.next, lane.scratch) = (schedule, next, scratch);
        lane.next_segment = run.segments;
        if let Err(error) = outcome {
            self.give_up(&mut run, error);
        }
        Ok(self.advance_lanes(run))
    }

    #[inline(never)]
    fn copy_on_host(&mut self, to: HostSpan, from: HostSpan) {
        let (buffer, other, len) = (&Region::host(to), &Region::host(from), to.span().len);
        let job = Move {
            buffer,
            skip: 0,
            len,
            other,
            inward: true,
            message: 0,
            total: len,
            chunk: len,
            amid_others: false,
        };
        self.memory.copy(job, 0);
    }

    #[inline(always)]
    fn send_soon(&mut self, envelope: Envelope, from: HostSpan) -> bool {
        self.fast_send(envelope, from).is_some() || self.send_after_progress(envelope, from)
    }

    /// Credit may be waiting to be read.
    #[cold]
    fn send_after_progress(&mut self, envelope: Envelope, from: HostSpan) -> bool {
        self.progress() && self.fast_send(envelope, from).is_some()
    }

    /// Receives an eager message, if one that fits comes soon.
    #[inline(always)]
    fn recv_soon(
        &mut self,
        pattern: Envelope,
        into: HostSpan,
        patient: &mut impl FnMut() -> bool,
    ) -> Option<Delivery> {
        loop {
            if self.collectives.unexpected.peek(pattern).is_some() {
                return self.recv_arrived(pattern, into);
            }
            if let Some(delivery) = self.fast_recv(pattern, into, &mut *patient) {
                return Some(delivery);
            }
            patient().then(|| self.progress())?;
        }
    }

    #[inline(never)]
    fn recv_arrived(&mut self, pattern: Envelope, into: HostSpan) -> Option<Delivery> {
        let (unexpected, len) = (&mut self.collectives.unexpected, into.span().len);
        unexpected
            .peek(pattern)
            .filter(|it| matches!(it.1, Arrival::Eager(_)) && it.1.len() == len)?;
        let (envelope, Arrival::Eager(payload)) = unexpected.take(pattern)? else { return None };
        let path = self.endpoint(envelope.peer).eager_path;
        self.memory.write(&Region::host(into), &payload);
        self.consume(envelope.peer, len);
        self.recorder.count(path, false, len);
        Some(Delivery { envelope, len, room: len, path, sent: false })
    }
}
