//! Communicators.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, OnceLock};

use rankwire::Comm;

use crate::abi::*;
use crate::arguments::Array;
use crate::attribute::{self, Attribute};
use crate::environment::{job, running_job};
use crate::errhandler::Handler;
use crate::error::{Result, fail};
use crate::group::{compare_members, members_of, places, publish_group};
use crate::info;
use crate::p2p::buffered::{self, Attached};
use crate::table::{Shared, Table, lock};

pub struct Communicator {
    /// For the program's messages.
    pub public: Comm,
    /// For the collectives' messages.
    pub private: Comm,
    /// `None` until the program sets one.
    pub handler: Mutex<Option<Handler>>,
    pub attributes: Mutex<Vec<Attribute>>,
    pub buffer: Mutex<Option<Attached>>,
    handle: OnceLock<CommHandle>,
    name: Mutex<Vec<u8>>,
}

pub type CommRef = Shared<Communicator>;

static COMMS: Table<CommHandle, Arc<Communicator>> = Table::new();

impl Communicator {
    fn new(public: Comm, handler: Option<Handler>) -> Self {
        Self {
            private: public.dup(),
            public,
            handler: Mutex::new(handler),
            attributes: Mutex::default(),
            buffer: Mutex::default(),
            handle: OnceLock::new(),
            name: Mutex::default(),
        }
    }

    pub fn predefined(comm: Comm, handle: CommHandle, name: &str) -> Self {
        Self { handle: handle.into(), name: Mutex::new(name.into()), ..Self::new(comm, None) }
    }

    #[inline(always)]
    pub fn of(handle: CommHandle) -> Result<CommRef> {
        let job = job()?;
        match handle {
            MPI_COMM_WORLD => Ok(Shared::Predefined(&job.world)),
            MPI_COMM_SELF => Ok(Shared::Predefined(&job.myself)),
            _ => COMMS.get(handle).map(Shared::Counted),
        }
    }

    /// The world, if `handle` names it. A call that knows so has no reference to count.
    #[inline(always)]
    pub fn world(handle: CommHandle) -> Option<&'static Self> {
        running_job().filter(|_| handle == MPI_COMM_WORLD).map(|job| &job.world)
    }

    pub fn handle(&self) -> CommHandle {
        self.handle.get().copied().unwrap_or(MPI_COMM_NULL)
    }

    fn members(&self) -> Vec<usize> {
        (0..).map_while(|rank| self.public.world_rank(rank)).collect()
    }

    /// Gives `child` a handle, and this communicator's error handler.
    fn adopt(&self, child: Option<Comm>) -> Result<CommHandle> {
        let Some(child) = child else { return Ok(MPI_COMM_NULL) };
        let child = Arc::new(Self::new(child, *lock(&self.handler)));
        COMMS.insert(child.clone()).map(|handle| *child.handle.get_or_init(|| handle))
    }
}

pub fn comm_rank(comm: CommHandle, rank: &mut c_int) -> Result {
    Communicator::of(comm).map(|comm| *rank = comm.public.rank() as c_int)
}

pub fn comm_size(comm: CommHandle, size: &mut c_int) -> Result {
    Communicator::of(comm).map(|comm| *size = comm.public.size() as c_int)
}

pub fn comm_group(comm: CommHandle, out: &mut GroupHandle) -> Result {
    publish_group(Communicator::of(comm)?.members().into(), out)
}

pub fn comm_compare(one: CommHandle, other: CommHandle, result: &mut c_int) -> Result {
    let members = (Communicator::of(one)?.members(), Communicator::of(other)?.members());
    *result = match compare_members(&members.0, &members.1) {
        MPI_IDENT if one != other => MPI_CONGRUENT,
        alike => alike,
    };
    Ok(())
}

pub fn comm_dup(comm: CommHandle, out: &mut CommHandle) -> Result {
    let comm = Communicator::of(comm)?;
    *out = comm.adopt(Some(comm.public.dup()))?;
    let copy = Communicator::of(*out)?;
    attribute::copy_all(&comm, &copy).inspect_err(|_| {
        // The first error is the one to report.
        drop(attribute::delete_all(&copy));
        drop(COMMS.free(out));
    })
}

pub fn comm_dup_with_info(comm: CommHandle, hints: InfoHandle, out: &mut CommHandle) -> Result {
    comm_set_info(comm, hints)?;
    comm_dup(comm, out)
}

pub fn comm_split(comm: CommHandle, color: c_int, key: c_int, out: &mut CommHandle) -> Result {
    let comm = Communicator::of(comm)?;
    if color < 0 && color != MPI_UNDEFINED {
        fail!(MPI_ERR_ARG, "the color is {color}, which is negative and not MPI_UNDEFINED");
    }
    *out = comm.adopt(comm.public.split(u32::try_from(color).ok(), key.into())?)?;
    Ok(())
}

pub fn comm_split_type(
    handle: CommHandle,
    kind: c_int,
    key: c_int,
    hints: InfoHandle,
    out: &mut CommHandle,
) -> Result {
    let comm = Communicator::of(handle)?;
    let resource = info::hint(hints, b"mpi_hw_resource_type")?;
    let by_node = match kind {
        MPI_COMM_TYPE_SHARED => true,
        MPI_COMM_TYPE_HW_GUIDED | MPI_COMM_TYPE_RESOURCE_GUIDED => {
            resource.is_some_and(|resource| resource == b"mpi_shared_memory")
        }
        MPI_COMM_TYPE_HW_UNGUIDED | MPI_UNDEFINED => false,
        _ => fail!(MPI_ERR_ARG, "{kind} is no split type"),
    };
    let node = comm.public.node_of(comm.public.rank()).filter(|_| by_node);
    comm_split(handle, node.map_or(MPI_UNDEFINED, |node| node as c_int), key, out)
}

pub fn comm_create(comm: CommHandle, group: GroupHandle, out: &mut CommHandle) -> Result {
    let comm = Communicator::of(comm)?;
    let places = places(&comm.members());
    let ranks: Option<Vec<_>> =
        members_of(group)?.iter().map(|it| places.get(it).copied()).collect();
    let Some(ranks) = ranks else {
        fail!(MPI_ERR_GROUP, "the group has a member that is not in the communicator");
    };
    let child = ranks.contains(&comm.public.rank()).then(|| comm.public.subset(ranks));
    *out = comm.adopt(child.transpose()?)?;
    Ok(())
}

pub fn comm_free(handle: &mut CommHandle) -> Result {
    let comm = Communicator::of(*handle)?;
    COMMS
        .get(*handle)
        .and_then(|_| attribute::delete_all(&comm))
        .and_then(|()| buffered::flush_attached(&comm.buffer))
        .and_then(|()| COMMS.free(handle).map(drop))
        .map_err(|failure| failure.on(&comm))
}

pub fn comm_set_name(comm: CommHandle, name: &[u8]) -> Result {
    Communicator::of(comm).map(|comm| *lock(&comm.name) = name.trim_ascii_end().into())
}

pub fn comm_get_name(comm: CommHandle, mut out: Array<u8>, len: &mut c_int) -> Result {
    let name = match comm {
        MPI_COMM_NULL => "MPI_COMM_NULL".into(),
        _ => lock(&Communicator::of(comm)?.name).clone(),
    };
    out.set_text(&name, MPI_MAX_OBJECT_NAME).map(|written| *len = written)
}

/// No hint changes anything.
pub fn comm_set_info(comm: CommHandle, hints: InfoHandle) -> Result {
    Communicator::of(comm).and_then(|_| info::check_hints(hints))
}

pub fn comm_get_info(comm: CommHandle, out: &mut InfoHandle) -> Result {
    Communicator::of(comm).and_then(|_| info::info_create(out))
}

pub fn comm_test_inter(comm: CommHandle, flag: &mut c_int) -> Result {
    Communicator::of(comm).map(|_| *flag = 0)
}

pub fn topo_test(comm: CommHandle, topology: &mut c_int) -> Result {
    Communicator::of(comm).map(|_| *topology = MPI_UNDEFINED)
}

pub fn comm_get_parent(parent: &mut CommHandle) -> Result {
    job().map(|_| *parent = MPI_COMM_NULL)
}
