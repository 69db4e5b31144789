//! An error on its way to an error handler.

use std::ffi::c_int;

use rankwire::ErrorKind;

use crate::abi::*;
use crate::comm::CommRef;

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// Boxed, so that a result without a value fits a register.
pub struct Failure(pub Box<Details>);

pub struct Details {
    pub class: c_int,
    pub message: String,
    /// Whose handler is called, where the function's arguments do not say.
    pub comm: Option<CommRef>,
}

impl Failure {
    #[cold]
    pub fn new(class: c_int, message: String) -> Self {
        Self(Box::new(Details { class, message, comm: None }))
    }

    pub fn on(mut self, comm: &CommRef) -> Self {
        self.0.comm = Some(comm.clone());
        self
    }
}

/// Returns an error of a class, with a formatted message.
macro_rules! fail {
    ($class:expr, $($message:tt)*) => {
        return Err($crate::error::Failure::new($class, format!($($message)*)))
    };
}
pub(crate) use fail;

impl From<rankwire::Error> for Failure {
    #[cold]
    fn from(error: rankwire::Error) -> Self {
        let class = match error.kind() {
            ErrorKind::InvalidRank => MPI_ERR_RANK,
            ErrorKind::InvalidTag => MPI_ERR_TAG,
            ErrorKind::InvalidBuffer => MPI_ERR_BUFFER,
            ErrorKind::InvalidLayout => MPI_ERR_TYPE,
            ErrorKind::Truncated => MPI_ERR_TRUNCATE,
            ErrorKind::PeerLost => MPI_ERR_PROC_ABORTED,
            ErrorKind::Protocol => MPI_ERR_INTERN,
            _ => MPI_ERR_OTHER,
        };
        Self::new(class, error.to_string())
    }
}

pub fn unsupported() -> Failure {
    let message = "rankwire implements a subset of MPI, without this function; see its docs/mpi.md";
    Failure::new(MPI_ERR_UNSUPPORTED_OPERATION, message.into())
}

/// Passes on the code that a callback of the program returned.
pub fn check_callback(code: c_int, what: &str) -> Result {
    if code != MPI_SUCCESS {
        let class = if class_name(code).is_some() { code } else { MPI_ERR_OTHER };
        fail!(class, "the {what} callback returned {code}");
    }
    Ok(())
}

pub fn class_name(class: c_int) -> Option<&'static str> {
    CLASS_NAMES.iter().find(|(known, _)| *known == class).map(|(_, name)| *name)
}
