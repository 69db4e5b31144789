//! Moves KV-cache pages from a prefill rank (even) to its decode rank (odd), on tokio. The decode
//! rank learns each request's size when it comes, and puts the pages wherever it has room.

mod common;

use std::sync::Arc;
use std::time::Duration;

use rankwire::device::Stream;
use rankwire::{Comm, Error, Layout, Result};

const PAGE: usize = 16 << 10;
const WORDS_PER_PAGE: usize = PAGE / 4;
const PAGES: usize = 2048;
const REQUESTS: u32 = 8;

/// Each request's pages travel under a tag of their own, after this one.
const ANNOUNCE: u32 = 0;

/// The pages of a request in the prefill cache.
fn prefill_pages(request: u32) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(request.into());
    let count = random.usize(1..=PAGES / REQUESTS as usize);
    random.choose_multiple(0..PAGES, count)
}

async fn prefill(world: Comm, stream: Stream, peer: usize) -> Result<()> {
    let words: Vec<u32> = (0..(PAGES * WORDS_PER_PAGE) as u32).collect();
    let cache = Arc::new(stream.upload(&words)?);
    let mut tasks = tokio::task::JoinSet::new();
    for request in 1..=REQUESTS {
        let (world, cache) = (world.clone(), cache.clone());
        tasks.spawn(async move {
            let pages = prefill_pages(request);
            world.isend(vec![request, pages.len() as u32], peer, ANNOUNCE).await.result?;
            world.isend(Layout::pages(PAGE, pages)?.over(cache), peer, request).await.result
        });
    }
    tasks.join_all().await.into_iter().try_for_each(|sent| sent.map(drop))
}

async fn decode(world: Comm, stream: Stream, peer: usize) -> Result<()> {
    let mut cache = stream.alloc::<u32>(PAGES * WORDS_PER_PAGE)?;
    let mut free: Vec<usize> = (0..PAGES).collect();
    fastrand::shuffle(&mut free);
    let mut placed = Vec::new();
    for _ in 0..REQUESTS {
        // Waiting on `&mut` keeps the request alive, so a timeout loses no message.
        let mut announcement = world.irecv(vec![0u32; 2], peer, ANNOUNCE);
        let header = loop {
            match tokio::time::timeout(Duration::from_secs(1), &mut announcement).await {
                Ok(done) => break done.into_result()?.0,
                Err(_) => println!("rank {}: no request yet", world.rank()),
            }
        };
        let kept = free
            .len()
            .checked_sub(header[1] as usize)
            .ok_or_else(|| Error::other("the cache is full"))?;
        let pages = free.split_off(kept);
        let layout = Layout::pages(PAGE, pages.iter().copied())?;
        cache =
            world.irecv(layout.over(cache), peer, header[0]).await.into_result()?.0.into_inner();
        placed.extend(pages.into_iter().zip(prefill_pages(header[0])));
    }

    let words = cache.to_vec()?;
    for &(here, there) in &placed {
        let page =
            words[here * WORDS_PER_PAGE..][..WORDS_PER_PAGE].iter().map(|&word| word as usize);
        assert!(
            page.eq(there * WORDS_PER_PAGE..(there + 1) * WORDS_PER_PAGE),
            "page {here} differs"
        );
    }
    println!("rank {}: {} pages of {REQUESTS} requests arrived intact", world.rank(), placed.len());
    Ok(())
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<()> {
    let world = rankwire::init()?;
    let (stream, peer) = (common::open_stream(&world)?, world.rank() ^ 1);
    match world.rank() < peer {
        true => prefill(world.clone(), stream, peer).await?,
        false => decode(world.clone(), stream, peer).await?,
    }
    world.shutdown()
}
