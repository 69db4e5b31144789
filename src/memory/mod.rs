//! Where bytes live, and how they are copied.

pub(crate) mod accelerator;
pub(crate) mod cuda;
pub(crate) mod emulated;
mod fault;
