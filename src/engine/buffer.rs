//! What a caller hands to the engine: a buffer, and what to do with it.

use std::sync::Arc;

use crate::Layout;
use crate::accelerator::{Device, StreamId};
use crate::memory::readiness::Queue;
use crate::protocol::collective::{Call, Team};
use crate::protocol::{Access, ChannelKey, Envelope, RequestId};
use crate::types::Span;

/// A buffer's bytes, and what must happen before they are used.
#[derive(Clone, Default)]
pub struct BufferDesc {
    pub(crate) base: u64,
    /// The length of the message.
    pub(crate) len: u64,
    pub(crate) layout: Option<Layout>,
    /// `None` for ordinary host memory.
    pub(crate) location: Option<MemoryLocation>,
    /// Whether peers may use the bytes at any time, so that no slice of them may be made.
    pub(crate) shared: bool,
}

/// The accelerator that a buffer belongs to.
#[derive(Clone)]
pub(crate) struct MemoryLocation {
    pub device: Device,
    /// The stream whose queued work comes first.
    pub stream: Option<StreamId>,
    /// Whether it is host memory all the same.
    pub host: bool,
}

impl BufferDesc {
    /// Its bytes, if they are contiguous and in ordinary host memory.
    #[inline(always)]
    pub(crate) fn host_span(&self) -> Option<Span> {
        (self.location.is_none() && self.layout.is_none())
            .then_some(Span { address: self.base, len: self.len })
    }

    pub(crate) fn queue(&self) -> Option<Queue> {
        let location = self.location.as_ref()?;
        Some(Queue { device: location.device.clone(), stream: location.stream? })
    }

    pub(super) fn is_on(&self, queue: &Queue) -> bool {
        self.location.as_ref().is_some_and(|it| {
            it.stream == Some(queue.stream) && Arc::ptr_eq(&it.device, &queue.device)
        })
    }
}

/// The streams of `buffers`, each once.
pub(super) fn queues_of<'a>(buffers: impl IntoIterator<Item = &'a BufferDesc>) -> Vec<Queue> {
    let mut queues = Vec::new();
    for buffer in buffers {
        if !queues.iter().any(|known| buffer.is_on(known)) {
            queues.extend(buffer.queue());
        }
    }
    queues
}

/// What a request does.
pub(crate) enum Action {
    Send(Envelope),
    SyncSend(Envelope),
    /// A send whose buffer will probably prove ready in the next pass.
    HeldSend(Envelope),
    Recv(Envelope),
    RecvClaimed(RequestId),
    Access(Box<Access>),
    /// With so many parts.
    OpenChannel(ChannelKey, usize),
    /// A round of a channel, its tag, and whether all its parts are ready.
    Round(ChannelKey, u32, bool),
}

/// A collective, and the buffers that its parts name.
pub(crate) struct CollectiveDesc {
    pub team: Team,
    pub call: Call,
    pub buffers: Vec<BufferDesc>,
}

/// A reduction that a collective leaves to its caller.
pub(crate) type Combine<'a> = dyn FnMut(&[u8], &mut [u8]) -> crate::Result<()> + 'a;

/// One operation of a stream-ordered batch.
pub(crate) enum Entry {
    Message(Action, BufferDesc),
    Collective(CollectiveDesc),
}

impl Entry {
    pub fn lacks_a_stream(&self) -> bool {
        match self {
            Self::Message(_, storage) => storage.queue().is_none(),
            Self::Collective(it) => it.buffers.iter().any(|it| it.len > 0 && it.queue().is_none()),
        }
    }

    pub fn buffers(&self) -> &[BufferDesc] {
        match self {
            Self::Message(_, storage) => std::slice::from_ref(storage),
            Self::Collective(collective) => &collective.buffers,
        }
    }
}
