//! A face exchange as it is written without layouts: pack kernel, contiguous message, unpack kernel.

use anyhow::Result;
use rankwire::{Layout, RawBuffer, Status};

use super::launcher::{Launcher, Words};
use super::memory::{Arena, Memory};
use super::pair::{Pair, TAG_DATA};
use super::shape::side;
use super::traffic::{Step, Traffic, exchange};

pub struct Packed {
    launcher: Launcher,
    bytes: usize,
    sends: Vec<RawBuffer>,
    receives: Vec<RawBuffer>,
    /// The packed faces: those to send, and then those received.
    arena: Arena,
}

impl Packed {
    pub fn new(pair: &Pair, memory: &Memory, bytes: usize, window: usize) -> Result<Self> {
        let launcher = pair.agree(Launcher::new(memory))?;
        let arena = pair.agree(memory.allocate(2 * window * bytes))?;
        // SAFETY: `Self` owns the arena, and each step ends its requests before it returns.
        let mut sends =
            unsafe { arena.buffers(2 * window, bytes, &Layout::strided(0, bytes, &[])?) }?;
        Ok(Self { launcher, bytes, receives: sends.split_off(window), sends, arena })
    }

    /// Does what [`Traffic::step`] does.
    pub fn step(
        &mut self,
        pair: &Pair,
        traffic: &Traffic,
        step: Step,
        seen: Option<&mut Vec<Status>>,
    ) -> Result<()> {
        if step == Step::PingPong {
            // The host never waits for an unpack: the next pack is behind it on the stream.
            if pair.leads() {
                self.pack(traffic)?;
                pair.comm.send(&self.sends[0], pair.peer, TAG_DATA)?;
            }
            let status = pair.comm.recv(&mut self.receives[0], pair.peer, TAG_DATA)?;
            seen.into_iter().for_each(|seen| seen.push(status));
            self.unpack(traffic)?;
            if !pair.leads() {
                self.pack(traffic)?;
                pair.comm.send(&self.sends[0], pair.peer, TAG_DATA)?;
            }
            return Ok(());
        }
        if step.sends(pair) {
            self.pack(traffic)?;
        }
        let (sends, receives) = step.sides(pair, &self.sends, &mut self.receives);
        exchange(pair, TAG_DATA, sends, receives, seen)?;
        if step.receives(pair) {
            self.unpack(traffic)?;
            self.launcher.stream.synchronize()?;
        }
        Ok(pair.acknowledge()?)
    }

    fn pack(&self, Traffic { buffers, extent, .. }: &Traffic) -> Result<()> {
        let stride = side(self.bytes) * 8;
        (0..self.sends.len()).try_for_each(|index| {
            let face = Words { arena: &buffers.outgoing, at: index * extent + stride - 8, stride };
            let packed = Words::dense(&self.arena, index * self.bytes);
            // SAFETY: the arenas belong to the stream; later transfers wait for it, and none is open.
            unsafe { self.launcher.add(packed, face, self.bytes / 8, 0) }
        })
    }

    fn unpack(&self, Traffic { buffers, extent, .. }: &Traffic) -> Result<()> {
        let stride = side(self.bytes) * 8;
        (0..self.sends.len()).try_for_each(|index| {
            let face = Words { arena: &buffers.incoming, at: index * extent, stride };
            let packed = Words::dense(&self.arena, (self.sends.len() + index) * self.bytes);
            // SAFETY: as in `pack`.
            unsafe { self.launcher.add(face, packed, self.bytes / 8, 0) }
        })
    }
}
