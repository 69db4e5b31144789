//! Leaving the job: in good order, with leftovers, and by a panic.

use rankwire::{ErrorKind, Source};

use crate::support::*;

#[test]
fn leftovers_are_reported_at_both_ends() {
    job(2).run(|r| {
        for link in Link::HOST {
            let world = r.form(link, |config| config).world;
            if r.rank() == 0 {
                world.send("never received", 1, 7).unwrap();
                drop(world.isend(vec![0u8; MIB], 1, 8));
                world.barrier().unwrap();
                fails(world.shutdown(), ErrorKind::Leftovers, &["1 message(s) unsent", "rank 1"]);
            } else {
                world.barrier().unwrap();
                fails(world.shutdown(), ErrorKind::Leftovers, &["unreceived", "rank 0"]);
            }
        }
    });
}

#[test]
fn dropping_the_last_communicator_warns_of_leftovers() {
    job(1).launch(|| rankwire::init().unwrap().send("lost", 0, 3).unwrap()).expect_output("tag 3");
}

#[test]
fn a_second_shutdown_returns_only_after_the_first() {
    job(2).run(|r| {
        let world = r.form(Link::Shm, |config| config).world;
        if r.rank() == 1 {
            std::thread::sleep(millis(300));
            let mut bytes = vec![0; MIB];
            world.recv(&mut bytes, 0, 0).unwrap();
            return assert_pattern(&bytes, 1);
        }
        drop(world.isend(pattern(1, MIB), 1, 0));
        std::thread::scope(|threads| {
            for _ in 0..2 {
                threads.spawn(|| {
                    world.clone().shutdown().unwrap();
                    assert_eq!(world.stats().sent(rankwire::Path::ShmPipeline).messages, 1);
                });
            }
        });
    });
}

#[test]
fn a_waker_may_shut_down_during_a_shutdown() {
    struct Leave(rankwire::Comm);

    impl std::task::Wake for Leave {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.clone().shutdown().unwrap();
        }
    }

    job(1).run(|r| {
        let world = r.form(Link::Shm, |config| config).world;
        let waker = std::sync::Arc::new(Leave(world.clone())).into();
        let mut request = world.irecv(vec![0u8], 0, 0);
        let context = &mut std::task::Context::from_waker(&waker);
        assert!(std::pin::Pin::new(&mut request).poll(context).is_pending());
        world.shutdown().unwrap();
        fails(request.wait().result, ErrorKind::ShutDown, &[]);
    });
}

#[test]
fn shutdown_delivers_what_was_sent() {
    job(2).run(|r| {
        for link in Link::HOST {
            let world = r.form(link, |config| config).world;
            let lens = [8, 3 * MIB, 0, 5000].repeat(50).into_iter().take(60).zip(0..);
            if r.rank() == 0 {
                lens.for_each(|(len, seed)| drop(world.isend(pattern(seed, len), 1, 0)));
            } else {
                std::thread::sleep(millis(100));
                for (len, seed) in lens {
                    let bytes = world.mprobe(0, 0).unwrap().recv_vec().unwrap();
                    assert_same(&bytes, &pattern(seed, len), 0, "the message");
                }
            }
            world.shutdown().unwrap();
        }
    });
}

#[test]
fn waiting_for_a_rank_that_has_left_is_an_error() {
    job(2).run(|r| {
        for (link, met) in pairs(&[0, 1]).map(|(link, met)| (Link::HOST[link], met == 1)) {
            let world = r.form(link, |config| config).world;
            case(format!("{link:?}, with traffic before: {met}"));
            if met {
                world.barrier().unwrap();
            }
            if r.rank() == 0 {
                world.shutdown().unwrap();
                continue;
            }
            let left = |result: rankwire::Result<()>| {
                assert_eq!(fails(result, ErrorKind::PeerLeft, &["rank 0"]).peer(), Some(0));
            };
            left(world.recv(&mut [0u8; 8], 0, 0).map(drop));
            left(world.recv(&mut [0u8; 8], Source::Any, 0).map(drop));
            left(world.probe(0, 0).map(drop));
            left(world.send("small", 0, 0));
            left(world.send(vec![0u8; MIB], 0, 0));
            left(world.barrier());
            world.shutdown().unwrap();
        }
    });
}

#[test]
fn a_peer_hears_of_a_shutdown_that_begins_amid_a_burst() {
    job(2).run(|r| {
        let world = r.form(Link::Shm, |config| config).world;
        if r.rank() == 0 {
            let buffer = r.stream().upload(&[0u8; 8]).unwrap();
            let _open = [1, 2].map(|tag| world.irecv(vec![0u8], 1, tag));
            r.stream().launch_emulated(|| std::thread::sleep(millis(100))).unwrap();
            drop(world.isend(buffer, 1, 3));
            fails(world.shutdown(), ErrorKind::Leftovers, &["unsent"]);
        } else {
            fails(world.recv(&mut [0u8], 0, 4), ErrorKind::PeerLeft, &["rank 0"]);
            fails(world.shutdown(), ErrorKind::Leftovers, &["unreceived"]);
        }
    });
}

#[test]
fn calls_after_shutdown_are_errors() {
    job(2).run(|r| {
        for link in Link::HOST {
            let world = r.form(link, |config| config).world;
            let (other, mut device) = (world.dup(), r.sink(Memory::Device, 8));
            let pending = other.irecv(vec![1u8; 8], r.rank(), 0);
            world.send("reserved", r.rank(), 1).unwrap();
            let reserved = world.mprobe(r.rank(), 1).unwrap();
            std::thread::scope(|threads| {
                let blocked = threads.spawn(|| other.probe(r.rank(), 0));
                std::thread::sleep(millis(20));
                drop(world.shutdown());
                fails(blocked.join().unwrap(), ErrorKind::ShutDown, &[]);
            });
            let done = pending.wait();
            assert_eq!(done.buf, [1; 8]);
            fails(done.result, ErrorKind::ShutDown, &[]);
            fails(reserved.recv_vec::<u8>(), ErrorKind::ShutDown, &[]);
            fails(other.send("", r.peer(), 0), ErrorKind::ShutDown, &[]);
            fails(other.recv(device.all(), Source::Any, 0), ErrorKind::ShutDown, &[]);
            fails(other.enqueue(|it| it.send(device.all(), 0, 0)), ErrorKind::ShutDown, &[]);
            fails(other.barrier(), ErrorKind::ShutDown, &[]);
            other.shutdown().unwrap();
        }
    });
}

#[test]
fn a_further_batch_after_shutdown_is_refused_and_leaves_its_stream_running() {
    job(1).run(|r| {
        let world = r.form(Link::Shm, |config| config).world;
        let (mut out, mut into) = (r.source(Memory::Device, 8, 1), r.sink(Memory::Device, 8));
        let mut exchange = || {
            world.enqueue(|batch| {
                batch.recv(into.all(), 0, 0);
                batch.send(out.all(), 0, 0);
            })
        };
        exchange().unwrap().wait().unwrap();
        world.clone().shutdown().unwrap();
        fails(exchange(), ErrorKind::ShutDown, &[]);
        r.stream().synchronize().unwrap();
        into.check(1);
    });
}

#[test]
fn a_batch_that_races_with_shutdown_leaves_its_stream_running() {
    job(1).run(|r| {
        let (mut out, mut into) = (r.source(Memory::Device, 8, 1), r.sink(Memory::Device, 8));
        for _ in 0..40 {
            let world = r.form(Link::Shm, |config| config).world;
            let mut exchange = || {
                world.enqueue(|batch| {
                    batch.recv(into.all(), 0, 0);
                    batch.send(out.all(), 0, 0);
                })
            };
            exchange().unwrap().wait().unwrap();
            std::thread::scope(|threads| {
                // It may have leftovers.
                threads.spawn(|| drop(world.clone().shutdown()));
                let refusal = std::iter::repeat_with(exchange).find(Result::is_err).unwrap();
                fails(refusal, ErrorKind::ShutDown, &[]);
            });
            r.stream().synchronize().unwrap();
            into.check(1);
        }
    });
}

#[test]
fn shutdown_releases_a_parked_stream() {
    job(2).run(|r| {
        let (world, mut sink) =
            (r.form(Link::Shm, |config| config).world, r.sink(Memory::Device, MIB));
        world.enqueue(|batch| batch.recv(sink.all(), r.rank(), 0)).unwrap();
        fails(world.shutdown(), ErrorKind::Leftovers, &["stream-ordered"]);
        sink.check_first(0, 0);
    });
}

#[test]
fn a_panic_with_requests_pending_fails_the_job_and_shows() {
    for transport in ["auto", "ofi"] {
        let plan = job(2).env("RANKWIRE_TRANSPORT", transport).with(|job| job.expect_failure());
        let finished = plan.run(|r| {
            let (mut bytes, mut device) = (vec![0u8; MIB], r.sink(Memory::Device, MIB));
            let _owned =
                (r.irecv(vec![0u8; MIB], r.peer(), 1), r.isend(vec![0u8; MIB], r.peer(), 2));
            r.scope(|s| {
                s.irecv(&mut bytes, r.peer(), 3);
                s.isend(device.all(), r.peer(), 4);
                r.barrier()?;
                assert_eq!(r.rank(), 0, "the program's own mistake");
                Ok(())
            })
            .unwrap();
        });
        finished.expect_output("the program's own mistake").inspect(|outcome| {
            assert_eq!(outcome.code(), 101);
            assert!(outcome.failure().unwrap().contains("rank 1"), "{:?}", outcome.failure());
        });
    }
}
