//! What rankwire needs from an accelerator. A vendor's back end implements [`Accelerator`].

pub(crate) mod arithmetic;
pub(crate) mod back_ends;
#[cfg(test)]
pub(crate) mod contract;
pub(crate) mod cuda;
pub(crate) mod dma;
pub(crate) mod emulated;
mod fault;
pub(crate) mod parking;
mod short_floats;
pub(crate) mod trigger;

use std::fmt;
use std::sync::Arc;

use self::arithmetic::Combination;
use self::dma::{DmaRegion, DmaUse};
use self::trigger::ChannelHandle;
use crate::types::{Hmem, Span};
use crate::{Error, ErrorKind, Layout, Result};

/// One open accelerator. A back end hands out the same `Arc` for the same device and context.
pub(crate) type Device = Arc<dyn Accelerator>;

/// Names an accelerator in every process of a machine, whatever index each sees it under.
pub(crate) type Uuid = [u8; 16];

/// The back end's handle of a queue of device work. Zero is the device's default stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StreamId(pub u64);

/// A point in a stream, from [`Accelerator::record_event`].
#[derive(Debug)]
pub(crate) struct Event(pub u64);

/// Keeps a stream parked until it is released, from [`Accelerator::park`].
#[derive(Debug)]
pub(crate) struct Gate(pub u64);

/// The kinds of memory that a device can allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Plain device memory (`cuMemAlloc`). Other ranks can map it, so it is the fastest to send.
    Device,
    /// Device memory from the stream-ordered pool (`cuMemAllocAsync`), as cudarc allocates.
    Pool,
    /// Device memory mapped from several physical allocations (`cuMemMap`).
    Virtual,
    /// Memory that migrates between host and device (`cuMemAllocManaged`).
    Managed,
    /// Page-locked host memory (`cuMemHostAlloc`).
    Pinned,
}

/// Why a range that leaves its allocation, or has none, could not be exported.
const NOT_ONE_ALLOCATION: &str = "the range is not within one allocation";

impl Placement {
    /// Refuses the kinds of memory that a NIC cannot register as a device's.
    fn check_dma(self) -> Result<()> {
        let why = match self {
            Self::Device | Self::Pool | Self::Virtual => return Ok(()),
            Self::Managed => "managed memory can move, so a NIC cannot use it directly",
            Self::Pinned => "pinned host memory is not device memory; register it as host memory",
        };
        Err(Error::new(ErrorKind::InvalidBuffer, why))
    }

    /// Why an allocation of this kind could not be exported.
    fn refusal(self) -> &'static str {
        match self {
            Self::Device => "the driver refused to export the allocation",
            Self::Pool => "pool memory cannot be exported",
            Self::Virtual => "virtually mapped memory cannot be exported",
            Self::Managed => "managed memory cannot be exported",
            Self::Pinned => "pinned host memory cannot be exported",
        }
    }
}

/// Memory that a back end knows as its own.
#[derive(Clone)]
pub(crate) struct Located {
    pub device: Device,
    /// Pinned host memory: copy it with `memcpy`.
    pub host_accessible: bool,
}

/// A range of device addresses that is not all allocated.
struct Stray {
    pub span: Span,
    /// The allocation that the range starts in, if any.
    pub allocation: Option<Span>,
}

impl From<Stray> for Error {
    fn from(stray: Stray) -> Self {
        Self::new(ErrorKind::InvalidBuffer, stray.to_string())
    }
}

impl fmt::Display for Stray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at device address {:#x} ", self.span.len, self.span.address)?;
        match self.allocation {
            Some(Span { address, len }) => {
                write!(f, "run past their allocation of {len} bytes at {address:#x}")
            }
            None => f.write_str("are in no live allocation"),
        }
    }
}

/// Facts about an accelerator that never change.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub uuid: Uuid,
    /// The product name, or "emulated".
    pub name: String,
    /// Its index in this process.
    pub ordinal: usize,
    /// As in `0000:3b:00.0`.
    pub pci_address: Option<String>,
    pub emulated: bool,
}

/// All that another process needs to map one allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IpcHandle {
    pub handle: [u8; 64],
    /// The accelerator that holds it.
    pub device: Uuid,
    /// Names the allocation. The exporting process uses addresses again, but never an id.
    pub id: u64,
    /// The whole allocation, in the exporter's address space.
    pub span: Span,
}

/// One end of a copy. With a layout, it is the bytes that the layout picks relative to `base`,
/// without the first `skip` of them. With none, it starts at `base + skip`. Addresses wrap, so
/// `base` may be zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct End<'a> {
    pub base: u64,
    pub layout: Option<&'a Layout>,
    pub skip: u64,
    /// Whether it is host memory. A host end has no layout.
    pub host: bool,
}

impl End<'_> {
    pub fn host(address: u64) -> Self {
        Self { base: address, layout: None, skip: 0, host: true }
    }

    pub fn device(address: u64) -> Self {
        Self { base: address, layout: None, skip: 0, host: false }
    }

    /// Refuses the breaches of [`Accelerator::copy`]'s contract that show in its arguments alone.
    fn check_pair(to: &Self, from: &Self, len: u64) -> Result<()> {
        let overruns = |end: &Self| {
            end.layout.is_some_and(|layout| end.skip.saturating_add(len) > layout.bytes() as u64)
        };
        let problem = if len == 0 {
            "is empty"
        } else if to.host && from.host {
            "has no device end"
        } else if [to, from].iter().any(|end| end.host && end.layout.is_some()) {
            "has a layout on its host end"
        } else if overruns(to) || overruns(from) {
            "runs past its layout"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Device, format!("a device copy of {len} bytes {problem}")))
    }
}

/// The most copies in one [`Accelerator::copy_many`].
pub(crate) const MAX_BURST: usize = 64;

/// The fewest that are worth one call for all, which costs the host about as much as two copies do.
pub(crate) const SHARED_CALL_FROM: usize = 3;

/// A copy of `len > 0` contiguous bytes, and at most [`ShortCopy::LONGEST`].
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct ShortCopy {
    pub to: u64,
    pub from: u64,
    pub len: u64,
}

impl ShortCopy {
    pub const LONGEST: u64 = 1 << 20;
}

/// Does an [`Accelerator::copy_many`] one copy at a time.
///
/// # Safety
/// As for that.
unsafe fn copy_each(
    device: &(impl Accelerator + ?Sized),
    stream: StreamId,
    hosts: [bool; 2],
    copies: &[ShortCopy],
) -> Result<()> {
    copies.iter().try_for_each(|&ShortCopy { to, from, len }| {
        let end = |base, host| End { host, ..End::device(base) };
        // SAFETY: the caller's promise.
        unsafe { device.copy(stream, end(to, hosts[0]), end(from, hosts[1]), len) }
    })
}

/// An accelerator. Any thread may call, and finds its own current context unchanged afterwards.
///
/// A method that says *may wait* can block until every stream of the device has drained, a parked
/// one too. Meanwhile the driver also blocks other threads' copies and events. Such a call must
/// therefore not begin while a parked stream waits for a transfer; see [`parking`]. No other method
/// waits for a stream that it was not given. Queueing work on a parked stream blocks once the
/// stream holds about a thousand entries.
///
/// The program may destroy the context that a device stands for once its transfers have ended.
/// After that, methods that can fail do so, and those that give something back do no harm.
pub(crate) trait Accelerator: Send + Sync {
    fn identity(&self) -> &Identity;

    /// Whether it is worth trying to [`import`](Self::import) memory of the device `other`, which
    /// may be this one. That includes a device that this process cannot see, because only the
    /// attempt can tell.
    fn may_reach(&self, other: &Uuid) -> bool;

    /// Does the part of a first use that may wait, ahead of time. Later calls are cheap.
    fn prepare(&self) -> Result<()>;

    /// Allocates `len > 0` bytes that work queued on `stream` from now on may use.
    fn alloc(&self, placement: Placement, len: u64, stream: StreamId) -> Result<u64>;

    /// Frees an allocation after the work queued on `stream`. May wait, unless it is from the pool.
    ///
    /// # Safety
    /// `span` and `placement` are those of one live [`alloc`](Self::alloc), and no other stream or
    /// thread uses it.
    unsafe fn free(&self, placement: Placement, span: Span, stream: StreamId);

    /// Makes a stream that does not synchronise with the default one. May wait, except for the first
    /// eight urgent streams after [`prepare`](Self::prepare).
    ///
    /// An `urgent` stream is for rankwire's own copies. It runs while any number of ordinary streams
    /// are parked, unless an urgent stream waits for an event that lies behind a closed gate.
    fn create_stream(&self, urgent: bool) -> Result<StreamId>;

    /// Releases a stream from [`create_stream`](Self::create_stream). Its queued work still runs.
    fn destroy_stream(&self, stream: StreamId);

    /// Whether all work queued on `stream` has finished.
    fn is_idle(&self, stream: StreamId) -> Result<bool>;

    /// Whether work queued on `stream` is recorded for later, as in a CUDA graph. Only
    /// [`trigger`](Self::trigger) may then be given that stream. No method disturbs a capture on another.
    fn is_capturing(&self, stream: StreamId) -> Result<bool>;

    /// Queues a kernel that marks every part of `channels` ready, and then waits for them all.
    ///
    /// # Safety
    /// There are at most [`MAX_TRIGGERED`](trigger::MAX_TRIGGERED), and their memory stays valid until
    /// `stream` has passed the kernel.
    unsafe fn trigger(&self, stream: StreamId, channels: &[ChannelHandle]) -> Result<()>;

    /// Blocks until all work queued on `stream` has finished.
    fn synchronize(&self, stream: StreamId) -> Result<()>;

    /// Records an event that completes when the work now queued on `stream` has finished.
    fn record_event(&self, stream: StreamId) -> Result<Event>;

    /// Like [`record_event`](Self::record_event), for when a caller waits for just this work. The
    /// host may see the event complete sooner, at some cost to the work queued after it.
    fn record_event_promptly(&self, stream: StreamId) -> Result<Event> {
        self.record_event(stream)
    }

    /// Whether the work before `event` has finished. After an error, that work touches no memory
    /// any more.
    fn is_complete(&self, event: &Event) -> Result<bool>;

    /// Like [`is_complete`](Self::is_complete), when a `later` event of the same stream is known to
    /// have completed without an error. The back end may then not need to ask the driver.
    fn is_complete_before(&self, event: &Event, _later: &Event) -> Result<bool> {
        self.is_complete(event)
    }

    /// Makes work queued on `stream` from now on start after `event`, which may then be recycled.
    fn wait_event(&self, stream: StreamId, event: &Event) -> Result<()>;

    /// Takes back an event, complete or not.
    fn recycle_event(&self, event: Event);

    /// Holds back work queued on `stream` from now on, without occupying the device's cores.
    /// It calls [`prepare`](Self::prepare) first.
    fn park(&self, stream: StreamId) -> Result<Gate>;

    /// Lets a parked stream go on. Works even after the device has failed.
    fn release(&self, gate: Gate);

    /// Queues a copy of `len > 0` bytes. At most one end is host memory. After an error, part of
    /// the copy may still be queued. With a host end that is not pinned, it may block until
    /// `stream` has passed the copy.
    ///
    /// # Safety
    /// Both ends stay valid, and `to` otherwise unused, until `stream` has passed the copy. The
    /// bytes lie within each layout. A host end is pinned if the other end has a layout.
    unsafe fn copy(&self, stream: StreamId, to: End<'_>, from: End<'_>, len: u64) -> Result<()>;

    /// Queues from one to [`MAX_BURST`] copies, which may run in any order. `hosts` says whether their
    /// destinations, and whether their sources, are host memory. If the device is `contended`, it
    /// avoids where it can what must take turns with other processes.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), and host memory is pinned.
    unsafe fn copy_many(
        &self,
        stream: StreamId,
        hosts: [bool; 2],
        copies: &[ShortCopy],
        _contended: bool,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { copy_each(self, stream, hosts, copies) }
    }

    /// Queues `job`, whose `count` is not zero and whose operation is defined for its element. After
    /// [`prepare`](Self::prepare) it loads no code, so it runs while other streams are parked.
    ///
    /// # Safety
    /// The three addresses are of this device's memory, and aligned for the element. They stay valid,
    /// and `to` otherwise unused, until `stream` has passed the work.
    unsafe fn reduce(&self, stream: StreamId, job: &Combination) -> Result<()>;

    /// Page-locks host memory for every device of this vendor. Pins of one span are counted.
    ///
    /// # Safety
    /// `span` is page-aligned and stays mapped until the matching [`unpin`](Self::unpin).
    unsafe fn pin(&self, span: Span) -> Result<()>;

    /// Undoes one [`pin`](Self::pin). May wait.
    fn unpin(&self, span: Span);

    /// Describes the one allocation that holds all of `span`. The error says why other processes
    /// cannot map it, as in "pool memory cannot be exported".
    fn export(&self, span: Span) -> Result<IpcHandle, &'static str>;

    /// Maps another process's allocation. The span's length comes from the driver, not from the peer.
    fn import(&self, handle: &IpcHandle) -> Result<Span>;

    /// Fails, with the reason, while a copy to or from some import would be refused because many
    /// streams are parked. A transfer should then go through host memory.
    fn check_imports(&self) -> Result<()>;

    /// Unmaps an import. May wait.
    ///
    /// # Safety
    /// `span` came from [`import`](Self::import), and no queued work uses it.
    unsafe fn close_import(&self, span: Span);

    /// Describes the plain, pool or virtual memory of this device that holds all of `span`, for a NIC.
    ///
    /// With [`DmaUse::Register`] it also makes the program's blocking copies and fills of that
    /// memory finish before they return, so that the NIC cannot overtake them. After an error the
    /// memory must be staged.
    fn dma_region(&self, span: Span, purpose: DmaUse) -> Result<DmaRegion>;

    /// What a NIC must take the pointers of [`dma_region`](Self::dma_region) for.
    fn hmem(&self) -> Hmem;

    /// Makes all that a NIC has reported as written visible to work that is already queued.
    fn flush_nic_writes(&self) -> Result<()>;

    /// Queues a closure as a kernel, on a device that is made of host threads. If the closure
    /// panics, the device fails and stays failed.
    fn launch_closure(&self, _stream: StreamId, _kernel: Box<dyn FnOnce() + Send>) -> Result<()> {
        Err(Error::new(ErrorKind::Device, "a closure can run only on the emulated device"))
    }

    /// Where such a closure finds the byte at `address`, and the rest of its allocation after it.
    fn closure_pointer(&self, _address: u64) -> Option<*mut u8> {
        None
    }

    /// Whether the calling thread is running such a closure.
    fn is_in_closure(&self) -> bool {
        false
    }
}
