//! Where rank 0 listens.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixListener, UnixStream};
use std::time::Instant;
use std::{fmt, io};

use rustix::net::AddressFamily;

use crate::boot::socket;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// An address at which rank 0 is known to listen already.
    Open(SocketAddr),
    /// A host and a port at which rank 0 will listen sooner or later.
    Agreed(String, u16),
    /// An abstract Unix socket, which leaves no file and admits only this user.
    Local(String),
}

impl Place {
    pub(super) fn listen(&self) -> io::Result<OwnedFd> {
        let (bound, advice) = match self {
            Self::Open(address) => (TcpListener::bind(address).map(Into::into), ""),
            Self::Agreed(host, port) => {
                // A host's name often means loopback on the host itself, and an address may be a
                // gateway's. Only an address of this machine narrows the listener.
                let exact = host.parse().map(|ip: IpAddr| TcpListener::bind((ip, *port)));
                let bound = match exact {
                    Ok(Err(error)) if error.kind() == io::ErrorKind::AddrNotAvailable => None,
                    other => other.ok(),
                };
                let anywhere = [Ipv6Addr::UNSPECIFIED.into(), IpAddr::from(Ipv4Addr::UNSPECIFIED)];
                let anywhere = anywhere.map(|ip| SocketAddr::new(ip, *port));
                let bound = bound.unwrap_or_else(|| TcpListener::bind(&anywhere[..]));
                (bound.map(Into::into), "; set RANKWIRE_PORT to a free port on every rank")
            }
            Self::Local(name) => (
                UnixListener::bind_addr(&unix::SocketAddr::from_abstract_name(name)?)
                    .map(Into::into),
                "; give each job its own MASTER_PORT, and each process its own RANK",
            ),
        };
        bound.map_err(|cause| {
            io::Error::new(cause.kind(), format!("could not listen at {self}: {cause}{advice}"))
        })
    }

    pub(super) fn connect(&self, deadline: Instant) -> io::Result<OwnedFd> {
        match self {
            Self::Open(address) => socket::dial(address, deadline),
            Self::Agreed(host, port) => socket::dial((host.as_str(), *port), deadline),
            Self::Local(name) => {
                let address = unix::SocketAddr::from_abstract_name(name)?;
                admit(UnixStream::connect_addr(&address)?.into())
            }
        }
    }
}

/// Readies a new connection for use, and refuses a local one whose other end is another user's.
pub(super) fn admit(socket: OwnedFd) -> io::Result<OwnedFd> {
    if rustix::net::sockopt::socket_domain(&socket)? != AddressFamily::UNIX {
        rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
    } else if rustix::net::sockopt::socket_peercred(&socket)?.uid != rustix::process::geteuid() {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "another user is listening"));
    }
    Ok(socket)
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Open(address) => address.fmt(f),
            Self::Agreed(host, port) => write!(f, "{host}, port {port}"),
            Self::Local(name) => write!(f, "the socket @{name}"),
        }
    }
}
