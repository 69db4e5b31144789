//! Runs the real protocol over a seeded transport and memory. See `docs/protocol.md`.

mod accesses;
mod audit;
mod channels;
mod collective_model;
mod collectives;
mod devices;
mod faulty_peer;
mod job;
mod model;
mod network;
mod plan;
mod program;
mod rma;
mod space;
mod world;

use std::ops::Range;
use std::panic::{RefUnwindSafe, catch_unwind};

use self::accesses::Accesses;
use self::channels::Channels;
use self::job::Job;
use self::world::{Sight, Sights};
use super::credit::ENTRY_COST;
use super::matching::Unexpected;
use super::request::Arrival;
use super::wire::{Detour, Frame, Route};
use crate::{ErrorKind, Path};

/// One seed, which is then traced, or a range such as `0..1000000`.
const SEEDS: &str = "RANKWIRE_TEST_SEEDS";

const MAX_FAILURES: usize = 8;

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var(SEEDS).ok()?;
    let number = |word: &str| word.parse().unwrap_or_else(|_| panic!("{SEEDS} is not N or A..B"));
    Some(match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

/// Whether one seed is being replayed.
fn is_verbose() -> bool {
    chosen_seeds().is_some_and(|seeds| seeds.end == seeds.start + 1)
}

fn simulate(
    run: fn(Job) -> Sights,
    seeds: Range<u64>,
    with_faulty_peer: bool,
    expected: impl IntoIterator<Item = Sight>,
) {
    run_seeds(seeds, |seed| run(Job::new(seed, with_faulty_peer, is_verbose())), expected);
}

/// Runs the seeds, and unless the user chose them, checks that they reached all that is `expected`.
fn run_seeds(
    seeds: Range<u64>,
    run: impl Fn(u64) -> Sights + RefUnwindSafe,
    expected: impl IntoIterator<Item = Sight>,
) {
    let chosen = chosen_seeds();
    let (mut seen, mut failed) = (Sights::default(), Vec::new());
    for seed in chosen.clone().unwrap_or(seeds) {
        match catch_unwind(|| run(seed)) {
            Ok(sights) => sights.0.into_iter().for_each(|sight| seen.see(sight)),
            Err(_) => {
                let test = std::thread::current().name().unwrap_or("protocol::sim").to_owned();
                eprintln!("seed {seed} failed; replay it: {SEEDS}={seed} cargo test --lib {test}");
                failed.push(seed);
            }
        }
        if failed.len() == MAX_FAILURES {
            break;
        }
    }
    assert!(failed.is_empty(), "seeds {failed:?} failed");
    let missed: Vec<_> = expected.into_iter().filter(|sight| !seen.0.contains(sight)).collect();
    assert!(missed.is_empty() || chosen.is_some(), "no seed reached {missed:?}");
}

/// The kinds of frame from this one on belong to one-sided transfers and agents.
const ONE_SIDED: u8 = 28;

/// Except for these.
const CHANNELS: Range<u8> = 41..43;

fn frames(kinds: Range<u8>) -> impl Iterator<Item = Sight> {
    let is_kind = |&kind: &u8| Frame::decode(&[&[kind][..], &[0; 200]].concat()).is_some();
    kinds.filter(is_kind).map(Sight::Frame)
}

fn every_frame_and_route() -> impl Iterator<Item = Sight> {
    let routes =
        [Route::Staged, Route::Ring, Route::Network, Route::Push, Route::Pull, Route::GpuDirect];
    frames(0..ONE_SIDED).chain(routes.map(Sight::Route))
}

#[test]
fn honest_ranks_keep_every_promise() {
    use ErrorKind::*;
    let errors = [Truncated, Cancelled, PeerLost, PeerLeft, PeerFailed, Device, ShutDown];
    let detours = [Detour::TurnedOff, Detour::Broken, Detour::Unreachable, Detour::NotExportable];
    let others = [
        "a failed chunk",
        "an empty chunk",
        "a failed import",
        "a failed ring",
        "a refused registration",
        "a piece of a layout in place",
        "a head start after a send",
        "a head start after a receive",
        "a lagging settle",
        "a claimed message",
        "a use of revoked memory",
        "a write by a lost peer",
        "a shared spare past frozen ranks",
        "a private spare past frozen ranks",
        "a receive on the fast path",
        "a receive from a finalizing rank",
    ];
    let expected = every_frame_and_route()
        .chain(Path::ALL.iter().copied().filter(|&path| path != Path::OfiRma).map(Sight::Path))
        .chain(errors.map(Sight::Error))
        .chain(detours.map(Sight::Detour))
        .chain(others.map(Sight::Other));
    simulate(Job::run, 0..2000, false, expected);
}

#[test]
fn a_faulty_peer_harms_only_its_own_messages() {
    simulate(
        Job::run,
        0..1500,
        true,
        every_frame_and_route().chain([Sight::Error(ErrorKind::Protocol)]),
    );
}

#[test]
fn accesses_move_the_right_bytes_and_end() {
    use ErrorKind::*;
    let errors = [Refused, Cancelled, PeerLost, PeerLeft, PeerFailed, Device, ShutDown];
    let others = [
        "a notification",
        "a revoked key",
        "a stopped remote access",
        "a frozen peer evicted",
        "a use of revoked memory",
        "a write by a lost peer",
    ];
    let expected = frames(ONE_SIDED..CHANNELS.start)
        .chain(frames(CHANNELS.end..u8::MAX))
        .chain(Path::ALL.iter().copied().map(Sight::Path))
        .chain(errors.map(Sight::Error))
        .chain(others.map(Sight::Other));
    simulate(Accesses::run, 0..1000, false, expected);
}

#[test]
fn a_faulty_peer_harms_only_its_own_accesses() {
    simulate(
        Accesses::run,
        0..600,
        true,
        frames(ONE_SIDED..CHANNELS.start)
            .chain(frames(CHANNELS.end..u8::MAX))
            .chain([Sight::Error(ErrorKind::Protocol)]),
    );
}

#[test]
fn channels_move_each_part_when_it_is_ready() {
    use ErrorKind::*;
    let paths =
        [Path::ShmEager, Path::ShmPipeline, Path::CudaIpc, Path::OfiPipeline, Path::OfiDirect];
    let errors = [Cancelled, PeerLost, PeerFailed, Device].map(Sight::Error);
    simulate(
        Channels::run,
        0..1000,
        false,
        frames(CHANNELS).chain(paths.map(Sight::Path)).chain(errors),
    );
    simulate(Channels::run, 0..400, true, [Sight::Error(Protocol)]);
}

/// `docs/protocol.md` states these sizes.
#[test]
fn an_unmatched_message_costs_what_the_manual_says() {
    let entry = Unexpected::<Arrival>::ENTRY_SIZE;
    assert_eq!((entry, ENTRY_COST), (104, 128));
}
