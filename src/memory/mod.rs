//! Where bytes live, and how they are copied.

pub(crate) mod accelerator;
