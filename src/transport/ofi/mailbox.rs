//! A queue between threads, with a descriptor that is readable while it holds anything.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use crate::sync::lock;

pub(super) struct Mailbox<T> {
    items: Mutex<Vec<T>>,
    /// Whether the bell has been rung. Changed only under the lock.
    rung: AtomicBool,
    bell: OwnedFd,
}

impl<T> Mailbox<T> {
    pub fn new() -> std::io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { items: Mutex::default(), rung: AtomicBool::new(false), bell })
    }

    /// Wakes the reader, even if there are no items.
    pub fn post(&self, items: impl IntoIterator<Item = T>) {
        let mut held = lock(&self.items);
        held.extend(items);
        let first = !self.rung.swap(true, Ordering::Release);
        // Ringing after the unlock spares the woken reader a wait for the lock.
        drop(held);
        if first {
            // The counter cannot overflow, and nothing else can fail.
            let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
        }
    }

    /// Moves all items to `into`. Costs one load if there are none.
    #[inline]
    pub fn collect(&self, into: &mut Vec<T>) {
        if self.rung.load(Ordering::Acquire) {
            let mut held = lock(&self.items);
            // If the ring is still on its way, the flag stays up and a later call silences it.
            if rustix::io::read(&self.bell, &mut [0; 8]).is_ok() {
                self.rung.store(false, Ordering::Relaxed);
            }
            into.append(&mut held);
        }
    }

    pub fn descriptor(&self) -> RawFd {
        self.bell.as_raw_fd()
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

/// Sleeps until one of at most four descriptors is readable, and says whether one is.
pub(super) fn sleep_on(descriptors: &[RawFd], limit: Duration) -> bool {
    let mut list = [libc::pollfd { fd: -1, events: libc::POLLIN, revents: 0 }; 4];
    for (entry, &descriptor) in list.iter_mut().zip(descriptors) {
        entry.fd = descriptor;
    }
    let limit =
        libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
    // SAFETY: the list is as long as stated, and negative descriptors are skipped.
    unsafe { libc::ppoll(list.as_mut_ptr(), list.len() as _, &limit, std::ptr::null()) > 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reader_never_sleeps_through_an_item() {
        let mailbox = Mailbox::new().unwrap();
        let mut got = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| (0..20_000).for_each(|item| mailbox.post([item])));
            while got.len() < 20_000 {
                assert!(sleep_on(&[mailbox.descriptor()], Duration::from_secs(20)));
                mailbox.collect(&mut got);
            }
        });
        assert!(got.iter().copied().eq(0..20_000));
        mailbox.collect(&mut got);
        assert!(!sleep_on(&[mailbox.descriptor()], Duration::ZERO));
    }
}
