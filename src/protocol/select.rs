//! Chooses a transfer's path, chunk size and depth. The defaults come from `rankwire tune`.

use super::nic_access::{MIN_DIRECT_CHUNK, NicAccess};
use super::staging::{RECV_POOL, SEND_POOL, ring_pool};
use super::wire::{Detour, Offer, Route, Terms, Traits};
use super::{Protocol, RequestId, Violation};
use crate::Path;
use crate::accelerator::IpcHandle;
use crate::memory::Memory;
use crate::memory::region::Region;
use crate::transport::{Fabric, Locality};
use crate::types::Peer;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

pub(super) const MIN_CHUNK: u64 = 512;
pub(super) const MAX_CHUNK: u64 = 1 << 30;

/// Two processes on one GPU pay two context switches for a trip through the device ring, so below
/// this length the host ring is faster. Between two GPUs there is no such cost.
const RING_FROM_SHARED_GPU: u64 = 8 * MIB;
pub(super) const RING_FROM: u64 = 64 * KIB;

/// What the two sides of a transfer can do.
struct Sides {
    locality: Locality,
    len: u64,
    /// Whether both buffers are on devices that can map each other's memory. An error without a
    /// reason says that the question does not arise.
    sharing: Verdict,
    /// Whether both buffers are on one GPU, or for a send to this rank, in one context.
    same_device: bool,
    /// Whether the receiver's rank is the one that copies on a shared GPU.
    receiver_copies: bool,
    source_mappable: bool,
    destination_mappable: bool,
    /// Whether either buffer is on a device, and the NICs can use both in place.
    nics_reach_devices: bool,
}

/// Whether a route can be taken. If not, it may say why a user could have expected it.
type Verdict = Result<(), Option<Detour>>;

/// Says whether a route can be taken.
type Rule = fn(&Sides) -> Verdict;

fn only_if(condition: bool) -> Verdict {
    condition.then_some(()).ok_or(None)
}

fn mappable(condition: bool) -> Verdict {
    condition.then_some(()).ok_or(Some(Detour::NotExportable))
}

/// The routes, fastest first. A transfer takes the first whose rule allows it, and is staged
/// through host memory if none does.
const ROUTES: [(Route, Rule); 7] = [
    (Route::GpuDirect, |it| only_if(it.nics_reach_devices)),
    (Route::Network, |it| only_if(it.locality == Locality::Network)),
    (Route::Push, |it| only_if(it.locality == Locality::Own && it.same_device)),
    // On a shared GPU one rank copies in both directions, which spares a context switch.
    (Route::Pull, |it| {
        it.sharing.and(only_if(it.same_device && it.receiver_copies && it.source_mappable))
    }),
    (Route::Push, |it| it.sharing.and(mappable(it.destination_mappable))),
    (Route::Pull, |it| it.sharing.and(mappable(it.source_mappable))),
    (Route::Ring, |it| {
        it.sharing
            .and(only_if(it.len >= if it.same_device { RING_FROM_SHARED_GPU } else { RING_FROM }))
    }),
];

pub(super) struct Choice {
    pub route: Route,
    /// Whether it is a pull that could as well be a push.
    pub reversible: bool,
    /// Why a faster path was passed over.
    pub detour: Option<Detour>,
    /// The receive buffer's allocation, for a push by another process.
    pub handle: Option<IpcHandle>,
    /// How the network gets at the receive buffer.
    pub access: NicAccess,
}

pub(super) fn eager_limit(network: bool, device: bool) -> u64 {
    match (network, device) {
        (true, _) => 32 * KIB,
        (false, false) => 16 * KIB,
        (false, true) => 8 * KIB,
    }
}

/// Each chunk has a fixed cost, and the first and the last overlap with nothing. The size that
/// balances the two is the geometric mean of the length and a `grain` that the path sets.
fn balanced(len: u64, grain: u64, most: u64) -> u64 {
    (1 << (len.max(1).ilog2() + grain.ilog2()).div_ceil(2)).clamp(grain, most)
}

/// A message that is not `alone` overlaps with the others, and gains less from being cut.
fn default_chunk(path: Path, device_ends: usize, rails: u8, len: u64, alone: bool) -> u64 {
    let (grain, most, among_others) = match (path, device_ends) {
        (Path::CudaRing, _) => return 32 * MIB,
        (Path::OfiGpuDirect, _) => return (len / u64::from(rails)).clamp(256 * KIB, 4 * MIB),
        (Path::OfiDirect, _) if rails == 1 => return 512 * KIB,
        (Path::OfiPipeline, _) if rails == 1 => (64 * KIB, MIB, MIB),
        (Path::OfiDirect | Path::OfiPipeline, _) => (64 * KIB, 2 * MIB, (len / 8).max(MIB)),
        (_, 0) => (8 * KIB, 512 * KIB, 256 * KIB),
        (_, 1) => (64 * KIB, 512 * KIB, 512 * KIB),
        _ => (256 * KIB, 8 * MIB, 4 * MIB),
    };
    balanced(len, grain, most).max(if alone { 0 } else { among_others.min(most) })
}

impl<N: Fabric, M: Memory> Protocol<N, M> {
    /// Chooses how the message of `offer` gets into `region`, the buffer of the receive `id`.
    pub(super) fn choose(
        &mut self,
        id: RequestId,
        peer: Peer,
        offer: &Offer,
        region: &Region,
    ) -> Choice {
        let sharing = self.device_sharing(peer, offer, region);
        let may_lend = sharing.ok().filter(|()| !self.is_serving_with(id));
        let handle = may_lend.and_then(|()| self.export_for_writing(peer, region).ok());
        let endpoint = self.endpoint(peer);
        let (locality, receiver_copies) = (endpoint.locality, endpoint.sharing.copier);
        let same_device = region.device.is_some_and(|here| match locality {
            Locality::Own => self
                .requests
                .get(RequestId(offer.send))
                .is_some_and(|it| it.region.device == Some(here)),
            _ => offer.device == Some(self.memory.uuid(here)),
        });
        if same_device {
            self.endpoint(peer).sharing.gpu = region.device;
        }
        let len = offer.len.min(region.len);
        let access = self.nic_access(peer, &region.first(len));
        let nics_reach_devices = (region.device.is_some() || offer.device.is_some())
            && access.is_in_place()
            && offer.traits.contains(Traits::ZERO_COPY)
            && len.min(self.longest_network_chunk(peer, offer)) >= MIN_DIRECT_CHUNK;
        let sides = Sides {
            locality,
            len,
            nics_reach_devices,
            sharing,
            same_device,
            receiver_copies,
            source_mappable: offer.traits.contains(Traits::EXPORTABLE),
            destination_mappable: handle.is_some(),
        };
        let mut detour = None;
        let mut allows =
            |rule: Rule| rule(&sides).inspect_err(|why| detour = detour.or(*why)).is_ok();
        let route =
            ROUTES.into_iter().find(|&(_, rule)| allows(rule)).map_or(Route::Staged, |it| it.0);
        Choice {
            route,
            reversible: route == Route::Pull && handle.is_some(),
            detour: detour.filter(|_| route != Route::Pull),
            handle: handle.filter(|_| route == Route::Push),
            access,
        }
    }

    /// Whether this rank and the sender can map each other's device memory for this message.
    fn device_sharing(&mut self, peer: Peer, offer: &Offer, region: &Region) -> Verdict {
        let endpoint = self.endpoint(peer);
        let broken = endpoint.sharing.fault.is_some() || offer.traits.contains(Traits::IPC_BROKEN);
        let (Locality::Node { .. }, Some(here), Some(there)) =
            (endpoint.locality, region.device, offer.device)
        else {
            return Err(None);
        };
        if broken {
            Err(Some(Detour::Broken))
        } else if !self.settings.ipc || !offer.traits.contains(Traits::IPC) {
            Err(Some(Detour::TurnedOff))
        } else if !self.memory.reaches(here, &there) {
            Err(Some(Detour::Unreachable))
        } else {
            Ok(())
        }
    }

    /// A buffer that a peer was writing when it died is safe only after its process has ended, so
    /// no buffer is lent for writing to a process whose end cannot be seen.
    fn export_for_writing(
        &mut self,
        peer: Peer,
        region: &Region,
    ) -> Result<IpcHandle, &'static str> {
        let handle = self.export(region)?;
        match self.endpoint(peer).locality {
            Locality::Node { visible: false, .. } => Err("the peer is in another PID namespace"),
            _ => Ok(handle),
        }
    }

    /// The name of a route. `zero_copy` is whether neither end stages.
    pub(super) fn path(&self, peer: Peer, route: Route, zero_copy: bool) -> Path {
        match route {
            _ if peer == self.rank => Path::Own,
            Route::Staged => Path::ShmPipeline,
            Route::Ring => Path::CudaRing,
            Route::Push | Route::Pull => Path::CudaIpc,
            Route::GpuDirect => Path::OfiGpuDirect,
            Route::Network if zero_copy => Path::OfiDirect,
            Route::Network => Path::OfiPipeline,
        }
    }

    /// The path to `peer` that works for any memory.
    pub(super) fn staged_path(&mut self, peer: Peer) -> Path {
        let route = if self.endpoint(peer).is_network() { Route::Network } else { Route::Staged };
        self.path(peer, route, false)
    }

    /// A side that means to use its buffer in place may yet have to stage a chunk.
    fn longest_network_chunk(&mut self, peer: Peer, offer: &Offer) -> u64 {
        let pools = self.staging.largest_slot(RECV_POOL).min(offer.max_chunk.into());
        pools.min(self.net.limits(peer).max_chunk)
    }

    /// The receiver's setting wins, then the sender's, then the default; both pools bound it.
    /// `longest` is what the sender's ring allows, if that is the path, or else the receive buffer.
    pub(super) fn chunk_size(
        &mut self,
        path: Path,
        offer: &Offer,
        region: &Region,
        longest: u64,
        peer: Peer,
        rails: u8,
    ) -> u64 {
        let len = offer.len.min(region.len);
        let device_ends =
            usize::from(region.device.is_some()) + usize::from(offer.device.is_some());
        let most = match path {
            Path::CudaRing => longest,
            Path::OfiPipeline | Path::OfiDirect | Path::OfiGpuDirect => {
                self.longest_network_chunk(peer, offer).min(longest)
            }
            _ => offer.max_chunk.into(),
        };
        let theirs =
            Some(offer.wish.into()).filter(|&wish| wish > 0 && path == self.staged_path(peer));
        let wish = self.settings.chunk_size(path, device_ends > 0, len).or(theirs);
        let alone = self.transfers.is_empty();
        let chunk = wish.unwrap_or_else(|| default_chunk(path, device_ends, rails, len, alone));
        if path == Path::OfiGpuDirect {
            // A power of two ends where the pieces of either layout do.
            return 1 << chunk.max(MIN_DIRECT_CHUNK).min(most).ilog2();
        }
        chunk.min(most.min(MAX_CHUNK) / MIN_CHUNK * MIN_CHUNK).max(MIN_CHUNK)
    }

    /// How many chunks of a transfer may be in flight.
    pub(super) fn depth(&self, path: Path, device: bool, rails: u8) -> u32 {
        self.settings.depth(path, device).unwrap_or(4 * u32::from(rails.max(2)))
    }

    /// Checks that the sender of `region` can do what the receiver chose.
    pub(super) fn check_terms(
        &mut self,
        peer: Peer,
        offer: &Offer,
        region: &Region,
        terms: &Terms,
    ) -> Result<(), Violation> {
        if terms.len == 0 || terms.len > offer.len {
            return Err("an accept of a length that was not offered");
        }
        let shares = offer.traits.contains(Traits::IPC);
        let most = match (terms.route, self.endpoint(peer).is_network(), region.device) {
            (Route::Network | Route::GpuDirect, true, _)
                if (1..=offer.rails).contains(&terms.rails) =>
            {
                self.net.limits(peer).max_chunk.min(offer.max_chunk.into())
            }
            (Route::Staged, false, _) => self.staging.largest_slot(SEND_POOL).min(MAX_CHUNK),
            (Route::Push, false, Some(_)) if shares || peer == self.rank => MAX_CHUNK,
            (Route::Pull, false, Some(_)) if offer.traits.contains(Traits::EXPORTABLE) => MAX_CHUNK,
            (Route::Ring, false, Some(device)) => self.staging.largest_slot(ring_pool(device)),
            _ => 0,
        };
        (MIN_CHUNK..=most)
            .contains(&terms.chunk.into())
            .then_some(())
            .ok_or("an accept on impossible terms")
    }

    pub(super) fn note_detour(&mut self, peer: Peer, path: Path, detour: Detour, region: &Region) {
        let what = match path {
            Path::CudaRing => "cuda-ring in place of cuda-ipc",
            _ => "shm-pipeline in place of cuda-ipc",
        };
        let fault = self.endpoint(peer).sharing.fault.clone();
        let why = match detour {
            Detour::TurnedOff => "RANKWIRE_IPC is off at one end",
            Detour::Broken => fault.as_deref().unwrap_or("the peer could not share device memory"),
            Detour::Unreachable => "the two devices cannot reach each other's memory",
            Detour::NotExportable => self
                .export_for_writing(peer, region)
                .err()
                .unwrap_or("neither buffer can be exported"),
        };
        self.recorder.fallback(what, why);
    }
}
