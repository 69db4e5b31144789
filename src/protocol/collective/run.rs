//! Starts a collective, and carries out the steps of its schedules.
//!
//! A send or a receive is an ordinary request, whose end spawns a thing. A copy or a reduction on a
//! device is a thing itself. Either thing lets its lane go on.

use super::call::{Call, Kind, Team};
use super::part::{Access, Part};
use super::schedule::Step;
use super::{Lane, Run, select};
use crate::memory::reduction::{Method, Operands, Reduction};
use crate::memory::region::{DeviceIndex, Region};
use crate::memory::{Copying, Memory, Move};
use crate::protocol::context::{Key, is_collective};
use crate::protocol::pipeline::{At, Next, Signal};
use crate::protocol::request::{Request, State};
use crate::protocol::{ANY, Delivery, Envelope, Operand, Protocol, RequestId};
use crate::transport::Fabric;
use crate::types::Token;
use crate::{Error, ErrorKind, Path, Result};

/// The stage of a step in the lane that has this context.
pub(in crate::protocol) enum Stage {
    /// A send or a receive has ended.
    Transferred(u64),
    /// The step with this index runs on a device.
    OnDevice(u64, usize),
}

/// The device that holds all of a collective's data, if it is worth keeping the data there.
fn work_device(call: &Call, buffers: &[Region]) -> Option<DeviceIndex> {
    let mut devices = buffers.iter().filter(|it| it.len > 0).map(|it| it.device);
    let device = devices.next()?.filter(|&first| devices.all(|it| it == Some(first)));
    let builtin = matches!(call.reduction, Some(Reduction(Method::Builtin(..))));
    device.filter(|_| builtin || call.kind == Kind::Broadcast)
}

/// Notes in each part what can be done with it.
fn classify(call: &mut Call, buffers: &[Region], device: Option<DeviceIndex>) {
    let alignment = if device.is_some() { call.unit() } else { 1 };
    for part in call.inputs.iter_mut().chain(&mut call.outputs) {
        *part = part.slice(0, part.len);
        let Some(buffer) = buffers.get(part.buffer as usize) else { continue };
        let aligned = buffer.base.wrapping_add(part.offset) % alignment == 0;
        part.access = match buffer.layout {
            None if buffer.device == device && aligned => Access::Operand,
            None => Access::Contiguous,
            Some(_) if part.len == buffer.len => Access::Whole,
            Some(_) => Access::Partial,
        };
    }
}

impl Run {
    fn buffer(&self, lane: usize, part: Part) -> &Region {
        match &self.lanes[lane].scratch {
            Some(scratch) if part.is_scratch() => &scratch.region,
            _ => &self.buffers[part.buffer as usize],
        }
    }

    /// The bytes of a part that is not [`Access::Partial`].
    fn region(&self, lane: usize, part: Part) -> Region {
        match part.access {
            _ if part.len == 0 => Region::default(),
            Access::Whole => self.buffer(lane, part).clone(),
            _ => self.buffer(lane, part).slice(part.offset, part.len).expect("it is in its buffer"),
        }
    }

    fn operands(&self, lane: usize, parts: [Part; 3]) -> Operands {
        let [to, left, right] = parts.map(|part| self.region(lane, part));
        Operands { to, left, right }
    }

    /// How the copy engine can make a copy: the part that is its buffer, the contiguous other part,
    /// and whether the buffer is written.
    fn direct_copy(&self, lane: usize, to: Part, from: Part) -> Option<(Part, Part, bool)> {
        [(to, from, true), (from, to, false)].into_iter().find(|&(buffer, other, _)| {
            let [here, there] = [buffer, other].map(|part| self.buffer(lane, part).device);
            other.access <= Access::Contiguous
                && (here == there || other.is_scratch() && there.is_none())
        })
    }

    fn has_ended(&self) -> bool {
        let is_through = |lane: &Lane| {
            lane.next == lane.schedule.steps.len() && lane.next_segment >= self.segments
        };
        self.lanes.iter().all(|it| it.pending == 0 && (self.error.is_some() || is_through(it)))
    }
}

impl<N: Fabric, M: Memory> Protocol<N, M> {
    /// Starts a collective, once [`buffer_ready`](Self::buffer_ready) has been called `unready` times.
    /// After an error, the other ranks have been told.
    pub fn collective(
        &mut self,
        team: Team,
        call: Call,
        buffers: Vec<Region>,
        unready: usize,
    ) -> Result<RequestId> {
        let run = self.open_collective(team, call, buffers, unready)?;
        Ok(self.advance_lanes(run))
    }

    pub(super) fn open_collective(
        &mut self,
        team: Team,
        mut call: Call,
        buffers: Vec<Region>,
        unready: usize,
    ) -> Result<Box<Run>> {
        let id = call.check(team.rank).and_then(|()| self.requests.next_id());
        let id = id.inspect_err(|error| self.decline(&team, error))?;
        let envelope = Envelope { context: team.context, peer: self.rank, tag: 0 };
        let state = State::Collective(team.key);
        self.requests.insert(id, Request::new(envelope, Region::default(), false, true, state));
        let device = work_device(&call, &buffers);
        classify(&mut call, &buffers, device);
        let (signature, segments) =
            (call.signature(), select::segments(&call, team.members.len()).1);
        let lane = |next_segment| Lane { next_segment, ..Lane::default() };
        let lanes = (0..segments.min(select::LANES)).map(lane).collect();
        let (for_caller, error) = (Vec::new(), None);
        Ok(Box::new(Run {
            id,
            team,
            call,
            buffers,
            device,
            signature,
            segments,
            lanes,
            unready,
            for_caller,
            error,
        }))
    }

    pub(super) fn advance_lanes(&mut self, mut run: Box<Run>) -> RequestId {
        let (id, lanes) = (run.id, if run.unready == 0 { run.lanes.len() } else { 0 });
        (0..lanes).for_each(|lane| self.advance(&mut run, lane));
        self.put_back(run);
        id
    }

    /// Ends a collective that has been taken out, or else puts it back.
    pub(super) fn put_back(&mut self, mut run: Box<Run>) {
        if !run.has_ended() {
            self.collectives.running.insert(run.team.key, run);
            return;
        }
        run.lanes.drain(..).for_each(|lane| self.collectives.scratch.give_back(lane.scratch));
        let Some(request) = self.requests.get_mut(run.id) else { return };
        let envelope = request.envelope;
        let delivery = Delivery { envelope, len: 0, room: 0, path: Path::Own, sent: true };
        request.state = State::Ended(run.error.take().map_or(Ok(delivery), Err));
        self.ended.extend(request.watched.then_some(run.id));
        self.requests.open -= 1;
        self.news += 1;
    }

    /// Tells a collective that the earlier work on one of its streams has finished, or failed.
    pub(in crate::protocol) fn collective_ready(&mut self, key: Key, outcome: Result<()>) {
        let Some(mut run) = self.collectives.running.remove(&key) else { return };
        run.unready -= 1;
        if let Err(error) = outcome {
            self.give_up(&mut run, error);
        }
        self.advance_lanes(run);
    }

    /// Begins the steps of a lane until it must wait.
    fn advance(&mut self, run: &mut Run, index: usize) {
        while run.error.is_none() {
            let lane = &mut run.lanes[index];
            let begun = match lane.schedule.steps.get(lane.next) {
                None | Some(Step::Wait) if lane.pending > 0 => return,
                None if lane.next_segment >= run.segments => return,
                None => self.begin_segment(run, index),
                Some(&step) => {
                    lane.next += 1;
                    self.begin_step(run, index, step)
                }
            };
            if let Err(error) = begun {
                self.give_up(run, error);
            }
        }
    }

    pub(super) fn begin_segment(&mut self, run: &mut Run, index: usize) -> Result<()> {
        let Lane { schedule, next, next_segment, scratch, .. } = &mut run.lanes[index];
        select::build(schedule, &run.call, run.team.rank, run.team.members.len(), *next_segment);
        (*next, *next_segment) = (0, *next_segment + select::LANES);
        let registry = self.memory.registry();
        self.collectives.scratch.provide(registry, scratch, run.device, schedule.scratch)
    }

    fn begin_step(&mut self, run: &mut Run, lane: usize, step: Step) -> Result<()> {
        let device_of = |part| run.buffer(lane, part).device;
        let on_device = match step {
            Step::Wait => return Ok(()),
            Step::Send(rank, part) => return self.begin_transfer(run, lane, rank, part, true),
            Step::Recv(rank, part) => return self.begin_transfer(run, lane, rank, part, false),
            Step::Copy { to, from } if run.direct_copy(lane, to, from).is_none() => {
                self.begin_transfer(run, lane, run.team.rank, to, false)?;
                return self.begin_transfer(run, lane, run.team.rank, from, true);
            }
            Step::Copy { to, from } => device_of(to).or(device_of(from)).is_some(),
            Step::Combine { to, left, right } => {
                if let Some(Reduction(Method::ByCaller(_))) = run.call.reduction {
                    run.for_caller.push((lane, run.operands(lane, [to, left, right])));
                    run.lanes[lane].pending += 1;
                    self.news += 1;
                    return Ok(());
                }
                run.device.is_some()
            }
        };
        if !on_device {
            return self.do_locally(run, lane, step, 0).map(drop);
        }
        let stage = Stage::OnDevice(run.team.key.context(lane), run.lanes[lane].next - 1);
        run.lanes[lane].pending += 1;
        self.spawn(run.id, 0, stage);
        Ok(())
    }

    /// Starts a copy or a reduction.
    fn do_locally(&mut self, run: &Run, lane: usize, step: Step, token: Token) -> Result<Copying> {
        match (step, run.call.reduction) {
            (Step::Combine { to, left, right }, Some(reduction)) => {
                self.memory.reduce(reduction, &run.operands(lane, [to, left, right]), token)
            }
            (Step::Copy { to, from }, _) => {
                let (part, other, inward) = run.direct_copy(lane, to, from).expect("it is direct");
                let (buffer, other) = (run.buffer(lane, part), &run.region(lane, other));
                let (skip, len, message) = (part.offset, part.len, run.id.0);
                // A C program may give one array as both buffers.
                if buffer.layout.is_none() && buffer.base + skip == other.base {
                    return Ok(Copying::Done);
                }
                let (total, chunk) = (skip + len, skip + len);
                let job = Move {
                    buffer,
                    skip,
                    len,
                    other,
                    inward,
                    message,
                    total,
                    chunk,
                    amid_others: false,
                };
                Ok(self.memory.copy(job, token))
            }
            _ => unreachable!("{step:?} is not local"),
        }
    }

    fn begin_transfer(
        &mut self,
        run: &mut Run,
        lane: usize,
        rank: usize,
        part: Part,
        sending: bool,
    ) -> Result<()> {
        let peer = run.team.members.get(rank).expect("a schedule names only members");
        let (context, region) = (run.team.key.context(lane), run.region(lane, part));
        let envelope = Envelope { context, peer, tag: if sending { run.signature } else { ANY } };
        if sending && region.host_span().and_then(|it| self.fast_send(envelope, it)).is_some() {
            return Ok(());
        }
        let operand = Operand { region, ready: true };
        let id = match sending {
            true => self.start_send(envelope, operand, false)?,
            false => self.recv_for_collective(envelope, operand.region)?,
        };
        if self.has_ended(id) {
            return self.end_transfer(run, id);
        }
        self.watch(id);
        run.lanes[lane].pending += 1;
        Ok(())
    }

    /// Like [`recv`](Self::recv), among the messages of collectives.
    fn recv_for_collective(&mut self, pattern: Envelope, region: Region) -> Result<RequestId> {
        let id = self.requests.next_id()?;
        let (envelope, state) = match self.collectives.unexpected.take(pattern) {
            Some((envelope, arrival)) => (envelope, State::Matched(arrival)),
            None => match self.endpoint(pattern.peer).gone.clone() {
                Some(error) => return Err(error),
                None => (pattern, State::Posted(self.posted.push(pattern, id))),
            },
        };
        self.requests.insert(id, Request::new(envelope, region, false, true, state));
        self.begin_receive(id);
        Ok(id)
    }

    /// Takes the outcome of a send or a receive that has ended.
    fn end_transfer(&mut self, run: &Run, id: RequestId) -> Result<()> {
        let tag = self.requests.get(id).map_or(0, |request| request.envelope.tag);
        match self.take(id).expect("it has ended") {
            Ok(delivery) => check_delivery(&run.call, run.signature, &delivery),
            Err(error) => Err(super::failure::passed_on(run, tag, error)),
        }
    }

    pub(in crate::protocol) fn poll_collective(
        &mut self,
        at: &mut At,
        stage: Stage,
        signal: Option<Signal>,
    ) -> Next<Stage> {
        let (Stage::Transferred(context) | Stage::OnDevice(context, _)) = stage;
        let (key, lane) = Key::of(context);
        let run = self.collectives.running.remove(&key).expect("it waits for its steps");
        let outcome = match (&stage, signal) {
            (Stage::Transferred(_), _) => self.end_transfer(&run, at.request),
            (_, Some(Signal::Copied(outcome))) => outcome,
            (&Stage::OnDevice(_, index), _) => {
                let step = run.lanes[lane].schedule.steps[index];
                match self.do_locally(&run, lane, step, at.id.to_bits()) {
                    Ok(Copying::Pending) => {
                        self.put_back(run);
                        return Next::Wait(stage);
                    }
                    outcome => outcome.map(drop),
                }
            }
        };
        self.end_step(run, lane, outcome);
        Next::Done
    }

    fn end_step(&mut self, mut run: Box<Run>, lane: usize, outcome: Result<()>) {
        run.lanes[lane].pending -= 1;
        match outcome {
            Ok(()) => self.advance(&mut run, lane),
            Err(error) => self.give_up(&mut run, error),
        }
        self.put_back(run);
    }

    /// Takes a reduction that the collective `key` leaves to its caller, with its lane. The operands
    /// stay valid until [`combined`](Self::combined).
    pub fn next_for_caller(&mut self, key: Key) -> Option<(usize, Operands)> {
        self.collectives.running.get_mut(&key)?.for_caller.pop()
    }

    pub fn combined(&mut self, key: Key, lane: usize, outcome: Result<()>) {
        let run = self.collectives.running.remove(&key).expect("it waits for its steps");
        self.end_step(run, lane, outcome);
    }

    /// The name of the collective that a message with this context belongs to, and the context of its
    /// communicator, if it is running here.
    pub fn collective_of(&self, context: u64) -> Option<(&'static str, u64)> {
        let run = self.collectives.running.get(&Key::of(context).0)?;
        is_collective(context).then_some((run.call.name, run.team.context))
    }

    /// The name of the collective that a request stands for, if it does.
    pub fn collective_named_by(&self, id: RequestId) -> Option<&'static str> {
        let State::Collective(key) = self.requests.get(id)?.state else { return None };
        Some(self.collectives.running.get(&key)?.call.name)
    }

    pub(in crate::protocol) fn tidy_scratch(&mut self) {
        self.collectives.scratch.tick(self.memory.registry());
    }
}

/// Fails unless a message is what this rank's own arguments lead it to expect.
#[inline(always)]
pub(super) fn check_delivery(call: &Call, signature: u32, delivery: &Delivery) -> Result<()> {
    let &Delivery { envelope, len, room, .. } = delivery;
    if envelope.tag == signature && len == room { Ok(()) } else { Err(mismatch(call, delivery)) }
}

#[cold]
fn mismatch(call: &Call, delivery: &Delivery) -> Error {
    let (name, Delivery { envelope: Envelope { peer, .. }, len, room, .. }) = (call.name, delivery);
    let message = match call.kind {
        Kind::Gatherv | Kind::Scatterv | Kind::Alltoallv | Kind::Exchange if len != room => {
            format!("in this {name}, rank {peer} sent {len} bytes where {room} were expected")
        }
        _ => format!(
            "rank {peer} does not make the same call as this rank's {name} of {} bytes; the ranks \
             must agree on the order of their collectives, and on each one's lengths, root and \
             operation",
            call.len()
        ),
    };
    Error::new(ErrorKind::Mismatch, message).with_peer(*peer)
}
