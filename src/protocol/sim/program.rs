//! The calls that the ranks make, as the engine would make them.

use std::sync::LazyLock;

use fastrand::Rng;

use super::devices::injected;
use super::job::Job;
use super::model::{CONTEXTS, Found, Op};
use super::plan::{Plan, pick};
use super::space::{Block, Life, Role, block_at, runs_of, scatter};
use super::world::Sight;
use crate::memory::region::{Extent, Region};
use crate::protocol::context::is_collective;
use crate::protocol::select::RING_FROM;
use crate::protocol::{ANY, Delivery, Envelope, Operand, RequestId};
use crate::types::{HostSpan, Members, Peer};
use crate::{Layout, Result};

/// The bytes left unused at each end of a buffer.
const GUARD: u64 = 16;

/// Every message's contents are a part of this.
pub(super) static CONTENTS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 3 * RING_FROM as usize];
    Rng::with_seed(1).fill(&mut bytes);
    bytes
});

/// One side of a message.
#[derive(Clone, Copy)]
pub(super) struct Intent {
    rank: Peer,
    envelope: Envelope,
    len: u64,
    sending: bool,
}

impl Intent {
    pub fn draw_all(random: &mut Rng, plan: &Plan) -> Vec<Self> {
        let mut intents = Vec::new();
        let (mut from, mut to) = (0, 1);
        for _ in 0..plan.messages {
            if random.bool() {
                from = random.u32(..plan.size());
                to = (from + random.u32(1..plan.size())) % plan.size();
                to = if random.u32(..1000) < plan.to_self { from } else { to };
            }
            let len = match random.u8(..10) {
                _ if random.u32(..1000) < plan.long => random.u64(RING_FROM..RING_FROM * 3 / 2),
                _ if random.u32(..1000) < plan.tiny => random.u64(..400),
                0 | 1 => pick(random, &[0, 0, 1, 4096, 8192, 8193, 32 << 10, (32 << 10) + 1]),
                _ => random.u64(..20_000),
            };
            let (context, tag) = (2 * random.u64(..CONTEXTS), random.u32(..plan.tags));
            for (rank, peer, sending) in [(to, from, false), (from, to, true)] {
                if random.u8(..20) > 0 {
                    let (envelope, spread) = (Envelope { context, peer, tag }, intents.len());
                    let at = spread - random.usize(..=spread.min(plan.disorder));
                    intents.insert(at, Self { rank, envelope, len, sending });
                }
            }
        }
        intents
    }

    /// A few long messages each way between two ranks.
    pub fn between(random: &mut Rng, one: Peer, other: Peer) -> Vec<Self> {
        let message = |(tag, (from, to))| {
            let len = random.u64(RING_FROM..RING_FROM * 3 / 2);
            let side = |rank, peer, sending| Self {
                rank,
                envelope: Envelope { context: 0, peer, tag },
                len,
                sending,
            };
            [side(from, to, true), side(to, from, false)]
        };
        (0..4).zip([(one, other), (other, one)].into_iter().cycle()).flat_map(message).collect()
    }
}

/// A layout of `len` bytes whose pieces do not overlap. Its offsets may be negative.
fn draw_layout(random: &mut Rng, len: u64) -> Layout {
    let (len, gap) = (len as usize, random.usize(1..9));
    let count = (2..20).rev().find(|count| len % count == 0).filter(|_| random.bool());
    // Pieces that are this round can go over the network in place.
    let count = if len % 8192 == 0 { Some(len / 4096) } else { count };
    if let Some(count) = count {
        let stride = (len / count + gap) as isize * pick(random, &[1, -1]);
        return Layout::strided(gap, len / count, &[(count, stride)]).unwrap();
    }
    let mut cuts: Vec<_> = (0..random.u8(1..6)).map(|_| random.usize(..=len)).collect();
    cuts.extend([0, len]);
    cuts.sort_unstable();
    let piece =
        |(nth, ends): (usize, &[usize])| ((ends[0] + nth * gap) as isize - 100, ends[1] - ends[0]);
    let mut pieces: Vec<_> = cuts.windows(2).enumerate().map(piece).collect();
    random.shuffle(&mut pieces);
    Layout::pieces(pieces).unwrap()
}

impl Job {
    /// Makes the program's next call, or something untoward happens.
    pub fn call(&mut self) {
        let (rank, plan) = (self.random.u32(..self.plan.size()), self.plan.clone());
        if self.chance(plan.faults.death) {
            self.kill(rank);
        } else if self.chance(plan.faults.shutdown) {
            self.shut_down(rank);
        } else if self.chance(plan.faults.shutdown) && self.is_open(rank) {
            self.finalizing[rank as usize] = true;
            self.rank(rank).begin_finalizing(2 * CONTEXTS);
        } else if self.chance(10 * plan.faults.shutdown) {
            self.block_on_one();
        } else if self.chance(plan.faults.evict) {
            let peer = self.random.u32(..plan.size());
            self.evict(rank, peer);
        } else if self.chance(plan.faults.cancel) {
            self.cancel_one();
        } else if self.chance(150) {
            self.receive_one_claimed();
        } else if let Some(intent) = self.intents.pop().filter(|it| self.is_open(it.rank)) {
            match intent.sending {
                true if self.finalizing[intent.rank as usize] => {}
                true => self.send(intent),
                false => self.receive(intent),
            }
        }
    }

    pub fn bytes_of(&self, region: &Region) -> Vec<u8> {
        let world = self.world();
        let block = &world.space.blocks[block_at(region.hull().address)].bytes;
        Vec::from_iter(runs_of(region, 0, region.len).into_iter().map(|run| &block[run])).concat()
    }

    pub fn fill(&self, region: &Region, bytes: &[u8]) {
        let block = &mut self.world().space.blocks[block_at(region.hull().address)].bytes;
        scatter(block, &runs_of(region, 0, region.len), bytes);
    }

    pub fn buffer(&mut self, rank: Peer, len: u64, role: Role) -> Operand {
        let plan = self.plan.clone();
        let devices = plan.member(rank).gpus.len() as u32;
        let device = self.chance(plan.on_device).then(|| self.random.u32(..devices));
        let laid_out = len > 0 && self.chance(plan.laid_out);
        let layout = laid_out.then(|| draw_layout(&mut self.random, len));
        let extent = layout.as_ref().map_or(0..len as isize, Layout::extent);
        let ready = !self.chance(plan.unready);
        let block = Block {
            life: if ready { Life::Open } else { Life::Unready },
            exportable: device.is_some() && self.chance(plan.exportable),
            ..Block::new(rank, device, role, extent.len() as u64 + 2 * GUARD)
        };
        let start = self.world().space.add(block).address + GUARD;
        let base = start.wrapping_sub(extent.start as u64);
        Operand { region: Region::simulated(Extent { base, len, layout, device }), ready }
    }

    fn send(&mut self, Intent { rank, envelope, len, .. }: Intent) {
        let operand = self.buffer(rank, len, Role::Source);
        let (region, ready) = (operand.region.clone(), operand.ready);
        let contents = self.random.usize(..CONTENTS.len() - len as usize);
        scatter(
            &mut self.world().space.blocks[block_at(region.hull().address)].bytes,
            &runs_of(&region, 0, len),
            &CONTENTS[contents..],
        );
        let synchronous = self.chance(150);
        let op =
            Op { synchronous, contents, ..Op::new(rank, envelope, true, Some(region.clone())) };
        let op = self.model.add(op);
        let fast = region.host_span().filter(|_| ready && !synchronous && self.random.bool());
        if fast.and_then(|from| self.rank(rank).fast_send(envelope, from)).is_some() {
            self.model.ops[op].ended = true;
            return self.audit_call(rank);
        }
        if !ready && !synchronous && self.random.bool() {
            let id = self.rank(rank).send_held(envelope, operand.region).unwrap();
            self.held.push((rank, id));
            return self.started(op, id, false);
        }
        let id = self.rank(rank).send(envelope, operand, synchronous).unwrap();
        self.started(op, id, ready);
    }

    fn started(&mut self, op: usize, id: RequestId, ready: bool) {
        let rank = self.model.ops[op].rank;
        self.model.ops[op].id = Some(id);
        self.trace(|| format!("{rank} starts #{op}, ready: {ready}, {:?}", self.model.ops[op]));
        self.unready.extend((!ready).then_some(op));
        self.rank(rank).watch(id);
        self.rank(rank).start_things();
        self.audit_call(rank);
    }

    fn room_for(&mut self, len: u64) -> u64 {
        match self.random.u8(..20) {
            _ if self.chance(self.plan.roomless) => 0,
            1 | 2 => self.random.u64(..=len),
            3..=6 => len + self.random.u64(..3000),
            _ => len,
        }
    }

    fn receive(&mut self, Intent { rank, envelope: mut pattern, len, .. }: Intent) {
        if self.chance(self.plan.wildcards) {
            pattern.peer = ANY;
            let members = Members::First(self.plan.size());
            self.listening[rank as usize] = true;
            self.rank(rank).listen(pattern.context, members);
        }
        if self.chance(self.plan.wildcards) {
            pattern.tag = ANY;
        }
        if self.chance(200) {
            let probed = self.rank(rank).probe(pattern);
            self.check_probe(rank, pattern, probed);
        }
        if self.chance(250) && self.claim(rank, pattern) {
            return;
        }
        let room = self.room_for(len);
        let operand = self.buffer(rank, room, Role::Destination);
        let Operand { ref region, ready } = operand;
        let plain = region.host_span().filter(|_| ready && self.chance(800));
        let delivery = plain.and_then(|into| self.receive_fast(rank, pattern, into));
        let op = self.model.add(Op::new(rank, pattern, false, Some(region.clone())));
        if self.faulty.is_none() {
            self.model.post(op);
        }
        if let Some(delivery) = delivery {
            self.trace(|| format!("{rank} receives #{op} on the fast path: {delivery:?}"));
            self.world().sights.see(Sight::Other("a receive on the fast path"));
            self.audit_call(rank);
            return self.audit_end(op, Ok(delivery));
        }
        let posted = plain.and_then(|into| self.rank(rank).fast_post(pattern, into));
        let id = posted.unwrap_or_else(|| self.rank(rank).recv(pattern, operand).unwrap());
        self.started(op, id, ready);
    }

    fn receive_fast(&mut self, rank: Peer, pattern: Envelope, into: HostSpan) -> Option<Delivery> {
        let mut polls = 0..self.random.u8(..4);
        // The model follows an inbox that holds only frames and the ends of peers.
        let protocol = Some(self.rank(rank)).filter(|protocol| protocol.wired == 0)?;
        protocol.fast_recv(pattern, into, || polls.next().is_some())
    }

    fn check_probe(
        &mut self,
        rank: Peer,
        pattern: Envelope,
        probed: Result<Option<(Envelope, u64)>>,
    ) -> Found {
        if self.faulty.is_some() {
            return Found::Nothing;
        }
        let found = self.model.find(rank, pattern);
        let agrees = match (found, &probed) {
            (Found::Message(send), Ok(Some((envelope, len)))) => {
                let send = &self.model.ops[send];
                *envelope == send.arrival() && (*len == send.len || send.hollow)
            }
            (Found::Nothing, Ok(None)) | (Found::Failure, Err(_)) => true,
            _ => false,
        };
        assert!(agrees, "a probe of {pattern:?} gave {probed:?}, and the model {found:?}");
        found
    }

    fn claim(&mut self, rank: Peer, pattern: Envelope) -> bool {
        let claimed = self.rank(rank).claim(pattern);
        let probed = claimed.clone().map(|it| it.map(|(_, envelope, len)| (envelope, len)));
        let found = self.check_probe(rank, pattern, probed);
        let Ok(Some((id, envelope, len))) = claimed else { return false };
        let op = self.model.add(Op { id: Some(id), len, ..Op::new(rank, envelope, false, None) });
        self.trace(|| format!("{rank} claims #{op}, {:?}", self.model.ops[op]));
        if let Found::Message(send) = found {
            self.model.pair(send, op);
        }
        true
    }

    fn receive_one_claimed(&mut self) {
        let claimed = |op: &Op| op.region.is_none() && self.is_open(op.rank);
        let Some(op) = self.model.ops.iter().position(claimed) else { return };
        let Op { rank, len, id: Some(id), .. } = self.model.ops[op] else { return };
        let room = self.room_for(len.min(2 * RING_FROM));
        let operand = self.buffer(rank, room, Role::Destination);
        let ready = operand.ready;
        self.model.ops[op].region = Some(operand.region.clone());
        self.rank(rank).recv_claimed(id, operand);
        self.world().sights.see(Sight::Other("a claimed message"));
        self.started(op, id, ready);
    }

    /// Has each rank receive what waits for it.
    pub fn receive_leftovers(&mut self) {
        for rank in 0..self.plan.size() {
            let Some(protocol) = self.ranks[rank as usize].as_ref().filter(|_| self.is_open(rank))
            else {
                continue;
            };
            // A faulty peer may have sent a collective's message, which no program can ask for.
            let leftovers = protocol.unreceived().filter(|(it, _)| !is_collective(it.context));
            for (envelope, len) in leftovers.collect::<Vec<_>>() {
                self.receive(Intent {
                    rank,
                    envelope,
                    len: len.min(2 * RING_FROM),
                    sending: false,
                });
                self.receive_one_claimed();
            }
        }
        while !self.unready.is_empty() {
            self.make_one_ready();
        }
    }

    /// Has a rank be blocked on one of its receives for a tick.
    fn block_on_one(&mut self) {
        let waits =
            |op: &Op| !op.sending && !op.ended && op.partner.is_none() && self.is_open(op.rank);
        let waiting: Vec<_> =
            (0..self.model.ops.len()).filter(|&op| waits(&self.model.ops[op])).collect();
        let Some(op) = self.random.choice(waiting) else { return };
        let Op { rank, envelope, id: Some(id), .. } = self.model.ops[op] else { return };
        self.rank(rank).review_blocked(id);
        if self.rank(rank).has_ended(id) && self.faulty.is_none() {
            let quiet = self.finalizing[envelope.peer as usize]
                && self.model.has_all_from(rank, envelope.peer);
            assert!(quiet, "#{op} gave up on a rank that may still send");
            self.model.unpost(op);
            self.world().sights.see(Sight::Other("a receive from a finalizing rank"));
        }
        self.audit_call(rank);
    }

    fn cancel_one(&mut self) {
        let ops = &self.model.ops;
        let open = |&op: &usize| !ops[op].ended && self.ranks[ops[op].rank as usize].is_some();
        let mut recent: Vec<_> = (0..ops.len()).rev().filter(open).take(8).collect();
        if self.random.bool() {
            recent.retain(|&op| ops[op].sending && ops[op].partner.is_some());
        }
        let Some(op) = self.random.choice(recent) else { return };
        let Op { rank, id: Some(id), region: Some(_), .. } = self.model.ops[op] else { return };
        let at_once = self.random.bool();
        self.trace(|| format!("{rank} cancels #{op}, at once: {at_once}"));
        self.model.unpost(op);
        self.model.ops[op].cancelled = true;
        self.model.ops[op].withdrawn |= at_once;
        if at_once {
            self.rank(rank).withdraw(id)
        } else {
            self.rank(rank).cancel(id)
        }
        self.audit_call(rank);
        if let Some(at) = self.unready.iter().position(|&it| it == op)
            && self.random.bool()
        {
            self.make_ready(at);
        }
    }

    pub fn make_one_ready(&mut self) {
        if let Some(at) = self.random.choice(0..self.unready.len()) {
            self.make_ready(at);
        }
    }

    fn make_ready(&mut self, at: usize) {
        if self.world().frozen[self.model.ops[self.unready[at]].rank as usize] {
            return;
        }
        let op = self.unready.swap_remove(at);
        let Op { rank, id: Some(id), region: Some(ref region), ended, .. } = self.model.ops[op]
        else {
            return;
        };
        let (block, fails) = (block_at(region.hull().address), self.plan.faults.readiness);
        let fails = self.chance(fails);
        if self.ranks[rank as usize].is_none() {
            return;
        }
        self.trace(|| format!("{rank} finds #{op} ready, failing: {fails}"));
        if fails {
            self.model.forfeit(op);
            self.world().space.blocks[block].spoiled = !ended;
        } else if !ended {
            self.world().space.blocks[block].life = Life::Open;
        }
        if !fails && self.chance(500) {
            self.rank(rank).take_over_copying(id);
        }
        self.rank(rank).buffer_ready(id, if fails { Err(injected()) } else { Ok(()) });
        self.audit_call(rank);
    }

    pub fn shut_down(&mut self, rank: Peer) {
        if !self.is_open(rank) {
            return;
        }
        let hurried = self.chance(300);
        self.trace(|| format!("{rank} shuts down, hurried: {hurried}"));
        self.closing[rank as usize] = true;
        for op in 0..self.model.ops.len() {
            if self.model.ops[op].rank == rank && !self.model.ops[op].ended {
                self.model.unpost(op);
                self.model.ops[op].cancelled |= hurried;
                self.model.ops[op].withdrawn |= hurried;
            }
        }
        self.rank(rank).begin_closing(hurried);
        self.try_to_close(rank);
    }
}
