//! The side of a rendezvous that connects.

use std::io;
use std::time::{Duration, Instant};

use super::Place;
use super::wire::{Frame, Link, sign};
use crate::boot::socket::deadline_after;
use crate::boot::{absent, invalid, random};

/// How long past its deadline a guest waits for the host to say who is missing.
const VERDICT: Duration = Duration::from_secs(2);

pub(super) struct Guest {
    place: Place,
    rank: u32,
    size: u32,
    secret: Vec<u8>,
    link: Option<Link>,
}

/// The time that one exchange may take.
#[derive(Clone, Copy)]
struct Limit {
    timeout: Duration,
    deadline: Instant,
}

impl Guest {
    pub(super) fn new(place: Place, rank: usize, size: usize, secret: &[u8]) -> Self {
        Self { place, rank: rank as u32, size: size as u32, secret: secret.to_vec(), link: None }
    }

    pub(super) fn allgather(&mut self, mine: &[u8], timeout: Duration) -> io::Result<Vec<Vec<u8>>> {
        let limit = Limit { timeout, deadline: deadline_after(timeout) };
        let mut link = match self.link.take() {
            Some(link) => link,
            None => self.introduce(self.connect(limit)?, limit)?,
        };
        let patience = limit.deadline.saturating_duration_since(Instant::now()).as_millis();
        let offer = Frame::Offer(patience.try_into().unwrap_or(u32::MAX), mine.to_vec());
        // If the host has hung up, the reason that it gave is still to be read.
        let _ = link.send(&offer, limit.deadline);
        let limit = Limit { deadline: limit.deadline + VERDICT, ..limit };
        let shares = (0..self.size).map(|_| match self.hear(&mut link, limit)? {
            Frame::Share(bytes) => Ok(bytes),
            _ => Err(self.out_of_turn()),
        });
        let all = shares.collect();
        self.link = Some(link);
        all
    }

    fn connect(&self, limit: Limit) -> io::Result<Link> {
        let mut pause = Duration::from_millis(1);
        loop {
            let cause = match self.place.connect(limit.deadline) {
                Ok(socket) => return Ok(Link::new(socket)),
                Err(cause) => cause,
            };
            let place = &self.place;
            if matches!(place, Place::Open(_)) {
                let message = format!("could not reach rank 0 at {place}: {cause}");
                return Err(io::Error::new(cause.kind(), message));
            }
            // Rank 0 may not have started yet, and its name may not resolve until it has.
            if Instant::now() + pause >= limit.deadline {
                return Err(absent(&format!("rank 0 (at {place}: {cause})"), limit.timeout));
            }
            std::thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_millis(200));
        }
    }

    fn introduce(&self, mut link: Link, limit: Limit) -> io::Result<Link> {
        let Frame::Challenge(challenge) = self.hear(&mut link, limit)? else {
            return Err(self.out_of_turn());
        };
        let (rank, size, nonce) = (self.rank, self.size, random()?);
        let proof_of = |role| sign(&self.secret, role, rank, [&challenge, &nonce]);
        link.send(&Frame::Hello { rank, size, nonce, proof: proof_of("guest") }, limit.deadline)?;
        if self.hear(&mut link, limit)? != Frame::Welcome(proof_of("host")) {
            return Err(invalid(format!(
                "whoever listens at {} lacks the job's secret",
                self.place
            )));
        }
        Ok(link.trusted())
    }

    fn hear(&self, link: &mut Link, limit: Limit) -> io::Result<Frame> {
        match link.recv(limit.deadline) {
            Ok(Some(Frame::Refusal(reason))) => {
                Err(io::Error::other(reason.replace(char::is_control, " ")))
            }
            Ok(Some(frame)) => Ok(frame),
            Ok(None) => Err(absent(&format!("rank 0 (at {})", self.place), limit.timeout)),
            Err(cause) => {
                Err(io::Error::new(cause.kind(), format!("lost rank 0 at {}: {cause}", self.place)))
            }
        }
    }

    fn out_of_turn(&self) -> io::Error {
        invalid(format!("rank 0 at {} answered out of turn", self.place))
    }
}
