//! The barrier, and communicators made from others.

use rankwire::{Comm, ErrorKind, Source, Tag};

use crate::support::*;

/// Passes each member's world rank round the ring, and checks who it came from.
fn check_ring(comm: &Comm, members: &[usize]) {
    let (rank, size) = (comm.rank(), comm.size());
    assert_eq!((0..size).map(|it| comm.world_rank(it).unwrap()).collect::<Vec<_>>(), members);
    let (before, mut heard) = ((rank + size - 1) % size, [usize::MAX]);
    let status = comm.sendrecv(&[members[rank]], (rank + 1) % size, 0, &mut heard, Source::Any, 0);
    assert_eq!((status.unwrap().source, heard), (before, [members[before]]));
    comm.barrier().unwrap();
}

#[test]
fn a_program_with_no_launcher_is_rank_0_of_1() {
    let world = rankwire::init().unwrap();
    assert_eq!((world.rank(), world.size(), world.local_rank()), (0, 1, 0));
    check_ring(&world, &[0]);
    fails(world.send("", 1, 0), ErrorKind::InvalidRank, &["rankwire run"]);
    world.shutdown().unwrap();
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_entered() {
    job(5).run(|r| {
        r.over([Link::Shm, Link::Mixed], |r| {
            let stray = r.irecv(vec![0u8; 64], Source::Any, Tag::Any);
            for late in 0..r.size() {
                let entered = std::env::temp_dir().join(format!("{:?}-{late}", r.link));
                if r.rank() == late {
                    std::thread::sleep(millis(30));
                    std::fs::write(&entered, "").unwrap();
                }
                match r.enter_barrier().wait_until(in_millis(5)) {
                    Ok(result) => result.unwrap(),
                    Err(barrier) => barrier.wait().unwrap(),
                }
                assert!(entered.exists());
            }
            assert!(!stray.test(), "a wildcard took a barrier's message");
            r.barrier().unwrap();
        });
    });
}

#[test]
fn duplicates_do_not_hear_each_other() {
    job(2).run(|r| {
        r.over(Link::HOST, |r| {
            let (first, second) = (r.dup(), r.dup());
            let comms = [r.world.clone(), first.dup(), first, second, r.subset([0, 1]).unwrap()];
            for len in [8, MIB] {
                let send = |(comm, seed): (&Comm, u64)| comm.isend(pattern(seed, len), r.peer(), 0);
                let sends: Vec<_> = comms.iter().zip(0..).map(send).collect();
                for (seed, comm) in comms.iter().enumerate().rev() {
                    let bytes = comm.mprobe(Source::Any, Tag::Any).unwrap().recv_vec().unwrap();
                    assert_pattern(&bytes, seed as u64);
                }
                assert!(rankwire::wait_all(sends).iter().all(|done| done.result.is_ok()));
            }
        });
    });
}

#[test]
fn split_and_subset() {
    job(7).run(|r| {
        r.over([Link::Mixed], |r| {
            let me = r.rank();
            let parity = r.split((me != 6).then_some(me as u32 % 2), -(me as i64)).unwrap();
            assert_eq!(parity.is_none(), me == 6);
            if let Some(comm) = parity {
                let members = [[4, 2, 0], [5, 3, 1]][me % 2];
                check_ring(&comm, &members);
                // Equal keys keep the parent's order.
                let inner = comm.split(u32::from(comm.rank() == 1), 0).unwrap().unwrap();
                let ends = [members[0], members[2]];
                check_ring(&inner, if comm.rank() == 1 { &members[1..2] } else { &ends });
            }
            for members in [&[6, 0, 3][..], &[3, 6, 0], &[1, 0]] {
                if members.contains(&me) {
                    check_ring(&r.subset(members.iter().copied()).unwrap(), members);
                }
            }
            check_ring(&r.split(u32::MAX, i64::MIN).unwrap().unwrap(), &[0, 1, 2, 3, 4, 5, 6]);
            assert_eq!((r.world_rank(7), r.node_of(7), r.local_rank()), (None, None, me));
        });
    });
}
