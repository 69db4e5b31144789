//! A chunk allocates nothing on the heap.

use rankwire::testing::Job;
use rankwire::{Comm, Path};

const CHUNK: usize = 4096;
const ROUNDS: u64 = 6;

/// The fewest allocations that this thread makes for one message of `chunks` chunks. The fewest,
/// because a table may still grow when more chunks than before happen to be in flight.
fn allocations(world: &Comm, chunks: usize) -> u64 {
    let mut buffer = vec![world.rank() as u8; chunks * CHUNK];
    let mut transfer = || {
        let done = world.scope(|scope| {
            let request = match world.rank() {
                0 => scope.isend(&buffer[..], 1, 0),
                _ => scope.irecv(&mut buffer[..], 0, 0),
            };
            // A wait that goes to sleep allocates, and whether it does depends on the machine's load.
            while !request.test() {
                std::thread::yield_now();
            }
            request.wait()
        });
        done.unwrap();
    };
    (0..ROUNDS).map(|_| allocation_counter::measure(&mut transfer).count_total).min().unwrap()
}

#[test]
fn allocations_do_not_grow_with_the_number_of_chunks() {
    for (transport, path) in [("auto", Path::ShmPipeline), ("ofi", Path::OfiDirect)] {
        Job::new(2)
            .env("RANKWIRE_CHUNK_SIZE", CHUNK.to_string())
            .env("RANKWIRE_TRANSPORT", transport)
            .run(|world| {
                let (many, few) = (allocations(&world, 256), allocations(&world, 16));
                assert!(few > 0, "a transfer's own state was not counted");
                // One allocation for each chunk would add 240. Timing adds one now and then.
                assert!(many <= few + 12, "{many} allocations for 256 chunks, {few} for 16");
                let stats = world.stats();
                assert_eq!(stats.sent(path).messages + stats.received(path).messages, 2 * ROUNDS);
            });
    }
}
