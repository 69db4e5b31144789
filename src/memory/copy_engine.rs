//! Implements [`Memory`] for the host and for every device that holds one of this rank's buffers.

use std::sync::Arc;

use super::bursts::Bursts;
use super::copy_streams::{CopyStreams, Direction};
use super::copy_threads::CopyThreads;
use super::packing::{Packers, end_of};
use super::reduction::{Method, Operands, Reduction};
use super::region::{DeviceIndex, Region};
use super::registry::{MemoryRegistry, Registry};
use super::{Copying, Memory, Move, host};
use crate::Result;
use crate::accelerator::{Device, ShortCopy, Uuid, parking};
use crate::types::Token;

/// What a rank holds on one device.
struct Attached {
    streams: CopyStreams,
    packers: Packers,
    bursts: Bursts,
}

pub(crate) struct CopyEngine {
    devices: Vec<Attached>,
    pub registry: MemoryRegistry,
    copy_threads: CopyThreads,
    /// The copies that [`Memory::poll`] has yet to report.
    pending: usize,
    /// Whether it has reported one since [`has_stood_still`](Self::has_stood_still) was last asked.
    moved: bool,
    ended_on_host: Vec<Token>,
    scratch: Vec<u8>,
}

impl CopyEngine {
    pub fn new(registry: MemoryRegistry, copy_threads: CopyThreads) -> Self {
        Self {
            devices: Vec::new(),
            registry,
            copy_threads,
            pending: 0,
            moved: false,
            ended_on_host: Vec::new(),
            scratch: Vec::new(),
        }
    }

    /// The index of `device`, and whether this is its first use.
    pub fn attach(&mut self, device: &Device) -> Result<(DeviceIndex, bool)> {
        if let Some(index) =
            self.devices.iter().position(|it| Arc::ptr_eq(&it.streams.device, device))
        {
            return Ok((index as DeviceIndex, false));
        }
        let streams = CopyStreams::new(device.clone())?;
        self.devices.push(Attached {
            streams,
            packers: Packers::default(),
            bursts: Bursts::default(),
        });
        self.registry.attach(device);
        Ok((self.devices.len() as DeviceIndex - 1, true))
    }

    /// Whether a copy has yet to be reported.
    #[inline]
    pub fn is_copying(&self) -> bool {
        self.pending > 0
    }

    /// Whether a device is copying, and no copy has ended since the last call.
    pub fn has_stood_still(&mut self) -> bool {
        !std::mem::take(&mut self.moved) && self.is_copying()
    }

    /// Ends the threads that help to copy.
    pub fn stop_copy_threads(&mut self) {
        self.copy_threads.stop();
    }

    fn copy_on_device(&mut self, device: DeviceIndex, job: &Move<'_>, token: Token) {
        let (direction, pinned) = match (job.other.device, job.inward) {
            (Some(_), _) => (Direction::OnDevice, Ok(())),
            (None, true) => (Direction::FromHost, self.registry.pin(device, job.other.base)),
            (None, false) => (Direction::ToHost, self.registry.pin(device, job.other.base)),
        };
        let Attached { streams, packers, bursts } = &mut self.devices[device as usize];
        let (buffer, other) = (end_of(job.buffer, job.skip), end_of(job.other, 0));
        let (to, from) = if job.inward { (buffer, other) } else { (other, buffer) };
        self.pending += 1;
        let whole = job.len == job.total;
        let plain = to.layout.is_none() && from.layout.is_none() && pinned.is_ok();
        if whole && plain {
            let copy =
                ShortCopy { to: to.base + to.skip, from: from.base + from.skip, len: job.len };
            // SAFETY: as below.
            if unsafe { bursts.gather(streams, direction, copy, token) } {
                return;
            }
        }
        // Later copies must not keep the gathered ones waiting.
        bursts.launch(streams, direction);
        // SAFETY: by the contract of `Region`, both ends stay valid until `token` is reported, and
        // a buffer with a layout until it has settled. A host end is staging memory, pinned above.
        let queued = pinned.and_then(|()| unsafe {
            let batched = if other.host { packers.copy(streams, job) } else { None };
            batched.unwrap_or_else(|| streams.copy(direction, to, from, job.len))
        });
        // A prompt event's write would hold up the copy behind it.
        let prompt = whole && !job.amid_others && direction.suits_prompt_event(job.len);
        streams.report(direction, token, queued, prompt);
    }
}

impl Memory for CopyEngine {
    fn registry(&mut self) -> &mut impl Registry {
        &mut self.registry
    }

    #[inline(always)]
    fn read(&mut self, from: &Region) -> &[u8] {
        if from.len == 0 {
            return &[];
        }
        assert!(from.device.is_none(), "the CPU cannot read device memory");
        if from.layout.is_none() {
            // SAFETY: the contract of `Region`; the caller uses the bytes before its request ends.
            return unsafe {
                std::slice::from_raw_parts(from.base as *const u8, from.len as usize)
            };
        }
        self.scratch.resize(from.len as usize, 0);
        // SAFETY: the contract of `Region`, and the scratch buffer has that length.
        unsafe { host::gather(self.scratch.as_mut_ptr(), from, 0, from.len, false) };
        &self.scratch
    }

    #[inline(always)]
    fn write(&mut self, to: &Region, bytes: &[u8]) {
        assert!(to.device.is_none(), "the CPU cannot write device memory");
        // SAFETY: the contract of `Region`; no more than its length is written.
        unsafe { host::scatter(to, 0, bytes.as_ptr(), to.len.min(bytes.len() as u64), false) };
    }

    fn copy(&mut self, job: Move<'_>, token: Token) -> Copying {
        let inside = job.len <= job.other.len && job.skip.saturating_add(job.len) <= job.buffer.len;
        assert!(inside && job.total <= job.buffer.len, "a copy leaves its regions");
        if let Some(device) = job.buffer.device {
            self.copy_on_device(device, &job, token);
            return Copying::Pending;
        }
        assert!(
            job.other.host_span().is_some(),
            "the other end of a host buffer is a staging slot"
        );
        // SAFETY: the contract of `Region`, and the checks above. A slot's holder alone uses it.
        if job.amid_others && unsafe { self.copy_threads.gather(&job, token) } {
            self.pending += 1;
            return Copying::Pending;
        }
        // SAFETY: as above.
        unsafe { self.copy_threads.copy(&job) };
        Copying::Done
    }

    #[inline]
    fn reduce(&mut self, reduction: Reduction, job: &Operands, token: Token) -> Result<Copying> {
        let (Some(device), Method::Builtin(element, op)) = (job.to.device, reduction.0) else {
            return job.combine_on_host(reduction).map(|()| Copying::Done);
        };
        let Attached { streams, bursts, .. } = &mut self.devices[device as usize];
        bursts.launch(streams, Direction::OnDevice);
        let (stream, job) = (streams.stream(Direction::OnDevice), job.combination(element, op));
        let aligned = (job.to | job.left | job.right).is_multiple_of(reduction.unit());
        assert!(aligned, "the operands of a reduction on a device are not aligned");
        // SAFETY: by the contract of `Region`, the operands stay valid until `token` is reported.
        let queued = unsafe { streams.device.reduce(stream, &job) };
        streams.report(Direction::OnDevice, token, queued, true);
        self.pending += 1;
        Ok(Copying::Pending)
    }

    fn settle(&mut self, message: u64, token: Token) -> Copying {
        for Attached { streams, packers, .. } in &mut self.devices {
            // SAFETY: the request does not end before `token` is reported.
            if let Some(queued) = unsafe { packers.settle(streams, message) } {
                streams.report(Direction::OnDevice, token, queued, true);
                self.pending += 1;
                return Copying::Pending;
            }
        }
        Copying::Done
    }

    #[inline]
    fn flush(&mut self, more: bool) {
        if self.pending > 0 {
            self.devices.iter_mut().for_each(|it| it.bursts.flush(&mut it.streams, more));
            self.copy_threads.flush(&mut self.ended_on_host);
        }
    }

    #[inline]
    fn poll(&mut self, ended: &mut Vec<(Token, Result<()>)>) {
        if self.pending > 0 {
            let before = ended.len();
            ended.extend(self.ended_on_host.drain(..).map(|token| (token, Ok(()))));
            self.devices.iter_mut().for_each(|it| it.bursts.poll(&mut it.streams, ended));
            self.pending -= ended.len() - before;
            self.moved |= ended.len() > before;
        }
    }

    fn uuid(&self, device: DeviceIndex) -> Uuid {
        self.devices[device as usize].streams.device.identity().uuid
    }

    fn reaches(&self, device: DeviceIndex, other: &Uuid) -> bool {
        let device = &self.devices[device as usize].streams.device;
        device.may_reach(other) && device.check_imports().is_ok()
    }
}

impl Drop for CopyEngine {
    /// Freeing waits for every stream of the device. Another world may have parked one, so it is put
    /// off until none is parked.
    fn drop(&mut self) {
        for Attached { streams, mut packers, .. } in self.devices.drain(..) {
            parking::when_clear(move || packers.free(&streams));
        }
    }
}
