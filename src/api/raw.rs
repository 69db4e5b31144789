//! Buffers that Rust does not own.

use std::ffi::c_void;
use std::fmt;

use super::buffer::sealed::{Readable, Writable};
use super::{Buffer, BufferMut};
use crate::engine::{Site, Storage};
use crate::memory::accelerator::{Located, StreamId};
use crate::memory::region::Region;
use crate::memory::{cuda, emulated};
use crate::transport::Span;
use crate::{Error, ErrorKind, Layout, Result};

/// A foreign pointer as a buffer. The driver is asked what kind of memory it is.
///
/// A transfer of device memory starts after the work queued on the device's default stream, unless
/// [`on_stream`](Self::on_stream) or [`already_synchronized`](Self::already_synchronized) says otherwise.
#[derive(Clone)]
pub struct RawBuffer(Storage);

impl RawBuffer {
    /// The `bytes` bytes at `pointer`, in host or device memory.
    ///
    /// # Safety
    /// Whenever the result or a clone of it is given to a request, the memory must stay valid until
    /// that request has ended, even if it is dropped first. Until then nothing else may write the
    /// bytes or, if it is a receive, read them; for a receive they must be writable.
    ///
    /// # Errors
    /// [`InvalidBuffer`](ErrorKind::InvalidBuffer) for a null pointer, or a range that is seen to
    /// leave its device allocation.
    #[inline]
    pub unsafe fn new(pointer: *const c_void, bytes: usize) -> Result<Self> {
        Self::locate(Storage { base: pointer as u64, len: bytes as u64, layout: None, site: None })
    }

    /// The bytes that `layout` picks relative to `base`, which may be null if its offsets are
    /// addresses. They must all be host memory, or all on one device.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub unsafe fn with_layout(base: *const c_void, layout: &Layout) -> Result<Self> {
        Self::locate(Storage { base: base as u64, ..Storage::default() }.laid_out(layout))
    }

    #[inline]
    fn locate(mut storage: Storage) -> Result<Self> {
        if storage.len == 0 {
            return Ok(Self(storage));
        }
        let hull = Region {
            base: storage.base,
            len: storage.len,
            layout: storage.layout.clone(),
            device: None,
        }
        .hull();
        if hull.address == 0
            || hull.address.checked_add(hull.len).is_none_or(|end| end > isize::MAX as u64)
        {
            let Span { address, len } = hull;
            return Err(Error::new(
                ErrorKind::InvalidBuffer,
                format!("{len} bytes at address {address:#x} cannot be a buffer"),
            ));
        }
        let ask = |span| {
            emulated::locate(span)?.map_or_else(|| cuda::locate(span), |found| Ok(Some(found)))
        };
        // The pieces of a layout may lie in several allocations, with gaps between.
        let found = ask(if storage.layout.is_some() { Span { len: 1, ..hull } } else { hull })?;
        storage.site = found.map(|Located { device, host_accessible }| Site {
            device,
            stream: (!host_accessible).then_some(StreamId(0)),
            host: host_accessible,
        });
        Ok(Self(storage))
    }

    /// Orders transfers with `stream`, a `CUstream` or a [`Stream::handle`](crate::device::Stream::handle).
    /// It has no effect on pageable host memory.
    ///
    /// # Safety
    /// `stream` belongs to the memory's device, and outlives every request that is given the result.
    #[must_use]
    pub unsafe fn on_stream(mut self, stream: *mut c_void) -> Self {
        self.0.site.iter_mut().for_each(|site| site.stream = Some(StreamId(stream as u64)));
        self
    }

    /// Lets transfers start at once, because no queued device work uses the bytes.
    #[must_use]
    pub fn already_synchronized(mut self) -> Self {
        self.0.site.iter_mut().for_each(|site| site.stream = None);
        self
    }

    /// Whether the bytes are in device or managed memory.
    pub fn is_on_device(&self) -> bool {
        self.0.site.as_ref().is_some_and(|site| !site.host)
    }
}

// SAFETY: the promise made to the constructor.
unsafe impl Readable for RawBuffer {
    #[inline]
    fn describe(&self) -> Result<Storage> {
        Ok(self.0.clone())
    }

    #[inline(always)]
    fn plain(&self) -> Option<Span> {
        self.0.plain()
    }
}

// SAFETY: the promise made to the constructor.
unsafe impl Writable for RawBuffer {
    #[inline]
    fn describe_mut(&mut self) -> Result<Storage> {
        self.0.clone().for_writing()
    }

    #[inline(always)]
    fn plain_mut(&mut self) -> Option<Span> {
        self.0.plain()
    }
}

impl Buffer for RawBuffer {}
impl BufferMut for RawBuffer {}

impl fmt::Debug for RawBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawBuffer({} bytes at {:#x})", self.0.len, self.0.base)
    }
}
