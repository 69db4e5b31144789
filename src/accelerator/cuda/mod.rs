//! NVIDIA GPUs, through the CUDA driver, which is loaded at run time.

mod alloc;
mod batch;
mod burst;
mod copy;
mod device;
mod dma;
mod driver;
mod events;
mod ipc;
mod kernel;
mod kernels;
mod lifetime;
mod loaded;
mod locate;
mod open;
mod pins;
mod pointer;
mod reduce;
mod rows;
mod streams;
mod tables;
mod trigger;

pub(super) use self::loaded::surely_absent;
pub(crate) use self::locate::locate;
#[cfg(feature = "cudarc-0-19")]
pub(crate) use self::open::from_cudarc;
#[cfg(test)]
pub(super) use self::open::{count, create_context, from_context};
pub(crate) use self::open::{identities, open, warm_up};
