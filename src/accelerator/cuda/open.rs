//! Lists the GPUs, and keeps one [`Cuda`] for each context.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{CUdevice, CUresult, CUuuid};

use super::device::Cuda;
use super::driver::{self, Context, LIBRARY, Library, call, raw};
use super::lifetime::Lifetime;
use crate::accelerator::{Device, Identity};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// By context id.
static OPEN: Mutex<BTreeMap<u64, Arc<Cuda>>> = Mutex::new(BTreeMap::new());

/// The primary contexts that [`open`] has retained, by ordinal.
static PRIMARY: Mutex<BTreeMap<usize, Context>> = Mutex::new(BTreeMap::new());

/// How many GPUs this process sees. Makes no context.
pub(crate) fn count() -> Result<usize> {
    crate::standard_streams::reserve()?;
    driver::start()?;
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

/// The GPUs that this process sees, by ordinal. Makes no context.
pub(crate) fn identities() -> Result<Vec<Identity>> {
    (0..count()?).map(identity).collect()
}

/// Opens a GPU's primary context, the one that the CUDA runtime and cudarc use.
pub(crate) fn open(ordinal: usize) -> Result<Device> {
    let retained = lock(&PRIMARY).get(&ordinal).copied();
    // It is gone if the program has reset the device.
    if let Some(device) = retained.and_then(|context| from_context(context.0).ok()) {
        return Ok(device);
    }
    let count = count()?;
    if ordinal >= count {
        let message = format!("there is no CUDA device {ordinal}; choose from 0..{count}");
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    let context = Context::retain_primary(handle(ordinal)?)?;
    lock(&PRIMARY).insert(ordinal, context);
    from_context(context.0)
}

/// If the program has made a context current, loads what makes bursts fast there. May wait.
pub(crate) fn warm_up() {
    let symbol =
        Library::open(LIBRARY, libc::RTLD_NOLOAD).and_then(|it| it.symbol(c"cuCtxGetCurrent"));
    // SAFETY: that is the function's signature.
    let get_current = symbol.map(|symbol| unsafe {
        std::mem::transmute::<NonNull<c_void>, unsafe extern "C" fn(*mut u64) -> CUresult>(symbol)
    });
    let mut context = 0;
    // SAFETY: the pointer is to a local. It initialises nothing.
    if get_current.is_some_and(|ask| unsafe { ask(&mut context) } == CUresult::CUDA_SUCCESS)
        && context != 0
        && let Ok(device) = find_or_adopt(Context(context))
    {
        device.prepare_bursts();
    }
}

/// The device of a live `CUcontext`. A primary context is kept alive from then on.
pub(crate) fn from_context(context: u64) -> Result<Device> {
    Ok(find_or_adopt(Context(context))?)
}

/// The device of a cudarc context. The program may drop that context at any time afterwards.
#[cfg(feature = "cudarc-0-19")]
pub(crate) fn from_cudarc(context: &Arc<cudarc::driver::CudaContext>) -> Result<Device> {
    let device = find_or_adopt(Context(context.cu_ctx() as u64))?;
    device.lifetime.set_owner(context);
    Ok(device)
}

/// Makes a context on the first GPU that is not its primary one.
#[cfg(test)]
pub(crate) fn create_context() -> Result<u64> {
    driver::start().and_then(|()| Context::create(0)).map(|context| context.0)
}

fn find_or_adopt(context: Context) -> Result<Arc<Cuda>> {
    driver::start()?;
    if context.0 == 0 {
        return Err(Error::new(ErrorKind::InvalidBuffer, "the CUDA context is null"));
    }
    let id = context.id()?;
    if let Some(device) = lock(&OPEN).get(&id) {
        return Ok(device.clone());
    }
    // A new context often takes the place of an old one, so this is the time to look for those.
    let has_ended = |_: &u64, device: &mut Arc<Cuda>| device.lifetime.verify().is_err();
    let ended: Vec<_> = lock(&OPEN).extract_if(.., has_ended).collect();
    ended.into_iter().for_each(|(_, device)| device.retire());
    let device = Arc::new(adopt(context)?);
    Ok(lock(&OPEN).entry(id).or_insert(device).clone())
}

fn adopt(context: Context) -> Result<Cuda> {
    let _current = context.enter()?;
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuCtxGetDevice(&mut device)) }?;
    let (mut own, mut unreachable) = (None, Vec::new());
    for identity in identities()? {
        let (other, mut linked) = (handle(identity.ordinal)?, 0);
        if other == device {
            own = Some(identity);
            continue;
        }
        // SAFETY: the pointer is to a local.
        let code = unsafe { raw!(cuDeviceCanAccessPeer(&mut linked, device, other)) };
        if code != CUresult::CUDA_SUCCESS || linked == 0 {
            unreachable.push(identity.uuid);
        }
    }
    let unlisted = || Error::new(ErrorKind::Device, "the CUDA context's device is not listed");
    Cuda::new(Lifetime::of(context, device)?, device, own.ok_or_else(unlisted)?, unreachable)
}

fn handle(ordinal: usize) -> Result<CUdevice> {
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGet(&mut device, ordinal as c_int)) }?;
    Ok(device)
}

fn identity(ordinal: usize) -> Result<Identity> {
    const ROOM: usize = 256;
    let device = handle(ordinal)?;
    let (mut uuid, mut name, mut bus) = (CUuuid { bytes: [0; 16] }, [0u8; ROOM], [0u8; ROOM]);
    // SAFETY: the pointers are to locals of the stated sizes.
    let on_bus = unsafe {
        call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), ROOM as c_int, device))?;
        call!(cuDeviceGetPCIBusId(bus.as_mut_ptr().cast(), ROOM as c_int, device)).is_ok()
    };
    let text = |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy();
    Ok(Identity {
        uuid: bytemuck::cast(uuid.bytes),
        name: text(&name).into_owned(),
        ordinal,
        pci_address: on_bus.then(|| text(&bus).to_lowercase()),
        emulated: false,
    })
}
