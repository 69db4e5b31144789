//! The attributes of communicators: the predefined ones, and those that a program caches.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, OnceLock};

use crate::abi::*;
use crate::comm::Communicator;
use crate::environment::job;
use crate::error::{Result, check_callback, fail};
use crate::table::lock;

type CopyFn =
    unsafe extern "C" fn(CommHandle, c_int, Address, Address, *mut Address, *mut c_int) -> c_int;
type DeleteFn = unsafe extern "C" fn(CommHandle, c_int, Address, Address) -> c_int;

#[derive(Clone, Copy)]
struct Key {
    number: c_int,
    copy: Address,
    delete: Address,
    state: Address,
}

/// It carries its key's callbacks, which are still called after the key has been freed.
#[derive(Clone, Copy)]
pub struct Attribute {
    key: Key,
    value: Address,
}

static KEYS: Mutex<BTreeMap<c_int, Key>> = Mutex::new(BTreeMap::new());
static NEXT_KEY: AtomicI32 = AtomicI32::new(4096);

/// The key `number`, which may have been freed if `comm` still has an attribute with it.
fn key_of(comm: &Communicator, number: c_int) -> Result<Key> {
    let live = lock(&KEYS).get(&number).copied();
    let Some(key) = live.or_else(|| find(comm, number).map(|attribute| attribute.key)) else {
        fail!(MPI_ERR_KEYVAL, "{number} is no key that the program has made");
    };
    Ok(key)
}

fn find(comm: &Communicator, number: c_int) -> Option<Attribute> {
    lock(&comm.attributes).iter().find(|attribute| attribute.key.number == number).copied()
}

/// Deletes an attribute, unless its callback fails. No lock is held while the program runs.
fn delete(comm: &Communicator, Attribute { key, value }: Attribute) -> Result {
    if key.delete != MPI_COMM_NULL_DELETE_FN {
        // SAFETY: the program gave it as an `MPI_Comm_delete_attr_function`.
        let code = unsafe {
            key.delete.function::<DeleteFn>("delete_fn")?(
                comm.handle(),
                key.number,
                value,
                key.state,
            )
        };
        check_callback(code, "attribute's delete")?;
    }
    lock(&comm.attributes).retain(|attribute| attribute.key.number != key.number);
    Ok(())
}

/// Deletes every attribute, the newest first.
pub fn delete_all(comm: &Communicator) -> Result {
    std::iter::from_fn(|| lock(&comm.attributes).last().copied())
        .try_for_each(|attribute| delete(comm, attribute))
}

pub fn copy_all(from: &Communicator, to: &Communicator) -> Result {
    let attributes = lock(&from.attributes).clone();
    for Attribute { key, value } in attributes {
        let (mut copy, mut wanted) = (value, (key.copy != MPI_COMM_NULL_COPY_FN).into());
        if wanted != 0 && key.copy != MPI_COMM_DUP_FN {
            // SAFETY: the program gave it as an `MPI_Comm_copy_attr_function`.
            let code = unsafe {
                let callback = key.copy.function::<CopyFn>("copy_fn")?;
                callback(from.handle(), key.number, key.state, value, &mut copy, &mut wanted)
            };
            check_callback(code, "attribute's copy")?;
        }
        lock(&to.attributes).extend((wanted != 0).then_some(Attribute { key, value: copy }));
    }
    Ok(())
}

pub fn comm_create_keyval(
    copy: Address,
    delete: Address,
    out: &mut c_int,
    state: Address,
) -> Result {
    let next = |number: c_int| number.checked_add(1);
    let Ok(number) = NEXT_KEY.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next) else {
        fail!(MPI_ERR_OTHER, "every attribute key has been used");
    };
    lock(&KEYS).insert(number, Key { number, copy, delete, state });
    *out = number;
    Ok(())
}

pub fn comm_free_keyval(number: &mut c_int) -> Result {
    if lock(&KEYS).remove(number).is_none() {
        fail!(MPI_ERR_KEYVAL, "{number} is no key that the program has made, or has been freed");
    }
    *number = MPI_KEYVAL_INVALID;
    Ok(())
}

pub fn comm_set_attr(comm: CommHandle, number: c_int, value: Address) -> Result {
    let comm = Communicator::of(comm)?;
    let key = key_of(&comm, number)?;
    find(&comm, number).map_or(Ok(()), |old| delete(&comm, old))?;
    lock(&comm.attributes).push(Attribute { key, value });
    Ok(())
}

pub fn comm_delete_attr(comm: CommHandle, number: c_int) -> Result {
    let comm = Communicator::of(comm)?;
    key_of(&comm, number)?;
    find(&comm, number).map_or(Ok(()), |old| delete(&comm, old))
}

pub fn comm_get_attr(comm: CommHandle, number: c_int, out: Address, flag: &mut c_int) -> Result {
    static SIZE: OnceLock<c_int> = OnceLock::new();
    let (comm, world) = (Communicator::of(comm)?, &job()?.world.public);
    let constant = |value: &'static c_int| Some(Address(std::ptr::from_ref(value) as usize));
    let value = match number {
        MPI_TAG_UB => constant(&(rankwire::MAX_TAG as c_int)),
        MPI_IO => constant(&MPI_ANY_SOURCE),
        MPI_HOST => constant(&MPI_PROC_NULL),
        MPI_WTIME_IS_GLOBAL | MPI_APPNUM => constant(&0),
        MPI_LASTUSEDCODE => constant(&MPI_ERR_LASTCODE),
        MPI_UNIVERSE_SIZE => constant(SIZE.get_or_init(|| world.size() as c_int)),
        _ => key_of(&comm, number).map(|_| find(&comm, number).map(|it| it.value))?,
    };
    *flag = value.is_some().into();
    value.map_or(Ok(()), |value| out.store(value, "attribute_val"))
}

pub use self::{
    comm_create_keyval as keyval_create, comm_delete_attr as attr_delete,
    comm_free_keyval as keyval_free, comm_get_attr as attr_get, comm_set_attr as attr_put,
};
