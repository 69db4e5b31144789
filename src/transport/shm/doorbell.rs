//! A rank's socket in the abstract namespace. It receives the shared memory, and wakes the rank.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
};
use rustix::net::{SendAncillaryMessage, SendFlags, SocketAddrUnix};

use crate::transport::Secret;
use crate::{Error, Result};

/// Random, so that no two ranks of any jobs share one.
pub(crate) type Name = [u8; 16];

pub(crate) struct Doorbell(OwnedFd);

fn address(name: &Name) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(
        format!("rankwire-{:032x}", u128::from_le_bytes(*name)).as_bytes(),
    )
}

impl Doorbell {
    pub fn open(name: &Name) -> Result<Self> {
        let open = || {
            let socket = net::socket_with(
                net::AddressFamily::UNIX,
                net::SocketType::DGRAM,
                net::SocketFlags::CLOEXEC,
                None,
            )?;
            net::bind(&socket, &address(name)?)?;
            Ok::<_, Errno>(Self(socket))
        };
        open().map_err(|error| Error::system("open a Unix socket", error))
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Wakes another rank. If that fails, it has a ring waiting already or is gone.
    #[cold]
    pub(super) fn ring(&self, name: &Name) {
        let _ = address(name).and_then(|to| {
            net::sendto(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL, &to)
        });
    }

    pub(super) fn silence(&self) {
        for _ in 0..64 {
            if net::recv(&self.0, &mut [0], RecvFlags::DONTWAIT).is_err() {
                return;
            }
        }
    }

    /// Passes `file` to another rank, or tells it that there is none.
    pub fn hand(
        &self,
        to: &Name,
        secret: &Secret,
        file: Option<BorrowedFd<'_>>,
        timeout: Duration,
    ) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let mut send = || {
            set_socket_timeout(&self.0, Timeout::Send, Some(timeout))?;
            net::sendmsg_addr(
                &self.0,
                &address(to)?,
                &[IoSlice::new(secret)],
                &mut control,
                SendFlags::NOSIGNAL,
            )
        };
        retry_on_intr(&mut send)
            .map(drop)
            .map_err(|error| Error::system("pass on the shared memory", error))
    }

    /// Waits for [`hand`](Self::hand) by someone who knows the secret.
    pub fn take(&self, secret: &Secret, timeout: Duration) -> Result<Option<OwnedFd>> {
        let start = Instant::now();
        let failed =
            |error| Error::system("get the shared memory from this node's first rank", error);
        loop {
            let left = timeout.checked_sub(start.elapsed()).filter(|left| !left.is_zero());
            set_socket_timeout(
                &self.0,
                Timeout::Recv,
                Some(left.ok_or_else(|| failed(Errno::TIMEDOUT))?),
            )
            .map_err(failed)?;
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut control, mut shown) =
                (RecvAncillaryBuffer::new(&mut space), Secret::default());
            match net::recvmsg(
                &self.0,
                &mut [IoSliceMut::new(&mut shown)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            ) {
                Ok(_) if shown == *secret => {
                    return Ok(control.drain().find_map(|message| match message {
                        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                        _ => None,
                    }));
                }
                Ok(_) | Err(Errno::INTR | Errno::AGAIN) => {}
                Err(error) => return Err(failed(error)),
            }
        }
    }
}
