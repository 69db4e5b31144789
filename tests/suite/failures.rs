//! Ranks that die, and ranks that only look dead.

use rankwire::{Config, ErrorKind, Source};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::Memory::{Device, Host};
use crate::support::process::{assert_prompt, die, die_after};
use crate::support::*;

on_each_device!(a_death_in_mid_transfer_on_every_path);

#[track_caller]
fn lost<T: std::fmt::Debug>(result: rankwire::Result<T>, rank: usize) {
    let error = fails(result, ErrorKind::PeerLost, &[&format!("rank {rank}")]);
    assert_eq!(error.peer(), Some(rank));
    assert_prompt();
}

fn a_death_in_mid_transfer_on_every_path(backend: Backend) {
    // Within one GPU the lower rank copies, so each of the two dies once.
    for victim in 0..2 {
        backend.job(3).heavy().with(|job| job.expect_failure_of(victim)).run(|r| {
            // A thousand round trips for each message.
            let crawling = |config: Config| config.chunk_size(16 * KIB as u64).depth(1);
            let worlds = [Link::Shm, Link::NoIpc, Link::Rails].map(|link| r.form(link, crawling));
            if r.rank() != 2 {
                exchange_until_death(&worlds, victim);
            }
            for world in worlds {
                world.await_empty_pools();
                let survivors = world.among([1 - victim, 2]);
                for (lane, seed) in world.link.lanes().into_iter().zip(0..) {
                    survivors.pass(seed as usize % 2, lane, seed);
                }
                world.finish();
            }
        });
    }
}

fn exchange_until_death(worlds: &[Rank], victim: usize) {
    let mut ends = Vec::new();
    for r in worlds {
        for lane in r.link.lanes().into_iter().filter(|lane| lane.len > EAGER) {
            let lane = Lane { len: RING, ..lane };
            ends.extend(
                [true, false].map(|sending| (r, lane, sending, r.end_of(sending, lane, 1))),
            );
        }
    }
    let r = &worlds[0];
    let mut parked = r.on(r.backend.open().stream().unwrap()).sink(Device, MIB);
    r.case("posting");
    let batch = r.enqueue(|batch| batch.recv(parked.all(), r.peer(), 1)).unwrap();
    let pair = |r: &Rank| r.subset([0, 1]).unwrap().barrier();
    pair(r).unwrap();
    let start = |(r, _, sending, buf): &mut (&Rank, Lane, bool, Buf)| {
        // SAFETY: `ends` is left alone until every request has been waited for.
        let raw = unsafe { buf.raw() }.already_synchronized();
        if *sending { r.isend(raw, r.peer(), 0) } else { r.irecv(raw, r.peer(), 0) }
    };
    let requests: Vec<_> = ends.iter_mut().map(start).collect();
    if r.rank() == victim {
        worlds.iter().chain(worlds).for_each(|r| pair(r).unwrap());
        die();
    }
    // The victim may die before its last message has left.
    worlds.iter().chain(worlds).for_each(|r| drop(pair(r)));

    r.case("waiting for the errors");
    let results: Vec<_> = requests.into_iter().map(|request| request.wait().result).collect();
    lost(batch.wait(), victim);
    lost(r.synchronize(), victim);
    assert!(results.iter().any(Result::is_err), "nothing was under way");
    // A GPU may finish one world's messages while another world's first copies are being set up.
    for r in worlds.iter().filter(|r| r.backend == Backend::Emulated) {
        let mut theirs = ends.iter().zip(&results).filter(|(end, _)| end.0.link == r.link);
        assert!(theirs.any(|(_, result)| result.is_err()), "{:?}: nothing was under way", r.link);
    }
    results.iter().filter(|result| result.is_err()).for_each(|it| lost(it.clone(), victim));
    for ((r, lane, sending, buf), result) in ends.iter().zip(results) {
        r.case(format!("{lane:?}, sending: {sending}"));
        if *sending || result.is_ok() { buf.check(1) } else { buf.check_guards() }
    }
    parked.check_first(0, 0);
}

#[test]
fn a_death_during_the_one_copy_of_a_direct_transfer() {
    for victim in 0..2 {
        job(2).env(FAULT, "slow:2000000").with(|job| job.expect_failure_of(victim)).run(|r| {
            let (mut source, mut sink) = (r.source(Device, MIB, 1), r.sink(Device, MIB));
            r.barrier().unwrap();
            if r.rank() == victim {
                die_after(millis(300));
            }
            let results = r.scope(|s| {
                let both = [s.isend(source.all(), r.peer(), 0), s.irecv(sink.all(), r.peer(), 0)];
                Ok(both.map(|pending| pending.wait()))
            });
            results.unwrap().into_iter().for_each(|result| lost(result, victim));
            sink.check_guards();
        });
    }
}

#[test]
fn every_call_on_an_idle_peer_fails_when_it_dies() {
    job(3).with(|job| job.expect_failure_of(1)).run(|r| {
        // The ranks have met in the first two worlds, and never in the others.
        let worlds = [Link::HOST; 2].concat().into_iter().map(|link| r.form(link, |config| config));
        let worlds: Vec<_> = worlds.collect();
        for world in &worlds[..2] {
            if r.rank() == 1 {
                world.send("last words", 0, 9).unwrap();
            }
            world.barrier().unwrap();
        }
        if r.rank() == 1 {
            std::thread::sleep(millis(300));
            die();
        }
        std::thread::scope(|threads| {
            for r in &worlds[..2] {
                threads.spawn(|| lost(r.recv(&mut [0u8; 8], 1, 0), 1));
                threads.spawn(|| lost(r.ssend("", 1, 0), 1));
                threads.spawn(|| lost(r.send(vec![0u8; MIB], 1, 0), 1));
                threads.spawn(|| lost(r.mprobe(1, 0), 1));
                let future = r.irecv(vec![0u8; 8], 1, 0);
                threads.spawn(|| lost(crate::concurrency::block_on(r, future).result, 1));
            }
        });
        for (index, r) in worlds.into_iter().enumerate() {
            r.case(format!("after the death, in world {index}"));
            lost(r.recv(&mut [0u8; 8], 1, 0), 1);
            lost(r.send("small", 1, 0), 1);
            assert_eq!(r.barrier().unwrap_err().peer(), Some(1));
            assert_eq!(r.split(0, 0).unwrap_err().peer(), Some(1));
            if r.rank() == 0 && index < 2 {
                assert_eq!(r.mprobe(1, 9).unwrap().recv_vec::<u8>().unwrap(), b"last words");
            }
            r.among([0, 2]).pass(0, Lane { from: Host, to: Host, len: MIB }, 1);
            r.finish();
        }
    });
}

#[test]
fn any_source_fails_once_for_each_death_and_always_when_nobody_is_left() {
    for link in [Link::Shm, Link::Mixed] {
        job(4).with(|job| job.expect_failure_of(2).expect_failure_of(3)).run(|first| {
            let r = first.form(link, |config| config);
            let (any, tell) =
                (|| r.irecv(vec![0u8; 5], Source::Any, 0), |to| first.send("", to, 0));
            if r.rank() != 0 {
                first.recv(&mut [0u8; 0], 0, 0).unwrap();
                if r.rank() != 1 {
                    die();
                }
                r.send("alive", 0, 0).unwrap();
                return r.finish();
            }
            let (pending, spared) = ([any(), any()], r.subset([0, 1]).unwrap());
            let elsewhere = spared.irecv(vec![0u8; 5], Source::Any, 0);
            tell(3).unwrap();
            pending.into_iter().for_each(|request| lost(request.wait().result, 3));
            assert_eq!(r.try_probe(Source::Any, 0).unwrap(), None);

            // With none pending, the next one hears of it.
            tell(2).unwrap();
            lost(r.probe(2, 0), 2);
            lost(any().wait().result, 2);
            assert!(!elsewhere.test(), "a communicator without the dead heard of them");

            let pending = [any(), any()];
            tell(1).unwrap();
            let [heard, unheard] = pending.map(|request| request.wait());
            assert_eq!(heard.into_result().unwrap().0, b"alive");
            for result in [unheard.result, elsewhere.wait().result, any().wait().result] {
                fails(result, ErrorKind::PeerLeft, &["rank 1"]);
            }
            r.finish();
        });
    }
}

#[test]
fn a_stopped_rank_is_not_declared_dead() {
    const LEN: usize = 32 * MIB;
    job(2).run(|r| {
        let impatient = |config: Config| config.link_timeout(millis(2000));
        let worlds = [Link::Shm, Link::Ofi, Link::Rails].map(|link| r.form(link, impatient));
        let mut pid = [0];
        r.sendrecv(&[std::process::id() as i32], r.peer(), 0, &mut pid, r.peer(), 0).unwrap();
        let signal = |signal| kill_process(Pid::from_raw(pid[0]).unwrap(), signal).unwrap();
        let bytes = std::sync::Arc::<[u8]>::from(pattern(1, LEN));
        let receives = worlds.each_ref().map(|r| r.irecv(vec![0u8; LEN], r.peer(), 0));
        worlds.iter().for_each(|r| r.barrier().unwrap());
        if r.rank() == 0 {
            signal(Signal::STOP);
        }
        let sends = worlds.each_ref().map(|r| r.isend(bytes.clone(), r.peer(), 0));
        if r.rank() == 0 {
            let ended = rankwire::wait_any_until(&sends, in_millis(7000));
            signal(Signal::CONT);
            assert_eq!(ended, None);
        }
        for (send, receive) in sends.into_iter().zip(receives) {
            send.wait().result.unwrap();
            assert_pattern(&receive.wait().into_result().unwrap().0, 1);
        }
        worlds.into_iter().for_each(Rank::finish);
    });
}
