//! One simulated job: its ranks, and the scheduler that gives turns to them and to the hardware.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;

use super::devices::Bus;
use super::model::Model;
use super::network::Port;
use super::plan::{Plan, weighted};
use super::program::Intent;
use super::space::{Block, Role, Space, region_of};
use super::world::{Fate, Note, Shared, Sights, World};
use crate::memory::registry::Registration;
use crate::protocol::staging::{RECV_POOL, SEND_POOL};
use crate::protocol::{Protocol, RequestId, Setup};
use crate::transport::Transport;
use crate::types::{Peer, Span};

/// No job needs a tenth of this.
const MAX_TURNS: u64 = 5_000_000;

pub(super) type Rank = Protocol<Port, Bus>;

pub(super) struct Job {
    pub plan: Rc<Plan>,
    pub random: Rng,
    world: Shared,
    /// `None` once dead or closed.
    pub ranks: Vec<Option<Rank>>,
    pub closing: Vec<bool>,
    /// By rank: whether it has received from any source.
    pub listening: [bool; 4],
    /// By rank: whether it has promised to send nothing more.
    pub finalizing: [bool; 4],
    pub model: Model,
    /// The calls that the program has yet to make, the next ones last.
    pub intents: Vec<Intent>,
    /// The requests whose buffers have yet to become ready.
    pub unready: Vec<usize>,
    /// The sends that are held until their rank's next pass.
    pub held: Vec<(Peer, RequestId)>,
    /// By rank: what its transport has reported and the fast path has left in its inbox.
    pub unhandled: [Vec<Note>; 4],
    pub faulty: Option<Peer>,
    pub verbose: bool,
    turns: u64,
}

impl Job {
    pub fn new(seed: u64, with_faulty_peer: bool, verbose: bool) -> Self {
        Self::with_plan(seed, with_faulty_peer, verbose, |_| {})
    }

    /// `change` is given the seed's plan.
    pub fn with_plan(
        seed: u64,
        with_faulty_peer: bool,
        verbose: bool,
        change: impl FnOnce(&mut Plan),
    ) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut plan = Plan::draw(&mut random);
        change(&mut plan);
        let plan = Rc::new(plan);
        let (size, faulty) = (plan.size(), with_faulty_peer.then(|| random.u32(..plan.size())));
        let mut space = Space::default();
        space.faulty = faulty;
        let mut pool = |rank: Peer, name| {
            let len = plan.member(rank).settings.staging_size / 2;
            let neighbours = if name == SEND_POOL { plan.neighbours(rank) } else { 0 };
            space.add(Block { neighbours, ..Block::new(rank, None, Role::Pool(name), len) })
        };
        let staging: Vec<[Span; 2]> =
            (0..size).map(|rank| [SEND_POOL, RECV_POOL].map(|name| pool(rank, name))).collect();
        let world = Rc::new(RefCell::new(World {
            plan: plan.clone(),
            random: random.fork(),
            space,
            network: Default::default(),
            devices: Default::default(),
            fates: vec![Fate::Running; size as usize],
            frozen: [false; 4],
            staging: staging.iter().map(|pools| pools[0]).collect(),
            notes: Vec::new(),
            sights: Sights::default(),
            motion: 0,
            prompt: false,
        }));
        let start = |(rank, pools): (Peer, [Span; 2])| {
            let staging = pools.map(|pool| Registration::new(region_of(pool, None)));
            let settings = Arc::new(plan.member(rank).settings.clone());
            let setup = Setup { rank, size, open: false, staging, settings };
            let bus = Bus { rank, world: world.clone(), scratch: Vec::new() };
            let mut protocol = Protocol::new(Port { rank, world: world.clone() }, bus, setup);
            // The runs give thousands of warnings.
            protocol.recorder.muted = true;
            Some(protocol)
        };
        Self {
            ranks: (0..).zip(staging).map(start).collect(),
            closing: vec![false; size as usize],
            listening: [false; 4],
            finalizing: [false; 4],
            model: Model::new(size),
            intents: Intent::draw_all(&mut random, &plan),
            unready: Vec::new(),
            held: Vec::new(),
            unhandled: Default::default(),
            turns: 0,
            plan,
            random,
            world,
            faulty,
            verbose,
        }
    }

    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    pub fn rank(&mut self, rank: Peer) -> &mut Rank {
        self.ranks[rank as usize].as_mut().expect("the rank has ended")
    }

    /// Whether `rank` may still start requests.
    pub fn is_open(&self, rank: Peer) -> bool {
        self.is_awake(rank) && !self.closing[rank as usize]
    }

    pub fn is_awake(&self, rank: Peer) -> bool {
        self.ranks[rank as usize].is_some() && !self.world().frozen[rank as usize]
    }

    /// True `rate` times out of 1000.
    pub fn chance(&mut self, rate: u32) -> bool {
        self.random.u32(..1000) < rate
    }

    /// Prints a line, if one seed is being replayed.
    pub fn trace(&self, line: impl FnOnce() -> String) {
        if self.verbose {
            eprintln!("{}", line());
        }
    }

    /// Runs the program, lets everything end, and shuts down.
    pub fn run(mut self) -> Sights {
        self.trace(|| format!("faulty: {:?}, {:?}", self.faulty, self.plan.faults));
        while !self.intents.is_empty() {
            self.turn(true);
        }
        if self.plan.faults.freeze > 0 && self.faulty.is_none() {
            self.outlast_frozen_ranks();
        }
        // What is ready must end without help from what is not.
        self.come_to_rest();
        while !self.unready.is_empty() {
            self.turn(true);
        }
        self.come_to_rest();
        if let Some(faulty) = self.faulty {
            self.kill(faulty);
            self.come_to_rest();
        }
        if self.random.bool() {
            self.receive_leftovers();
            self.come_to_rest();
        }
        for rank in 0..self.plan.size() {
            self.shut_down(rank);
            (0..self.random.u8(..30)).for_each(|_| self.turn(false));
        }
        self.come_to_rest();
        assert!(self.ranks.iter().all(Option::is_none), "a rank hangs in its shutdown");
        std::mem::take(&mut self.world().sights)
    }

    /// Freezes the last two ranks, each at some moment. The others must finish their messages to each
    /// other, and after evicting those two, all their messages.
    fn outlast_frozen_ranks(&mut self) {
        while self.world().frozen != [false, false, true, true] {
            let rank = self.random.usize(2..4);
            if self.chance(self.plan.faults.freeze) {
                self.trace(|| format!("{rank} freezes"));
                self.world().frozen[rank] = true;
            }
            self.turn(true);
        }
        self.intents = Intent::between(&mut self.random, 0, 1);
        while !self.intents.is_empty() {
            self.turn(true);
        }
        self.come_to_rest();
        if self.random.bool() {
            [(0, 2), (0, 3), (1, 2), (1, 3)]
                .into_iter()
                .for_each(|(rank, peer)| self.evict(rank, peer));
            self.come_to_rest();
        }
        self.world().frozen = [false; 4];
    }

    pub fn evict(&mut self, rank: Peer, peer: Peer) {
        self.poll(rank);
        if self.is_awake(rank) && rank != peer {
            self.trace(|| format!("{rank} evicts {peer}"));
            self.world().network.line(rank, peer).damaged = true;
            self.rank(rank).evict(peer);
            self.audit_call(rank);
        }
    }

    /// Lets one thing happen. Unless `program`, that is no call and no buffer's readiness.
    fn turn(&mut self, program: bool) {
        self.turns += 1;
        assert!(self.turns < MAX_TURNS, "the job never comes to rest");
        match weighted(&mut self.random, self.plan.weights.into_iter()) {
            0 if program => self.call(),
            1 => {
                let rank = weighted(&mut self.random, self.plan.members.iter().map(|it| it.pace));
                self.poll(rank as Peer);
            }
            2 => self.run_a_copy(),
            3 => self.move_a_chunk(),
            4 if program => self.make_one_ready(),
            _ => {}
        }
    }

    pub fn run_a_copy(&mut self) {
        let world = &mut *self.world.borrow_mut();
        if let Some(at) = self.random.choice(0..world.devices.job_count()) {
            world.run_copy(at);
        }
    }

    pub fn move_a_chunk(&mut self) {
        let world = &mut *self.world.borrow_mut();
        if let Some(at) = self.random.choice(0..world.network.chunk_count()) {
            world.move_chunk(at);
        }
    }

    fn poll(&mut self, rank: Peer) {
        let prompt = self.world().prompt;
        let slow_checks = prompt || self.chance(100);
        if !self.is_awake(rank) {
            return;
        }
        let held = Vec::from_iter(self.held.extract_if(.., |(holder, _)| *holder == rank));
        let protocol = self.rank(rank);
        let moved = protocol.progress() | !held.is_empty();
        held.into_iter().for_each(|(_, id)| protocol.end_hold(id));
        if slow_checks {
            protocol.tick();
        }
        self.world().motion += u64::from(moved);
        self.audit_call(rank);
        if self.closing[rank as usize] {
            self.try_to_close(rank);
        }
        if self.faulty.is_some() && !prompt && self.chance(if moved { 30 } else { 2 }) {
            self.forge(rank);
        }
    }

    pub fn try_to_close(&mut self, rank: Peer) {
        let closed = self.rank(rank).continue_closing();
        self.audit_call(rank);
        if closed {
            self.trace(|| format!("{rank} closes"));
            self.audit_close(rank);
            self.rank(rank).net.close();
            self.ranks[rank as usize] = None;
        }
    }

    /// Gives turns until nothing can happen any more, and checks that nothing hangs.
    fn come_to_rest(&mut self) {
        loop {
            let before = self.world().motion;
            (0..30).for_each(|_| self.turn(false));
            if self.world().motion != before {
                continue;
            }
            self.hurry_hardware();
            // A peer starves only after it has waited through two ticks.
            (0..3 * self.plan.size()).for_each(|turn| self.poll(turn / 3));
            self.world().prompt = false;
            if self.world().motion == before {
                self.trace(|| "at rest".to_owned());
                return self.audit_rest();
            }
        }
    }

    /// Runs every copy and chunk, and has polls hold nothing back.
    pub fn hurry_hardware(&self) {
        let world = &mut *self.world();
        world.prompt = true;
        (0..world.devices.job_count()).rev().for_each(|at| world.run_copy(at));
        (0..world.network.chunk_count()).for_each(|at| world.move_chunk(at));
    }

    pub fn kill(&mut self, rank: Peer) {
        if self.ranks[rank as usize].take().is_some() {
            self.trace(|| format!("{rank} dies"));
            let world = &mut *self.world();
            world.fates[rank as usize] = Fate::Dead;
            world.unplug(rank);
            world.bury_copies(rank);
        }
    }
}
