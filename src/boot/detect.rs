//! Works out from the environment which launcher started this process, and joins it.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::pmi::Pmi;
use super::socket::{self, deadline_after};
use super::{Exchange, invalid};
use crate::{Error, ErrorKind, Result};

/// Joins the job that this process was started in. With no launcher it is rank 0 of 1.
pub(crate) fn join(timeout: Duration) -> Result<Box<dyn Exchange>> {
    let deadline = deadline_after(timeout);
    let joined = if variable("PMI_FD").is_some() || variable("PMI_PORT").is_some() {
        join_pmi(deadline).map(|pmi| Box::new(pmi) as Box<dyn Exchange>)
    } else {
        Ok(Box::new(Alone) as Box<dyn Exchange>)
    };
    joined
        .map_err(|cause| Error::new(ErrorKind::Startup, format!("could not join the job: {cause}")))
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

fn number<T: std::str::FromStr>(name: &str) -> io::Result<T> {
    let value = variable(name).ok_or_else(|| invalid(format!("{name} is not set")))?;
    value.trim().parse().map_err(|_| invalid(format!("{name}={value} is not a usable number")))
}

fn join_pmi(deadline: Instant) -> io::Result<Pmi> {
    static JOINED: AtomicBool = AtomicBool::new(false);
    if JOINED.swap(true, Ordering::Relaxed) {
        return Err(io::Error::other("this process has joined it before; keep the first `Comm`"));
    }
    let (None, Some(address)) = (variable("PMI_FD"), variable("PMI_PORT")) else {
        let fd = number("PMI_FD")?;
        let socket = socket::inherited(fd, |_| true).ok_or_else(|| {
            invalid(format!(
                "PMI_FD={fd} is not an open socket. A wrapper must leave that descriptor open; \
                 a rank's own child must unset PMI_FD to run alone"
            ))
        })?;
        return Pmi::over(socket, number("PMI_RANK")?, number("PMI_SIZE")?, deadline);
    };
    let stream = std::net::TcpStream::connect(&address)?;
    Pmi::dialled(stream, number("PMI_ID")?, deadline)
}

/// The job of a process that no launcher started.
struct Alone;

impl Exchange for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn allgather(&mut self, mine: &[u8], _: Duration) -> io::Result<Vec<Vec<u8>>> {
        Ok(vec![mine.to_vec()])
    }
}
