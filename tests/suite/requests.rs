//! Waiting, testing, cancelling and dropping requests, and scopes that fail.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rankwire::{
    Error, ErrorKind, Request, test_all, test_any, wait_all, wait_all_until, wait_any,
    wait_any_until,
};

use crate::support::*;

on_each_device!(a_cancel_either_works_or_loses_nothing, a_failing_scope_withdraws_its_requests);

#[test]
fn waiting_and_testing_for_one_any_and_all() {
    job(2).run(|r| {
        r.over(Link::HOST, |r| {
            let lens = [8, MIB, 100];
            if r.rank() == 0 {
                for tag in [1, 2, 0] {
                    r.barrier().unwrap();
                    r.send(pattern(tag.into(), lens[tag as usize]), 1, tag).unwrap();
                }
                return;
            }
            let mut requests: Vec<_> = lens
                .into_iter()
                .zip(0..)
                .map(|(len, tag)| r.irecv(vec![0u8; len], 0, tag))
                .collect();
            assert_eq!((test_any(&requests), test_all(&requests)), (None, false));
            assert_eq!(wait_any_until(&requests, in_millis(5)), None);
            assert!(requests[0].result().is_none());

            r.barrier().unwrap();
            assert_eq!(wait_any(&requests), Some(1));
            assert_eq!(requests[1].result().unwrap().unwrap().bytes, MIB);
            assert!(requests[1].test() && !wait_all_until(&requests, in_millis(5)));
            assert_pattern(&requests.remove(1).wait().buf, 1);

            r.barrier().unwrap();
            while test_any(&requests).is_none() {}
            assert_eq!(test_any(&requests), Some(1));
            let deadline = in_millis(20);
            let first = requests.remove(0).wait_until(deadline).unwrap_err();
            assert!(std::time::Instant::now() >= deadline);
            requests.insert(0, first);

            r.barrier().unwrap();
            assert!(wait_all_until(&requests, in_millis(60_000)) && test_all(&requests));
            wait_all(requests)
                .iter()
                .zip([0, 2])
                .for_each(|(it, seed)| assert_pattern(&it.buf, seed));
            let none: [Request<Vec<u8>>; 0] = [];
            assert_eq!((wait_any(&none), test_all(&none)), (None, true));
        });
    });
}

#[test]
fn one_wait_covers_two_worlds() {
    job(2).run(|r| {
        r.over([Link::Ofi], |other| {
            if r.rank() == 0 {
                other.ssend(pattern(1, MIB), 1, 0).unwrap();
                return r.barrier().unwrap();
            }
            let requests = [r, other].map(|world| world.irecv(vec![0u8; MIB], 0, 0));
            assert_eq!(wait_any(&requests), Some(1));
            let [idle, done] = requests;
            assert_pattern(&done.wait().buf, 1);
            drop(idle);
            r.barrier().unwrap();
        });
    });
}

#[test]
fn every_kind_of_host_buffer() {
    job(1).run(|r| {
        let shared: Arc<[u8]> = Arc::from(*b"four");
        let sends = (r.isend(shared.clone(), 0, 0), r.isend(String::from("five!"), 0, 0));
        r.send(&[1.5f64, 2.5][..], 0, 0).unwrap();
        let boxed: Box<[u8]> = Box::new([0; 4]);
        assert_eq!(*r.irecv(boxed, 0, 0).wait().buf, *b"four");
        assert_eq!(r.irecv(vec![b'.'; 6], 0, 0).wait().buf, b"five!.");
        let mut values = [0f64; 3];
        assert_eq!(r.recv(&mut values, 0, 0).unwrap().count::<f64>(), 2);
        assert_eq!(values, [1.5, 2.5, 0.0]);
        assert!(Arc::ptr_eq(&sends.0.wait().buf, &shared));
        assert_eq!(sends.1.wait().buf, "five!");
    });
}

fn a_cancel_either_works_or_loses_nothing(backend: Backend) {
    backend.job(2).run(|r| {
        r.over(Link::MAIN, |r| {
            let sending = r.rank() == 0;
            for lane in r.link.lanes() {
                let mut buf = r.end_of(sending, lane, 1);
                // Starts this rank's half, and perhaps cancels it after `delay`.
                let attempt = |buf: &mut Buf, delay: Option<u64>| {
                    r.scope(|s| {
                        let pending = match sending {
                            true => s.issend(buf.all(), 1, 0),
                            false => s.irecv(buf.all(), 0, 0),
                        };
                        if let Some(micros) = delay {
                            std::thread::sleep(std::time::Duration::from_micros(micros));
                            pending.test();
                            pending.cancel();
                        }
                        pending.wait()
                    })
                };
                for canceller in 0..2 {
                    r.case(format!("{lane:?}, rank {canceller} cancels alone"));
                    if r.rank() == canceller {
                        fails(attempt(&mut buf, Some(0)), ErrorKind::Cancelled, &[]);
                    }
                    r.barrier().unwrap();
                    assert_eq!(r.try_probe(r.peer(), 0).unwrap(), None);
                    r.barrier().unwrap();
                }
                buf.check_first(1, if sending { lane.len } else { 0 });
                for round in 0..6 {
                    r.case(format!("{lane:?}, race {round}"));
                    let racing = r.rank() == round as usize % 2;
                    r.barrier().unwrap();
                    if let Err(error) = attempt(&mut buf, racing.then_some(round / 2 * 300)) {
                        assert!(racing && error.kind() == ErrorKind::Cancelled, "{error}");
                        attempt(&mut buf, None).unwrap();
                    }
                    if !sending {
                        buf.check(1);
                        buf.clear();
                    }
                }
            }
        });
    });
}

fn a_failing_scope_withdraws_its_requests(backend: Backend) {
    backend.job(2).run(|r| {
        r.over(Link::MAIN, |r| {
            for (lane, way) in r.link.lanes().into_iter().zip((0..3).cycle()) {
                r.case(format!("{lane:?}, way {way}"));
                if r.rank() == 0 {
                    let (mut out, mut back) =
                        (r.source(lane.from, lane.len, 1), r.sink(lane.to, 10));
                    let failing = AssertUnwindSafe(|| {
                        r.scope(|s| {
                            s.issend(out.all(), 1, 0);
                            s.irecv(back.all(), 1, 0);
                            // The peer has reserved the message by then.
                            r.barrier()?;
                            match way {
                                0 => return Err(Error::other("the program's own")),
                                1 => std::panic::resume_unwind(Box::new(())),
                                _ => s.isend("", 2, 0),
                            };
                            Ok(())
                        })
                    });
                    let kind = catch_unwind(failing).ok().map(|result| result.unwrap_err().kind());
                    assert_eq!(
                        kind,
                        [Some(ErrorKind::Other), None, Some(ErrorKind::InvalidRank)][way]
                    );
                    out.fill(2, lane.len);
                    r.barrier().unwrap();
                    r.barrier().unwrap();
                    back.check_first(0, 0);
                } else {
                    let (message, mut sink) = (r.mprobe(0, 0).unwrap(), r.sink(lane.to, lane.len));
                    r.barrier().unwrap();
                    r.barrier().unwrap();
                    fails(message.recv(sink.all()), ErrorKind::PeerFailed, &["rank 0", "withdrew"]);
                    sink.check_first(0, 0);
                    r.barrier().unwrap();
                }
                r.pass(1, lane, 3);
            }
        });
    });
}

#[test]
fn dropped_and_forgotten_requests() {
    job(2).run(|r| {
        r.over(Link::HOST, |r| {
            let (mut bytes, source) = (vec![0u8; MIB], Arc::<[u8]>::from(pattern(1, MIB)));
            if r.rank() == 0 {
                drop(r.isend(source.clone(), 1, 0));
                std::mem::forget(r.isend(pattern(2, MIB), 1, 0));
                r.barrier().unwrap();
                (3..7).for_each(|seed| r.send(pattern(seed, MIB), 1, 1).unwrap());
                r.barrier().unwrap();
                while Arc::strong_count(&source) > 1 {
                    r.try_probe(1, 0).unwrap();
                }
                return;
            }
            // Unmatched, so it takes nothing.
            drop(r.irecv(vec![0u8; MIB], 0, 1));
            r.barrier().unwrap();
            for seed in [1, 2] {
                r.recv(&mut bytes, 0, 0).unwrap();
                assert_pattern(&bytes, seed);
            }
            // Each of these consumes a message, into memory that must not have been given away.
            r.probe(0, 1).unwrap();
            drop(r.irecv(vec![0u8; MIB], 0, 1));
            std::mem::forget(r.irecv(vec![0u8; MIB], 0, 1));
            let bystanders = [pattern(9, MIB), pattern(9, MIB)];
            r.scope(|s| Ok(_ = std::mem::ManuallyDrop::new(s.irecv(&mut bytes, 0, 1)))).unwrap();
            assert_pattern(&bytes, 5);
            r.recv(&mut bytes, 0, 1).unwrap();
            assert_pattern(&bytes, 6);
            bystanders.iter().for_each(|bytes| assert_pattern(bytes, 9));
            r.barrier().unwrap();
        });
    });
}

#[test]
fn a_scope_reports_the_error_that_its_body_did_not_see() {
    job(1).run(|r| {
        let mut short = [0u8; 2];
        r.send("long", 0, 0).unwrap();
        fails(r.scope(|s| Ok(_ = s.irecv(&mut short, 0, 0))), ErrorKind::Truncated, &[]);
        r.send("long", 0, 0).unwrap();
        let seen = r.scope(|s| {
            let waiting = s.irecv(vec![0u8; 1], 0, 1).wait_until(in_millis(2)).unwrap_err();
            waiting.cancel();
            Ok(s.irecv(&mut short, 0, 0).wait())
        });
        fails(seen.unwrap(), ErrorKind::Truncated, &[]);
        assert_eq!(&short, b"lo");
    });
}
