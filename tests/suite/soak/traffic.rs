//! One round of random messages. Every rank derives the whole round from its seed.

use fastrand::Rng;
use rankwire::{Comm, ErrorKind, RawBuffer, Request, Source, Status, Tag};

use crate::support::*;

pub const MESSAGES_PER_ROUND: usize = 200;

/// Each rank has two buffers this long in each kind of memory, and messages use parts of them.
const ARENA: usize = 24 * MIB;

/// Untouched bytes after the last part.
const MARGIN: usize = 256;

/// A message's place in the round is its tag.
struct Message {
    from: usize,
    to: usize,
    seed: u64,
}

/// Part of an arena.
struct Place {
    memory: usize,
    base: usize,
    shape: Shape,
}

impl Message {
    fn source(&self) -> Place {
        let rng = &mut Rng::with_seed(self.seed);
        let shape = match rng.usize(..1000) {
            0 => Shape::contiguous(rng, 9 * MIB),
            roll => {
                let bits = rng.usize(..=if roll < 30 { 20 } else { 16 });
                let bytes = rng.usize(..1 << bits);
                shape(rng, bytes, true)
            }
        };
        Place {
            memory: rng.usize(..Memory::ALL.len()),
            base: rng.usize(..ARENA - shape.room()),
            shape,
        }
    }
}

fn shape(rng: &mut Rng, bytes: usize, sending: bool) -> Shape {
    let laid_out = rng.usize(..5) == 0 && bytes <= MIB;
    if laid_out { Shape::random(rng, bytes, sending) } else { Shape::contiguous(rng, bytes) }
}

/// One rank's half of a message.
struct Half {
    place: Place,
    buffer: RawBuffer,
    way: Way,
    /// Whether it was cancelled just after its start, in a race with its match.
    raced: bool,
    result: Option<rankwire::Result<Status>>,
}

enum Way {
    Send { to: usize, tag: u32, synchronous: bool },
    Recv(Source, Tag),
}

impl Half {
    fn start(&self, comm: &Comm) -> Request<RawBuffer> {
        let buffer = self.buffer.clone();
        match self.way {
            Way::Send { to, tag, synchronous: true } => comm.issend(buffer, to, tag),
            Way::Send { to, tag, .. } => comm.isend(buffer, to, tag),
            Way::Recv(from, tag) => comm.irecv(buffer, from, tag),
        }
    }
}

pub struct Traffic {
    seed: u64,
    sources: [Buf; 6],
    sinks: [Buf; 6],
}

/// The pattern that a source arena holds throughout.
fn contents(r: &Rank, rank: usize, memory: usize) -> u64 {
    (r.world_rank(rank).unwrap() * 8 + memory) as u64
}

impl Traffic {
    pub fn new(r: &Rank, seed: u64) -> Self {
        let source = |index| r.source(Memory::ALL[index], ARENA, contents(r, r.rank(), index));
        let sinks = Memory::ALL.map(|memory| r.sink(memory, ARENA));
        Self { seed, sources: std::array::from_fn(source), sinks }
    }

    /// Checks that nothing else has been written.
    pub fn finish(self, r: &Rank) {
        r.case("checking the arenas");
        for (index, (source, sink)) in self.sources.iter().zip(&self.sinks).enumerate() {
            source.check(contents(r, r.rank(), index));
            sink.check_first(0, 0);
        }
    }

    /// Plays a round, and says whether `victim` outlived it.
    pub fn round(&mut self, r: &Rank, number: u64, victim: Option<usize>) -> bool {
        r.case(format!("seed {}, round {number}", self.seed));
        let rng = &mut Rng::with_seed(self.seed.rotate_left(32) ^ number);
        let message = |_| Message {
            from: rng.usize(..r.size()),
            to: rng.usize(..r.size()),
            seed: rng.u64(..),
        };
        let messages: Vec<_> = (0..MESSAGES_PER_ROUND).map(message).collect();
        // For each rank, whether its receives take any source and any tag.
        let wildcards: Vec<_> =
            (0..r.size()).map(|_| (rng.usize(..3) == 0, rng.usize(..3) == 0)).collect();
        let (mut halves, used) =
            self.plan(r, &messages, &wildcards, &mut Rng::with_seed(rng.u64(..) ^ r.rank() as u64));
        let survived = play(r, &mut halves, victim);

        let found: [_; 6] = std::array::from_fn(|it| self.sinks[it].read_first(used[it] + MARGIN));
        let mut expected = found.each_ref().map(|bytes| vec![BLANK; bytes.len()]);
        let (mut latest, mut received) = (vec![None; r.size()], vec![false; messages.len()]);
        for Half { place: Place { memory, base, shape }, way, result, .. } in halves {
            let Way::Recv(from, tag) = way else { continue };
            let (expected, result) = (&mut expected[memory][base..], result.unwrap());
            let Some(status) = result.as_ref().map_or_else(|it| it.status(), |it| Some(*it)) else {
                // What a failed receive holds is arbitrary, but it stays within its layout.
                for run in shape.runs {
                    expected[run.clone()].copy_from_slice(&found[memory][base..][run]);
                }
                continue;
            };
            let message = &messages[status.tag as usize];
            let source = message.source();
            assert!([Source::Any, message.from.into()].contains(&from) && message.to == r.rank());
            assert!([Tag::Any, status.tag.into()].contains(&tag));
            assert_eq!((status.source, status.bytes), (message.from, source.shape.bytes()));
            assert_eq!(result.is_err(), status.bytes > shape.bytes(), "{result:?}");
            assert!(!std::mem::replace(&mut received[status.tag as usize], true), "a duplicate");
            assert!(latest[status.source].replace(status.tag) < Some(status.tag), "out of order");
            let seed = contents(r, message.from, source.memory);
            shape.scatter(&source.shape.gather(seed, source.base), expected);
        }
        for (index, sink) in self.sinks.iter_mut().enumerate() {
            let what = format!("the {:?} arena", Memory::ALL[index]);
            assert_same(&found[index], &expected[index], 0, &what);
            sink.clear_first(used[index]);
        }
        survived
    }

    /// This rank's halves in the order to start them, and how much of each sink they use.
    fn plan(
        &mut self,
        r: &Rank,
        messages: &[Message],
        wildcards: &[(bool, bool)],
        rng: &mut Rng,
    ) -> (Vec<Half>, [usize; 6]) {
        let (mut sends, mut receives, mut used) = (Vec::new(), Vec::new(), [0; 6]);
        for (message, tag) in messages.iter().zip(0..) {
            let (any_source, any_tag) = wildcards[message.to];
            let half = |arenas: &mut [Buf; 6], place: Place, way, rng: &mut Rng| {
                let base = arenas[place.memory].address() as usize + place.base;
                // SAFETY: the part lies within its arena, no other receive has it, and `play` waits
                // for every request while the arenas and their stream live.
                let buffer = unsafe {
                    let buffer = RawBuffer::with_layout(base as _, &place.shape.layout).unwrap();
                    buffer.on_stream(r.stream().handle())
                };
                // Starting again would change the order that a wildcard tag sees.
                Half { place, buffer, way, raced: !any_tag && rng.usize(..10) == 0, result: None }
            };
            if message.from == r.rank() {
                let way = Way::Send { to: message.to, tag, synchronous: rng.usize(..10) == 0 };
                sends.push(half(&mut self.sources, message.source(), way, rng));
            }
            if message.to == r.rank() {
                let (memory, bytes) = (rng.usize(..6), message.source().shape.bytes());
                let bytes = if rng.usize(..30) == 0 { bytes / 2 } else { bytes };
                let mut shape = shape(rng, bytes, false);
                if used[memory] + shape.room() > ARENA - MIB {
                    shape = Shape::contiguous(rng, 8);
                }
                let base = used[memory];
                used[memory] += shape.room().next_multiple_of(16) + 16;
                let from = if any_source { Source::Any } else { message.from.into() };
                let way = Way::Recv(from, if any_tag { Tag::Any } else { tag.into() });
                receives.push(half(&mut self.sinks, Place { memory, base, shape }, way, rng));
            }
        }
        let (first, second) = if rng.bool() { (sends, receives) } else { (receives, sends) };
        (first.into_iter().chain(second).collect(), used)
    }
}

/// Runs every half to its end. If `victim` dies, it cancels what it can and gives `false`.
fn play(r: &Rank, halves: &mut [Half], victim: Option<usize>) -> bool {
    // A rank that is a round ahead must not reach this round's wildcards.
    let comm = r.dup();
    let start = |half: &Half| {
        let request = half.start(&comm);
        if half.raced {
            request.cancel();
        }
        request
    };
    let mut requests: Vec<_> = halves.iter().map(start).collect();
    let mut owners: Vec<_> = (0..halves.len()).collect();
    // This ends only by the death, which a round's own messages may have nothing to do with.
    let watch = victim.map(|victim| r.irecv(Vec::<u8>::new(), victim, 0));
    let mut alive = true;
    while !requests.is_empty() {
        let operations = requests.iter().map(|it| it as &dyn rankwire::Operation);
        let watched = watch.iter().filter(|_| alive).map(|it| it as &dyn rankwire::Operation);
        let index = rankwire::wait_any(watched.chain(operations)).unwrap();
        let Some(index) = index.checked_sub(usize::from(alive && watch.is_some())) else {
            alive = false;
            requests.iter().for_each(Request::cancel);
            continue;
        };
        let (owner, result) =
            (owners.swap_remove(index), requests.swap_remove(index).wait().result);
        let half = &mut halves[owner];
        match result.as_ref().map_err(|error| (error.kind(), error.peer())) {
            Err((ErrorKind::Cancelled, _)) if alive => {
                assert!(std::mem::take(&mut half.raced), "cancelled unasked");
                requests.push(half.start(&comm));
                owners.push(owner);
            }
            Ok(_) | Err((ErrorKind::Truncated | ErrorKind::Cancelled, _)) => {}
            Err((ErrorKind::PeerLost, peer)) if peer == victim => {}
            Err(_) => panic!("{result:?}"),
        }
        half.result = Some(result);
    }
    alive
}
