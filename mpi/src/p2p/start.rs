//! The calls that start an operation and give a request.

use std::ffi::c_int;
use std::sync::Arc;

use super::quick::Quick;
use super::request::{Activity, Entry, Part, REQUESTS};
use super::status::{Outcome, Role};
use super::{Incoming, Mode, Outgoing, buffered};
use crate::abi::*;
use crate::arguments::{Array, Integer};
use crate::comm::{CommRef, Communicator};
use crate::error::{Result, fail};

/// A checked send or receive. `None` stands for `MPI_PROC_NULL`.
#[derive(Clone)]
pub enum Plan {
    Send(Option<Outgoing>, Mode),
    Receive(Option<Incoming>),
}

impl Plan {
    #[inline(always)]
    fn begin(self, comm: &Communicator) -> Result<Activity> {
        let (outgoing, mode) = match self {
            Self::Receive(incoming) => return Ok(receive(comm, incoming)),
            Self::Send(None, _) => return Ok(Activity::Over(Outcome::Empty)),
            Self::Send(Some(outgoing), mode) => (outgoing, mode),
        };
        if mode == Mode::Buffered {
            return buffered::send_copy(comm, &outgoing).map(|()| Activity::Over(Outcome::Empty));
        }
        let Outgoing { data, to, tag } = outgoing;
        let request = match mode {
            Mode::Synchronous => comm.public.issend(data.raw, to, tag),
            _ => comm.public.isend(data.raw, to, tag),
        };
        Ok(match request.has_ended() {
            true => Activity::Over(Outcome::of(request.wait().result, Role::Send)),
            false => Activity::One { request, role: Role::Send },
        })
    }

    #[inline(always)]
    fn start_now(self, comm: CommRef, out: &mut RequestHandle) -> Result {
        let activity = self.begin(&comm)?;
        Entry::publish(comm, activity, out)
    }

    fn keep(self, comm: CommRef, out: &mut RequestHandle) -> Result {
        *out = REQUESTS.insert(Entry { comm, activity: None, plan: Some(Arc::new(self)) })?;
        Ok(())
    }
}

#[inline]
fn receive(comm: &Communicator, incoming: Option<Incoming>) -> Activity {
    let Some(Incoming { data, from, tag }) = incoming else {
        return Activity::Over(Outcome::Nobody);
    };
    Activity::One {
        request: comm.public.irecv(data.raw, from, tag),
        role: Role::Receive(data.bytes),
    }
}

macro_rules! starters {
    ($($name:ident $(or $quick:ident)?: $how:ident $arguments:ident => $plan:expr,)*) => {$(
        #[inline]
        pub fn $name(
            base: Address,
            count: impl Integer,
            datatype: DatatypeHandle,
            peer: c_int,
            tag: c_int,
            comm: CommHandle,
            out: &mut RequestHandle,
        ) -> Result {
            let comm = Communicator::of(comm)?;
            $(if let Some(quick) = Quick::new(&comm, base, count, datatype, peer, tag) {
                return quick.$quick(comm, out);
            })?
            $plan($arguments::new(&comm, (base, count, datatype), peer, tag)?).$how(comm, out)
        }
    )*};
}

starters! {
    isend or isend: start_now Outgoing => |it| Plan::Send(it, Mode::Standard),
    issend: start_now Outgoing => |it| Plan::Send(it, Mode::Synchronous),
    ibsend: start_now Outgoing => |it| Plan::Send(it, Mode::Buffered),
    irecv or irecv: start_now Incoming => Plan::Receive,
    send_init: keep Outgoing => |it| Plan::Send(it, Mode::Standard),
    ssend_init: keep Outgoing => |it| Plan::Send(it, Mode::Synchronous),
    bsend_init: keep Outgoing => |it| Plan::Send(it, Mode::Buffered),
    recv_init: keep Incoming => Plan::Receive,
}
pub use self::{isend as irsend, send_init as rsend_init};

pub fn start(handle: &mut RequestHandle) -> Result {
    let (comm, plan) = REQUESTS.with(|requests| {
        let entry = requests.get(*handle)?;
        Result::Ok((entry.comm.clone(), entry.plan.clone().filter(|_| entry.activity.is_none())))
    })?;
    let begin = || match plan {
        Some(plan) => Plan::clone(&plan).begin(&comm),
        None => fail!(MPI_ERR_REQUEST, "the request is not persistent, or is active already"),
    };
    let activity = begin().map_err(|failure| failure.on(&comm))?;
    REQUESTS.with(|requests| requests.get(*handle).map(|entry| entry.activity = Some(activity)))
}

pub fn startall(count: c_int, mut handles: Array<RequestHandle>) -> Result {
    handles.write(count.count()?)?.iter_mut().try_for_each(start)
}

/// Joins a receive and a send into one operation, which has the status of the receive.
fn both(receiving: Activity, sending: Option<Arc<dyn Part>>) -> Activity {
    let Some(sending) = sending else { return receiving };
    let role = match receiving {
        Activity::One { role, .. } => role,
        _ => Role::SendAlone,
    };
    let mut parts = receiving.into_parts();
    parts.push(sending);
    Activity::Many { parts, role, cancellable: false }
}

pub fn exchange(
    comm: &Communicator,
    outgoing: Option<Outgoing>,
    incoming: Option<Incoming>,
) -> Activity {
    let receiving = receive(comm, incoming);
    both(receiving, outgoing.map(|it| Arc::new(comm.public.isend(it.data.raw, it.to, it.tag)) as _))
}

pub fn exchange_in_place(
    comm: &Communicator,
    buffer: (Address, impl Integer, DatatypeHandle),
    (to, send_tag): (c_int, c_int),
    (from, recv_tag): (c_int, c_int),
) -> Result<Activity> {
    match (Outgoing::new(comm, buffer, to, send_tag)?, Incoming::new(comm, buffer, from, recv_tag)?)
    {
        (Some(Outgoing { data, to, tag }), incoming @ Some(_)) => {
            let sending = comm.public.isend(data.to_vec()?, to, tag);
            Ok(both(receive(comm, incoming), Some(Arc::new(sending))))
        }
        (outgoing, incoming) => Ok(exchange(comm, outgoing, incoming)),
    }
}

pub fn isendrecv<N: Integer>(
    send_base: Address,
    send_count: N,
    send_type: DatatypeHandle,
    to: c_int,
    send_tag: c_int,
    recv_base: Address,
    recv_count: N,
    recv_type: DatatypeHandle,
    from: c_int,
    recv_tag: c_int,
    comm: CommHandle,
    out: &mut RequestHandle,
) -> Result {
    let comm = Communicator::of(comm)?;
    let activity = exchange(
        &comm,
        Outgoing::new(&comm, (send_base, send_count, send_type), to, send_tag)?,
        Incoming::new(&comm, (recv_base, recv_count, recv_type), from, recv_tag)?,
    );
    Entry::publish(comm, activity, out)
}

pub fn isendrecv_replace(
    base: Address,
    count: impl Integer,
    datatype: DatatypeHandle,
    to: c_int,
    send_tag: c_int,
    from: c_int,
    recv_tag: c_int,
    comm: CommHandle,
    out: &mut RequestHandle,
) -> Result {
    let comm = Communicator::of(comm)?;
    let activity =
        exchange_in_place(&comm, (base, count, datatype), (to, send_tag), (from, recv_tag))?;
    Entry::publish(comm, activity, out)
}
