//! What must hold after each call, at the end of each request, at rest, and at shutdown.

use super::job::{Job, Rank};
use super::model::Op;
use super::program::CONTENTS;
use super::space::{Life, POISON, Role, address_of, block_at, runs_of, scatter};
use super::world::{Fate, Note, Sight};
use crate::protocol::credit::{Account, Budget, ENTRY_COST, Window};
use crate::protocol::endpoint::Endpoint;
use crate::protocol::request::{Arrival, State};
use crate::protocol::wire::{Frame, Terms};
use crate::protocol::{ANY, Delivery};
use crate::types::Peer;
use crate::{Error, ErrorKind, Result};

impl Job {
    pub fn audit_call(&mut self, rank: Peer) {
        let notes = self.handled_notes(rank);
        self.skip_withdrawn_sends(rank, &notes);
        for note in &notes {
            self.trace(|| format!("{rank}   {note:?}"));
            self.audit_note(rank, note);
            if self.faulty.is_none() {
                self.model.observe(rank, note);
            }
        }
        for id in std::mem::take(&mut self.rank(rank).ended) {
            let head_start = self.rank(rank).head_start(id);
            let outcome = self.rank(rank).take(id).expect("an end was announced twice, or early");
            let named = |op: &Op| op.rank == rank && op.id == Some(id);
            let op = self.model.ops.iter().position(named).expect("every request is the program's");
            self.trace(|| format!("{rank} ends #{op}: {outcome:?}"));
            if let (Some(_), None) = (head_start, self.faulty) {
                self.audit_head_start(op, outcome.as_ref().expect("a failure has no head start"));
            }
            self.audit_end(op, outcome);
        }
        self.audit_slots();
    }

    /// A stream is held back only for another rank that uses the buffer's GPU.
    fn audit_head_start(&self, op: usize, delivery: &Delivery) {
        let (op, peer, world) = (&self.model.ops[op], delivery.envelope.peer, &mut *self.world());
        let device = op.region.as_ref().and_then(|region| region.device);
        let gpu = device.map(|device| world.plan.member(op.rank).gpus[device as usize]);
        let shared = gpu.is_some_and(|gpu| world.plan.member(peer).gpus.contains(&gpu));
        let neighbour = peer != op.rank && world.plan.share_a_node(op.rank, peer);
        assert!(shared && neighbour, "rank {peer} is given a head start after {op:?}");
        world.sights.see(Sight::Other(match delivery.sent {
            true => "a head start after a send",
            false => "a head start after a receive",
        }));
    }

    /// A send that was withdrawn before its envelope left lets later ones pass in the same call.
    fn skip_withdrawn_sends(&mut self, rank: Peer, notes: &[Note]) {
        for id in self.rank(rank).ended.clone() {
            let state = self.rank(rank).requests.get(id).map(|request| &request.state);
            let cancelled =
                matches!(state, Some(State::Ended(Err(it))) if it.kind() == ErrorKind::Cancelled);
            let offers = |note: &Note| matches!(note, Note::Sent { frame: Frame::Offer { offer, .. }, .. } if offer.send == id.0);
            let send = |op: &Op| op.rank == rank && op.id == Some(id) && op.sending;
            if cancelled
                && !notes.iter().any(offers)
                && let Some(op) = self.model.ops.iter().position(send)
            {
                self.model.give_up(op);
            }
        }
    }

    /// What `rank` has sent, and what it has heard and acted on, since this was last called.
    fn handled_notes(&mut self, rank: Peer) -> Vec<Note> {
        let mut notes = std::mem::take(&mut self.unhandled[rank as usize]);
        notes.append(&mut self.world().notes);
        let left = self.rank(rank).inbox.as_ref().map_or(0, |inbox| inbox.events.len());
        for _ in 0..left {
            let last = notes.iter().rposition(|it| {
                matches!(it, Note::Heard { .. } | Note::Lost { .. } | Note::Suspected { .. })
            });
            last.into_iter()
                .for_each(|at| self.unhandled[rank as usize].insert(0, notes.remove(at)));
        }
        notes
    }

    fn audit_note(&mut self, rank: Peer, note: &Note) {
        match *note {
            Note::Sent {
                frame: Frame::Accept { terms: Terms { route, detour, .. }, .. }, ..
            } => {
                self.world().sights.see(Sight::Route(route));
                detour.into_iter().for_each(|it| self.world().sights.see(Sight::Detour(it)));
            }
            Note::Cut { peer } => {
                let lied = rank != peer && self.faulty.is_some_and(|it| it == rank || it == peer);
                let cause = self.rank(rank).endpoint(peer).gone.clone();
                let excused = lied || self.world().is_broken(rank, peer);
                let slander = !lied && cause.as_ref().map(Error::kind) == Some(ErrorKind::Protocol);
                assert!(excused && !slander, "rank {rank} cut off rank {peer}: {cause:?}");
            }
            _ => {}
        }
    }

    /// Every part of a pool that a copy or a chunk uses must be held.
    fn audit_slots(&self) {
        let space = &mut self.world().space;
        let visits = std::mem::take(&mut space.visits);
        for access in space.pending().chain(&visits) {
            let block = &space.blocks[access.block];
            let Some(owner) = &self.ranks[block.owner as usize] else { continue };
            let (start, run) = (address_of(access.block), access.first_run());
            let mut pools = owner.staging.pools.values();
            let held = match block.role {
                _ if !space.is_honest(access) => true,
                Role::Pool(name) => {
                    let offset = run.address - start;
                    owner.staging.pools[&name].slots.is_held(offset..offset + run.len)
                }
                Role::Spare => pools.any(|pool| {
                    let mut spares = pool.spares.iter();
                    spares.any(|(&peer, it)| {
                        it.region.base == start && pool.slots.is_spare_held(peer)
                    })
                }),
                _ => true,
            };
            assert!(held, "a slot that is not held is used by {access:?}");
        }
    }

    pub fn audit_end(&mut self, op: usize, outcome: Result<Delivery>) {
        let it = &mut self.model.ops[op];
        it.ended = true;
        match &outcome {
            Ok(delivery) if !it.sending => it.received = delivery.len.min(delivery.room),
            _ => it.error = outcome.as_ref().err().map(Error::kind),
        }
        let region = self.model.ops[op].region.as_ref().expect("a claim ended with no buffer");
        self.world().space.retire(block_at(region.hull().address));
        self.world().sights.see(match &outcome {
            Ok(delivery) if delivery.truncation().is_some() => Sight::Error(ErrorKind::Truncated),
            Ok(delivery) => Sight::Path(delivery.path),
            Err(error) => Sight::Error(error.kind()),
        });
        let it = &self.model.ops[op];
        self.audit_bytes(it, outcome.as_ref().ok());
        // The program reuses the buffer, which a late reader must not take for the message.
        self.world().space.blocks[block_at(region.hull().address)].bytes.fill(0xDD);
        if self.faulty.is_none() {
            let partner = it.partner.map(|partner| &self.model.ops[partner]);
            let right = match &outcome {
                Ok(delivery) => self.may_succeed(it, partner, delivery),
                Err(error) => self.may_fail(it, partner, error),
            };
            assert!(right, "#{op} ended with {outcome:?}\n{it:?}\nmatching {partner:?}");
            let belies = |send: &Op, recv: &Op| {
                send.error == Some(ErrorKind::Cancelled) && recv.received > 0
            };
            let belied = partner.is_some_and(|partner| belies(it, partner) || belies(partner, it));
            assert!(!belied, "a cancelled send was received\n{it:?}\nmatching {partner:?}");
        }
        if it.sending && outcome.is_err() {
            self.model.give_up(op);
        }
    }

    /// A buffer holds its message and, around that, only the poison that it began with.
    fn audit_bytes(&self, op: &Op, delivery: Option<&Delivery>) {
        let Some(region) = op.region.as_ref().filter(|_| self.faulty != Some(op.rank)) else {
            return;
        };
        let world = self.world();
        let bytes = &world.space.blocks[block_at(region.hull().address)].bytes;
        let holds = |send: &Op| {
            let mut image = vec![POISON; bytes.len()];
            let runs = runs_of(region, 0, send.len.min(region.len));
            scatter(&mut image, &runs, &CONTENTS[send.contents..]);
            image == *bytes
        };
        let right = match (delivery, self.faulty) {
            _ if op.sending => holds(op),
            (Some(_), None) => op.partner.is_some_and(|send| holds(&self.model.ops[send])),
            (Some(it), Some(faulty)) if it.envelope.peer != faulty => {
                let fits = |send: &&Op| send.arrival() == it.envelope && send.len == it.len;
                self.model.ops.iter().filter(|it| it.sending).filter(fits).any(holds)
            }
            _ => {
                let (mut rest, poison) = (bytes.clone(), vec![POISON; bytes.len()]);
                scatter(&mut rest, &runs_of(region, 0, region.len), &poison);
                rest == poison
            }
        };
        assert!(right, "wrong bytes after {delivery:?} in the buffer of {op:?}");
    }

    fn life_and_spoiling(&self, op: &Op) -> (Life, bool) {
        let Some(region) = &op.region else { return (Life::Unready, false) };
        let block = &self.world().space.blocks[block_at(region.hull().address)];
        (block.life, block.spoiled)
    }

    fn is_spoiled(&self, op: &Op) -> bool {
        self.life_and_spoiling(op).1
    }

    fn may_succeed(&self, op: &Op, partner: Option<&Op>, delivery: &Delivery) -> bool {
        let &Delivery { envelope, len, room, sent, .. } = delivery;
        let described = match partner {
            _ if op.sending => (envelope, len) == (op.envelope, op.len) && op.emitted,
            Some(send) => (envelope, len) == (send.arrival(), send.len) && !send.hollow,
            None => false,
        };
        described
            && (Some(room), sent) == (op.region.as_ref().map(|region| region.len), op.sending)
            && (partner.is_some() || !op.synchronous)
            && !op.refused
            && !self.is_spoiled(op)
    }

    /// Every failure has a cause that the program or an injected fault gave.
    fn may_fail(&self, op: &Op, partner: Option<&Op>, error: &Error) -> bool {
        let peer = partner.map_or(op.envelope.peer, |partner| partner.rank);
        let blamed = error.peer() == Some(peer as usize) || peer == ANY && error.peer().is_some();
        let broken = || peer != ANY && self.world().is_broken(op.rank, peer);
        match (error.kind(), partner) {
            (ErrorKind::Device, _) => self.is_spoiled(op),
            (ErrorKind::Cancelled, _) if !op.sending => op.cancelled && op.refused,
            (ErrorKind::Cancelled, _) => {
                op.withdrawn || op.cancelled && (op.refused || !op.emitted)
            }
            (ErrorKind::ShutDown, _) => op.refused && self.closing[op.rank as usize],
            (ErrorKind::PeerFailed, Some(partner)) => {
                blamed && (self.is_spoiled(partner) || partner.sending && partner.withdrawn)
            }
            (ErrorKind::PeerLeft, None) if error.to_string().contains("is finalizing") => {
                op.refused && error.peer().is_some_and(|peer| self.finalizing[peer])
            }
            (ErrorKind::PeerLost | ErrorKind::PeerLeft, None) if !op.sending => {
                blamed && op.refused
            }
            (ErrorKind::PeerLost, _) => blamed && broken(),
            (ErrorKind::PeerLeft, _) => {
                let unserved = partner.is_none_or(|it| match it.sending {
                    true => it.withdrawn || self.is_spoiled(it),
                    false => it.region.is_none() || self.is_spoiled(it),
                });
                blamed && self.closing[peer as usize] && (unserved || broken())
            }
            _ => false,
        }
    }

    /// Only what waits for a call or for a buffer's readiness is left, and it holds nothing.
    pub fn audit_rest(&mut self) {
        let lying = self.faulty.is_some_and(|faulty| self.ranks[faulty as usize].is_some());
        if lying {
            return;
        }
        for (at, op) in self.model.ops.iter().enumerate() {
            if let (false, Some(protocol)) = (op.ended, &self.ranks[op.rank as usize])
                && !self.rests_on_frozen_rank(op)
            {
                let request = op.id.and_then(|id| protocol.requests.get(id)).expect("it is open");
                let waits = match self.faulty {
                    Some(faulty) => request.envelope.peer != faulty || !request.ready,
                    None => self.may_wait(op),
                };
                assert!(waits, "#{at} hangs\n{op:?}\n{request:?}");
            }
        }
        for rank in 0..self.plan.size() {
            if self.ranks[rank as usize].is_some() && !self.world().frozen.contains(&true) {
                self.audit_news_of_deaths(rank);
                self.audit_holdings(rank);
                self.audit_credit(rank);
            }
        }
    }

    /// Whether a request may wait for as long as some rank stays frozen.
    fn rests_on_frozen_rank(&self, op: &Op) -> bool {
        let peer = op.partner.map_or(op.envelope.peer, |partner| self.model.ops[partner].rank);
        let frozen = self.world().frozen;
        let protocol = self.ranks[op.rank as usize].as_ref().expect("the rank is running");
        let evicted = protocol.endpoints.get(peer).is_some_and(|endpoint| endpoint.lost);
        let written = op.id.is_some_and(|id| protocol.revoking.contains(&id));
        frozen[op.rank as usize]
            || frozen.get(peer as usize) == Some(&true) && (!evicted || written)
    }

    /// A rank that receives from any source has learnt of every death.
    fn audit_news_of_deaths(&mut self, rank: Peer) {
        for peer in
            (0..self.plan.size()).filter(|_| self.listening[rank as usize]).collect::<Vec<_>>()
        {
            let dead = self.world().fates[peer as usize] == Fate::Dead;
            let known = self.rank(rank).endpoints.get(peer).is_some_and(|it| it.gone.is_some());
            assert!(known || !dead, "rank {rank} has not heard of the death of rank {peer}");
        }
    }

    fn may_wait(&self, op: &Op) -> bool {
        let unready = |op: &Op| self.life_and_spoiling(op) == (Life::Unready, false);
        let peer = op.partner.map_or(op.envelope.peer, |partner| self.model.ops[partner].rank);
        let there = |peer: Peer| {
            let running = self.world().fates[peer as usize] == Fate::Running;
            running && !self.world().is_broken(op.rank, peer)
        };
        let leaving = || self.closing[peer as usize] && self.unready.is_empty();
        match op.partner.map(|partner| &self.model.ops[partner]) {
            _ if op.refused || self.is_spoiled(op) => false,
            _ if op.sending && (op.withdrawn || leaving()) => false,
            _ if !op.sending && unready(op) && op.partner.is_some() => true,
            Some(partner) => there(peer) && !partner.ended && (unready(op) || unready(partner)),
            None if peer == ANY => (0..self.plan.size()).any(|it| it != op.rank && there(it)),
            None => there(peer) && !op.cancelled && (op.emitted || !op.sending),
        }
    }

    fn audit_holdings(&mut self, rank: Peer) {
        let mappings = self.world().mappings_of(rank);
        let protocol = self.rank(rank);
        assert!(protocol.things.is_empty() && protocol.wired == 0, "rank {rank} has work left");
        assert!(
            protocol.staging.pools.values().all(|pool| pool.slots.used() == 0
                && pool.spares.keys().all(|&peer| !pool.slots.is_spare_held(peer))),
            "rank {rank} holds a slot"
        );
        let mapped =
            |it: &Endpoint| it.mapped.rings.len() + usize::from(it.mapped.staging.is_some());
        let kept: usize = protocol.endpoints.iter().map(|(_, it)| mapped(it)).sum();
        assert_eq!(mappings, kept, "rank {rank} has leaked a mapping");
        let moving =
            protocol.requests.open().filter(|(_, it)| matches!(it.state, State::Moving(_))).count();
        assert_eq!(protocol.transfers.len(), moving, "rank {rank} has miscounted its transfers");
        assert_eq!(protocol.requests.open, protocol.requests.open().count());
        if !protocol.is_busy() {
            let mut lost = protocol.endpoints.iter().filter(|(_, it)| it.lost);
            assert!(lost.all(|(_, it)| mapped(it) == 0), "rank {rank} maps a lost peer's memory");
        }
    }

    /// All credit is with its sender, or stands for a payload that waits, or has yet to be returned.
    fn audit_credit(&mut self, rank: Peer) {
        let endpoint = |at: Peer, to: Peer| {
            self.ranks[at as usize].as_ref()?.endpoints.get(to).filter(|it| it.gone.is_none())
        };
        let Some(protocol) = &self.ranks[rank as usize] else { return };
        let Budget { base_window, total, free, .. } = protocol.budget;
        let given: u64 =
            protocol.endpoints.iter().map(|(_, it)| it.account.window - base_window).sum();
        assert_eq!(given + free, total, "rank {rank} has miscounted its budget");
        for peer in 0..self.plan.size() {
            let Some(here) = protocol.endpoints.get(peer) else { continue };
            let Account { window, debt, consumed, .. } = here.account;
            assert_eq!(debt - consumed, protocol.eager_cost_held(peer), "{rank}, {peer}");
            assert!(!here.lost || window == debt.max(base_window), "rank {peer} keeps credit");
            if let (Some(_), Some(there)) = (endpoint(rank, peer), endpoint(peer, rank)) {
                let Window { available, size, .. } = there.credit;
                assert_eq!(
                    (available + debt, size),
                    (window, window),
                    "credit from {rank} to {peer} is lost"
                );
            }
        }
    }

    pub fn audit_close(&mut self, rank: Peer) {
        let open = |op: &&Op| op.rank == rank && !op.ended && op.region.is_some();
        let left = self.model.ops.iter().find(open);
        assert!(left.is_none(), "rank {rank} closes before the end of {left:?}");
        self.rank(rank).unmap_lost_peers();
        self.audit_holdings(rank);
    }
}

impl Rank {
    /// The cost of the eager payloads from `peer` that wait here.
    fn eager_cost_held(&self, peer: Peer) -> u64 {
        let taken = self.requests.open().filter_map(|(_, request)| match &request.state {
            State::Claimed(arrival) | State::Matched(arrival) => Some((request.envelope, arrival)),
            _ => None,
        });
        let held = self.unexpected.iter().chain(self.collectives.unexpected.iter()).chain(taken);
        held.filter(|(envelope, arrival)| {
            envelope.peer == peer && matches!(arrival, Arrival::Eager(_))
        })
        .map(|(_, arrival)| arrival.len() + ENTRY_COST)
        .sum()
    }
}
