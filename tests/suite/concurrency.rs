//! Many threads on one communicator, futures, and progress with no caller.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use rankwire::{Done, Path, Source};

use crate::support::Memory::{Device, Host, Pool};
use crate::support::*;

on_each_device!(many_threads_share_a_communicator, futures_on_tokio);

fn many_threads_share_a_communicator(backend: Backend) {
    backend.job(2).run(|r| {
        r.over(Link::MAIN, |r| {
            r.case("eight threads");
            let work = |tag: u32| {
                let r = r.on(backend.open().stream().unwrap());
                let memory = [Host, Device, Pool][tag as usize % 3];
                let (mut source, mut sink) = (r.source(memory, MIB, 0), r.sink(memory, MIB));
                for round in 0..24 {
                    let len = [8, 5000, 100 * KIB, MIB][round % 4];
                    let seed = |rank| (round * 16 + tag as usize * 2 + rank) as u64;
                    source.fill(seed(r.rank()), len);
                    let (from, to) = (source.first(len), sink.first(len));
                    r.sendrecv(from, r.peer(), tag, to, Source::Any, tag).unwrap();
                    assert_pattern(&sink.read_first(len), seed(r.peer()));
                }
                sink.check_guards();
            };
            thread::scope(|threads| (0..8).for_each(|tag| _ = threads.spawn(move || work(tag))));
        });
    });
}

#[test]
fn threads_that_compete_get_each_message_once() {
    const EACH: usize = 300;
    job(2).run(|r| {
        r.over(Link::HOST, |r| {
            let got: Vec<_> = (0..4 * EACH).map(|_| AtomicUsize::new(0)).collect();
            let work = |thread: usize| {
                for index in thread * EACH..(thread + 1) * EACH {
                    if r.rank() == 0 {
                        r.send(vec![index; 1 + index % 7 * 500], 1, 0).unwrap();
                        continue;
                    }
                    let values = r.mprobe(0, 0).unwrap().recv_vec::<usize>().unwrap();
                    assert_eq!(values, vec![values[0]; 1 + values[0] % 7 * 500]);
                    assert_eq!(got[values[0]].fetch_add(1, Ordering::Relaxed), 0);
                }
            };
            thread::scope(|threads| (0..4).for_each(|it| _ = threads.spawn(move || work(it))));
        });
    });
}

#[test]
fn a_sleeping_thread_is_woken_by_its_own_rank() {
    job(2).run(|r| {
        r.over(Link::HOST, |r| {
            thread::scope(|threads| {
                let waiters = [0, 1, 2].map(|tag| {
                    threads.spawn(move || r.mprobe(r.rank(), tag).unwrap().recv_vec().unwrap())
                });
                for (tag, waiter) in waiters.into_iter().enumerate().rev() {
                    thread::sleep(millis(30));
                    r.send(pattern(tag as u64, 1 + tag * MIB), r.rank(), tag as u32).unwrap();
                    assert_pattern(&waiter.join().unwrap(), tag as u64);
                }
            });
        });
    });
}

fn futures_on_tokio(backend: Backend) {
    backend.job(2).run(|r| {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
        r.over(Link::MAIN, |r| {
            r.case("sixteen tasks");
            let task = |tag: u32| {
                let (r, len) = (r.clone(), [16, 200 * KIB][tag as usize % 2]);
                let seed = move |rank| u64::from(tag) * 2 + rank as u64;
                let mut device = r.stream().upload(&pattern(seed(r.rank()), len)).unwrap();
                runtime.spawn(async move {
                    // The bytes go there and back, through the host, five times.
                    let mut host = vec![0u8; len];
                    for _ in 0..5 {
                        let (sent, got) = tokio::join!(
                            r.isend(device, r.peer(), tag),
                            r.irecv(host, r.peer(), tag)
                        );
                        (device, host) = (sent.into_result()?.0, got.into_result()?.0);
                        assert_pattern(&host, seed(r.peer()));
                        device.write(0, &vec![0; len])?;
                        let (got, sent) = tokio::join!(
                            r.irecv(device, r.peer(), tag),
                            r.isend(host, r.peer(), tag)
                        );
                        (device, host) = (got.into_result()?.0, sent.into_result()?.0);
                    }
                    rankwire::Result::<()>::Ok(())
                })
            };
            for task in (0..16).map(task).collect::<Vec<_>>() {
                runtime.block_on(task).unwrap().unwrap();
            }
        });
    });
}

#[test]
fn select_and_timeouts_lose_no_message() {
    job(2).run(|r| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        r.over(Link::HOST, |r| {
            if r.rank() == 0 {
                r.barrier().unwrap();
                return r.send(pattern(1, MIB), 1, 0).unwrap();
            }
            runtime.block_on(async {
                for _ in 0..20 {
                    tokio::select! {
                        done = r.irecv(vec![0u8; MIB], 0, 0) => panic!("{:?}", done.result),
                        () = tokio::time::sleep(millis(1)) => {}
                    }
                }
                let mut kept = r.irecv(vec![0u8; MIB], 0, 0);
                assert!(tokio::time::timeout(millis(5), &mut kept).await.is_err());
                r.barrier().unwrap();
                let Done { buf, result } = loop {
                    if let Ok(done) = tokio::time::timeout(millis(1), &mut kept).await {
                        break done;
                    }
                };
                assert_eq!(result.unwrap().bytes, MIB);
                assert_pattern(&buf, 1);
            });
        });
    });
}

/// Calls into the library as it wakes, which deadlocks if a lock is held.
struct Unpark(Thread, rankwire::Comm);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        drop(self.1.stats());
        self.0.unpark();
    }
}

pub fn block_on<T>(r: &Rank, future: impl Future<Output = T>) -> T {
    let waker = Waker::from(Arc::new(Unpark(thread::current(), r.world.clone())));
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn futures_on_a_minimal_executor() {
    job(2).run(|r| {
        r.over(Link::HOST, |r| {
            for seed in 0..60 {
                let len = [0, 100, MIB][seed as usize % 3];
                let mut request = match r.rank() == seed as usize % 2 {
                    true => r.issend(pattern(seed, len), r.peer(), 0),
                    false => r.irecv(vec![0u8; len], r.peer(), 0),
                };
                // Only the latest waker counts.
                let early = pin!(&mut request).poll(&mut Context::from_waker(Waker::noop()));
                let done = if let Poll::Ready(done) = early { done } else { block_on(r, request) };
                assert_pattern(&done.into_result().unwrap().0, seed);
            }
        });
    });
}

#[test]
fn a_transfer_ends_while_both_callers_do_something_else() {
    const LEN: usize = 64 * MIB;
    job(2).run(|r| {
        for background in [true, false] {
            r.over_with(
                Link::HOST,
                |config| config.background(background),
                |r| {
                    r.case(format!("background: {background}"));
                    let path =
                        if r.link == Link::Shm { Path::ShmPipeline } else { Path::OfiDirect };
                    let request = match r.rank() {
                        0 => r.isend(pattern(1, LEN), 1, 0),
                        _ => r.irecv(vec![0u8; LEN], 0, 0),
                    };
                    // Reading the counters makes no progress.
                    while r.stats().sent(path).messages + r.stats().received(path).messages == 0 {
                        thread::sleep(millis(5));
                    }
                    assert_pattern(&request.wait().into_result().unwrap().0, 1);
                },
            );
        }
    });
}
