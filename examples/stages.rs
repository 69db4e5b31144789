//! Pipeline-parallel stages: activations go forward and gradients come back, all in stream order.
//! The host queues the whole step and waits once, at its end.

mod common;

use common::Kernels;
use rankwire::Result;

const FORWARD: u32 = 0;
const BACKWARD: u32 = 1;

/// The number of values in each micro-batch.
const LENGTHS: [usize; 6] = [1 << 20, 5 << 20, 1000, 3 << 20, 1, 2 << 20];

/// A stage computes `x * weight + bias`, so its gradient is `g * weight`.
fn layer(stage: usize) -> (u32, u32) {
    (2 * stage as u32 + 3, stage as u32 + 1)
}

fn main() -> Result<()> {
    let world = rankwire::init()?;
    let stream = common::open_stream(&world)?;
    let kernels = Kernels::load(&stream)?;
    let (stage, stages) = (world.rank(), world.size());
    let (before, after) = (stage.checked_sub(1), Some(stage + 1).filter(|&next| next < stages));
    let (weight, bias) = layer(stage);

    let input = |&len: &usize| {
        stream.upload(&(0..len as u32).map(|x| if stage == 0 { x } else { 0 }).collect::<Vec<_>>())
    };
    let mut batches = LENGTHS.iter().map(input).collect::<Result<Vec<_>>>()?;

    for (from, to, tag, shift) in [(before, after, FORWARD, bias), (after, before, BACKWARD, 0)] {
        for values in &mut batches {
            if let Some(from) = from {
                world.enqueue(|batch| batch.recv(&mut *values, from, tag))?;
            }
            kernels.affine(values, weight, shift)?;
            if let Some(to) = to {
                world.enqueue(|batch| batch.send(&*values, to, tag))?;
            }
        }
    }
    world.synchronize()?;

    let output = |x: u32| {
        (0..stages)
            .map(layer)
            .fold(x, |x, (weight, bias)| x.wrapping_mul(weight).wrapping_add(bias))
    };
    let gradient =
        |x: u32| (stage..stages).fold(output(x), |g, stage| g.wrapping_mul(layer(stage).0));
    for (index, values) in batches.iter().enumerate() {
        assert!(
            values.to_vec()?.into_iter().eq((0..LENGTHS[index] as u32).map(gradient)),
            "micro-batch {index} differs"
        );
    }
    println!("stage {stage}: the gradients of {} micro-batches are right", batches.len());
    world.shutdown()
}
