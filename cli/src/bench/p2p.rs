//! `latency`, `bw`, `bibw` and `rate`.

use anyhow::Result;

use super::record::Record;
use super::session::Session;
use super::timing::{Timing, measure};
use super::traffic::{Buffers, Step};

/// Measures `step` at each size. `rate` adds messages per second.
pub fn run(session: &mut Session, step: Step, rate: bool, sizes: &[usize]) -> Result<()> {
    let Session { pair, memory, shape, duration, .. } = *session;
    let extents = sizes.iter().map(|&bytes| shape.extent(bytes)).collect::<Result<Vec<_>>>()?;
    let room = extents.iter().map(|&extent| extent * step.window(extent)).max();
    let mut buffers = Buffers::new(pair, memory, room.unwrap_or(0))?;
    for (&bytes, extent) in sizes.iter().zip(extents) {
        let window = step.window(extent);
        let messages = window * step.directions();
        let record = |timing: Timing| match step {
            Step::PingPong => Record::latency(bytes, messages, timing),
            _ => Record {
                window,
                messages_per_s: rate.then(|| messages as f64 / timing.median),
                ..Record::bandwidth(bytes, messages, timing)
            },
        };
        let mut traffic = buffers.traffic(shape, bytes, window)?;
        let timing = measure(pair, duration, || traffic.step(pair, step, None))?;
        session.report(record(timing), traffic.verify(pair, step)?)?;
    }
    Ok(())
}
