//! `latency`, `bw`, `bibw` and `rate`.

use anyhow::Result;

use super::packed::Packed;
use super::record::Record;
use super::session::Session;
use super::shape::Shape;
use super::timing::{Timing, measure};
use super::traffic::{Buffers, Step};

/// Measures `step` at each size. `rate` adds messages per second.
pub fn run(session: &mut Session, step: Step, rate: bool, sizes: &[usize]) -> Result<()> {
    let Session { pair, memory, shape, duration, .. } = *session;
    let extents = sizes.iter().map(|&bytes| shape.extent(bytes)).collect::<Result<Vec<_>>>()?;
    let room = extents.iter().map(|&extent| extent * step.window(extent)).max();
    let mut buffers = Buffers::new(pair, memory, room.unwrap_or(0))?;
    let compares = shape == Shape::Face && memory.kinds.iter().all(|kind| kind.is_on_device());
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
        let method = compares.then_some("layout");
        session.report(Record { method, ..record(timing) }, traffic.verify(pair, step)?)?;
        if compares {
            let mut packed = Packed::new(pair, memory, bytes, window)?;
            let timing = measure(pair, duration, || packed.step(pair, &traffic, step, None))?;
            let verdict = traffic.verify_with(pair, step, |traffic, seen| {
                packed.step(pair, traffic, step, Some(seen))
            })?;
            session.report(Record { method: Some("pack-kernel"), ..record(timing) }, verdict)?;
        }
    }
    Ok(())
}
