//! What host and guests say to each other.
//!
//! Each side proves that it knows the secret, without sending it, by signing a number that the
//! other chose: `Challenge` from the host, `Hello` from the guest, `Welcome` from the host. In each
//! round the guest then sends an `Offer`, and gets one `Share` per rank. The host may answer
//! anything with a `Refusal`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use crate::boot::{invalid, socket};

pub(super) const MAX_CONTRIBUTION: usize = 1 << 20;
/// Starts every frame; the digit is the version.
const MAGIC: [u8; 3] = *b"rw1";
const HEADER: usize = MAGIC.len() + 5;
/// The longest frame that is taken from a peer that has not proved itself.
const UNPROVEN: usize = 512;

pub(super) type Nonce = [u8; 16];
pub(super) type Proof = [u8; 32];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    Challenge(Nonce),
    Hello {
        rank: u32,
        size: u32,
        nonce: Nonce,
        proof: Proof,
    },
    Welcome(Proof),
    /// A contribution, and for how many milliseconds its rank will wait.
    Offer(u32, Vec<u8>),
    Share(Vec<u8>),
    Refusal(String),
}

/// The proof that `role`, "host" or "guest", gives in the handshake of `rank`.
pub(super) fn sign(secret: &[u8], role: &str, rank: u32, nonces: [&Nonce; 2]) -> Proof {
    hmac_sha256::HMAC::mac(
        [role.as_bytes(), &rank.to_le_bytes(), nonces[0], nonces[1]].concat(),
        secret,
    )
}

impl Frame {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (kind, body) = match self {
            Self::Challenge(nonce) => (0, nonce.to_vec()),
            Self::Hello { rank, size, nonce, proof } => {
                (1, [&rank.to_le_bytes()[..], &size.to_le_bytes(), nonce, proof].concat())
            }
            Self::Welcome(proof) => (2, proof.to_vec()),
            Self::Offer(patience, bytes) => (3, [&patience.to_le_bytes()[..], bytes].concat()),
            Self::Share(bytes) => (4, bytes.clone()),
            Self::Refusal(reason) => (5, reason.as_bytes().to_vec()),
        };
        [&MAGIC[..], &[kind], &(body.len() as u32).to_le_bytes(), &body].concat()
    }

    /// The frame at the start of `bytes` and its length, or `None` if more bytes are needed.
    pub(crate) fn decode(bytes: &[u8], limit: usize) -> io::Result<Option<(Self, usize)>> {
        let Some((&[m0, m1, m2, kind, length @ ..], rest)) = bytes.split_first_chunk::<HEADER>()
        else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(length) as usize;
        let foreign = || invalid("the other end is not this version of rankwire");
        if [m0, m1, m2] != MAGIC || length > limit {
            return Err(foreign());
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        Ok(Some((Self::from_body(kind, body).ok_or_else(foreign)?, HEADER + length)))
    }

    fn from_body(kind: u8, body: &[u8]) -> Option<Self> {
        fn number(bytes: &[u8]) -> Option<(u32, &[u8])> {
            bytes.split_first_chunk().map(|(first, rest)| (u32::from_le_bytes(*first), rest))
        }
        Some(match kind {
            0 => Self::Challenge(body.try_into().ok()?),
            1 => {
                let (rank, body) = number(body)?;
                let (size, body) = number(body)?;
                let (&nonce, proof) = body.split_first_chunk()?;
                Self::Hello { rank, size, nonce, proof: proof.try_into().ok()? }
            }
            2 => Self::Welcome(body.try_into().ok()?),
            3 => number(body).map(|(patience, bytes)| Self::Offer(patience, bytes.to_vec()))?,
            4 => Self::Share(body.to_vec()),
            5 => Self::Refusal(str::from_utf8(body).ok()?.to_owned()),
            _ => return None,
        })
    }
}

/// A connection that carries frames.
pub(super) struct Link {
    socket: OwnedFd,
    inbox: Vec<u8>,
    limit: usize,
}

impl Link {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self { socket, inbox: Vec::new(), limit: UNPROVEN }
    }

    /// Accepts frames of full length, now that the peer has proved itself.
    pub(super) fn trusted(self) -> Self {
        Self { limit: MAX_CONTRIBUTION + UNPROVEN, ..self }
    }

    pub(super) fn send(&self, frame: &Frame, deadline: Instant) -> io::Result<()> {
        socket::send_all(self, &frame.encode(), deadline)
    }

    /// The next frame; `None` if it has not arrived by `deadline`.
    pub(super) fn recv(&mut self, deadline: Instant) -> io::Result<Option<Frame>> {
        let mut buffer = [0; 4096];
        loop {
            if let Some((frame, length)) = Frame::decode(&self.inbox, self.limit)? {
                self.inbox.drain(..length);
                return Ok(Some(frame));
            }
            match socket::recv(&self.socket, &mut buffer, deadline) {
                Ok(count) => self.inbox.extend_from_slice(&buffer[..count]),
                Err(error) if error.kind() == io::ErrorKind::TimedOut => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
