//! The suite's one kernel, for both devices: it waits, then copies bytes and adds to each.

use std::ffi::c_void;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cudarc::driver::{CudaContext, result, sys};

use super::Buf;

/// The primary context of the GPU that the tests use.
pub static CONTEXT: LazyLock<Arc<CudaContext>> = LazyLock::new(|| CudaContext::new(0).unwrap());

/// It has been launched once, because a first launch waits for parked streams.
static FUNCTION: LazyLock<usize> = LazyLock::new(|| {
    CONTEXT.bind_to_thread().unwrap();
    let ptx = concat!(include_str!("kernel.ptx"), "\0");
    // SAFETY: the text ends in a zero, the module is never unloaded, and the launch touches no bytes.
    unsafe {
        let module = result::module::load_data(ptx.as_ptr().cast()).unwrap();
        let function = result::module::get_function(module, c"add_later".to_owned()).unwrap();
        launch(function, std::ptr::null_mut(), [0; 5]);
        CONTEXT.synchronize().unwrap();
        function as usize
    }
});

/// Call this before any CUDA stream is parked.
pub fn load() {
    LazyLock::force(&FUNCTION);
}

/// # Safety
/// The arguments are valid for the kernel until it has run.
unsafe fn launch(function: sys::CUfunction, stream: sys::CUstream, mut arguments: [u64; 5]) {
    CONTEXT.bind_to_thread().unwrap();
    let mut pointers = arguments.each_mut().map(|it| std::ptr::from_mut(it).cast::<c_void>());
    // SAFETY: the kernel takes five 64-bit arguments, and the caller vouches for them.
    unsafe { result::launch_kernel(function, (64, 1, 1), (256, 1, 1), 0, stream, &mut pointers) }
        .unwrap();
}

/// [`add_later`] for bare CUDA addresses.
///
/// # Safety
/// Both have `len` bytes, which are used or freed only in the order of `stream`.
pub unsafe fn add_later_at(
    stream: sys::CUstream,
    (to, from): (u64, u64),
    len: usize,
    addend: u8,
    delay: Duration,
) {
    let arguments = [to, from, len as u64, addend.into(), delay.as_nanos() as u64];
    // SAFETY: the caller's promise.
    unsafe { launch(*FUNCTION as sys::CUfunction, stream, arguments) }
}

/// Queues `to[i] = from[i] + addend`, after `delay`, on the stream that both buffers belong to.
pub fn add_later(to: &mut Buf, from: &Buf, addend: u8, delay: Duration) {
    let (len, (stream, to), (other, from)) =
        (to.len().min(from.len()), to.for_kernel(), from.for_kernel());
    assert_eq!(stream.handle(), other.handle());
    if !stream.device().info().emulated {
        // SAFETY: device buffers are used and freed in the order of their stream.
        return unsafe { add_later_at(stream.handle().cast(), (to, from), len, addend, delay) };
    }
    let kernel = move || {
        std::thread::sleep(delay);
        // SAFETY: as above, and the two borrows showed that the buffers differ.
        let to = unsafe {
            std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len);
            std::slice::from_raw_parts_mut(to as *mut u8, len)
        };
        if addend != 0 {
            to.iter_mut().for_each(|byte| *byte = byte.wrapping_add(addend));
        }
    };
    stream.launch_emulated(kernel).unwrap();
}

/// What the kernel makes of `bytes`.
pub fn added(bytes: Vec<u8>, addend: u8) -> Vec<u8> {
    bytes.into_iter().map(|byte| byte.wrapping_add(addend)).collect()
}
