//! Device errors in mid-transfer, which the emulated device can be made to have.

use rankwire::{ErrorKind, Layout};

use crate::support::Memory::{Device, Pool};
use crate::support::*;

#[test]
fn a_failed_copy_fails_the_transfer_at_both_ends() {
    // The link, the memory and length, the sender, and which copy of which rank fails.
    let mut cases = vec![(Link::Shm, Device, MIB, 0, (0, 1)), (Link::Shm, Device, MIB, 1, (0, 1))];
    for link in [Link::Shm, Link::Ofi] {
        cases.push((link, Device, 100, 0, (0, 1)));
    }
    for (link, memory, len) in
        [(Link::NoIpc, Device, 8 * MIB), (Link::Rails, Device, 8 * MIB), (Link::Shm, Pool, RING)]
    {
        let last = len.div_ceil(MIB);
        cases.extend([(0, 3), (0, last), (1, 3), (1, last)].map(|it| (link, memory, len, 0, it)));
    }
    for (link, memory, len, sender, (faulty, copy)) in cases {
        job(2).with(|job| job.rank_env(faulty, FAULT, format!("copy:{copy}"))).run(|r| {
            r.over_with(
                [link],
                |config| config.chunk_size(MIB as u64),
                |r| {
                    let (sending, lane) =
                        (r.rank() == sender, Lane { from: memory, to: memory, len });
                    r.case(format!(
                        "{lane:?} from rank {sender}, copy {copy} of rank {faulty} fails"
                    ));
                    let mut buf = r.end_of(sending, lane, 1);
                    expect_fault(r, faulty, r.transfer(sending, buf.all()));
                    buf.check_guards();
                    r.await_empty_pools();
                    r.pass(sender, lane, 2);
                },
            );
        });
    }
}

#[track_caller]
fn expect_fault(r: &Rank, faulty: usize, result: rankwire::Result<rankwire::Status>) {
    let kind = if r.rank() == faulty { ErrorKind::Device } else { ErrorKind::PeerFailed };
    assert_eq!(fails(result, kind, &["a device copy"]).peer(), Some(r.peer()));
}

#[test]
fn a_failed_packing_copy_is_never_reported_as_success() {
    for (faulty, copy) in [(0, 1), (0, 3), (1, 2), (1, 5)] {
        job(2).with(|job| job.rank_env(faulty, FAULT, format!("copy:{copy}"))).run(|r| {
            r.over_with(
                [Link::NoIpc],
                |config| config.chunk_size(MIB as u64),
                |r| {
                    r.case(format!("copy {copy} of rank {faulty} fails"));
                    // Four chunks: the sender packs first, and the receiver unpacks fifth.
                    let backwards = Layout::pages(4 * KIB, (0..1024).rev()).unwrap();
                    let (sending, lane) =
                        (r.rank() == 0, Lane { from: Device, to: Device, len: 4 * MIB });
                    let mut buf = r.end_of(sending, lane, 1);
                    expect_fault(r, faulty, r.transfer(sending, backwards.over(buf.all())));
                    // Where later work rested on the failed copy, the device stays out of use.
                    match r.transfer(sending, backwards.over(buf.all())) {
                        Ok(_) => buf.check(1),
                        failed => expect_fault(r, faulty, failed),
                    }
                    buf.check_guards();
                },
            );
        });
    }
}

#[test]
fn a_kernel_that_fails_takes_its_transfers_with_it() {
    for (faulty, len) in [(0, 100), (0, MIB), (1, MIB)] {
        job(2).run(|r| {
            let sending = r.rank() == 0;
            let mut buf = r.end_of(sending, Lane { from: Device, to: Device, len }, 1);
            if r.rank() == faulty {
                let kernel = || {
                    std::thread::sleep(millis(50));
                    panic!("a bad kernel")
                };
                r.stream().launch_emulated(kernel).unwrap();
            }
            // The second time, the device has failed before the call.
            for _ in 0..2 {
                let kind =
                    if r.rank() == faulty { ErrorKind::Device } else { ErrorKind::PeerFailed };
                fails(r.transfer(sending, buf.all()), kind, &["a bad kernel"]);
            }
            let mut bytes = [r.rank() as u8];
            r.sendrecv(&bytes.clone(), r.peer(), 0, &mut bytes, r.peer(), 0).unwrap();
            assert_eq!(bytes, [r.peer() as u8]);
        });
    }
}
