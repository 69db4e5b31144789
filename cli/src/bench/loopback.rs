//! Plain TCP over loopback, with a sending and a receiving thread for each stream.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::timing::quantile;

/// Each thread walks a ring of such chunks, as a pipeline walks its staging memory.
const CHUNK: usize = 1 << 20;
const RING: usize = 32 * CHUNK;

/// The CPUs that this rank may run on.
pub fn own_cpus() -> Vec<usize> {
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

/// The median of three runs. The senders use the first `cpus` and the receivers the second.
pub fn gbps(streams: usize, cpus: &[Vec<usize>; 2], duration: Duration) -> Result<f64> {
    let measure = || {
        let mut rings = (0..2 * streams).map(|_| ring()).collect::<io::Result<Vec<_>>>()?;
        (0..3).map(|_| once(&mut rings, cpus, duration)).collect::<io::Result<Vec<_>>>()
    };
    let mut runs = measure().context("could not measure loopback TCP (--no-ceiling skips it)")?;
    Ok(quantile(&mut runs, 0.5))
}

fn ring() -> io::Result<MmapMut> {
    let mut ring = MmapMut::map_anon(RING)?;
    // Small pages will do where there are no huge ones.
    let _ = ring.advise(Advice::HugePage);
    ring.fill(1);
    Ok(ring)
}

fn connect() -> io::Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let sender = TcpStream::connect(listener.local_addr()?)?;
    loop {
        let (receiver, address) = listener.accept()?;
        if address == sender.local_addr()? {
            return Ok([sender, receiver]);
        }
    }
}

fn once(rings: &mut [MmapMut], cpus: &[Vec<usize>; 2], duration: Duration) -> io::Result<f64> {
    let sockets = (0..rings.len() / 2).map(|_| connect()).collect::<io::Result<Vec<_>>>()?;
    let start = Instant::now();
    let chunks = thread::scope(|scope| {
        let ends = sockets.into_iter().flatten().zip(rings).enumerate();
        let threads = ends.map(|(index, (socket, ring))| {
            thread::Builder::new().spawn_scoped(scope, move || {
                move_to(&cpus[index % 2]);
                if index % 2 == 0 {
                    send(socket, ring, start + duration)
                } else {
                    receive(socket, ring)
                }
            })
        });
        let threads = threads.collect::<io::Result<Vec<_>>>()?.into_iter();
        threads
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .sum::<io::Result<usize>>()
    })?;
    // Both ends have counted each chunk.
    Ok((chunks / 2 * CHUNK) as f64 / 1e9 / start.elapsed().as_secs_f64())
}

fn move_to(cpus: &[usize]) {
    let mut set = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
    // If the other rank's CPUs are out of bounds, the thread stays on this one's.
    let _ = sched_setaffinity(None, &set);
}

fn send(mut socket: TcpStream, ring: &[u8], deadline: Instant) -> io::Result<usize> {
    let mut sent = 0;
    while sent == 0 || Instant::now() < deadline {
        socket.write_all(&ring[sent * CHUNK % RING..][..CHUNK])?;
        sent += 1;
    }
    Ok(sent)
}

fn receive(mut socket: TcpStream, ring: &mut [u8]) -> io::Result<usize> {
    let mut received = 0;
    loop {
        match socket.read_exact(&mut ring[received * CHUNK % RING..][..CHUNK]) {
            Ok(()) => received += 1,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(received),
            Err(error) => return Err(error),
        }
    }
}
