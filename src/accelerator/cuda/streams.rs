//! Keeps urgent streams running while ordinary ones are parked.
//!
//! A context feeds all its streams, whatever their priority, into a few hardware queues: by default
//! eight for kernels and four for each direction of copy. A parked stream stops the queue that it is
//! in. Once all queues are stopped, the copy that would release a stream cannot run.
//!
//! Before that can happen, the work of every urgent stream moves to a *twin*: a stream in a spare
//! context, whose kernels have queues of their own. The work moves back when nothing is parked,
//! because the kernels of two contexts take turns like those of two processes.

use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use cudarc::driver::sys::{CUdevice, CUevent, CUevent_flags, CUstream, CUstream_flags};
use rustc_hash::FxHashMap;

use super::driver::{Context, Current, call};
use super::kernels::Kernels;
use crate::accelerator::StreamId;
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// How many urgent streams are made ahead, since making one may wait.
const STOCK: usize = 16;

/// The index of the program's own context, and of the spare one.
const OWN: usize = 0;
const SPARE: usize = 1;

/// A context, and what is loaded into it.
pub(super) struct ContextState {
    pub context: Context,
    pub kernels: Kernels,
    /// Orders work in the other context after work in this one.
    handover_event: OnceLock<Result<u64>>,
}

pub(super) struct Streams {
    device: CUdevice,
    own: ContextState,
    spare: OnceLock<Result<ContextState>>,
    limits: Limits,
    urgent: RwLock<Urgent>,
    /// Urgent streams that were made ahead and are not in use yet.
    stock: Mutex<Vec<u64>>,
    /// The number of closed gates on each parked stream.
    parked: Mutex<FxHashMap<StreamId, usize>>,
}

#[derive(Default)]
struct Urgent {
    /// Each stream's twin, once it has needed one.
    twins: FxHashMap<u64, Option<u64>>,
    /// Whether the twins take the work.
    moved: bool,
}

/// The stream or twin that takes a stream's work. While this lives, its context is current and the
/// work does not move.
pub(super) struct ActiveStream<'a> {
    pub stream: CUstream,
    pub context: &'a ContextState,
    /// [`OWN`] or [`SPARE`].
    pub index: usize,
    urgent: Option<RwLockReadGuard<'a, Urgent>>,
    _current: Current,
}

impl ActiveStream<'_> {
    pub fn is_spare(&self) -> bool {
        self.index == SPARE
    }

    /// Lets the work move again. Call it before a call that blocks.
    pub fn unlock(&mut self) {
        self.urgent = None;
    }
}

impl ContextState {
    fn new(context: Context) -> Self {
        Self { context, kernels: Kernels::new(context), handover_event: OnceLock::new() }
    }

    fn create_stream(&self, urgent: bool) -> Result<u64> {
        let _current = self.context.enter()?;
        let (mut stream, mut highest) = (null_mut(), 0);
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointers are to locals.
        unsafe {
            if urgent {
                call!(cuCtxGetStreamPriorityRange(&mut 0, &mut highest))?;
            }
            call!(cuStreamCreateWithPriority(&mut stream, flags, highest))?;
        }
        Ok(stream as u64)
    }

    fn destroy_stream(&self, stream: u64) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the stream is this context's, and is not named again.
        unsafe { call!(cuStreamDestroy_v2(stream as CUstream)) }
    }

    /// Makes `next`, of the other context, wait for the work now queued on `stream` of this one.
    fn hand_over(&self, stream: u64, next: u64) -> Result<()> {
        let _current = self.context.enter()?;
        let handover_event = self.handover_event.get_or_init(create_event).clone()? as CUevent;
        // SAFETY: both streams and the event are live.
        unsafe {
            call!(cuEventRecord(handover_event, stream as CUstream))?;
            call!(cuStreamWaitEvent(next as CUstream, handover_event, 0))
        }
    }
}

/// An event of the current context.
pub(super) fn create_event() -> Result<u64> {
    let mut event = null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
    Ok(event as u64)
}

/// The numbers of parked streams from which work in the program's context may stall.
#[derive(Debug, PartialEq, Eq)]
struct Limits {
    copies: usize,
    kernels: usize,
}

impl Limits {
    /// `setting` reads the variables that set the driver's numbers of queues.
    fn new(setting: impl Fn(&str) -> Option<usize>) -> Self {
        let kernels = setting("CUDA_DEVICE_MAX_CONNECTIONS").unwrap_or(8).min(32);
        let copies = setting("CUDA_DEVICE_MAX_COPY_CONNECTIONS").unwrap_or(kernels).min(32);
        // One queue is left over for a stream that waits for a parked one, which cannot be seen here.
        let limit = |queues: usize| queues.saturating_sub(1).max(1);
        Self { copies: limit(kernels.min(copies) / 2), kernels: limit(kernels) }
    }
}

impl Streams {
    pub fn new(context: Context, device: CUdevice) -> Self {
        let limits = Limits::new(|name| std::env::var(name).ok()?.parse().ok());
        let (spare, urgent, stock, parked) = Default::default();
        Self { device, own: ContextState::new(context), spare, limits, urgent, stock, parked }
    }

    /// May wait.
    pub fn prepare_bursts(&self) {
        self.own.kernels.load_burst();
    }

    pub fn prepare(&self) -> Result<()> {
        self.own.kernels.load_all();
        let streams =
            (0..STOCK).map(|_| self.own.create_stream(true)).collect::<Result<Vec<_>>>()?;
        lock(&self.stock).extend(streams);
        Ok(())
    }

    fn read(&self) -> RwLockReadGuard<'_, Urgent> {
        self.urgent.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Urgent> {
        self.urgent.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn spare(&self) -> Result<&ContextState> {
        let create = || {
            let state = ContextState::new(Context::create(self.device).map_err(|error| {
                let message = format!(
                    "stream-ordered transfers on {} streams need a second CUDA context, but \
                     {error}; use fewer streams, or raise CUDA_DEVICE_MAX_CONNECTIONS",
                    self.limits.copies
                );
                Error::new(ErrorKind::Device, message)
            })?);
            tracing::info!(
                streams = self.limits.copies,
                "many streams are parked: made a second CUDA context"
            );
            state.kernels.load_all();
            Ok(state)
        };
        self.spare.get_or_init(create).as_ref().map_err(Error::clone)
    }

    #[inline]
    pub fn enter(&self, id: StreamId) -> Result<ActiveStream<'_>> {
        self.activate(id, Context::enter)
    }

    /// See [`Context::enter_to_queue`].
    #[inline]
    pub fn enter_to_queue(&self, id: StreamId) -> Result<ActiveStream<'_>> {
        self.activate(id, Context::enter_to_queue)
    }

    #[inline(always)]
    fn activate(
        &self,
        id: StreamId,
        enter: impl FnOnce(Context) -> Result<Current>,
    ) -> Result<ActiveStream<'_>> {
        let table = self.read();
        let twin = table.twins.get(&id.0).copied();
        let (stream, state, index) = match twin {
            Some(Some(twin)) if table.moved => (twin, self.spare()?, SPARE),
            _ => (id.0, &self.own, OWN),
        };
        // A call on an ordinary stream blocks when its queue is full, so it must hold no lock.
        let urgent = twin.map(|_| table);
        Ok(ActiveStream {
            stream: stream as CUstream,
            context: state,
            index,
            urgent,
            _current: enter(state.context)?,
        })
    }

    pub fn spare_context(&self) -> Option<Context> {
        Some(self.spare.get()?.as_ref().ok()?.context)
    }

    /// Fails if so many streams are parked that a kernel in the program's context might never run.
    pub fn check_own_kernels(&self) -> Result<()> {
        let parked = lock(&self.parked).len();
        if parked < self.limits.kernels {
            return Ok(());
        }
        let message = format!(
            "a peer's GPU memory cannot be copied while {} or more streams wait for transfers; \
             use fewer streams, or raise CUDA_DEVICE_MAX_CONNECTIONS",
            self.limits.kernels
        );
        Err(Error::new(ErrorKind::Device, message))
    }

    /// Has `launch` queue a kernel in the program's context, in order with the twin's work.
    pub fn in_own_context(
        &self,
        id: StreamId,
        launch: impl FnOnce(&ActiveStream<'_>) -> Result<()>,
    ) -> Result<()> {
        self.check_own_kernels()?;
        let table = self.write();
        let twin = table.twins.get(&id.0).copied().flatten().filter(|_| table.moved);
        twin.map_or(Ok(()), |twin| self.spare()?.hand_over(twin, id.0))?;
        let (stream, _current) = (id.0 as CUstream, self.own.context.enter()?);
        launch(&ActiveStream { stream, context: &self.own, index: OWN, urgent: None, _current })?;
        let ordered = twin.map_or(Ok(()), |twin| self.own.hand_over(id.0, twin));
        // The caller's next event is on the twin, and must not complete before the kernel has.
        // SAFETY: the stream is live.
        ordered.inspect_err(|_| drop(unsafe { call!(cuStreamSynchronize(stream)) }))
    }

    pub fn create(&self, urgent: bool) -> Result<StreamId> {
        let stocked = if urgent { lock(&self.stock).pop() } else { None };
        let stream = stocked.map_or_else(|| self.own.create_stream(urgent), Ok)?;
        if urgent {
            let mut table = self.write();
            let twin = table.moved.then(|| self.spare()?.create_stream(true)).transpose()?;
            table.twins.insert(stream, twin);
        }
        Ok(StreamId(stream))
    }

    pub fn destroy(&self, id: StreamId) -> Result<()> {
        let twin = self.write().twins.remove(&id.0).flatten();
        twin.map_or(Ok(()), |twin| self.spare()?.destroy_stream(twin))?;
        self.own.destroy_stream(id.0)
    }

    /// Counts a gate that is about to close on `stream`. After an error it is not counted.
    pub fn parking(&self, stream: StreamId) -> Result<()> {
        let mut parked = lock(&self.parked);
        *parked.entry(stream).or_default() += 1;
        let crowded = parked.len() >= self.limits.copies;
        drop(parked);
        if !crowded || self.read().moved {
            return Ok(());
        }
        let moved = self.spare().and_then(|spare| self.shift(&mut self.write(), spare, true));
        moved.inspect_err(|_| self.released(stream))
    }

    /// Undoes one [`parking`](Self::parking).
    pub fn released(&self, stream: StreamId) {
        let mut parked = lock(&self.parked);
        if let Some(gates @ 2..) = parked.remove(&stream) {
            parked.insert(stream, gates - 1);
        }
        // The count stays locked, so that no gate closes while the streams move back.
        if let (true, Some(Ok(spare))) = (parked.is_empty(), self.spare.get()) {
            // If this fails they stay where they are, which is only slower.
            let _ = self.shift(&mut self.write(), spare, false);
        }
    }

    fn shift(&self, table: &mut Urgent, spare: &ContextState, moved: bool) -> Result<()> {
        if table.moved != moved {
            for (&stream, twin) in &mut table.twins {
                let twin = *twin.insert(twin.map_or_else(|| spare.create_stream(true), Ok)?);
                if moved {
                    self.own.hand_over(stream, twin)
                } else {
                    spare.hand_over(twin, stream)
                }?;
            }
            table.moved = moved;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Limits;

    #[test]
    fn the_limits_follow_the_numbers_of_hardware_queues() {
        let with = |queues| Limits::new(|name| (!name.contains("COPY")).then_some(queues));
        let limits = [0, 1, 2, 8, 32, 1000].map(with);
        assert_eq!(limits.each_ref().map(|it| it.copies), [1, 1, 1, 3, 15, 15]);
        assert_eq!(limits.each_ref().map(|it| it.kernels), [1, 1, 1, 7, 31, 31]);
        assert_eq!(Limits::new(|_| None), Limits { copies: 3, kernels: 7 });
        let few_copies = Limits::new(|name| Some(if name.contains("COPY") { 2 } else { 32 }));
        assert_eq!(few_copies, Limits { copies: 1, kernels: 31 });
    }
}
