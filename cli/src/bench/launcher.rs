//! The benchmarks' own device work: one kernel, on CUDA or the emulated device, and plain copies.

use std::ffi::c_void;
use std::ptr::null_mut;

use anyhow::{Context, Result};
use cudarc::driver::sys::{self, CUfunction, CUresult};
use rankwire::device::Stream;

use super::memory::{Arena, Memory};

const PTX: &str = concat!(include_str!("add.ptx"), "\0");
const THREADS: usize = 256;

/// 64-bit words of an arena: the first at byte `at`, and each `stride` bytes after the one before.
#[derive(Clone, Copy)]
pub struct Words<'a> {
    pub arena: &'a Arena,
    pub at: usize,
    pub stride: usize,
}

impl<'a> Words<'a> {
    pub fn dense(arena: &'a Arena, at: usize) -> Self {
        Self { arena, at, stride: 8 }
    }

    fn address(self, count: usize) -> u64 {
        self.arena.kernel_address(self.at, (count - 1) * self.stride + 8)
    }
}

fn check(function: &str, code: CUresult) -> Result<()> {
    code.result().with_context(|| format!("CUDA's {function} failed"))
}

/// Makes the context of a CUDA `stream` current on this thread.
fn enter(stream: &Stream) -> Result<()> {
    let mut context = null_mut();
    // SAFETY: the stream is alive, so the driver is loaded, and the pointer is to a local.
    unsafe {
        check("cuStreamGetCtx", sys::cuStreamGetCtx(stream.handle().cast(), &mut context))?;
        check("cuCtxSetCurrent", sys::cuCtxSetCurrent(context))
    }
}

/// Copies `len` bytes with one call of the CUDA driver, and waits for that.
///
/// # Safety
/// `stream` is a CUDA stream, and both addresses are of `len` bytes that nothing else uses.
pub unsafe fn copy(stream: &Stream, to: u64, from: u64, len: usize) -> Result<()> {
    enter(stream)?;
    // SAFETY: the caller's promise.
    check("cuMemcpyAsync", unsafe { sys::cuMemcpyAsync(to, from, len, stream.handle().cast()) })?;
    Ok(stream.synchronize()?)
}

/// Queues kernels on a rank's stream, from the thread that made it.
pub struct Launcher {
    pub stream: Stream,
    /// `None` on the emulated device. Its module stays loaded.
    function: Option<CUfunction>,
}

impl Launcher {
    pub fn new(memory: &Memory) -> Result<Self> {
        let stream = memory.stream.clone().filter(|_| memory.kind.is_on_device()).context(
            "kernels need device, pool, vmm, managed or emulated memory on both ranks; change --memory",
        )?;
        let function = memory.kind.is_on_gpu().then(|| load(&stream)).transpose()?;
        let launcher = Self { stream, function };
        // The first launch loads the kernel, which would wait for a parked stream.
        let scratch = memory.allocate(8)?;
        // SAFETY: nothing else uses the word.
        unsafe { launcher.add(Words::dense(&scratch, 0), Words::dense(&scratch, 0), 1, 0) }?;
        launcher.stream.synchronize()?;
        Ok(launcher)
    }

    /// Queues `to[i] = from[i] + addend` for `count` words, which is at least one.
    ///
    /// # Safety
    /// Both arenas are device memory of this stream, and so are freed in its order. No transfer uses
    /// the words when the kernel runs.
    pub unsafe fn add(&self, to: Words, from: Words, count: usize, addend: u64) -> Result<()> {
        let (target, source) = (to.address(count), from.address(count));
        let (to_stride, from_stride) = (to.stride as u64, from.stride as u64);
        let Some(function) = self.function else {
            return Ok(self.stream.launch_emulated(move || {
                for index in 0..count as u64 {
                    // SAFETY: the words lie in their arenas; the rest is the caller's promise.
                    unsafe {
                        let word = ((source + index * from_stride) as *const u64).read_unaligned();
                        ((target + index * to_stride) as *mut u64)
                            .write_unaligned(word.wrapping_add(addend));
                    }
                }
            })?);
        };
        let mut values = [target, to_stride, source, from_stride, count as u64, addend];
        let mut arguments =
            values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let (grid, block) = ((count.div_ceil(THREADS) as u32, 1, 1), (THREADS as u32, 1, 1));
        let stream = self.stream.handle().cast();
        // SAFETY: these are the kernel's parameters, and its context is current since `load`.
        unsafe {
            cudarc::driver::result::launch_kernel(function, grid, block, 0, stream, &mut arguments)
        }
        .context("CUDA's cuLaunchKernel failed")
    }
}

fn load(stream: &Stream) -> Result<CUfunction> {
    enter(stream)?;
    let (mut module, mut function) = (null_mut(), null_mut());
    // SAFETY: a context is current, the texts end in a zero, and the pointers are to locals.
    unsafe {
        check("cuModuleLoadData", sys::cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
        check(
            "cuModuleGetFunction",
            sys::cuModuleGetFunction(&mut function, module, c"add".as_ptr()),
        )?;
    }
    Ok(function)
}
