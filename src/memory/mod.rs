//! Where bytes live, and how they are copied.

pub(crate) mod accelerator;
#[cfg(test)]
mod contract;
pub(crate) mod crew;
pub(crate) mod cuda;
pub(crate) mod emulated;
mod fault;
pub(crate) mod host;
mod imports;
mod lanes;
pub(crate) mod memories;
mod packing;
pub(crate) mod parking;
pub(crate) mod pool;
pub(crate) mod readiness;
pub(crate) mod region;
