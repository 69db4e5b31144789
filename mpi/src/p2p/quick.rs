//! The commonest calls, on a predefined datatype and a named peer, with nothing built on the way.
//! On `None` nothing has happened, and the general form takes over, errors and all.

use std::ffi::c_int;

use rankwire::RawBuffer;

use super::request::{Activity, Entry, REQUESTS, SENT};
use super::status::{Outcome, Role};
use crate::abi::*;
use crate::arguments::Integer;
use crate::comm::{CommRef, Communicator};
use crate::datatype::{LOWEST_ADDRESS, predefined};
use crate::error::Result;

pub struct Quick {
    raw: RawBuffer,
    bytes: usize,
    peer: usize,
    tag: u32,
}

impl Quick {
    #[inline(always)]
    pub fn new(
        comm: &Communicator,
        base: Address,
        count: impl Integer,
        datatype: DatatypeHandle,
        peer: c_int,
        tag: c_int,
    ) -> Option<Self> {
        let bytes =
            usize::try_from(count.get()).ok()?.checked_mul(predefined::gapless_size(datatype)?)?;
        let (peer, tag) = (peer as usize, u32::try_from(tag).ok()?);
        if peer >= comm.public.size() || base.0 < LOWEST_ADDRESS {
            return None;
        }
        // SAFETY: the program keeps a buffer valid, and its hands off it, until the operation ends.
        Some(Self { raw: unsafe { RawBuffer::new(base.0 as _, bytes) }.ok()?, bytes, peer, tag })
    }

    #[inline(always)]
    pub fn send(self, comm: &Communicator) -> Result {
        Ok(comm.public.send(&self.raw, self.peer, self.tag)?)
    }

    #[inline(always)]
    pub fn recv(mut self, comm: &Communicator, status: Option<&mut Status>) -> Result {
        match comm.public.recv(&mut self.raw, self.peer, self.tag) {
            Ok(_) if status.is_none() => Ok(()),
            result => Outcome::of(result, Role::Receive(self.bytes)).report(status),
        }
    }

    #[inline(always)]
    pub fn isend(self, comm: CommRef, out: &mut RequestHandle) -> Result {
        let request = comm.public.isend(self.raw, self.peer, self.tag);
        if !request.has_ended() {
            return Entry::publish(comm, Activity::One { request, role: Role::Send }, out);
        }
        match request.wait().result {
            Ok(_) => *out = SENT,
            failed => Entry::publish(comm, Activity::Over(Outcome::of(failed, Role::Send)), out)?,
        }
        Ok(())
    }

    #[inline(always)]
    pub fn irecv(self, comm: CommRef, out: &mut RequestHandle) -> Result {
        let (request, role) =
            (comm.public.irecv(self.raw, self.peer, self.tag), Role::Receive(self.bytes));
        *out = REQUESTS.insert(Entry {
            comm,
            activity: Some(Activity::One { request, role }),
            plan: None,
        })?;
        Ok(())
    }
}
