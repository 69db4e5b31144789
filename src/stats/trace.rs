//! A rank's timeline, saved as one Chrome trace event per line.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use super::Stage;
use crate::Path;

/// About 50 MB. Later events are counted and dropped.
const MAX_EVENTS: usize = 1 << 20;

/// Chunks in one stage overlap, and a track cannot, so each stage has up to this many.
const LANES: usize = 1000;

/// One chunk's time in one stage, in nanoseconds since the rank started.
pub(super) struct Slice {
    pub stage: Stage,
    pub sending: bool,
    pub request: u64,
    pub chunk: u64,
    pub start: u64,
    pub end: u64,
}

pub(super) struct Trace {
    /// The wall clock is what ranks on different machines have in common.
    epoch: u128,
    slices: Vec<Slice>,
    messages: Vec<(u64, Path, bool, u64)>,
    dropped: u64,
}

impl Trace {
    pub fn new() -> Self {
        let epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        // Microseconds since 1970 leave a JSON reader's f64 no fraction; those since midnight do.
        Self {
            epoch: epoch % 86_400_000_000_000,
            slices: Vec::new(),
            messages: Vec::new(),
            dropped: 0,
        }
    }

    fn has_room(&mut self) -> bool {
        let room = self.slices.len() + self.messages.len() < MAX_EVENTS;
        self.dropped += u64::from(!room);
        room
    }

    pub fn slice(&mut self, slice: Slice) {
        if self.has_room() {
            self.slices.push(slice);
        }
    }

    pub fn message(&mut self, at: u64, path: Path, sending: bool, bytes: u64) {
        if self.has_room() {
            self.messages.push((at, path, sending, bytes));
        }
    }

    pub fn save(mut self, directory: &std::path::Path, rank: u32) -> io::Result<()> {
        fs::create_dir_all(directory)?;
        let name = format!("rank-{rank}.{}.jsonl", std::process::id());
        let mut out =
            BufWriter::new(File::options().create(true).append(true).open(directory.join(name))?);
        let micros = |at: u64| (self.epoch + u128::from(at)) as f64 / 1e3;
        let label = |kind: &str, track: usize, name: &str| {
            format!(
                r#"{{"ph":"M","name":"{kind}_name","pid":{rank},"tid":{track},"args":{{"name":"{name}"}}}}"#
            )
        };
        let cut = if self.dropped > 0 {
            format!(" ({} later events dropped)", self.dropped)
        } else {
            String::new()
        };
        writeln!(out, "{}", label("process", 0, &format!("rank {rank}{cut}")))?;
        let first_track = 10 * LANES * (rank as usize + 1);
        writeln!(out, "{}", label("thread", first_track, "messages"))?;
        for &(at, path, sending, bytes) in &self.messages {
            let (ts, verb) = (micros(at), if sending { "sent" } else { "received" });
            let place = format!(r#""pid":{rank},"tid":{first_track},"ts":{ts:.3}"#);
            writeln!(
                out,
                r#"{{"ph":"i","s":"t","name":"{verb} {path}",{place},"args":{{"bytes":{bytes}}}}}"#
            )?;
        }
        self.slices.sort_by_key(|slice| slice.start);
        let mut busy_until: [Vec<u64>; 8] = Default::default();
        for &Slice { stage, sending, request, chunk, start, end } in &self.slices {
            let group = 4 * usize::from(!sending) + stage as usize;
            let name = ["alloc", "copy", "wire", "credit"][stage as usize];
            let lanes = &mut busy_until[group];
            let lane = lanes
                .iter()
                .position(|&until| until <= start)
                .unwrap_or(lanes.len().min(LANES - 1));
            let track = first_track + (group + 1) * LANES + lane;
            if lane == lanes.len() {
                lanes.push(0);
                let side = if sending { "send" } else { "receive" };
                writeln!(out, "{}", label("thread", track, &format!("{side} {name}")))?;
            }
            lanes[lane] = end;
            let (ts, dur) = (micros(start), (end - start) as f64 / 1e3);
            let place = format!(r#""pid":{rank},"tid":{track},"ts":{ts:.3},"dur":{dur:.3}"#);
            let args = format!(r#""args":{{"request":"{request:x}","chunk":{chunk}}}"#);
            writeln!(out, r#"{{"ph":"X","name":"{name}",{place},{args}}}"#)?;
        }
        out.flush()
    }
}
