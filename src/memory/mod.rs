//! Where bytes live, and how they are copied.

pub(crate) mod buffers;
mod bursts;
pub(crate) mod copy_engine;
pub(crate) mod copy_streams;
pub(crate) mod copy_threads;
pub(crate) mod dma_bufs;
mod host;
mod host_areas;
mod imports;
pub(crate) mod nic_keys;
pub(crate) mod nic_offers;
mod packing;
pub(crate) mod pool;
pub(crate) mod readiness;
pub(crate) mod reduction;
pub(crate) mod region;
pub(crate) mod registry;
mod slot_stores;

use self::reduction::{Operands, Reduction};
use self::region::{DeviceIndex, Region};
use self::registry::Registry;
use crate::Result;
use crate::accelerator::Uuid;
use crate::types::Token;

/// A copy between `len` bytes of a user's buffer, from `skip` on, and the start of `other`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Move<'a> {
    pub buffer: &'a Region,
    pub skip: u64,
    pub len: u64,
    /// A staging slot, or a peer's buffer.
    pub other: &'a Region,
    /// Whether `buffer` is written.
    pub inward: bool,
    /// The same for all moves of one message, and for no other.
    pub message: u64,
    /// The bytes that all of those move, and that each but the last does.
    pub total: u64,
    pub chunk: u64,
    /// Whether other copies probably follow at once. Only then may a host copy be pending.
    pub amid_others: bool,
}

/// How a copy went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Copying {
    Done,
    /// [`Memory::poll`] will report its token, once it touches no memory any more.
    Pending,
}

/// All memory of one rank.
pub(crate) trait Memory {
    fn registry(&mut self) -> &mut impl Registry;

    /// The bytes of a small host region.
    fn read(&mut self, from: &Region) -> &[u8];

    /// Fills the start of a host region.
    fn write(&mut self, to: &Region, bytes: &[u8]);

    /// Starts a copy of at least one byte.
    fn copy(&mut self, job: Move<'_>, token: Token) -> Copying;

    /// Starts to combine at least one element. On a device, `reduction` is a built-in one.
    fn reduce(&mut self, reduction: Reduction, job: &Operands, token: Token) -> Result<Copying>;

    /// Ends the moves of `message`, none of which is pending. Until this is done, the effect of
    /// several moves on a device buffer with a layout may lag behind, and that buffer may still be
    /// in use.
    fn settle(&mut self, message: u64, token: Token) -> Copying;

    /// Queues the short copies that [`copy`](Self::copy) has gathered. If `more` may follow at once,
    /// it waits as long as they do.
    fn flush(&mut self, more: bool);

    /// Adds the copies that have ended, in any order.
    fn poll(&mut self, ended: &mut Vec<(Token, Result<()>)>);

    fn uuid(&self, device: DeviceIndex) -> Uuid;

    /// Whether `device` can copy to and from the memory of the device `other`.
    fn reaches(&self, device: DeviceIndex, other: &Uuid) -> bool;
}
