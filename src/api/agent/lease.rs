//! Exclusive use of some pages of registered memory.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::COPIES;
use crate::api::buffer::sealed::{Readable, Writable};
use crate::api::group::WeakGroup;
use crate::api::{Buffer, BufferMut, Comm};
use crate::engine::BufferDesc;
use crate::{Error, ErrorKind, Layout, MAX_TAG, Result};

/// The registration that a lease is of.
pub(super) trait Lessor: Send + Sync {
    fn agent(&self) -> &WeakGroup;
    fn give_back(&self, pages: &Layout);
    fn read_queued(&self);
    fn write_queued(&self);
}

/// Which pages of a registration are leased.
#[derive(Default)]
pub(super) struct Ledger {
    page_size: usize,
    leases: usize,
    /// A bit for each page.
    taken: Vec<u64>,
}

impl Ledger {
    /// Takes all of `pages`, which lie within the `len` bytes of the registration, or none.
    pub fn take(&mut self, pages: &Layout, page_size: usize, len: u64) -> Result<()> {
        let refuse = |problem| Err(Error::new(ErrorKind::InvalidBuffer, problem));
        if page_size != self.page_size {
            if self.leases > 0 {
                let old = self.page_size;
                return refuse(format!(
                    "pages of {old} bytes are leased, so those of {page_size} cannot be"
                ));
            }
            let words = (len as usize / page_size).div_ceil(64);
            let no_room =
                |()| Error::system("allocate a table of pages", "there is no memory for it");
            self.taken = bytemuck::allocation::try_zeroed_vec(words).map_err(no_room)?;
            self.page_size = page_size;
        }
        let shape = pages.shape();
        if let Some(entry) =
            shape.find_page(0, page_size as u64, |page| !toggle(&mut self.taken, page))
        {
            let numbers = shape.spans().map(|(at, _)| at as usize / page_size);
            numbers.take(entry + 1).for_each(|page| _ = toggle(&mut self.taken, page));
            let page = shape.pieces.get(entry).0 as usize / page_size;
            return refuse(format!("page {page} is leased already, or is listed twice"));
        }
        self.leases += 1;
        Ok(())
    }

    pub fn give_back(&mut self, pages: &Layout) {
        let kept =
            pages.shape().find_page(0, self.page_size as u64, |page| toggle(&mut self.taken, page));
        debug_assert_eq!(kept, None, "every page of a lease is taken");
        self.leases -= 1;
    }
}

/// True if the page is taken now.
#[inline]
fn toggle(taken: &mut [u64], page: usize) -> bool {
    let (word, bit) = (&mut taken[page / 64], 1 << (page % 64));
    *word ^= bit;
    *word & bit != 0
}

/// Pages of [`Registered`](crate::Registered) memory that no other lease has, as a buffer to send,
/// receive, read or write. Dropping it gives them back.
///
/// A lease keeps out the program's other tasks, but not peers. If a peer writes the same bytes at
/// the same time, their values are arbitrary. That is why it gives no slice of them.
pub struct Lease {
    pub(super) lessor: Arc<dyn Lessor>,
    pub(super) pages: Layout,
    pub(super) storage: BufferDesc,
}

impl Lease {
    /// The bytes in all its pages.
    pub fn len(&self) -> usize {
        self.pages.bytes()
    }

    /// Whether it has no pages.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies `source`, from any memory, to the start of the pages.
    ///
    /// # Errors
    /// [`Truncated`](ErrorKind::Truncated) if it is longer than they are; [`Device`](ErrorKind::Device).
    pub fn copy_from(&mut self, source: impl Buffer) -> Result<()> {
        copy(&self.lessor.agent().clone(), source, self)
    }

    /// Copies the pages to the start of `sink`, in any memory.
    ///
    /// # Errors
    /// [`Truncated`](ErrorKind::Truncated) if it is shorter than they are; [`Device`](ErrorKind::Device).
    pub fn copy_to(&self, sink: impl BufferMut) -> Result<()> {
        copy(self.lessor.agent(), self, sink)
    }
}

/// A copy is a message from the agent to itself, with a tag that no other copy has.
fn copy(agent: &WeakGroup, from: impl Buffer, to: impl BufferMut) -> Result<()> {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let (comm, tag) =
        (Comm(Arc::new(agent.of_peers(COPIES)?)), COUNT.fetch_add(1, Ordering::Relaxed) & MAX_TAG);
    comm.sendrecv(from, comm.rank(), tag, to, comm.rank(), tag).map(drop)
}

// SAFETY: the lessor keeps the buffers, and the ledger keeps every other lease off these pages. Peers
// may use them too, but like transfers they only copy plain bytes, for which any value is valid.
unsafe impl Readable for Lease {
    fn describe(&self) -> Result<BufferDesc> {
        Ok(self.storage.clone())
    }

    fn read_queued(&self) {
        self.lessor.read_queued();
    }
}

// SAFETY: as above. The ledger has also seen that no page is listed twice.
unsafe impl Writable for Lease {
    fn describe_mut(&mut self) -> Result<BufferDesc> {
        self.describe()
    }

    fn write_queued(&mut self) {
        self.lessor.write_queued();
    }
}

impl Buffer for Lease {}
impl BufferMut for Lease {}

impl Drop for Lease {
    fn drop(&mut self) {
        self.lessor.give_back(&self.pages);
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({} bytes)", self.len())
    }
}
