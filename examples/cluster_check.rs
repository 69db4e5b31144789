//! Checks a cluster: every pair of ranks swaps verified messages, and each rank prints its paths.
//!
//! ```sh
//! srun --mpi=pmi2 -N 2 -n 4 target/release/examples/cluster_check
//! ```
//!
//! With `--forever` it goes on until a rank or a link fails.

use std::error::Error;
use std::io::Write;
use std::process::ExitCode;

use rankwire::{Comm, Path};

const WORDS: [usize; 3] = [1, 32 << 10, 1 << 19];

fn pattern(from: usize, to: usize, words: usize) -> Vec<u64> {
    (0..words as u64).map(|index| index << 40 | (from as u64) << 20 | to as u64).collect()
}

/// Swaps each size with every other rank, and returns the path of the largest message from each.
fn swap_with_all(world: &Comm) -> Result<Vec<Option<Path>>, Box<dyn Error>> {
    let (me, size) = (world.rank(), world.size());
    let mut paths = vec![None; size];
    for step in 1..size {
        let (to, from) = ((me + step) % size, (me + size - step) % size);
        for words in WORDS {
            let mut received = vec![0u64; words];
            let sent = pattern(me, to, words);
            paths[from] = world.sendrecv(&sent[..], to, 0, &mut received[..], from, 0)?.path;
            if received != pattern(from, me, words) {
                return Err(format!("wrong data from rank {from}").into());
            }
        }
    }
    Ok(paths)
}

fn check(world: &Comm) -> Result<(), Box<dyn Error>> {
    let paths = swap_with_all(world)?.into_iter().enumerate();
    let paths: Vec<_> =
        paths.filter_map(|(peer, path)| Some(format!("{peer} by {}", path?.name()))).collect();
    let (rank, size, local) = (world.rank(), world.size(), world.local_rank());
    println!("rank {rank} of {size}, local rank {local}: {}", paths.join(", "));
    while std::env::args().any(|argument| argument == "--forever") {
        swap_with_all(world)?;
    }
    Ok(())
}

fn main() -> rankwire::Result<ExitCode> {
    let world = rankwire::init()?;
    if let Err(error) = check(&world) {
        // One write, so that the lines of ranks that fail together do not mix.
        let line = format!("rank {} failed: {error:?}\n", world.rank());
        let _ = std::io::stderr().write_all(line.as_bytes());
        return Ok(ExitCode::FAILURE);
    }
    world.shutdown().map(|()| ExitCode::SUCCESS)
}
