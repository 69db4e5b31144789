//! The side of a rendezvous that listens: rank 0.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::SocketFlags;

use super::place::admit;
use super::wire::{Frame, Link, Nonce, sign};
use crate::boot::socket::{self, deadline_after};
use crate::boot::{absent, name_ranks, random};

/// Unproven connections that are kept, beyond one per rank, before the oldest is dropped.
const SPARE: usize = 64;
/// The least time that handing out the result gets.
const DELIVERY: Duration = Duration::from_secs(2);

pub(super) struct Host {
    /// Closed once every rank has joined.
    listener: Option<OwnedFd>,
    secret: Vec<u8>,
    /// Connections that have not proved themselves, each with its challenge.
    strangers: VecDeque<(Link, Nonce)>,
    /// By rank; entry 0 stays empty.
    guests: Vec<Option<Link>>,
    /// Why a connection was last turned away, which often explains a missing rank.
    turned_away: Option<String>,
}

impl Host {
    pub(super) fn new(listener: OwnedFd, size: usize, secret: &[u8]) -> io::Result<Self> {
        socket::allow_open_files(2 * size + SPARE);
        rustix::io::ioctl_fionbio(&listener, true)?;
        // All ranks may connect at once; the kernel trims this to its own limit.
        rustix::net::listen(&listener, i32::MAX)?;
        Ok(Self {
            listener: Some(listener),
            secret: secret.to_vec(),
            strangers: VecDeque::new(),
            guests: (0..size).map(|_| None).collect(),
            turned_away: None,
        })
    }

    pub(super) fn allgather(&mut self, mine: &[u8], timeout: Duration) -> io::Result<Vec<Vec<u8>>> {
        let all = self.gather(mine, timeout).inspect_err(|error| {
            for link in self.guests.iter().flatten() {
                let _ = link.send(&Frame::Refusal(error.to_string()), Instant::now());
            }
        })?;
        self.listener = None;
        self.strangers.clear();
        let shares: Vec<u8> =
            all.iter().flat_map(|one| Frame::Share(one.clone()).encode()).collect();
        let deadline = deadline_after(timeout.max(DELIVERY));
        for (rank, link) in self.guests.iter().enumerate() {
            if let Some(link) = link {
                socket::send_all(link, &shares, deadline).map_err(|cause| lost(rank, &cause))?;
            }
        }
        Ok(all)
    }

    fn gather(&mut self, mine: &[u8], timeout: Duration) -> io::Result<Vec<Vec<u8>>> {
        let start = Instant::now();
        let mut deadline = deadline_after(timeout);
        let mut all = vec![None; self.guests.len()];
        all[0] = Some(mine.to_vec());
        while all.contains(&None) {
            if Instant::now() >= deadline {
                let mut who = name_ranks((0..all.len()).filter(|&rank| all[rank].is_none()));
                if let Some(reason) = &self.turned_away {
                    who += &format!(" (a process was turned away: {reason})");
                }
                return Err(absent(&who, deadline - start));
            }
            for rank in self.wait(deadline)? {
                let Some(link) = &mut self.guests[rank] else { continue };
                match link.recv(Instant::now()).map_err(|cause| lost(rank, &cause))? {
                    Some(Frame::Offer(patience, bytes)) if all[rank].is_none() => {
                        all[rank] = Some(bytes);
                        // Give up when the first rank does, so that it learns who is missing.
                        deadline =
                            deadline.min(deadline_after(Duration::from_millis(patience.into())));
                    }
                    Some(_) => return Err(lost(rank, &io::Error::other("it spoke out of turn"))),
                    None => {}
                }
            }
        }
        Ok(all.into_iter().flatten().collect())
    }

    /// Sleeps until something arrives, lets newcomers in, and returns the ranks that have spoken.
    fn wait(&mut self, deadline: Instant) -> io::Result<Vec<usize>> {
        let mut ranks: Vec<_> =
            (0..self.guests.len()).filter(|&r| self.guests[r].is_some()).collect();
        let links = self.guests.iter().flatten().chain(self.strangers.iter().map(|(link, _)| link));
        let mut fds: Vec<_> = links.map(|link| PollFd::new(link, PollFlags::IN)).collect();
        fds.extend(self.listener.iter().map(|listener| PollFd::new(listener, PollFlags::IN)));
        socket::poll_until(&mut fds, Some(deadline))?;
        let ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let mut ready = ready.into_iter();
        ranks.retain(|_| ready.next() == Some(true));
        for ((mut link, challenge), ready) in
            std::mem::take(&mut self.strangers).into_iter().zip(ready)
        {
            match if ready { link.recv(Instant::now()) } else { Ok(None) } {
                Ok(None) => self.strangers.push_back((link, challenge)),
                Ok(Some(hello)) => self.examine(link, &challenge, &hello),
                Err(_) => {}
            }
        }
        self.accept()?;
        Ok(ranks)
    }

    fn accept(&mut self) -> io::Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        for _ in 0..SPARE {
            let socket = match rustix::net::accept_with(listener, SocketFlags::CLOEXEC) {
                Ok(socket) => socket,
                Err(Errno::MFILE | Errno::NFILE) => {
                    return Err(io::Error::other(
                        "rank 0 has too many open files; raise `ulimit -n`",
                    ));
                }
                Err(_) => break,
            };
            let Ok(link) = admit(socket).map(Link::new) else { continue };
            let challenge = random()?;
            if link.send(&Frame::Challenge(challenge), Instant::now()).is_ok() {
                self.strangers.push_back((link, challenge));
            }
            if self.strangers.len() > self.guests.len() + SPARE {
                self.strangers.pop_front();
            }
        }
        Ok(())
    }

    /// Makes a guest of a stranger, or turns it away.
    fn examine(&mut self, link: Link, challenge: &Nonce, hello: &Frame) {
        let Frame::Hello { rank, size, nonce, proof } = hello else { return };
        // A challenge is used once, so the time that the comparison takes tells nothing of use.
        let proof_of = |role| sign(&self.secret, role, *rank, [challenge, nonce]);
        let (rank, ours) = (*rank as usize, self.guests.len());
        let reason = if *proof != proof_of("guest") {
            "its secret differs from rank 0's".to_owned()
        } else if *size as usize != ours {
            format!("it expects {size} ranks, but rank 0 expects {ours}")
        } else if rank == 0 || !matches!(self.guests.get(rank), Some(None)) {
            format!("rank {rank} is taken")
        } else {
            if link.send(&Frame::Welcome(proof_of("host")), Instant::now()).is_ok() {
                self.guests[rank] = Some(link.trusted());
            }
            return;
        };
        let refusal = Frame::Refusal(format!("this process was turned away: {reason}"));
        let _ = link.send(&refusal, Instant::now());
        self.turned_away = Some(reason);
    }
}

fn lost(rank: usize, cause: &io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("lost rank {rank} during start-up: {cause}"))
}
