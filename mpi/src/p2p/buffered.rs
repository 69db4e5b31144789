//! Buffered sends. The copies are on the heap; the attached buffer only sets how much there may be.

use std::sync::{Arc, Mutex};

use super::Outgoing;
use super::request::{Activity, Entry, Part};
use super::status::Role;
use crate::abi::*;
use crate::arguments::Integer;
use crate::comm::{CommRef, Communicator};
use crate::error::{Result, fail};
use crate::table::lock;

pub struct Attached {
    address: Address,
    size: usize,
    /// The sends that may still be running, with their lengths, and the sum of those.
    sends: Vec<(Arc<dyn Part>, usize)>,
    used: usize,
}

/// Where a buffer can be attached.
type Socket = Mutex<Option<Attached>>;

static PROCESS: Socket = Mutex::new(None);

impl Attached {
    fn fits(&self, bytes: usize) -> bool {
        self.address == MPI_BUFFER_AUTOMATIC || self.used + bytes <= self.size
    }

    fn reap(&mut self) -> Result {
        let ended: Vec<_> = self.sends.extract_if(.., |(send, _)| send.is_over()).collect();
        self.sends.reserve(self.sends.len());
        self.used -= ended.iter().map(|(_, bytes)| bytes).sum::<usize>();
        Ok(ended
            .into_iter()
            .filter_map(|(send, _)| send.finish())
            .try_for_each(|it| it.map(drop))?)
    }
}

pub fn send_copy(comm: &Communicator, Outgoing { data, to, tag }: &Outgoing) -> Result {
    let own = Some(lock(&comm.buffer)).filter(|socket| socket.is_some());
    let mut socket = own.unwrap_or_else(|| lock(&PROCESS));
    let (Some(attached), bytes) = (socket.as_mut(), data.bytes) else {
        fail!(MPI_ERR_BUFFER, "a buffered send needs a buffer; call MPI_Buffer_attach first");
    };
    if !attached.fits(bytes) || attached.sends.len() == attached.sends.capacity() {
        attached.reap()?;
    }
    if !attached.fits(bytes) {
        let Attached { size, used, .. } = attached;
        fail!(
            MPI_ERR_BUFFER,
            "{bytes} bytes do not fit the attached {size}, of which {used} are in use"
        );
    }
    let mut request = comm.public.isend(data.to_vec()?, *to, *tag);
    if let Some(result) = request.result() {
        return Ok(result.map(drop)?);
    }
    attached.sends.push((Arc::new(request), bytes));
    attached.used += bytes;
    Ok(())
}

fn attach(socket: &Socket, address: Address, size: impl Integer) -> Result {
    let size =
        if address == MPI_BUFFER_AUTOMATIC { 0 } else { size.unsigned(MPI_ERR_ARG, "size")? };
    if address.0 == 0 && size > 0 {
        fail!(MPI_ERR_BUFFER, "the buffer is null");
    }
    let mut socket = lock(socket);
    if socket.is_some() {
        fail!(MPI_ERR_BUFFER, "a buffer is attached already; detach it first");
    }
    *socket = Some(Attached { address, size, sends: Vec::new(), used: 0 });
    Ok(())
}

fn detach<N: Integer>(socket: &Socket, address: Address, size: &mut N) -> Result {
    let attached = lock(socket).as_ref().map(|attached| (attached.address, attached.size));
    let (start, len) = attached.unwrap_or((Address(0), 0));
    address.store(start, "buffer_addr")?;
    *size = N::or_undefined(Some(len));
    let flushed = flush_attached(socket);
    *lock(socket) = None;
    flushed
}

/// An operation that ends when the sends so far have.
fn flushing(socket: &Socket) -> Activity {
    let socket = lock(socket);
    let parts = socket.iter().flat_map(|it| &it.sends).map(|(send, _)| send.clone()).collect();
    Activity::Parts { parts, role: Role::Send, cancellable: false }
}

pub fn flush_attached(socket: &Socket) -> Result {
    flushing(socket).wait().report(None)?;
    lock(socket).as_mut().map_or(Ok(()), Attached::reap)
}

/// Leaves the sends that are still running to the rank's shutdown, which waits for them.
pub fn forget_sends() {
    *lock(&PROCESS) = None;
}

pub fn buffer_attach(address: Address, size: impl Integer) -> Result {
    attach(&PROCESS, address, size)
}

pub fn buffer_detach(address: Address, size: &mut impl Integer) -> Result {
    detach(&PROCESS, address, size)
}

pub fn buffer_flush() -> Result {
    flush_attached(&PROCESS)
}

pub fn buffer_iflush(out: &mut RequestHandle) -> Result {
    Entry::publish(Communicator::of(MPI_COMM_WORLD)?, flushing(&PROCESS), out)
}

pub fn comm_attach_buffer(comm: CommHandle, address: Address, size: impl Integer) -> Result {
    attach(&Communicator::of(comm)?.buffer, address, size)
}

pub fn comm_detach_buffer(comm: CommHandle, address: Address, size: &mut impl Integer) -> Result {
    detach(&Communicator::of(comm)?.buffer, address, size)
}

pub fn comm_flush_buffer(comm: CommHandle) -> Result {
    flush_attached(&Communicator::of(comm)?.buffer)
}

pub fn comm_iflush_buffer(comm: CommHandle, out: &mut RequestHandle) -> Result {
    let comm: CommRef = Communicator::of(comm)?;
    let activity = flushing(&comm.buffer);
    Entry::publish(comm, activity, out)
}
