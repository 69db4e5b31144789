//! Any memory to any memory, at any length, by the path that is documented.

use rankwire::{ErrorKind, Path};

use crate::support::Memory::{Device, Host, Managed, Pinned, Pool, Virtual};
use crate::support::*;

on_each_device!(
    every_memory_to_every_memory,
    lengths_around_every_boundary,
    short_and_long_receive_buffers,
    to_self,
    neighbours_on_and_off_the_node,
    lengths_beyond_32_bits,
);

fn every_memory_to_every_memory(backend: Backend) {
    backend.job(2).run(|r| {
        r.over(Link::MAIN, |r| {
            let lens = [100, MIB + 3];
            let mut bufs = Memory::ALL.map(|memory| r.sink(memory, lens[1]));
            let mut seed = 0;
            for (from, to) in pairs(&[0, 1, 2, 3, 4, 5]) {
                for (len, early) in lens.into_iter().flat_map(|len| [(len, true), (len, false)]) {
                    seed += 1;
                    let lane = Lane { from: Memory::ALL[from], to: Memory::ALL[to], len };
                    // Which of the two copies depends on the direction.
                    let sender = seed as usize / 4 % 2;
                    r.case(format!("{lane:?} from rank {sender}, receive first: {early}"));
                    let buf = &mut bufs[if r.rank() == sender { from } else { to }];
                    in_order(r, buf, lane, (r.rank() == sender, early), seed);
                }
            }
        });
    });
}

/// One message, whose receive is posted `early` or else after it has arrived.
fn in_order(r: &Rank, buf: &mut Buf, lane: Lane, (sending, early): (bool, bool), seed: u64) {
    buf.clear();
    let status = if sending {
        buf.fill(seed, lane.len);
        r.recv(&mut [0u8; 0], r.peer(), 1).unwrap();
        r.transfer(true, buf.first(lane.len))
    } else if early {
        r.scope(|s| {
            let pending = s.irecv(buf.all(), r.peer(), 0);
            r.send("", r.peer(), 1)?;
            pending.wait()
        })
    } else {
        r.send("", r.peer(), 1).unwrap();
        assert_eq!(r.probe(r.peer(), 0).unwrap().bytes, lane.len);
        r.transfer(false, buf.all())
    };
    let status = status.unwrap();
    assert_eq!(status.bytes, lane.len);
    buf.check_first(seed, lane.len);
    r.check_path(status, r.peer(), lane);
}

fn lengths_around_every_boundary(backend: Backend) {
    const CHUNK: usize = 64 * KIB;
    backend.job(2).run(|r| {
        let links = [Link::Shm, Link::NoIpc, Link::Ofi, Link::Rails];
        r.over_with(
            links,
            |config| config.chunk_size(CHUNK as u64).depth(2),
            |r| {
                let edges = [1, 16, 512, 4 * KIB, EAGER, 32 * KIB, CHUNK, 2 * CHUNK, 9 * CHUNK];
                let lens = edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]);
                for (len, seed) in lens.zip(0..) {
                    for (from, to) in pairs(&[Host, Device]) {
                        r.pass(seed as usize % 2, Lane { from, to, len }, seed);
                    }
                }
            },
        );
    });
}

fn short_and_long_receive_buffers(backend: Backend) {
    backend.job(2).run(|r| {
        r.over(Link::MAIN, |r| {
            for (lane, sender) in r.link.lanes().into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
                for room in [0, 1, lane.len / 2 + 1, lane.len - 1, lane.len + 77] {
                    r.case(format!("{lane:?} from rank {sender} into {room} bytes"));
                    let seed = room as u64;
                    if r.rank() == sender {
                        r.send(r.source(lane.from, lane.len, seed).all(), r.peer(), 5).unwrap();
                        continue;
                    }
                    let mut sink = r.sink(lane.to, room);
                    let result = r.recv(sink.all(), sender, 5);
                    let status = if room < lane.len {
                        let lens = [lane.len.to_string(), room.to_string()];
                        fails(result, ErrorKind::Truncated, &[&lens[0], &lens[1]]).status().unwrap()
                    } else {
                        result.unwrap()
                    };
                    assert_eq!((status.source, status.tag, status.bytes), (sender, 5, lane.len));
                    sink.check_first(seed, room.min(lane.len));
                }
                r.pass(sender, lane, 9);
            }
        });
    });
}

fn to_self(backend: Backend) {
    backend.job(1).run(|r| {
        r.over(Link::HOST, |r| {
            let mut sent = 0;
            for (from, to) in pairs(&[Host, Pinned, Device, Pool, Virtual, Managed]) {
                for len in [0, 100, MIB + 1] {
                    r.case(format!("{len} bytes from {from:?} to {to:?}"));
                    sent += 1;
                    let (mut source, mut sink) = (r.source(from, len, sent), r.sink(to, len + 9));
                    let status = r.sendrecv(source.all(), 0, 3, sink.all(), 0, 3).unwrap();
                    assert_eq!((status.bytes, status.path), (len, Some(Path::Own)));
                    sink.check_first(sent, len);
                    source.check(sent);
                }
            }
            assert_eq!(r.stats().sent(Path::Own).messages, sent);
            assert_eq!(r.stats().received(Path::Own), r.stats().sent(Path::Own));
        });
    });
}

fn neighbours_on_and_off_the_node(backend: Backend) {
    backend.job(4).run(|r| {
        r.over([Link::Mixed], |r| {
            let (near, far) = (r.rank() ^ 1, r.rank() ^ 2);
            assert_eq!(r.node_of(near), r.node_of(r.rank()));
            assert_ne!(r.node_of(far), r.node_of(r.rank()));
            for memory in [Host, Device, Pool] {
                for (near_len, far_len) in pairs(&[KIB, 256 * KIB, 8 * MIB]) {
                    r.case(format!("{memory:?}, {near_len} bytes near and {far_len} far"));
                    let seed = |from: usize, to: usize| (from * 4 + to + near_len + far_len) as u64;
                    let mut ends = [(near, near_len), (far, far_len)].map(|(peer, len)| {
                        (peer, r.source(memory, len, seed(r.rank(), peer)), r.sink(memory, len))
                    });
                    let statuses = r.scope(|s| {
                        let started = ends.each_mut().map(|(peer, source, sink)| {
                            s.isend(source.all(), *peer, 0);
                            s.irecv(sink.all(), *peer, 0)
                        });
                        Ok(started.map(|pending| pending.wait().unwrap()))
                    });
                    for ((peer, _, sink), status) in ends.iter().zip(statuses.unwrap()) {
                        sink.check(seed(*peer, r.rank()));
                        let lane = Lane { from: memory, to: memory, len: sink.len() };
                        r.check_path(status, *peer, lane);
                    }
                }
            }
        });
    });
}

fn lengths_beyond_32_bits(backend: Backend) {
    backend.job(2).heavy().run(|r| {
        // The emulated device copies as the host does, which is tried at these lengths below.
        let shorter: &[_] =
            if backend == Backend::Cuda { &[2 * GIB - 1, 2 * GIB + 1] } else { &[] };
        huge(r, Device, &Link::MAIN, shorter);
        huge(r, Pool, &[Link::Shm], &[]);
    });
}

#[test]
fn host_lengths_beyond_32_bits() {
    job(2).heavy().run(|r| huge(r, Host, &Link::HOST, &[2 * GIB - 1, 2 * GIB + 1]));
}

/// Sends 2³² + 1 bytes over each of `links`, and first `shorter` over shared memory.
fn huge(r: &Rank, memory: Memory, links: &[Link], shorter: &[usize]) {
    let (sending, lane) = (r.rank() == 0, Lane { from: memory, to: memory, len: 4 * GIB + 1 });
    let (mut buf, mut fresh) = (r.end_of(sending, lane, 1), true);
    r.over(links.iter().copied(), |r| {
        let shorter = shorter.iter().copied().filter(|_| r.link == Link::Shm);
        for len in shorter.chain([lane.len]) {
            r.case(format!("{len} bytes of {memory:?}"));
            if !sending && !std::mem::take(&mut fresh) {
                buf.clear();
            }
            let status = r.transfer(sending, buf.first(if sending { len } else { lane.len }));
            let status = status.unwrap();
            assert_eq!(status.bytes, len);
            r.check_path(status, r.peer(), lane);
            if !sending {
                buf.check_first(1, len);
            }
        }
    });
}
