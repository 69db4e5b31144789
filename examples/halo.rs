//! A 3-D Jacobi solver. The grid is cut along its fastest axis, so each face is 8-byte strided.
//! The result must equal, bit for bit, that of one rank working alone.

mod common;

use common::Kernels;
use rankwire::device::Stream;
use rankwire::{Comm, Layout, Partition, Result};

/// Sides in cells, with the fixed boundary on z and y. Each rank owns `WIDTH` cells of x.
const SIDE: usize = 48;
const WIDTH: usize = 12;
const SWEEPS: usize = 30;

/// Solves this rank's slab of `width` cells, and gives it with a ghost cell at each end of a row.
fn solve(comm: &Comm, stream: &Stream, kernels: &Kernels, width: usize) -> Result<Vec<f64>> {
    let shape = [SIDE, SIDE, width + 2];
    let start = |at: usize| {
        ((at / shape[2] * 31 + (at % shape[2] + comm.rank() * width) * 17) % 101) as f64
    };
    let start: Vec<f64> = (0..shape.iter().product()).map(start).collect();
    let (mut grid, mut next) = (stream.upload(&start)?, stream.upload(&start)?);

    let face = |x: usize| Layout::subarray::<f64>(&shape, &[0..SIDE, 0..SIDE, x..x + 1]);
    let halo = Partition::new([face(1)?, face(width)?], [face(0)?, face(width + 1)?])?;
    let neighbours =
        [comm.rank().checked_sub(1), Some(comm.rank() + 1).filter(|&right| right < comm.size())];

    for _ in 0..SWEEPS {
        let (edges, ghosts) = halo.split(&mut grid)?;
        comm.scope(|s| {
            for ((edge, ghost), neighbour) in edges.into_iter().zip(ghosts).zip(neighbours) {
                if let Some(neighbour) = neighbour {
                    s.irecv(ghost, neighbour, 0);
                    s.isend(edge, neighbour, 0);
                }
            }
            Ok(())
        })?;
        kernels.jacobi(&grid, &mut next, shape)?;
        std::mem::swap(&mut grid, &mut next);
    }
    grid.to_vec()
}

fn main() -> Result<()> {
    let world = rankwire::init()?;
    let stream = common::open_stream(&world)?;
    let kernels = Kernels::load(&stream)?;
    let (rank, whole_width) = (world.rank(), WIDTH * world.size());

    let slab = solve(&world, &stream, &kernels, WIDTH)?;
    let whole = solve(&world.subset([rank])?, &stream, &kernels, whole_width)?;
    for (row, (mine, alone)) in
        slab.chunks(WIDTH + 2).zip(whole.chunks(whole_width + 2)).enumerate()
    {
        assert_eq!(mine[1..=WIDTH], alone[1 + rank * WIDTH..][..WIDTH], "row {row} differs");
    }
    println!("rank {rank}: {SWEEPS} sweeps equal the one-rank result");
    world.shutdown()
}
