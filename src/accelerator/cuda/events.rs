//! Events and gates: how the host learns where a stream is, and holds it back.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUevent, CUstreamWaitValue_flags};
use slab::Slab;

use super::alloc;
use super::driver::{Context, call, finished, raw};
use super::streams::{ActiveStream, create_event};
use crate::accelerator::{Event, Gate, Placement, StreamId};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// How long a prompt event's word is polled before the driver is asked too. A stream that has failed
/// never writes the word, and only the driver can say so.
const PATIENCE: Duration = Duration::from_micros(200);

const WORDS_PER_PAGE: u64 = 1024;

/// One word to a cache line, so that polling one does not slow the device's write to the next.
const WORD_SPACING: u64 = 64;

/// A word of pinned memory, and the value that its current user waits for. The memory lasts as long
/// as the context, which the callers of [`Events`] check.
#[derive(Clone, Copy)]
struct Word {
    /// With unified addressing, memory from `cuMemHostAlloc` has one address everywhere.
    address: u64,
    value: u32,
}

impl Word {
    fn cell(&self) -> &AtomicU32 {
        // SAFETY: the address is aligned, and in a page that is freed only with its context.
        unsafe { AtomicU32::from_ptr(self.address as _) }
    }
}

#[derive(Clone, Copy)]
struct Record {
    handle: u64,
    /// The index of the event's context, from [`ActiveStream`].
    context: usize,
    /// The id of its stream, which no other stream ever has.
    stream: u64,
    /// The word that the stream writes just before a prompt event, and when the driver was last asked.
    word: Option<(Word, Instant)>,
}

/// No lock is held across a call that queues work, which blocks when a parked stream is full.
#[derive(Default)]
pub(super) struct Events(Mutex<State>);

#[derive(Default)]
struct State {
    events: Slab<Record>,
    gates: Slab<(Word, StreamId)>,
    /// Recycled events, by the index of their context.
    unused: [Vec<u64>; 2],
    /// Events and gates share no words. A recycled event may still write its word, which would close
    /// a gate again.
    event_words: Vec<Word>,
    gate_words: Vec<Word>,
}

impl Events {
    /// A word with a value that it has not held yet.
    fn word(
        &self,
        active: &ActiveStream<'_>,
        list: fn(&mut State) -> &mut Vec<Word>,
    ) -> Result<Word> {
        loop {
            if let Some(Word { address, value }) = list(&mut lock(&self.0)).pop() {
                return Ok(Word { address, value: value.wrapping_add(1) });
            }
            let (len, _relaxed) = (WORDS_PER_PAGE * WORD_SPACING, active.context.context.enter()?);
            let page = alloc::alloc(0, Placement::Pinned, len, std::ptr::null_mut())?;
            let words = (0..WORDS_PER_PAGE).map(|index| {
                let word = Word { address: page + index * WORD_SPACING, value: 0 };
                word.cell().store(0, Ordering::Release);
                word
            });
            list(&mut lock(&self.0)).extend(words);
        }
    }

    /// A `prompt` event also writes a word, which the host sees sooner and can poll with no driver call.
    pub fn record_event(&self, active: &ActiveStream<'_>, prompt: bool) -> Result<Event> {
        let word = prompt.then(|| self.word(active, |state| &mut state.event_words)).transpose()?;
        let word = word.filter(|&word| {
            // SAFETY: the word is pinned. Where the driver refuses, the event serves alone.
            unsafe { call!(cuStreamWriteValue32_v2(active.stream, word.address, word.value, 0)) }
                .inspect_err(|_| lock(&self.0).event_words.push(word))
                .is_ok()
        });
        let mut stream = 0;
        // SAFETY: the stream is of the current context, and the pointer is to a local.
        unsafe { call!(cuStreamGetId(active.stream, &mut stream)) }?;
        let recycled = lock(&self.0).unused[active.index].pop();
        let handle = recycled.map_or_else(create_event, Ok)?;
        let word = word.map(|word| (word, Instant::now()));
        let record = Record { handle, context: active.index, stream, word };
        let event = Event(lock(&self.0).events.insert(record) as u64);
        // SAFETY: the event and the stream are of the current context.
        match unsafe { call!(cuEventRecord(handle as CUevent, active.stream)) } {
            Ok(()) => Ok(event),
            Err(error) => {
                self.recycle_event(event);
                Err(error)
            }
        }
    }

    pub fn is_complete(&self, context: Context, event: &Event) -> Result<bool> {
        let mut state = lock(&self.0);
        let record = state.events.get_mut(event.0 as usize).ok_or_else(unknown)?;
        if let Some((word, asked)) = &record.word {
            if word.cell().load(Ordering::Acquire) == word.value {
                return Ok(true);
            }
            if asked.elapsed() < PATIENCE {
                return Ok(false);
            }
        }
        let handle = record.handle;
        drop(state);
        let _current = context.enter()?;
        // SAFETY: events last as long as their context.
        let answer = finished("cuEventQuery", unsafe { raw!(cuEventQuery(handle as CUevent)) });
        // Only "not yet" is remembered, so that an end or an error is given again at once.
        if let (Ok(false), Some(Record { word: Some((_, asked)), .. })) =
            (&answer, lock(&self.0).events.get_mut(event.0 as usize))
        {
            *asked = Instant::now();
        }
        answer
    }

    pub fn share_a_stream(&self, one: &Event, other: &Event) -> bool {
        let state = lock(&self.0);
        let stream = |event: &Event| state.events.get(event.0 as usize).map(|record| record.stream);
        stream(one).is_some() && stream(one) == stream(other)
    }

    pub fn wait_event(&self, active: &ActiveStream<'_>, event: &Event) -> Result<()> {
        let handle = lock(&self.0).events.get(event.0 as usize).ok_or_else(unknown)?.handle;
        // SAFETY: events last as long as their context, and the wait is for the record made before this call.
        unsafe { call!(cuStreamWaitEvent(active.stream, handle as CUevent, 0)) }
    }

    pub fn recycle_event(&self, event: Event) {
        let mut state = lock(&self.0);
        if let Some(record) = state.events.try_remove(event.0 as usize) {
            state.unused[record.context].push(record.handle);
            // The stream may still write the old value. That cannot complete the word's next event.
            // At worst, that event is seen only when the driver is asked.
            state.event_words.extend(record.word.map(|(word, _)| word));
        }
    }

    pub fn park(&self, active: &ActiveStream<'_>, stream: StreamId) -> Result<Gate> {
        let word = self.word(active, |state| &mut state.gate_words)?;
        // A word only counts up, so a stream that reaches an old gate late still finds it open.
        let reached = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: the word is pinned.
        unsafe { call!(cuStreamWaitValue32_v2(active.stream, word.address, word.value, reached)) }
            .inspect_err(|_| lock(&self.0).gate_words.push(word))?;
        Ok(Gate(lock(&self.0).gates.insert((word, stream)) as u64))
    }

    /// Opens a gate without a call to the driver, and says which stream it held.
    pub fn release(&self, gate: Gate) -> Option<StreamId> {
        let mut state = lock(&self.0);
        let (word, stream) = state.gates.try_remove(gate.0 as usize)?;
        word.cell().store(word.value, Ordering::Release);
        state.gate_words.push(word);
        Some(stream)
    }
}

fn unknown() -> Error {
    Error::new(ErrorKind::Device, "the event is not one of this CUDA device's")
}
