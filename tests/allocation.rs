//! A chunk allocates nothing on the heap.

use rankwire::testing::Job;
use rankwire::{Comm, Path};

const CHUNK: usize = 4096;

/// The fewest allocations that this thread makes for one message of `chunks` chunks. The fewest,
/// because a table may still grow when more chunks than before happen to be in flight.
fn allocations(world: &Comm, chunks: usize) -> u64 {
    let mut buffer = vec![world.rank() as u8; chunks * CHUNK];
    let mut transfer = || match world.rank() {
        0 => world.send(&buffer[..], 1, 0).unwrap(),
        _ => _ = world.recv(&mut buffer[..], 0, 0).unwrap(),
    };
    (0..10).map(|_| allocation_counter::measure(&mut transfer).count_total).min().unwrap()
}

#[test]
fn a_thousand_chunks_allocate_no_more_than_sixteen() {
    for (transport, path) in [("auto", Path::ShmPipeline), ("ofi", Path::OfiDirect)] {
        Job::new(2)
            .env("RANKWIRE_CHUNK_SIZE", CHUNK.to_string())
            .env("RANKWIRE_TRANSPORT", transport)
            .run(|world| {
                let (many, few) = (allocations(&world, 1000), allocations(&world, 16));
                assert!(few > 0, "a transfer's own state was not counted");
                assert!(many <= few, "{many} allocations for 1000 chunks, {few} for 16");
                let stats = world.stats();
                assert_eq!(stats.sent(path).messages + stats.received(path).messages, 20);
            });
    }
}
