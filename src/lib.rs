//! MPI-style messages between ranks, built for GPU memory.

mod boot;
mod error;
mod layout;
mod memory;
mod status;
mod transport;

pub use boot::Exchange;
pub use error::{Error, ErrorKind, Result};
pub use layout::Layout;
pub use status::{MAX_TAG, Path, Status};
