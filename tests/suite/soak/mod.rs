//! Random traffic between four ranks with every byte checked, and kills at random moments.
//!
//! The defaults are a short form. `scripts/soak` sets the `RANKWIRE_TEST_SOAK_*` variables for a long one.

mod traffic;

use std::time::{Duration, Instant};

use fastrand::Rng;
use rankwire::{Config, ErrorKind};

use self::traffic::{MESSAGES_PER_ROUND, Traffic};
use crate::support::process::{assert_prompt, descriptors, die_after, memory};
use crate::support::*;

on_each_device!(messages, kills);

const RANKS: usize = 4;

fn option(name: &str) -> Option<u64> {
    let name = format!("RANKWIRE_TEST_SOAK_{name}");
    let text = std::env::var(&name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name}={text:?} is not a whole number")))
}

fn time_is_up(start: Instant) -> bool {
    option("SECONDS").is_some_and(|seconds| start.elapsed().as_secs() >= seconds)
}

/// Tight, and different on each rank.
fn settings(config: Config, seed: u64, rank: usize) -> Config {
    let rng = &mut Rng::with_seed(seed * 8 + rank as u64);
    let config = config.staging_size(rng.u64(1 << 20..8 << 20)).rails(rng.u32(1..=2));
    let config = config.unexpected_size(rng.u64(100_000..1 << 20)).device_ring_size(16 << 20);
    let config = config.copy_threads(1 + rank as u32 % 3);
    if rng.bool() { config.chunk_size(rng.u64(30_000..1 << 20)) } else { config }
}

fn messages(backend: Backend) {
    let (seed, asked) = (option("SEED").unwrap_or(1), option("MESSAGES"));
    let total = asked.unwrap_or(if backend == Backend::Cuda { 4_000 } else { 20_000 });
    let mut plan = backend.job(RANKS).alone();
    if asked.is_some() {
        let seconds = option("SECONDS").unwrap_or(total / 100) + 60;
        plan = plan.with(|job| job.timeout(Duration::from_secs(seconds)));
    }
    plan.run(|r| {
        r.over_with(
            [Link::Mixed],
            |config| settings(config, seed, r.rank()),
            |r| {
                let (mut traffic, start) = (Traffic::new(r, seed), Instant::now());
                let (mut sent, mut warm) = (0, None);
                let usage = || (memory("RssAnon"), descriptors().len());
                while sent < total {
                    assert!(traffic.round(r, sent, None));
                    sent += MESSAGES_PER_ROUND as u64;
                    if sent % 2000 == 0 {
                        warm = warm.or_else(|| Some(usage()));
                        // All stop once all would.
                        let late = r.split(time_is_up(start).then_some(0), 0).unwrap();
                        if late.is_some_and(|late| late.size() == RANKS) {
                            break;
                        }
                    }
                }
                let (end, warm) = (usage(), warm.unwrap_or_else(usage));
                println!(
                    "{sent} messages in {:.1?}; (bytes, descriptors) {warm:?} to {end:?}",
                    start.elapsed()
                );
                println!("{}", r.stats());
                // A rail connects to a peer when it first has a chunk for it.
                assert!(end.0 <= warm.0 + 32 * MIB && end.1 <= warm.1 + 4, "usage has grown");
                r.barrier().unwrap();
                traffic.finish(r);
            },
        );
    });
}

fn kills(backend: Backend) {
    let (seed, start) = (option("SEED").unwrap_or(1), Instant::now());
    let count = option("KILLS").unwrap_or(if backend == Backend::Cuda { 1 } else { 4 });
    for kill in (0..count).take_while(|_| !time_is_up(start)) {
        let seed = seed * 1_000_000 + kill;
        let rng = &mut Rng::with_seed(seed);
        let link = [Link::Mixed, Link::Shm, Link::Ofi, Link::NoIpc][kill as usize % 4];
        let (victim, moment) = (rng.usize(..RANKS), Duration::from_micros(rng.u64(..400_000)));
        backend.job(RANKS).heavy().with(|job| job.expect_failure_of(victim)).run(|first| {
            let r = first.form(link, |config| settings(config, seed, first.rank()));
            let mut traffic = Traffic::new(&r, seed);
            // The victim hears from everybody, so nobody is still setting up when it dies.
            r.send("", victim, 1).unwrap();
            if r.rank() == victim {
                (0..RANKS).for_each(|from| _ = r.recv(&mut [0u8; 0], from, 1).unwrap());
                die_after(moment);
            }
            let rounds = (0..).take_while(|&round| traffic.round(&r, round, Some(victim))).count();
            assert_prompt();
            let survivors = r.among((0..RANKS).filter(|&rank| rank != victim));
            assert!(traffic.round(&survivors, u64::from(u32::MAX), None));
            survivors.barrier().unwrap();
            traffic.finish(&r);
            r.await_empty_pools();
            if survivors.rank() == 0 {
                println!("kill {kill}: rank {victim} over {link:?}, in round {rounds}");
            }
            // The round that was given up may have left messages.
            let error = r.world.shutdown().err();
            assert!(error.as_ref().is_none_or(|it| it.kind() == ErrorKind::Leftovers), "{error:?}");
        });
    }
}
