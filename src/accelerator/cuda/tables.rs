//! Keeps the piece lists of layouts on the device, for the kernel.
//!
//! Freeing device memory may wait, so a table's memory is used again instead, once every kernel
//! that reads it has finished.

use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;

use crate::accelerator::{Accelerator, End, Event, Placement, StreamId};
use crate::layout::Shape;
use crate::sync::lock;
use crate::types::Span;
use crate::{Layout, Result};

/// Beyond either limit, the tables that were used longest ago go.
const MAX_TABLES: usize = 1024;
const MAX_BYTES: u64 = 64 << 20;

const MIN_BLOCK: u64 = 4096;

/// How many launches are remembered before the finished ones are looked for.
const MIN_LAUNCHES: usize = 32;

/// A block that holds a piece list. It is in use for as long as a clone exists outside [`Tables`].
pub(super) type Table = Arc<Span>;

#[derive(Default)]
pub(super) struct Tables(Mutex<State>);

#[derive(Default)]
struct State {
    /// By the shape's id.
    cached: FxHashMap<u64, Entry>,
    evicted: Vec<Table>,
    /// The tables that queued kernels read, until each event.
    launches: Vec<(Event, [Option<Table>; 2])>,
    /// How many launches were unfinished at the last look.
    unfinished: usize,
    /// Uploads have a stream to themselves, so that they never wait behind other work.
    stream: Option<StreamId>,
    clock: u64,
}

struct Entry {
    shape: Weak<Shape>,
    table: Table,
    used: u64,
}

impl Tables {
    pub fn prepare(&self, device: &dyn Accelerator) -> Result<()> {
        lock(&self.0).stream(device).map(drop)
    }

    /// The table of `layout`, ready for any stream, or `None` if it has a single piece.
    pub fn get(&self, device: &dyn Accelerator, layout: Option<&Layout>) -> Result<Option<Table>> {
        let Some(shape) = layout.map(Layout::shape).filter(|shape| shape.pieces.len() > 1) else {
            return Ok(None);
        };
        let state = &mut *lock(&self.0);
        state.clock += 1;
        if let Some(entry) = state.cached.get_mut(&shape.id) {
            entry.used = state.clock;
            return Ok(Some(entry.table.clone()));
        }
        let bytes = shape.pieces.as_bytes();
        let (len, stream) = (bytes.len() as u64, state.stream(device)?);
        let table = state.block(device, len.next_power_of_two().max(MIN_BLOCK))?;
        let (to, from) = (End::device(table.address), End::host(bytes.as_ptr() as u64));
        // SAFETY: nothing else uses the block, and the pieces outlive the wait on the same line.
        let sent = unsafe { device.copy(stream, to, from, len) }.and(device.synchronize(stream));
        sent.inspect_err(|_| state.evicted.push(table.clone()))?;
        let entry = Entry { shape: Arc::downgrade(shape), table: table.clone(), used: state.clock };
        state.cached.insert(shape.id, entry);
        Ok(Some(table))
    }

    /// Keeps `tables` as they are until `event` has passed.
    pub fn hold(&self, device: &dyn Accelerator, event: Event, tables: [Option<Table>; 2]) {
        let mut state = lock(&self.0);
        state.launches.push((event, tables));
        if state.launches.len() >= MIN_LAUNCHES.max(2 * state.unfinished) {
            state.forget_finished(device);
        }
    }

    /// Hands over the blocks that nothing uses, for a caller that may wait to free.
    pub fn take_unused(&self) -> Vec<Span> {
        let mut state = lock(&self.0);
        state
            .evicted
            .extract_if(.., |table| Arc::strong_count(table) == 1)
            .map(|table| *table)
            .collect()
    }
}

impl State {
    fn stream(&mut self, device: &dyn Accelerator) -> Result<StreamId> {
        let stream = self.stream.map_or_else(|| device.create_stream(true), Ok)?;
        Ok(*self.stream.insert(stream))
    }

    fn forget_finished(&mut self, device: &dyn Accelerator) {
        let over = |launch: &mut (Event, _)| device.is_complete(&launch.0).unwrap_or(true);
        self.launches.extract_if(.., over).for_each(|(event, _)| device.recycle_event(event));
        self.unfinished = self.launches.len();
    }

    /// Makes room for a table of `len` bytes, and finds a block for it.
    fn block(&mut self, device: &dyn Accelerator, len: u64) -> Result<Table> {
        let dead = self.cached.extract_if(|_, entry| entry.shape.strong_count() == 0);
        self.evicted.extend(dead.map(|(_, entry)| entry.table));
        let mut bytes = len + self.cached.values().map(|entry| entry.table.len).sum::<u64>();
        while bytes > MAX_BYTES || self.cached.len() >= MAX_TABLES {
            let oldest = self.cached.iter().min_by_key(|(_, entry)| entry.used).map(|(id, _)| *id);
            let Some(entry) = oldest.and_then(|id| self.cached.remove(&id)) else { break };
            bytes -= entry.table.len;
            self.evicted.push(entry.table);
        }
        if self.evicted.iter().any(|table| table.len == len) {
            self.forget_finished(device);
        }
        let fits = |table: &Table| table.len == len && Arc::strong_count(table) == 1;
        match self.evicted.iter().position(fits) {
            Some(index) => Ok(self.evicted.swap_remove(index)),
            None => {
                let address = device.alloc(Placement::Device, len, StreamId(0))?;
                Ok(Arc::new(Span { address, len }))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::accelerator::emulated;

    fn layout(first: usize) -> Layout {
        Layout::pages(64, [first, first + 2]).unwrap()
    }

    #[test]
    fn a_table_is_uploaded_once_and_reused_only_after_its_last_kernel() {
        let (device, tables) = (emulated::open(5).unwrap(), Tables::default());
        let get = |layout: &Layout| tables.get(&*device, Some(layout)).unwrap().unwrap();
        let first = layout(1);
        let address = get(&first).address;
        assert_eq!(get(&first.clone()).address, address);

        let stream = device.create_stream(false).unwrap();
        let gate = device.park(stream).unwrap();
        tables.hold(&*device, device.record_event(stream).unwrap(), [Some(get(&first)), None]);
        drop(first);
        let second = layout(2);
        assert_ne!(get(&second).address, address);
        assert_eq!(tables.take_unused(), []);

        device.release(gate);
        device.synchronize(stream).unwrap();
        assert_eq!(get(&layout(3)).address, address);
    }

    #[test]
    fn live_layouts_beyond_the_limit_take_no_more_memory() {
        let (device, tables) = (emulated::open(5).unwrap(), Tables::default());
        let layouts: Vec<_> = (0..MAX_TABLES + 50).map(layout).collect();
        let address = |layout| tables.get(&*device, Some(layout)).unwrap().unwrap().address;
        let blocks: std::collections::BTreeSet<_> = layouts.iter().map(address).collect();
        assert_eq!(blocks.len(), MAX_TABLES);
    }
}
