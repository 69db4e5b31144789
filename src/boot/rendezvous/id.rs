//! The id by which ranks find a job that no launcher started.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use crate::boot::MAX_RANKS;
use crate::{Error, ErrorKind, Result};

const PREFIX: &str = "rankwire1";

/// Where a job's host listens, the job's size, and a secret that admits to it.
///
/// `to_string` gives one line of text and `parse` reads it back. Whoever has that text can join
/// the job, so keep it out of logs and command lines. `Debug` leaves the secret out.
#[derive(Clone, PartialEq, Eq)]
pub struct JobId {
    pub(super) address: SocketAddr,
    pub(super) size: usize,
    pub(super) secret: [u8; 16],
}

impl JobId {
    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}/{}/{}/{}", self.address, self.size, hex::encode(self.secret))
    }
}

impl fmt::Debug for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("JobId");
        fields.field("address", &self.address).field("size", &self.size).finish_non_exhaustive()
    }
}

impl FromStr for JobId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let [PREFIX, address, size, secret] = text.trim().split('/').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            Some(Self {
                address: address.parse().ok()?,
                size: size.parse().ok().filter(|size| (1..=MAX_RANKS).contains(size))?,
                secret: hex::FromHex::from_hex(secret).ok()?,
            })
        };
        read().ok_or_else(|| {
            // The text is not repeated, because it may hold most of a secret.
            let message = format!("this is not a job id, which reads {PREFIX}/ADDRESS/SIZE/SECRET");
            Error::new(ErrorKind::InvalidSetting, message)
        })
    }
}
