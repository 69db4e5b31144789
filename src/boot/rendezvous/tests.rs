use std::io::Write;
use std::net::TcpStream;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::wire::{Frame, Link};
use super::*;
use crate::boot::tests::{PATIENCE, gather_and_check};

fn host(size: usize) -> (Rendezvous, JobId) {
    Rendezvous::host("127.0.0.1:0", size).unwrap()
}

/// One exchange on another thread; yields its error's text, or nothing.
fn attempt(mut rendezvous: Rendezvous, timeout: Duration) -> JoinHandle<String> {
    thread::spawn(move || {
        rendezvous.allgather(b"", timeout).err().map(|error| error.to_string()).unwrap_or_default()
    })
}

fn refusal(id: &JobId, rank: usize) -> String {
    attempt(Rendezvous::join(id, rank).unwrap(), PATIENCE).join().unwrap()
}

#[test]
fn ranks_that_share_an_id_exchange_values_of_any_length() {
    for size in [1, 5] {
        let (first, id) = host(size);
        let id = id.to_string().parse().unwrap();
        let rest = (1..size).map(|rank| Rendezvous::join(&id, rank).unwrap());
        thread::scope(|scope| {
            for mut rank in rest.chain([first]) {
                scope.spawn(move || gather_and_check(&mut rank, &[0, 700, 300_000]));
            }
        });
    }
}

#[test]
fn every_rank_learns_who_is_missing_when_the_first_gives_up() {
    let (first, id) = host(4);
    let attempts = [
        attempt(first, PATIENCE),
        attempt(Rendezvous::join(&id, 2).unwrap(), Duration::from_secs(2)),
    ];
    for attempt in attempts {
        let error = attempt.join().unwrap();
        assert!(error.starts_with("ranks 1 and 3 did not join"), "{error}");
    }
}

#[test]
fn a_host_that_is_gone_or_idle_is_named() {
    let (_idle, id) = host(2);
    let waited = attempt(Rendezvous::join(&id, 1).unwrap(), Duration::from_millis(50));
    assert!(waited.join().unwrap().starts_with("rank 0 (at 127.0.0.1:"));

    let (mut first, id) = host(2);
    let mut second = Rendezvous::join(&id, 1).unwrap();
    let leaver = thread::spawn(move || gather_and_check(&mut first, &[1]));
    gather_and_check(&mut second, &[1]);
    leaver.join().unwrap();
    assert!(attempt(second, PATIENCE).join().unwrap().starts_with("lost rank 0"));
}

#[test]
fn strangers_are_turned_away_and_the_job_still_forms() {
    let (first, id) = host(2);
    let first = attempt(first, PATIENCE);
    let _silent = TcpStream::connect(id.address).unwrap();
    TcpStream::connect(id.address).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert!(refusal(&JobId { secret: [0; 16], ..id }, 1).contains("secret differs"));
    assert!(refusal(&JobId { size: 3, ..id }, 2).contains("expects 3 ranks"));
    assert_eq!(refusal(&id, 1), "");
    assert_eq!(first.join().unwrap(), "");
}

#[test]
fn a_rank_is_given_out_once() {
    let (first, id) = host(3);
    let first = attempt(first, PATIENCE);
    let twins = [1, 1].map(|rank| attempt(Rendezvous::join(&id, rank).unwrap(), PATIENCE));
    while !twins.iter().any(JoinHandle::is_finished) {
        thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(refusal(&id, 2), "");
    assert_eq!(first.join().unwrap(), "");
    let errors = twins.map(|twin| twin.join().unwrap()).concat();
    assert_eq!(errors, "this process was turned away: rank 1 is taken");
}

#[test]
fn a_host_without_the_secret_is_not_believed() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let id = JobId { address: listener.local_addr().unwrap(), size: 2, secret: [1; 16] };
    let guest = attempt(Rendezvous::join(&id, 1).unwrap(), PATIENCE);
    let link = Link::new(listener.accept().unwrap().0.into());
    for frame in [Frame::Challenge([2; 16]), Frame::Welcome([3; 32])] {
        link.send(&frame, Instant::now() + PATIENCE).unwrap();
    }
    assert!(guest.join().unwrap().contains("lacks the job's secret"));
}

#[test]
fn senseless_arguments_are_refused() {
    assert_eq!(Rendezvous::host("127.0.0.1:0", 0).unwrap_err().kind(), ErrorKind::InvalidRank);
    assert!(Rendezvous::host("0.0.0.0:0", 2).unwrap_err().to_string().contains("0.0.0.0"));
    let (_host, id) = host(2);
    for rank in [0, 2] {
        assert_eq!(Rendezvous::join(&id, rank).unwrap_err().kind(), ErrorKind::InvalidRank);
    }
    let text = id.to_string();
    assert_eq!(
        text[..text.len() - 1].parse::<JobId>().unwrap_err().kind(),
        ErrorKind::InvalidSetting
    );
    assert!(!format!("{id:?}").contains("secret"));
}

proptest! {
    #[test]
    fn a_frame_decodes_only_from_its_own_encoding(
        kind in 0..7u8,
        length in prop_oneof![Just(16u32), Just(32), Just(56), 0..80u32, any::<u32>()],
        body in prop::collection::vec(any::<u8>(), 0..80),
    ) {
        let bytes = [&b"rw1"[..], &[kind], &length.to_le_bytes(), &body].concat();
        match Frame::decode(&bytes, 64) {
            Ok(Some((frame, used))) => prop_assert_eq!(frame.encode(), &bytes[..used]),
            Ok(None) => prop_assert!(body.len() < length as usize && length <= 64),
            Err(error) => prop_assert_eq!(error.kind(), io::ErrorKind::InvalidData),
        }
    }
}
