//! MPI-style messages between ranks, built for GPU memory.

mod boot;
mod config;
mod error;
pub mod launch;
mod layout;
mod logging;
mod memory;
mod status;
pub mod testing;
mod topology;
mod transport;

#[cfg(fuzzing)]
pub use boot::fuzz::fuzz_boot;
pub use boot::{Exchange, JobId, Rendezvous};
pub use config::{Config, Origin, Profile, Setting, TransportChoice, parse_duration, parse_size};
pub use error::{Error, ErrorKind, Result};
pub use layout::Layout;
pub use status::{MAX_TAG, Path, Status};
pub use topology::{Binding, PciDevice, Topology};
