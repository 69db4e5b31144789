//! MPI-style messages between ranks, built for GPU memory.

mod api;
mod boot;
mod config;
mod engine;
mod error;
pub mod launch;
mod layout;
mod logging;
mod memory;
mod proto;
mod stats;
mod status;
pub mod testing;
mod topology;
mod transport;

pub use api::*;
#[cfg(fuzzing)]
pub use boot::fuzz::fuzz_boot;
pub use boot::{Exchange, JobId, Rendezvous};
pub use config::{Config, Origin, Profile, Setting, TransportChoice, parse_duration, parse_size};
pub use error::{Error, ErrorKind, Result};
pub use layout::Layout;
pub use stats::{Fallback, PoolUse, Stats, Traffic, Waits};
pub use status::{MAX_TAG, Path, Status};
pub use topology::{Binding, PciDevice, Topology};
