//! One context of one GPU, as an [`Accelerator`].

use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{CUdevice, CUresult, CUstreamCaptureStatus};

use super::copy::Copier;
use super::driver::{Context, call, check, finished, log_failure, raw};
use super::events::Events;
use super::ipc::{HandleCache, Imports};
use super::lifetime::Lifetime;
use super::rows::Rows;
use super::streams::Streams;
use super::tables::Tables;
use super::{alloc, batch, dma, pins};
use crate::Result;
use crate::accelerator::arithmetic::Combination;
use crate::accelerator::dma::{DmaRegion, DmaUse};
use crate::accelerator::fault::Faults;
use crate::accelerator::trigger::ChannelHandle;
use crate::accelerator::{
    Accelerator, End, Event, Gate, Identity, IpcHandle, Placement, SHARED_CALL_FROM, ShortCopy,
    StreamId, Uuid, copy_each, parking,
};
use crate::types::{Hmem, Span};

/// All that it makes lives in the context and ends with it. So each method asks `lifetime` before it
/// uses the context, or a stream, event or word of it.
pub(super) struct Cuda {
    pub lifetime: Lifetime,
    context: Context,
    device: CUdevice,
    identity: Identity,
    /// The GPUs that this process sees and that this one has no peer access to.
    unreachable: Vec<Uuid>,
    prepared: OnceLock<Result<()>>,
    streams: Streams,
    events: Events,
    tables: Tables,
    handles: HandleCache,
    imports: Imports,
    /// The address of the buffer for pageable memory, or zero until one is needed.
    bounce: Mutex<u64>,
}

impl Cuda {
    pub fn new(
        lifetime: Lifetime,
        device: CUdevice,
        identity: Identity,
        unreachable: Vec<Uuid>,
    ) -> Result<Self> {
        let context = lifetime.context();
        Ok(Self {
            lifetime,
            context,
            device,
            identity,
            unreachable,
            prepared: OnceLock::new(),
            streams: Streams::new(context, device),
            events: Events::default(),
            tables: Tables::default(),
            handles: HandleCache::default(),
            imports: Imports::new(Faults::get()?),
            bounce: Mutex::new(0),
        })
    }

    /// Loads the kernel for bursts, unless a stream is parked. May wait.
    pub fn prepare_bursts(&self) {
        parking::if_clear(|| self.streams.prepare_bursts());
    }

    /// Destroys the spare context, once the program's own has ended. Call it only once.
    pub fn retire(&self) {
        if let Some(spare) = self.streams.spare_context() {
            // SAFETY: the spare context is used only while the program's exists.
            let destroy = move || log_failure(unsafe { call!(cuCtxDestroy_v2(spare.handle())) });
            parking::when_clear(destroy);
        }
    }

    /// # Safety
    /// As for [`Accelerator::free`].
    unsafe fn try_free(&self, placement: Placement, span: Span, stream: StreamId) -> Result<()> {
        let _alive = match self.lifetime.verify() {
            // Pool memory belongs to the GPU, and so outlives the context.
            Err(_) if placement == Placement::Pool && !self.lifetime.is_primary() => {
                let _current = Context::retain_primary(self.device)?.enter()?;
                // SAFETY: the streams that used the memory are gone.
                return unsafe { alloc::free(self.device, placement, span, null_mut()) };
            }
            alive => alive?,
        };
        let mut active = self.streams.enter(stream)?;
        if placement != Placement::Pool {
            active.unlock();
            for block in self.tables.take_unused() {
                // SAFETY: no kernel reads an unused block.
                log_failure(unsafe {
                    alloc::free(self.device, Placement::Device, block, active.stream)
                });
            }
        }
        // SAFETY: as the caller promises.
        unsafe { alloc::free(self.device, placement, span, active.stream) }
    }
}

impl Accelerator for Cuda {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn may_reach(&self, other: &Uuid) -> bool {
        !self.unreachable.contains(other)
    }

    fn prepare(&self) -> Result<()> {
        let _alive = self.lifetime.hold()?;
        self.prepared
            .get_or_init(|| self.streams.prepare().and_then(|()| self.tables.prepare(self)))
            .clone()
    }

    fn alloc(&self, placement: Placement, len: u64, stream: StreamId) -> Result<u64> {
        let _alive = self.lifetime.verify()?;
        if placement == Placement::Pool {
            let active = self.streams.enter(stream)?;
            return alloc::alloc(self.device, placement, len, active.stream);
        }
        let _current = self.context.enter()?;
        alloc::alloc(self.device, placement, len, null_mut())
    }

    unsafe fn free(&self, placement: Placement, span: Span, stream: StreamId) {
        // SAFETY: as the caller promises.
        log_failure(unsafe { self.try_free(placement, span, stream) });
    }

    fn create_stream(&self, urgent: bool) -> Result<StreamId> {
        let _alive = self.lifetime.verify()?;
        if !urgent {
            self.prepare_bursts();
        }
        self.streams.create(urgent)
    }

    fn destroy_stream(&self, stream: StreamId) {
        log_failure(self.lifetime.verify().and_then(|_alive| self.streams.destroy(stream)));
    }

    fn is_idle(&self, stream: StreamId) -> Result<bool> {
        let _alive = self.lifetime.hold()?;
        let active = self.streams.enter(stream)?;
        // SAFETY: the stream is of the current context.
        finished("cuStreamQuery", unsafe { raw!(cuStreamQuery(active.stream)) })
    }

    fn is_capturing(&self, stream: StreamId) -> Result<bool> {
        let _alive = self.lifetime.hold()?;
        let _current = self.context.enter_to_queue()?;
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is of the current context, and the pointer is to a local.
        match unsafe { raw!(cuStreamIsCapturing(stream.0 as _, &mut status)) } {
            // The default stream waits for one that is capturing, so any use of it would end the capture.
            CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
            code => check("cuStreamIsCapturing", code)
                .map(|()| status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE),
        }
    }

    unsafe fn trigger(&self, stream: StreamId, channels: &[ChannelHandle]) -> Result<()> {
        let _alive = self.lifetime.hold()?;
        let active = self.streams.enter(stream)?;
        // SAFETY: as the caller promises, and the stream's context is current.
        unsafe { active.context.kernels.trigger()?.launch(active.stream, channels) }
    }

    fn synchronize(&self, stream: StreamId) -> Result<()> {
        let _alive = self.lifetime.verify()?;
        let mut active = self.streams.enter(stream)?;
        active.unlock();
        // SAFETY: the stream is of the current context.
        unsafe { call!(cuStreamSynchronize(active.stream)) }
    }

    fn record_event(&self, stream: StreamId) -> Result<Event> {
        let _alive = self.lifetime.hold()?;
        self.events.record_event(&self.streams.enter_to_queue(stream)?, false)
    }

    fn record_event_promptly(&self, stream: StreamId) -> Result<Event> {
        let _alive = self.lifetime.hold()?;
        self.events.record_event(&self.streams.enter_to_queue(stream)?, true)
    }

    fn is_complete(&self, event: &Event) -> Result<bool> {
        let _alive = self.lifetime.hold()?;
        self.events.is_complete(self.context, event)
    }

    fn is_complete_before(&self, event: &Event, later: &Event) -> Result<bool> {
        // An error stays with its context, so the later event would have shown it. The streams are
        // compared by id, since one handle can stand for a twin, or for a stream made later.
        Ok(self.events.share_a_stream(event, later) || self.is_complete(event)?)
    }

    fn wait_event(&self, stream: StreamId, event: &Event) -> Result<()> {
        let _alive = self.lifetime.hold()?;
        self.events.wait_event(&self.streams.enter(stream)?, event)
    }

    fn recycle_event(&self, event: Event) {
        self.events.recycle_event(event);
    }

    fn park(&self, stream: StreamId) -> Result<Gate> {
        let _alive = self.lifetime.hold()?;
        // Preparing may wait, so it cannot be done once a stream is parked.
        self.prepare()?;
        self.streams.parking(stream)?;
        let gate = self.streams.enter(stream).and_then(|active| self.events.park(&active, stream));
        gate.inspect_err(|_| self.streams.released(stream))
    }

    fn release(&self, gate: Gate) {
        let Ok(_alive) = self.lifetime.hold() else { return };
        if let Some(stream) = self.events.release(gate) {
            self.streams.released(stream);
        }
    }

    unsafe fn copy(&self, stream: StreamId, to: End<'_>, from: End<'_>, len: u64) -> Result<()> {
        let _alive = self.lifetime.hold()?;
        End::check_pair(&to, &from, len)?;
        let Self { device, streams, events, tables, imports, bounce, .. } = self;
        let copier =
            Copier { accelerator: self, device: *device, streams, events, tables, imports, bounce };
        // SAFETY: as the caller promises.
        unsafe { copier.copy(stream, to, from, len) }
    }

    unsafe fn copy_many(
        &self,
        stream: StreamId,
        hosts: [bool; 2],
        copies: &[ShortCopy],
        contended: bool,
    ) -> Result<()> {
        let _alive = self.lifetime.hold()?;
        // A kernel that waits for these copies may leave no room for another, and the copy engines need none.
        if copies.len() >= SHARED_CALL_FROM && parking::is_clear() {
            let active = self.streams.enter(stream)?;
            // SAFETY: as the caller promises, and the stream's context is current.
            unsafe {
                match (hosts, active.context.kernels.burst()) {
                    _ if active.is_spare() => {}
                    ([false, false], Some(kernel)) => return kernel.launch(active.stream, copies),
                    ([false, false], None) => {}
                    // A batch from the host runs only while this process has its turn on the GPU.
                    ([_, true], _) if contended => {}
                    _ if batch::copy(active.stream, copies)? => return Ok(()),
                    _ => {}
                }
            }
        }
        let active = self.streams.enter_to_queue(stream)?;
        if active.is_spare() {
            drop(active);
            // SAFETY: as the caller promises.
            return unsafe { copy_each(self, stream, hosts, copies) };
        }
        copies.iter().try_for_each(|&ShortCopy { to, from, len }| {
            let rows =
                if hosts[0] { Rows::single(from, to, len) } else { Rows::single(to, from, len) };
            // SAFETY: as the caller promises, and the stream's context is current.
            unsafe { rows.queue(active.stream, !hosts[0], hosts[0] || hosts[1]) }
        })
    }

    unsafe fn reduce(&self, stream: StreamId, job: &Combination) -> Result<()> {
        let _alive = self.lifetime.hold()?;
        let active = self.streams.enter(stream)?;
        // SAFETY: as the caller promises, and the stream's context is current.
        unsafe { active.context.kernels.reduce()?.launch(active.stream, job) }
    }

    unsafe fn pin(&self, span: Span) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { pins::pin(self.device, span) }
    }

    fn unpin(&self, span: Span) {
        log_failure(pins::unpin(span));
    }

    fn export(&self, span: Span) -> Result<IpcHandle, &'static str> {
        let _alive = self.lifetime.hold().map_err(|_| "the buffer's context has been destroyed")?;
        self.handles.export(self.context, self.identity().uuid, span)
    }

    fn import(&self, handle: &IpcHandle) -> Result<Span> {
        let _alive = self.lifetime.hold()?;
        self.imports.import(self.context, self.identity().uuid, handle)
    }

    fn check_imports(&self) -> Result<()> {
        let Err(stalled) = self.streams.check_own_kernels() else { return Ok(()) };
        let _alive = self.lifetime.hold()?;
        let Some(spare) = self.streams.spare_context() else { return Ok(()) };
        let _current = spare.enter()?;
        if self.imports.spare_lacks_any() { Err(stalled) } else { Ok(()) }
    }

    fn dma_region(&self, span: Span, purpose: DmaUse) -> Result<DmaRegion> {
        let _alive = self.lifetime.hold()?;
        let _current = self.context.enter()?;
        dma::region(self.device, self.identity.ordinal, span, purpose)
    }

    fn hmem(&self) -> Hmem {
        Hmem::Cuda(self.identity.ordinal as u32)
    }

    fn flush_nic_writes(&self) -> Result<()> {
        let _alive = self.lifetime.hold()?;
        let _current = self.context.enter()?;
        dma::flush(self.device)
    }

    unsafe fn close_import(&self, span: Span) {
        // SAFETY: as the caller promises.
        let close = |_alive| unsafe { self.imports.close(self.context, span.address) };
        log_failure(self.lifetime.verify().and_then(close));
    }
}
