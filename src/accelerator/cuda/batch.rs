//! Has the driver make many copies in one call. That takes a quarter of the time of a call for each, and
//! unlike a kernel it needs no room on the GPU, which a kernel that waits for these bytes may have filled.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::LazyLock;

use cudarc::driver::sys::{CUresult, CUstream};

use super::driver::{LIBRARY, Library, check};
use crate::Result;
use crate::accelerator::{MAX_BURST, ShortCopy};

/// `CUmemcpyAttributes`, which cudarc binds only under some of its version features.
#[repr(C)]
struct Attributes {
    source_order: u32,
    hints: [u32; 4],
    flags: u32,
}

/// `cuMemcpyBatchAsync`, as CUDA 12.8 added it.
type Batch = unsafe extern "C" fn(
    *const u64,
    *const u64,
    *const u64,
    usize,
    *const Attributes,
    *const usize,
    usize,
    *mut usize,
    CUstream,
) -> CUresult;

static BATCH: LazyLock<Option<Batch>> = LazyLock::new(|| {
    let symbol = Library::open(LIBRARY, 0)?.symbol(c"cuMemcpyBatchAsync")?;
    // SAFETY: that is the function's signature.
    Some(unsafe { std::mem::transmute::<NonNull<c_void>, Batch>(symbol) })
});

/// Queues `copies` with one call. `false` if the driver has no such call.
///
/// # Safety
/// As for `Accelerator::copy_many`. The stream's context is current.
pub(super) unsafe fn copy(stream: CUstream, copies: &[ShortCopy]) -> Result<bool> {
    let Some(batch) = *BATCH else { return Ok(false) };
    let [mut to, mut from, mut len] = [[0; MAX_BURST]; 3];
    for (nth, copy) in copies.iter().enumerate() {
        (to[nth], from[nth], len[nth]) = (copy.to, copy.from, copy.len);
    }
    let [to, from, len] = [&to, &from, &len].map(|list| list.as_ptr());
    let in_stream_order = Attributes { source_order: 1, hints: [0; 4], flags: 0 };
    // SAFETY: the lists have that many entries, and the one set of attributes holds from the first on.
    let code =
        unsafe { batch(to, from, len, copies.len(), &in_stream_order, &0, 1, &mut 0, stream) };
    if code == CUresult::CUDA_ERROR_NOT_SUPPORTED {
        return Ok(false);
    }
    check("cuMemcpyBatchAsync", code).map(|()| true)
}
