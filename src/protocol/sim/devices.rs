//! A [`Memory`] whose device copies are submitted, take effect and are reported at three different
//! times and in any order.

use std::collections::BTreeMap;

use super::space::{Block, Life, Role, Use, address_of, block_at, region_of};
use super::world::{Fate, Shared, Sight, World};
use crate::accelerator::{IpcHandle, Uuid};
use crate::memory::nic_keys::{NicRegistration, Refusal};
use crate::memory::nic_offers::NicOffer;
use crate::memory::reduction::{Operands, Reduction};
use crate::memory::region::{DeviceIndex, Region};
use crate::memory::registry::{MemoryKind, Registration, Registry};
use crate::memory::{Copying, Memory, Move};
use crate::protocol::staging::ring_pool;
use crate::transport::{NicKeys, NicMemory, Reach, RemoteAccess};
use crate::types::{FileRange, Hmem, Peer, Span, Token};
use crate::{Error, ErrorKind, Result};

/// A rank, and one of its messages.
type Message = (Peer, u64);

/// The parts of a packed message's buffer that stay in use until it settles, and the bytes that
/// have yet to be written to each.
type Lag = Vec<(Use, Vec<u8>)>;

enum Task {
    Copy {
        buffer: Use,
        other: Use,
        inward: bool,
        lags: bool,
    },
    /// The result, then the two operands.
    Reduce(Reduction, [Use; 3]),
    Settle(Lag),
}

struct Job {
    message: Message,
    token: Token,
    task: Task,
    outcome: Option<Result<()>>,
}

#[derive(Default)]
pub(super) struct Devices {
    jobs: Vec<Job>,
    lags: BTreeMap<Message, Lag>,
    /// By rank: how many parts of other ranks' host memory it has mapped.
    opened: [usize; 4],
}

impl Devices {
    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }

    pub fn is_copying(&self, rank: Peer) -> bool {
        self.jobs.iter().any(|job| job.message.0 == rank)
    }
}

pub(super) fn injected() -> Error {
    Error::new(ErrorKind::Device, "an injected fault")
}

impl World {
    /// Has a copy take its effect on memory. A dead rank's goes on, and is reported to nobody.
    pub fn run_copy(&mut self, at: usize) {
        let fails = self.chance(self.plan.faults.copy);
        let Devices { jobs, lags: lagging, .. } = &mut self.devices;
        let Some(Job { message, task, outcome: outcome @ None, .. }) = jobs.get_mut(at) else {
            return;
        };
        match *task {
            Task::Copy { buffer, other, inward, lags } => {
                let (to, from) = if inward { (buffer, other) } else { (other, buffer) };
                let mut bytes = self.space.read(from);
                if fails {
                    self.space.spoil(buffer);
                    bytes.fill(0xEE);
                }
                if !(lags && inward) {
                    self.space.write(to, &std::mem::take(&mut bytes));
                }
                if lags {
                    lagging.entry(*message).or_default().push((buffer, bytes));
                }
            }
            Task::Reduce(_, [to, ..]) if fails => self.space.spoil(to),
            Task::Reduce(reduction, uses) => self.space.reduce(reduction, uses),
            Task::Settle(ref lag) if fails => self.space.spoil(lag[0].0),
            Task::Settle(ref lag) => {
                lag.iter().for_each(|(to, bytes)| self.space.write(*to, bytes))
            }
        }
        *outcome = Some(if fails { Err(injected()) } else { Ok(()) });
        self.motion += 1;
        let rank = message.0;
        if self.fates[rank as usize] == Fate::Dead {
            self.bury_copies(rank);
        }
    }

    /// Forgets the copies of a dead rank that have taken effect.
    pub fn bury_copies(&mut self, rank: Peer) {
        self.end_copies(rank, &mut Vec::new(), false);
        let Self { devices, space, .. } = self;
        devices.lags.retain(|message, lag| {
            lag.iter().filter(|_| message.0 == rank).for_each(|(part, _)| space.finish(*part));
            message.0 != rank
        });
    }

    fn end_copies(&mut self, rank: Peer, ended: &mut Vec<(Token, Result<()>)>, slowly: bool) {
        for at in (0..self.devices.jobs.len()).rev() {
            let job = &self.devices.jobs[at];
            if job.message.0 != rank || job.outcome.is_none() || slowly && self.dawdles() {
                continue;
            }
            let Job { token, task, outcome, .. } = self.devices.jobs.swap_remove(at);
            match task {
                Task::Copy { other, lags: true, .. } => self.space.finish(other),
                Task::Copy { buffer, other, .. } => {
                    [buffer, other].into_iter().for_each(|end| self.space.finish(end));
                }
                Task::Reduce(_, uses) => uses.into_iter().for_each(|it| self.space.finish(it)),
                Task::Settle(lag) => lag.into_iter().for_each(|(part, _)| self.space.finish(part)),
            }
            ended.extend(outcome.map(|outcome| (token, outcome)));
            self.motion += 1;
        }
    }

    /// The mappings that `rank` has not released.
    pub fn mappings_of(&self, rank: Peer) -> usize {
        let open = |it: &&Block| matches!((it.role, it.life), (Role::View(_), Life::Open));
        self.space.blocks.iter().filter(open).filter(|block| block.owner == rank).count()
            + self.devices.opened[rank as usize]
    }
}

pub(super) struct Bus {
    pub rank: Peer,
    pub world: Shared,
    pub scratch: Vec<u8>,
}

fn export_of(span: Span) -> IpcHandle {
    IpcHandle { handle: [7; 64], device: [0; 16], id: block_at(span.address) as u64, span }
}

impl Memory for Bus {
    fn registry(&mut self) -> &mut impl Registry {
        self
    }

    fn read(&mut self, from: &Region) -> &[u8] {
        self.scratch.clear();
        if from.len > 0 {
            assert_eq!(from.device, None, "the CPU reads device memory");
            let space = &mut self.world.borrow_mut().space;
            let from = space.begin(self.rank, from, 0..from.len, false);
            self.scratch = space.read(from);
            space.finish(from);
        }
        &self.scratch
    }

    fn write(&mut self, to: &Region, bytes: &[u8]) {
        assert_eq!(to.device, None, "the CPU writes device memory");
        if to.base == 0 && bytes.is_empty() {
            return;
        }
        let space = &mut self.world.borrow_mut().space;
        let to = space.begin(self.rank, to, 0..bytes.len() as u64, true);
        space.write(to, bytes);
        space.finish(to);
    }

    fn copy(&mut self, job: Move<'_>, token: Token) -> Copying {
        let world = &mut *self.world.borrow_mut();
        let Move { skip, len, inward, total, chunk, .. } = job;
        assert!(len > 0 && len <= chunk && skip + len <= total, "a senseless {job:?}");
        assert!(job.other.device.is_none() || job.other.device == job.buffer.device, "{job:?}");
        let buffer = world.space.begin(self.rank, job.buffer, skip..skip + len, inward);
        let other = world.space.begin(self.rank, job.other, 0..len, !inward);
        world.motion += 1;
        if job.buffer.device.is_none() && !(job.amid_others && len == total) {
            let (to, from) = if inward { (buffer, other) } else { (other, buffer) };
            let bytes = world.space.read(from);
            world.space.write(to, &bytes);
            [buffer, other].into_iter().for_each(|end| world.space.finish(end));
            return Copying::Done;
        }
        let lags = job.buffer.layout.is_some() && total > chunk;
        let (message, task) =
            ((self.rank, job.message), Task::Copy { buffer, other, inward, lags });
        world.devices.jobs.push(Job { message, token, task, outcome: None });
        Copying::Pending
    }

    fn reduce(&mut self, reduction: Reduction, job: &Operands, token: Token) -> Result<Copying> {
        let (world, Operands { to, left, right }) = (&mut *self.world.borrow_mut(), job);
        let alike =
            |it: &Region| (it.len, it.device, it.layout.is_some()) == (to.len, to.device, false);
        assert!(to.len > 0 && [to, left, right].into_iter().all(alike), "a senseless {job:?}");
        let uses = world.space.begin_reduction(self.rank, [to, left, right]);
        world.motion += 1;
        if to.device.is_none() {
            world.space.reduce(reduction, uses);
            uses.into_iter().for_each(|it| world.space.finish(it));
            return Ok(Copying::Done);
        }
        let (message, task) = ((self.rank, u64::MAX), Task::Reduce(reduction, uses));
        world.devices.jobs.push(Job { message, token, task, outcome: None });
        world.sights.see(Sight::Other("a reduction on a device"));
        Ok(Copying::Pending)
    }

    fn settle(&mut self, message: u64, token: Token) -> Copying {
        let (world, message) = (&mut *self.world.borrow_mut(), (self.rank, message));
        let moving = world.devices.jobs.iter().any(|job| job.message == message);
        assert!(!moving, "a message settles while a copy of it is pending");
        let Some(lag) = world.devices.lags.remove(&message) else { return Copying::Done };
        world.sights.see(Sight::Other("a lagging settle"));
        world.devices.jobs.push(Job { message, token, task: Task::Settle(lag), outcome: None });
        Copying::Pending
    }

    fn flush(&mut self, _: bool) {}

    fn poll(&mut self, ended: &mut Vec<(Token, Result<()>)>) {
        self.world.borrow_mut().end_copies(self.rank, ended, true);
    }

    fn uuid(&self, device: DeviceIndex) -> Uuid {
        let world = self.world.borrow();
        let member = world.plan.member(self.rank);
        let mut uuid = [member.node; 16];
        uuid[0] = member.gpus[device as usize];
        uuid
    }

    fn reaches(&self, device: DeviceIndex, other: &Uuid) -> bool {
        let own = self.uuid(device);
        own[1..] == other[1..] && self.world.borrow().plan.reaches(own[0], other[0])
    }
}

impl Registry for Bus {
    fn export(&mut self, device: DeviceIndex, span: Span) -> Result<IpcHandle, &'static str> {
        let (world, at) = (self.world.borrow(), block_at(span.address));
        let block = &world.space.blocks[at];
        assert_eq!((block.owner, block.device), (self.rank, Some(device)));
        let whole = Span { address: address_of(at), len: block.bytes.len() as u64 };
        block.exportable.then(|| export_of(whole)).ok_or("it comes from a pool")
    }

    fn open_device(
        &mut self,
        device: DeviceIndex,
        peer: Peer,
        export: &IpcHandle,
    ) -> Result<Registration> {
        let own = self.uuid(device)[0];
        let world = &mut *self.world.borrow_mut();
        let (of, plan) = (export.id as usize, world.plan.clone());
        let block = world.space.blocks.get(of).filter(|it| it.owner == peer && it.exportable);
        let reachable = |block: &&Block| {
            let gpu = block.device.map(|device| plan.member(peer).gpus[device as usize]);
            plan.share_a_node(self.rank, peer) && gpu.is_some_and(|gpu| plan.reaches(own, gpu))
        };
        let len = block.filter(reachable).map(|block| block.bytes.len() as u64);
        let dead = world.fates[peer as usize] == Fate::Dead && world.random.bool();
        let Some(len) = len.filter(|_| !dead && !world.chance(plan.faults.import)) else {
            world.sights.see(Sight::Other("a failed import"));
            return Err(injected());
        };
        let key = world.space.blocks.len();
        let view = world.space.add(Block::new(self.rank, Some(device), Role::View(of), 0));
        Ok(Registration {
            import: Some(key),
            ..Registration::new(region_of(Span { len, ..view }, Some(device)))
        })
    }

    fn forget(&mut self, _: Peer) {}

    fn open_host(
        &mut self,
        peer: Peer,
        FileRange { offset, len }: FileRange,
    ) -> Result<Registration> {
        let world = &mut *self.world.borrow_mut();
        let (at, span) = (block_at(offset), Span { address: offset, len });
        // A real rank would map a third rank's memory too, if a faulty peer named it, and would only
        // read it into that peer's message. Here that could not be told from a clash of two slots.
        let shared = |it: &Block| {
            it.owner == peer
                && it.neighbours >> self.rank & 1 == 1
                && Span { address: address_of(at), len: it.bytes.len() as u64 }.covers(span)
        };
        if !world.space.blocks.get(at).is_some_and(shared) {
            return Err(injected());
        }
        world.devices.opened[self.rank as usize] += 1;
        // It is told from this rank's own spare slots by its key.
        Ok(Registration { import: Some(usize::MAX), ..Registration::new(region_of(span, None)) })
    }

    /// It caches nothing, so the answer for a buffer can change between its offer and its transfer.
    fn register_with_nics(
        &mut self,
        nics: &mut impl NicKeys,
        region: &Region,
    ) -> Result<Option<NicRegistration>, Refusal> {
        if region.device.is_none() {
            return Ok(None);
        }
        let (span, kind) = (region.hull(), Hmem::Mapped);
        nics.check_kind(kind)?;
        let key = nics.register(NicMemory {
            span,
            kind,
            dma_buf: Err("it is simulated"),
            reach: Reach::Own,
        })?;
        if region.layout.is_some() {
            self.world.borrow_mut().sights.see(Sight::Other("a piece of a layout in place"));
        }
        Ok(Some(NicRegistration::simulated(key, region.device, span)))
    }

    fn offer_to_nics(
        &mut self,
        nics: &mut impl RemoteAccess,
        peer: Peer,
        region: &Region,
        reach: Reach,
    ) -> Result<NicOffer, Refusal> {
        let (span, kind, dma_buf) = (region.hull(), Hmem::Mapped, Err("it is simulated"));
        region.device.map_or(Ok(()), |_| nics.check_kind(kind))?;
        let (key, bytes) = nics.offer(peer, NicMemory { span, kind, dma_buf, reach })?;
        Ok(NicOffer { key, bytes, ids: None })
    }

    fn is_stale(&mut self, _: &NicOffer, _: &Region) -> bool {
        false
    }

    fn flush_nic_writes(&mut self, device: DeviceIndex) -> Result<()> {
        let blocks = &mut self.world.borrow_mut().space.blocks;
        let own = blocks.iter_mut().filter(|it| (it.owner, it.device) == (self.rank, Some(device)));
        own.for_each(|block| block.unflushed = false);
        Ok(())
    }

    fn release(&mut self, registration: Registration) {
        let world = &mut *self.world.borrow_mut();
        match registration.import {
            Some(usize::MAX) => world.devices.opened[self.rank as usize] -= 1,
            _ => world.space.retire(block_at(registration.region.base)),
        }
    }

    fn allocate(&mut self, kind: MemoryKind, len: u64) -> Result<Registration> {
        let (world, rank) = (&mut *self.world.borrow_mut(), self.rank);
        let MemoryKind::Device(device) = kind else {
            let shared = matches!(kind, MemoryKind::Shared);
            let neighbours = if shared { world.plan.neighbours(rank) } else { 0 };
            let span =
                world.space.add(Block { neighbours, ..Block::new(rank, None, Role::Spare, len) });
            let file_range = shared.then_some(FileRange { offset: span.address, len });
            world.motion += 1;
            if world.frozen.contains(&true) {
                world.sights.see(Sight::Other(if shared {
                    "a shared spare past frozen ranks"
                } else {
                    "a private spare past frozen ranks"
                }));
            }
            return Ok(Registration { file_range, ..Registration::new(region_of(span, None)) });
        };
        if world.chance(world.plan.faults.ring) {
            world.sights.see(Sight::Other("a failed ring"));
            return Err(injected());
        }
        let block = Block::new(rank, Some(device), Role::Pool(ring_pool(device)), len);
        let ring = world.space.add(Block { exportable: true, ..block });
        let ipc_handle = Some(Box::new(export_of(ring)));
        Ok(Registration { ipc_handle, ..Registration::new(region_of(ring, Some(device))) })
    }
}
