//! Strided and paged buffers, against a naive copy.

use std::ops::Range;

use fastrand::Rng;
use rankwire::{Config, ErrorKind, Layout, Partition, Path};

use crate::support::Memory::{Device, Host, Managed, Pinned, Pool, Virtual};
use crate::support::*;

on_each_device!(
    random_layouts_on_every_path,
    long_page_lists_are_packed_in_batches,
    the_faces_of_a_grid,
    more_layouts_than_a_peer_remembers,
);

/// What a blank buffer of the shape `to` holds after the message `seed` has come from `from`.
fn outcome(from: &Shape, to: &Shape, seed: u64) -> Vec<u8> {
    let mut expected = vec![BLANK; to.room()];
    to.scatter(&from.gather(seed, 0), &mut expected);
    expected
}

/// Sends the message `seed` from rank `sender` of a pair, and gives the path unless it is truncated.
fn pass(r: &Rank, sender: usize, ends: [(Memory, &Shape); 2], seed: u64) -> Option<Path> {
    let [(source, from), (sink, to)] = ends;
    r.case(format!(
        "seed {seed}: rank {sender}'s {source:?} {} to {sink:?} {}",
        from.name, to.name
    ));
    if r.rank() == sender {
        let mut buf = r.source(source, from.room(), seed);
        let status = r.transfer(true, from.layout.over(buf.all())).unwrap();
        buf.check(seed);
        return status.path;
    }
    let mut buf = r.sink(sink, to.room());
    let result = r.transfer(false, to.layout.over(buf.all()));
    buf.check_equals(&outcome(from, to, seed));
    let status = match from.bytes() > to.bytes() {
        true => fails(result, ErrorKind::Truncated, &[]).status().unwrap(),
        false => result.unwrap(),
    };
    assert_eq!(status.bytes, from.bytes());
    status.path
}

fn random_layouts_on_every_path(backend: Backend) {
    backend.job(2).run(|r| {
        let mut taken = std::collections::BTreeSet::new();
        let mut seeds = 0..;
        for chunk in [None, Some(5000)] {
            let chunked = |config: Config| chunk.into_iter().fold(config, Config::chunk_size);
            r.over_with([Link::Shm, Link::NoIpc, Link::Rails], chunked, |r| {
                let ring = (r.link == Link::Shm && chunk.is_none()).then_some([RING; 4]);
                let lens = [40, 3000, 50 * KIB, 400 * KIB].repeat(16);
                for (len, seed) in
                    lens.into_iter().chain(ring.into_iter().flatten()).zip(&mut seeds)
                {
                    let rng = &mut Rng::with_seed(seed);
                    let memories =
                        [Host, Host, Pinned, Device, Device, Device, Pool, Virtual, Managed];
                    let mut memory =
                        || if len == RING { Pool } else { rng.choice(memories).unwrap() };
                    let (source, sink) = (memory(), memory());
                    let from = Shape::random(rng, len, true);
                    let room = if rng.usize(..6) == 0 { len * 2 / 3 } else { from.bytes() };
                    let to = Shape::random(rng, room, false);
                    taken.extend(pass(r, rng.usize(..2), [(source, &from), (sink, &to)], seed));
                }
            });
        }
        use Path::{CudaIpc, CudaRing, OfiEager, OfiPipeline, ShmEager, ShmPipeline};
        for path in [ShmEager, ShmPipeline, CudaIpc, CudaRing, OfiEager, OfiPipeline] {
            assert!(taken.contains(&path), "no layout went by {path}");
        }
        for seed in 0..60 {
            let rng = &mut Rng::with_seed(seed);
            let from = Shape::random(rng, [100, 300 * KIB][seed as usize % 2], true);
            let to = Shape::random(rng, from.bytes(), false);
            let [source, sink] = [(); 2].map(|()| rng.choice([Host, Device]).unwrap());
            r.case(format!("to self, {source:?} {} to {sink:?} {}", from.name, to.name));
            let (mut source, mut sink) =
                (r.source(source, from.room(), seed), r.sink(sink, to.room()));
            let (out, back) = (from.layout.over(source.all()), to.layout.over(sink.all()));
            r.sendrecv(out, r.rank(), 0, back, r.rank(), 0).unwrap();
            sink.check_equals(&outcome(&from, &to, seed));
        }
    });
}

fn long_page_lists_are_packed_in_batches(backend: Backend) {
    backend.job(2).heavy().run(|r| {
        // Three batches, so that a scratch area is used twice; and more messages than packers.
        let rng = &mut Rng::with_seed(1);
        let (from, to) = (Shape::pages(rng, 16 * KIB, 4500), Shape::pages(rng, 10_000, 7400));
        let seed = |rank: usize, index: usize| (rank * 2 + index) as u64;
        let expected = [0, 1].map(|index| outcome(&from, &to, seed(r.peer(), index)));
        let cases = [
            (Device, Link::NoIpc, None, Path::ShmPipeline),
            (Device, Link::NoIpc, Some(700_001), Path::ShmPipeline),
            (Device, Link::Rails, Some(333_333), Path::OfiPipeline),
            (Device, Link::Shm, None, Path::CudaIpc),
            (Pool, Link::Shm, Some(5_000_001), Path::CudaRing),
        ];
        for cases in cases.chunk_by(|one, next| one.0 == next.0) {
            let memory = cases[0].0;
            let sources = &mut [0, 1].map(|it| r.source(memory, from.room(), seed(r.rank(), it)));
            let sinks = &mut [0, 1].map(|_| r.sink(memory, to.room()));
            for &(_, link, chunk, path) in cases {
                let chunked = |config: Config| chunk.into_iter().fold(config, Config::chunk_size);
                r.over_with([link], chunked, |r| {
                    r.case(format!("{memory:?} in chunks of {chunk:?}"));
                    r.scope(|s| {
                        for (source, sink) in sources.iter_mut().zip(sinks.iter_mut()) {
                            s.irecv(to.layout.over(sink.all()), r.peer(), 0);
                            s.isend(from.layout.over(source.all()), r.peer(), 0);
                        }
                        Ok(())
                    })
                    .unwrap();
                    assert_eq!(r.stats().received(path).messages, 2, "{}", r.stats());
                    for (sink, expected) in sinks.iter_mut().zip(&expected) {
                        sink.check_equals(expected);
                        sink.clear();
                    }
                });
            }
        }
    });
}

fn the_faces_of_a_grid(backend: Backend) {
    const SIDE: usize = 256;
    const BYTES: usize = SIDE * SIDE * SIDE * 8;
    let face = |axis: usize, at: usize| {
        let mut ranges = [1..SIDE - 1, 1..SIDE - 1, 1..SIDE - 1];
        ranges[axis] = at..at + 1;
        ranges
    };
    let cells = |[planes, rows, columns]: [Range<usize>; 3]| {
        let rows = planes.flat_map(|z| rows.clone().map(move |y| z * SIDE + y));
        rows.flat_map(|row| columns.clone().map(move |x| (row * SIDE + x) * 8)).collect::<Vec<_>>()
    };
    backend.job(2).run(|r| {
        let faces =
            |at| (0..3).map(move |axis| Layout::subarray::<f64>(&[SIDE; 3], &face(axis, at)));
        let halo =
            Partition::new(faces(SIDE - 2).map(Result::unwrap), faces(0).map(Result::unwrap));
        let halo = halo.unwrap();
        let mut expected = pattern(r.rank() as u64, BYTES);
        for axis in 0..3 {
            for (edge, ghost) in cells(face(axis, SIDE - 2)).into_iter().zip(cells(face(axis, 0))) {
                fill(&mut expected[ghost..ghost + 8], r.peer() as u64, edge);
            }
        }
        for (memory, links) in [(Device, &Link::MAIN[..]), (Host, &[Link::Shm])] {
            let mut grid = r.sink(memory, BYTES);
            r.over(links.iter().copied(), |r| {
                r.case(format!("{memory:?}"));
                grid.fill(r.rank() as u64, BYTES);
                let (edges, ghosts) = halo.split(grid.all()).unwrap();
                r.scope(|s| {
                    for ((edge, ghost), axis) in edges.into_iter().zip(ghosts).zip(0..) {
                        s.irecv(ghost, r.peer(), axis);
                        s.isend(edge, r.peer(), axis);
                    }
                    Ok(())
                })
                .unwrap();
                grid.check_equals(&expected);
            });
        }
    });
}

fn more_layouts_than_a_peer_remembers(backend: Backend) {
    backend.job(2).run(|r| {
        let rng = &mut Rng::with_seed(2);
        let shapes: Vec<_> = (0..24).map(|_| Shape::pages(rng, 24, 3000)).collect();
        for sender in [0, 1, 0, 1] {
            r.case(format!("all at once from rank {sender}"));
            let (sending, room) = (r.rank() == sender, |shape: &Shape| shape.room());
            let lane = |shape| Lane { from: Device, to: Device, len: room(shape) };
            let mut bufs: Vec<_> = shapes.iter().map(|it| r.end_of(sending, lane(it), 1)).collect();
            r.scope(|s| {
                for (buf, shape) in bufs.iter_mut().zip(&shapes) {
                    match sending {
                        true => s.isend(shape.layout.over(buf.all()), r.peer(), 0),
                        false => s.irecv(shape.layout.over(buf.all()), r.peer(), 0),
                    };
                }
                Ok(())
            })
            .unwrap();
            for (buf, shape) in bufs.iter().zip(&shapes).filter(|_| !sending) {
                buf.check_equals(&outcome(shape, shape, 1));
            }
        }
        // Too many pieces to tell a peer of.
        let (many, few) = (Shape::pages(rng, 4, 270_000), Shape::pages(rng, 4 * KIB, 270));
        for sender in 0..2 {
            pass(r, sender, [(Device, &many), (Device, &few)], 2);
            pass(r, sender, [(Device, &few), (Device, &many)], 3);
        }
    });
}

#[test]
fn bad_layouts_are_refused_by_name() {
    job(1).run(|r| {
        let refused = |result: rankwire::Result<Layout>, words: &[&str]| {
            fails(result, ErrorKind::InvalidLayout, words);
        };
        refused(Layout::pages(4096, [0, usize::MAX]), &["entry 1"]);
        refused(Layout::ranges([0..4, Range { start: 9, end: 8 }]), &["entry 1"]);
        refused(Layout::strided(0, 8, &[(2, 64), (usize::MAX, isize::MAX)]), &["dimension 1"]);
        refused(Layout::subarray::<f32>(&[4, 4], &[0..4, 2..5]), &["range 1"]);
        refused(Layout::subarray::<f32>(&[4, 4, 4], &[0..4, 0..4]), &["3 dimensions"]);

        for memory in [Host, Device] {
            let mut buf = r.sink(memory, 100);
            let mut unusable = |layout: rankwire::Result<Layout>, words: &[&str]| {
                let layout = layout.unwrap();
                // A receive that was not refused would be withdrawn.
                let result = r.scope(|s| {
                    s.irecv(layout.over(buf.all()), 0, 0).cancel();
                    Ok(())
                });
                fails(result, ErrorKind::InvalidLayout, words);
            };
            unusable(Layout::pages(10, [0, 9, 10]), &["entry 2", "100 bytes"]);
            unusable(Layout::pieces([(0, 0), (-1, 4), (8, 4)]), &["entry 1"]);
            unusable(Layout::strided(0, 4, &[(11, 10)]), &["100 bytes"]);
            unusable(Layout::strided(50, 4, &[(7, -10)]), &["100 bytes"]);
            unusable(Layout::ranges([0..10, 20..30, 9..12]), &["0", "2"]);
            unusable(Layout::strided(0, 4, &[(2, 3)]), &[]);
            unusable(Layout::strided(0, 2, &[(3, 6), (4, 4)]), &[]);
            buf.check_first(0, 0);
        }

        let pages = |indices: [usize; 2]| Layout::pages(8, indices).unwrap();
        let collision = Partition::new([pages([0, 2])], [pages([4, 6]), pages([5, 2])]);
        fails(
            collision,
            ErrorKind::InvalidLayout,
            &["send layout 0", "receive layout 1", "byte 16"],
        );
        let shared_edges = Partition::new([pages([0, 2]), pages([2, 0])], [pages([1, 3])]).unwrap();
        assert!(shared_edges.split(&mut [0u8; 32]).is_ok());
        fails(shared_edges.split(&mut [0u8; 31]), ErrorKind::InvalidLayout, &["31 bytes"]);
        assert_eq!(r.try_probe(0, 0).unwrap(), None);
    });
}
