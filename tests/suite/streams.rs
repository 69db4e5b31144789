//! Order with device streams: transfers that wait for kernels, and kernels that wait for transfers.

use std::time::Duration;

use rankwire::{ErrorKind, Path};

use crate::support::Memory::{Device, Pinned, Pool};
use crate::support::kernel::{add_later, added};
use crate::support::*;

on_each_device!(
    transfers_wait_for_the_kernels_before_them,
    a_kernel_amid_a_burst_holds_up_only_the_messages_after_it,
    first_use_of_each_path_while_a_stream_is_parked,
    sixty_four_streams,
    thousands_of_batches_queued_ahead,
    a_failure_poisons_the_stream_until_it_is_reported,
);

const AT_ONCE: Duration = Duration::ZERO;

fn run(plan: Plan, body: impl FnOnce(&Rank)) {
    plan.run(|r| {
        if r.backend == Backend::Cuda {
            kernel::load();
        }
        body(r);
    });
}

/// The lanes of a link whose buffers have a stream.
fn lanes(r: &Rank) -> impl Iterator<Item = Lane> {
    let pinned = |memory: Memory| if memory.is_on_device() { memory } else { Pinned };
    r.link.lanes().into_iter().map(move |it| Lane {
        from: pinned(it.from),
        to: pinned(it.to),
        ..it
    })
}

fn transfers_wait_for_the_kernels_before_them(backend: Backend) {
    run(backend.job(2), |r| {
        r.over(Link::MAIN, |r| {
            for (index, lane) in lanes(r).enumerate() {
                for late in 0..2 {
                    let sender = index % 2;
                    r.case(format!("{lane:?} from rank {sender}, slow kernel on rank {late}"));
                    let delay = millis(if r.rank() != late {
                        0
                    } else if index == 0 {
                        200
                    } else {
                        40
                    });
                    let sending = r.rank() == sender;
                    let memory = if sending { lane.from } else { lane.to };
                    let mut buf = r.source(memory, lane.len, 1);
                    let mut other = r.source(Device, lane.len, 2);
                    r.barrier().unwrap();
                    match sending {
                        true => add_later(&mut buf, &other, 0, delay),
                        false => add_later(&mut other, &buf, 0, delay),
                    }
                    r.transfer(sending, buf.all()).unwrap();
                    buf.check(2);
                    // The receiver's kernel saw what the buffer held before.
                    other.check(if sending { 2 } else { 1 });
                }
            }
        });
    });
}

fn a_kernel_amid_a_burst_holds_up_only_the_messages_after_it(backend: Backend) {
    run(backend.job(2), |r| {
        for (late, len) in [(0, 8), (0, 20_000), (1, 8), (1, 20_000)] {
            r.case(format!("{len} bytes, slow kernel on rank {late}"));
            let sending = r.rank() == 0;
            let mut bufs =
                Vec::from_iter((0..8).map(|nth| r.source(Device, len, nth + 10 * r.rank() as u64)));
            let mut other = r.source(Device, len, 99);
            r.stream().synchronize().and_then(|()| r.barrier()).unwrap();
            let paths = r.scope(|scope| {
                let mut requests = Vec::new();
                for (nth, buf) in bufs.iter_mut().enumerate() {
                    match (nth == 5 && r.rank() == late, sending) {
                        (true, true) => add_later(buf, &other, 0, millis(100)),
                        (true, false) => add_later(&mut other, buf, 0, millis(100)),
                        (false, _) => {}
                    }
                    requests.push(match sending {
                        true => scope.isend(buf.all(), 1, 0),
                        false => scope.irecv(buf.all(), 0, 0),
                    });
                }
                requests.into_iter().map(|it| Ok(it.wait()?.path)).collect()
            });
            let paths: Vec<_> = paths.unwrap();
            // A send goes eagerly only if its buffer was ready from the start.
            assert!(len > 8 || paths[..5] == [Some(Path::ShmEager); 5], "{paths:?}");
            (0..)
                .zip(&bufs)
                .for_each(|(nth, buf)| buf.check(if (nth, late) == (5, 0) { 99 } else { nth }));
            other.check(if !sending && late == 1 { 15 } else { 99 });
        }
    });
}

/// The buffers of kernel, exchange, kernel on one stream.
struct Stage {
    input: Buf,
    out: Buf,
    back: Buf,
    result: Buf,
}

impl Stage {
    fn new(r: &Rank, Lane { from, to, len }: Lane, seed: u64) -> Self {
        let input = r.source(Device, len, 2 * seed + r.rank() as u64);
        Self { input, out: r.sink(from, len), back: r.sink(to, len), result: r.sink(Device, len) }
    }

    fn produce(&mut self, delay: Duration) {
        add_later(&mut self.out, &self.input, 0, delay);
    }

    fn list<'a>(&'a mut self, batch: &mut rankwire::Batch<'_, 'a>, peer: usize, tag: u32) {
        batch.send(self.out.all(), peer, tag);
        batch.recv(self.back.all(), peer, tag);
    }

    /// Uses what came, and overwrites what went.
    fn consume(&mut self) {
        add_later(&mut self.result, &self.back, 0, AT_ONCE);
        add_later(&mut self.out, &self.back, 0, AT_ONCE);
    }

    #[track_caller]
    fn check(&self, peer: usize, seed: u64) {
        for buf in [&self.back, &self.result, &self.out] {
            buf.check(2 * seed + peer as u64);
        }
    }
}

fn first_use_of_each_path_while_a_stream_is_parked(backend: Backend) {
    run(backend.job(2), |r| {
        r.over(Link::MAIN, |r| {
            let mut stages: Vec<_> = lanes(r).map(|lane| (lane, Stage::new(r, lane, 1))).collect();
            // A layout needs the gather kernel, which has not been launched yet either.
            let odd = rankwire::Layout::strided(0, 8, &[(100_000, 16)]).unwrap();
            let (mut from, mut to) = (r.source(Device, 1_600_000, 7), r.sink(Device, 1_600_000));
            r.case("queueing");
            r.barrier().unwrap();
            let mut batches = Vec::new();
            for (_, stage) in &mut stages {
                stage.produce(millis(10));
                batches.push(r.enqueue(|batch| stage.list(batch, r.peer(), 0)).unwrap());
                stage.consume();
            }
            r.enqueue(|batch| {
                batch.send(odd.over(from.all()), r.peer(), 1);
                batch.recv(odd.over(to.all()), r.peer(), 1);
            })
            .unwrap();
            // Only the progress thread can release the stream.
            r.case("waiting for the stream");
            r.stream().synchronize().unwrap();
            r.synchronize().unwrap();
            for ((lane, stage), batch) in stages.iter().zip(batches) {
                r.case(format!("checking {lane:?}"));
                stage.check(r.peer(), 1);
                for status in batch.wait().unwrap() {
                    assert_eq!(status.bytes, lane.len);
                    if lane.len > EAGER {
                        r.check_path(status, r.peer(), *lane);
                    }
                }
            }
            let mut expected = pattern(7, to.len());
            expected.chunks_mut(16).for_each(|pair| pair[8..].fill(BLANK));
            to.check_equals(&expected);
        });
    });
}

fn sixty_four_streams(backend: Backend) {
    run(backend.job(2), |r| {
        let device = backend.open();
        r.over(Link::MAIN, |r| {
            for together in [false, true] {
                r.case(format!("all in one batch: {together}"));
                let stage = |index: u64| {
                    let memory = [Device, Pool][index as usize / 3 % 2];
                    let len = [64, 20 * KIB, 300 * KIB][index as usize % 3];
                    let lane = Lane { from: memory, to: memory, len };
                    (Stage::new(&r.on(device.stream().unwrap()), lane, index), index as u32)
                };
                let mut stages: Vec<_> = (0..64).map(stage).collect();
                if together {
                    // Within a batch the two ranks need not agree on an order.
                    if r.rank() == 1 {
                        stages.reverse();
                    }
                    stages.iter_mut().for_each(|(stage, _)| stage.produce(millis(1)));
                    let listed = stages.iter_mut();
                    r.enqueue(|batch| listed.for_each(|(it, tag)| it.list(batch, r.peer(), *tag)))
                        .unwrap();
                    stages.iter_mut().for_each(|(stage, _)| stage.consume());
                } else {
                    for (stage, tag) in &mut stages {
                        stage.produce(millis(1));
                        r.enqueue(|batch| stage.list(batch, r.peer(), *tag)).unwrap();
                        stage.consume();
                    }
                }
                r.synchronize().unwrap();
                stages.iter().for_each(|(stage, tag)| stage.check(r.peer(), u64::from(*tag)));
            }
        });
    });
}

fn thousands_of_batches_queued_ahead(backend: Backend) {
    const BATCHES: usize = 5000;
    run(backend.job(2).alone(), |r| {
        let len = 20 * KIB;
        let (mut here, mut there) = (r.source(Device, len, r.rank() as u64), r.sink(Device, len));
        // Rank 0 runs as far ahead as the driver lets it.
        std::thread::sleep(millis(300 * r.rank() as u64));
        for index in 0..BATCHES {
            r.case(format!("queueing batch {index}"));
            r.enqueue(|batch| {
                batch.send(here.all(), r.peer(), 0);
                batch.recv(there.all(), r.peer(), 0);
            })
            .unwrap();
            match index % 25 {
                0 => add_later(&mut here, &there, 1, AT_ONCE),
                _ => std::mem::swap(&mut here, &mut there),
            }
        }
        r.case("synchronize");
        r.synchronize().unwrap();
        here.check_equals(&added(pattern(r.rank() as u64, len), (BATCHES / 25) as u8));
        assert_eq!(r.stats().received(Path::CudaIpc).messages, BATCHES as u64);
    });
}

fn a_failure_poisons_the_stream_until_it_is_reported(backend: Backend) {
    run(backend.job(2), |r| {
        r.over(Link::MAIN, |r| {
            for lane in lanes(r).filter(|lane| lane.from == lane.to) {
                r.case(format!("{lane:?}"));
                let (mut short, mut buf) = (r.sink(lane.to, 10), r.sink(lane.to, lane.len));
                if r.rank() == 0 {
                    let mut healthy = r.on(backend.open().stream().unwrap()).source(Device, 100, 4);
                    let truncated = r.enqueue(|batch| batch.recv(short.all(), 1, 0)).unwrap();
                    let queued = r.enqueue(|batch| batch.send(buf.all(), 1, 1)).unwrap();
                    r.enqueue(|batch| batch.recv(buf.all(), 1, 4)).unwrap();
                    assert!(!r.synchronize_until(in_millis(5)).unwrap());
                    let truncated = truncated.wait_until(in_millis(5)).unwrap_err();
                    r.barrier().unwrap();
                    r.stream().synchronize().unwrap();
                    fails(truncated.wait(), ErrorKind::Truncated, &[]);
                    fails(queued.wait(), ErrorKind::Truncated, &["earlier transfer"]);
                    fails(r.send(buf.all(), 1, 2), ErrorKind::Truncated, &["earlier transfer"]);
                    r.send(healthy.all(), 1, 3).unwrap();
                    fails(r.synchronize(), ErrorKind::Truncated, &["rank 1"]);
                    short.check(3);
                } else {
                    let (mut source, mut sink) =
                        (r.source(lane.from, lane.len, 3), r.sink(Device, 100));
                    r.barrier().unwrap();
                    r.send(source.all(), 0, 0).unwrap();
                    // The failure travels on, in place of whatever the stream made of the garbage.
                    r.enqueue(|batch| batch.recv(buf.all(), 0, 1)).unwrap();
                    r.stream().synchronize().unwrap();
                    fails(r.synchronize(), ErrorKind::PeerFailed, &["rank 0"]);
                    fails(r.recv(buf.all(), 0, 2), ErrorKind::PeerFailed, &["rank 0"]);
                    r.recv(sink.all(), 0, 3).unwrap();
                    sink.check(4);
                    // Its receive failed before it was sent.
                    fails(
                        r.ssend(source.all(), 0, 4),
                        ErrorKind::PeerFailed,
                        &["earlier transfer"],
                    );
                }
                r.synchronize().unwrap();
                r.pass(0, lane, 5);
            }
        });
    });
}

#[test]
fn a_batch_with_a_bad_entry_queues_nothing() {
    job(1).run(|r| {
        let mut buf = r.source(Device, 100, 1);
        let view = buf.all();
        let with_host = r.enqueue(|batch| {
            batch.send(&view, 0, 0);
            batch.send("host", 0, 0);
        });
        fails(with_host, ErrorKind::InvalidBuffer, &["operation 1", "no stream"]);
        fails(r.enqueue(|batch| batch.send(&view, 1, 0)), ErrorKind::InvalidRank, &["rank 1"]);
        assert_eq!(r.enqueue(|_| ()).unwrap().wait().unwrap(), []);
        r.synchronize().unwrap();
        assert_eq!(r.probe_until(0, 0, in_millis(20)).unwrap(), None);
    });
}

#[test]
fn copies_that_stand_still_behind_a_parked_stream_are_reported() {
    let pass = |r: &Rank| {
        let mut buf = r.sink(Device, 8);
        r.enqueue(|batch| batch.recv(buf.all(), r.rank(), 0)).unwrap();
        std::thread::sleep(Duration::from_secs(6 * r.rank() as u64));
        r.send(pattern(1, 8), r.rank(), 0).and_then(|()| r.synchronize()).unwrap();
        buf.check(1);
    };
    // Rank 0's copy is stuck. Rank 1 only waits as long for its message.
    let plan = job(2).with(|job| job.rank_env(0, FAULT, "slow:8000000"));
    plan.run(pass).inspect(|outcome| {
        assert!(
            outcome.stderr(0).contains("first launch of a kernel") && outcome.stderr(1).is_empty()
        );
    });
}
