//! Finds the CUDA driver, and calls it without ever reaching one of cudarc's panics.

use std::ffi::{CStr, CString, c_int, c_void};
use std::marker::PhantomData;
use std::ptr::{NonNull, null, null_mut};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUcontext, CUresult};

use crate::{Error, ErrorKind, Result};

pub(super) const LIBRARY: &CStr = c"libcuda.so.1";

/// CUDA 12.0, in the form that `cuDriverGetVersion` gives.
const OLDEST_VERSION: c_int = 12_000;

/// Every function that is called through cudarc, which panics if one is missing.
#[rustfmt::skip]
const SYMBOLS: &[&str] = &[
    "cuCtxDestroy_v2", "cuCtxGetCurrent", "cuCtxGetDevice", "cuCtxGetFlags", "cuCtxGetId",
    "cuCtxGetStreamPriorityRange", "cuCtxPopCurrent_v2", "cuCtxPushCurrent_v2", "cuCtxSetLimit",
    "cuDeviceCanAccessPeer", "cuDeviceGet", "cuDeviceGetAttribute", "cuDeviceGetCount",
    "cuDeviceGetName", "cuDeviceGetPCIBusId", "cuDeviceGetUuid_v2", "cuDevicePrimaryCtxGetState",
    "cuDevicePrimaryCtxRelease_v2", "cuDevicePrimaryCtxRetain", "cuDriverGetVersion",
    "cuEventCreate", "cuEventQuery", "cuEventRecord", "cuFlushGPUDirectRDMAWrites",
    "cuGetErrorName", "cuGetErrorString",
    "cuInit", "cuIpcCloseMemHandle", "cuIpcGetMemHandle", "cuIpcOpenMemHandle_v2", "cuLaunchKernel",
    "cuMemAddressFree", "cuMemAddressReserve", "cuMemAllocAsync", "cuMemAllocManaged",
    "cuMemAlloc_v2", "cuMemCreate", "cuMemFreeAsync", "cuMemFreeHost", "cuMemFree_v2",
    "cuMemGetAddressRange_v2", "cuMemGetAllocationGranularity", "cuMemGetHandleForAddressRange",
    "cuMemHostAlloc", "cuMemHostGetDevicePointer_v2", "cuMemHostRegister_v2", "cuMemHostUnregister",
    "cuMemMap", "cuMemRelease", "cuMemSetAccess", "cuMemUnmap", "cuMemcpy2DAsync_v2",
    "cuMemcpyAsync", "cuModuleGetFunction", "cuModuleLoadData", "cuPointerGetAttribute",
    "cuPointerSetAttribute", "cuStreamCreateWithPriority", "cuStreamDestroy_v2", "cuStreamQuery",
    "cuStreamGetId", "cuStreamIsCapturing", "cuThreadExchangeStreamCaptureMode",
    "cuStreamSynchronize", "cuStreamWaitEvent", "cuStreamWaitValue32_v2", "cuStreamWriteValue32_v2",
];

pub(super) const fn is_listed(name: &str) -> bool {
    let mut index = 0;
    while index < SYMBOLS.len() && !SYMBOLS[index].eq_ignore_ascii_case(name) {
        index += 1;
    }
    index < SYMBOLS.len()
}

/// Calls the driver and yields its code. Compiles only for a function that [`start`] looks for.
macro_rules! raw {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        const { assert!($crate::accelerator::cuda::driver::is_listed(stringify!($name))) };
        ::cudarc::driver::sys::$name($($argument),*)
    }};
}

/// Like [`raw`], but yields a `Result` whose error names the function.
macro_rules! call {
    ($name:ident $arguments:tt) => {
        $crate::accelerator::cuda::driver::check(
            stringify!($name),
            $crate::accelerator::cuda::driver::raw!($name $arguments),
        )
    };
}

pub(super) use {call, raw};

#[inline]
pub(super) fn check(function: &str, code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(function, code)) }
}

/// The answer to a query of a stream or an event.
#[inline]
pub(super) fn finished(function: &str, code: CUresult) -> Result<bool> {
    if code == CUresult::CUDA_ERROR_NOT_READY {
        Ok(false)
    } else {
        check(function, code).map(|()| true)
    }
}

#[cold]
fn failure(function: &str, code: CUresult) -> Error {
    let (mut name, mut meaning) = (null(), null());
    // SAFETY: the driver stores a pointer to a static string, or null.
    let [name, meaning] = unsafe {
        raw!(cuGetErrorName(code, &mut name));
        raw!(cuGetErrorString(code, &mut meaning));
        [name, meaning]
            .map(|text| (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy()))
    };
    let name = name.unwrap_or_else(|| format!("error {}", code as u32).into());
    let meaning = meaning.map(|text| format!(" ({text})")).unwrap_or_default();
    Error::new(ErrorKind::Device, format!("CUDA's {function} failed with {name}{meaning}"))
}

/// An attribute of a device, or zero if the driver does not know it.
pub(super) fn attribute(device: sys::CUdevice, attribute: sys::CUdevice_attribute) -> c_int {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map_or(0, |()| value)
}

/// Queues `function`, from [`Context::load_function`], on so many blocks of so many threads.
///
/// # Safety
/// Its context is current. `job` is its only argument, and is valid for it until it has run.
pub(super) unsafe fn launch<J>(
    function: u64,
    [blocks, threads]: [u32; 2],
    stream: sys::CUstream,
    mut job: J,
) -> Result<()> {
    let mut arguments = [(&raw mut job).cast()];
    let (kernel, arguments) = (function as sys::CUfunction, arguments.as_mut_ptr());
    // SAFETY: the caller's promise. The driver copies the argument.
    unsafe {
        call!(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, null_mut()))
    }
}

/// Logs the failure of a clean-up, which its caller can do nothing about.
pub(super) fn log_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::debug!(%error, "could not release a CUDA resource");
    }
}

/// A loaded library, which is never unloaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Library(NonNull<c_void>);

impl Library {
    pub fn open(name: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: `name` is a C string, and the driver's initialisers have no preconditions.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) }).map(Self)
    }

    pub fn symbol(self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open and `name` is a C string.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }
}

/// Loads and initialises the driver. This makes no context. No other call may come before it.
pub(super) fn start() -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let unavailable =
        |why| Error::new(ErrorKind::Unavailable, format!("CUDA is unavailable: {why}"));
    let start = || crate::standard_streams::reserve().and_then(|()| load().map_err(unavailable));
    STARTED.get_or_init(start).clone()
}

fn load() -> Result<(), String> {
    let library = Library::open(LIBRARY, 0).ok_or(
        "libcuda.so.1 could not be loaded; install the NVIDIA driver, or use the emulated device",
    )?;
    // cudarc prefers this name.
    if Library::open(c"libcuda.so", 0).is_some_and(|other| other != library) {
        return Err("libcuda.so and libcuda.so.1 are different files; \
                    take the toolkit's stubs directory off the library path"
            .to_owned());
    }
    let present = |name: &str| CString::new(name).is_ok_and(|name| library.symbol(&name).is_some());
    if let Some(missing) = SYMBOLS.iter().find(|name| !present(name)) {
        return Err(format!("the driver lacks {missing}; install one for CUDA 12.0 or later"));
    }
    let mut version = 0;
    // SAFETY: the symbols exist, and the pointer is to a local.
    unsafe { call!(cuDriverGetVersion(&mut version)).and_then(|()| call!(cuInit(0))) }
        .map_err(|error| format!("{error}; check nvidia-smi and CUDA_VISIBLE_DEVICES"))?;
    if version < OLDEST_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(format!(
            "the driver is for CUDA {major}.{minor}; install one for 12.0 or later"
        ));
    }
    Ok(())
}

/// A context of the started driver. Its user checks that it still exists; see `lifetime.rs`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Context(pub u64);

/// Keeps a context current on this thread, then restores the one before.
pub(super) struct Current {
    pushed: bool,
    /// The thread's own capture mode, if that is relaxed meanwhile.
    mode: Option<sys::CUstreamCaptureMode>,
    thread: PhantomData<CUcontext>,
}

impl Context {
    /// Loads `ptx`, which ends in a zero, and gives its kernel `name`. May wait.
    pub fn load_function(self, ptx: &str, name: &CStr) -> Result<u64> {
        assert!(ptx.ends_with('\0'));
        let _current = self.enter()?;
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: both texts end in a zero, and the other pointers are to locals.
        unsafe {
            call!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
        }
        Ok(function as u64)
    }

    pub fn handle(self) -> CUcontext {
        self.0 as CUcontext
    }

    /// Unlike the handle, the id is never given to another context.
    pub fn id(self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the context is live, and the pointer is to a local.
        unsafe { call!(cuCtxGetId(self.handle(), &mut id)) }.map(|()| id)
    }

    pub fn retain_primary(device: sys::CUdevice) -> Result<Self> {
        let mut context = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        Ok(Self(context as u64))
    }

    /// Also relaxes the thread's capture mode. In the default mode, a query, a wait or an allocation on
    /// any thread ends a capture that the program has begun on another stream.
    #[inline]
    pub fn enter(self) -> Result<Current> {
        let mut current = self.enter_to_queue()?;
        let mode = current.mode.insert(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the pointer is to a local. It fails only for a mode that does not exist.
        unsafe { raw!(cuThreadExchangeStreamCaptureMode(mode)) };
        Ok(current)
    }

    /// Two driver calls cheaper than [`enter`](Self::enter), but only for calls that are allowed during a
    /// capture, such as those that queue an event or a copy of pinned memory.
    #[inline]
    pub fn enter_to_queue(self) -> Result<Current> {
        let mut current = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuCtxGetCurrent(&mut current)) }?;
        let pushed = current != self.handle();
        if pushed {
            // SAFETY: the context is live.
            unsafe { call!(cuCtxPushCurrent_v2(self.handle())) }?;
        }
        Ok(Current { pushed, mode: None, thread: PhantomData })
    }

    /// Makes another context on `device`, current nowhere.
    pub fn create(device: sys::CUdevice) -> Result<Self> {
        // cudarc binds no one version of this function under all of its version features.
        type Create = unsafe extern "C" fn(*mut CUcontext, u32, sys::CUdevice) -> CUresult;
        let symbol =
            Library::open(LIBRARY, 0).and_then(|library| library.symbol(c"cuCtxCreate_v2"));
        let symbol =
            symbol.ok_or_else(|| failure("cuCtxCreate", CUresult::CUDA_ERROR_NOT_FOUND))?;
        let mut context = null_mut();
        // SAFETY: that is the function's signature. It pushes the new context, which is popped.
        unsafe {
            let create = std::mem::transmute::<NonNull<c_void>, Create>(symbol);
            check("cuCtxCreate", create(&mut context, 0, device))?;
            // Half of a context's memory is stacks, and the driver grows them for a kernel that has any.
            log_failure(call!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, 0)));
            call!(cuCtxPopCurrent_v2(&mut context))?;
        }
        Ok(Self(context as u64))
    }
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = &mut self.mode {
            // SAFETY: as in `Context::enter`.
            unsafe { raw!(cuThreadExchangeStreamCaptureMode(mode)) };
        }
        if self.pushed {
            // SAFETY: this thread pushed the context that is on top.
            unsafe { raw!(cuCtxPopCurrent_v2(&mut null_mut())) };
        }
    }
}
