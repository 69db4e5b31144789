//! Small asynchronous tasks, called *things* as in MPICH, and the table that drives them.
//!
//! A [`Thing`] is a value that waits for one event. It is polled once when spawned, and after that
//! only when someone passes its [`Id`] to [`Things::wake`]. A poll consumes the thing, so what it
//! owns can move into its follow-up. The table reuses its entries: once it has grown to the number
//! of things alive at one time, nothing allocates.
//!
//! ```
//! use rankwire_progress::{Id, Owner, Step, Thing, Things, run};
//!
//! struct Job { things: Things<Doubler>, results: Vec<u32> }
//! struct Doubler;
//!
//! impl Thing for Doubler {
//!     type Signal = u32;
//!     type Error = String;
//! }
//!
//! impl Owner<Doubler> for Job {
//!     fn things(&mut self) -> &mut Things<Doubler> { &mut self.things }
//!     fn poll(&mut self, _: Id, thing: Doubler, signal: Option<u32>) -> Step<Doubler> {
//!         let Some(number) = signal else { return Step::Wait(thing) };
//!         self.results.push(2 * number);
//!         Step::Done
//!     }
//!     fn failed(&mut self, error: String) { eprintln!("{error}") }
//! }
//!
//! let mut job = Job { things: Things::new(), results: Vec::new() };
//! let id = job.things.spawn(Doubler);
//! run(&mut job, usize::MAX);
//! job.things.wake(id, 21).unwrap();
//! run(&mut job, usize::MAX);
//! assert_eq!(job.results, [42]);
//! ```
#![forbid(unsafe_code)]

use std::collections::VecDeque;

/// A task that waits for one event at a time.
pub trait Thing: Sized {
    /// What an event hands to the thing it wakes.
    type Signal;
    /// What the thing reports when it fails.
    type Error;
}

/// What a poll made of a thing.
#[derive(Debug)]
pub enum Step<T: Thing> {
    /// Poll this when it is woken.
    Wait(T),
    /// Poll this follow-up at once, under the same [`Id`].
    Next(T),
    /// The thing has ended well.
    Done,
    /// The thing has ended badly.
    Failed(T::Error),
}

/// The state that things work on. It holds their table, so a poll may spawn and wake others.
pub trait Owner<T: Thing> {
    /// The table.
    fn things(&mut self) -> &mut Things<T>;
    /// Advances `thing`. `signal` is `None` on the first poll of a thing or of a follow-up.
    fn poll(&mut self, id: Id, thing: T, signal: Option<T::Signal>) -> Step<T>;
    /// Takes the error of a thing that failed.
    fn failed(&mut self, error: T::Error);
}

/// Names a thing while it lives. A later thing in the same entry has another id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id {
    index: u32,
    generation: u32,
}

impl Id {
    /// The id as a number, to pass through a completion queue.
    pub fn to_bits(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.index)
    }

    /// The reverse of [`to_bits`](Self::to_bits). Any number is safe to look up.
    pub fn from_bits(bits: u64) -> Self {
        Self { index: bits as u32, generation: (bits >> 32) as u32 }
    }
}

struct Entry<T: Thing> {
    generation: u32,
    alive: bool,
    queued: bool,
    /// Empty during the thing's own poll.
    thing: Option<T>,
    signal: Option<T::Signal>,
}

/// The living things, and the queue of those that have something to do.
pub struct Things<T: Thing> {
    entries: Vec<Entry<T>>,
    vacant: Vec<u32>,
    ready: VecDeque<Id>,
}

impl<T: Thing> Default for Things<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Thing> Things<T> {
    /// An empty table.
    pub fn new() -> Self {
        Self { entries: Vec::new(), vacant: Vec::new(), ready: VecDeque::new() }
    }

    /// Adds a thing and queues its first poll.
    pub fn spawn(&mut self, thing: T) -> Id {
        let index = self.vacant.pop().unwrap_or(self.entries.len() as u32);
        let generation = self.entries.get(index as usize).map_or(0, |entry| entry.generation);
        let entry =
            Entry { generation, alive: true, queued: true, thing: Some(thing), signal: None };
        match self.entries.get_mut(index as usize) {
            Some(vacant) => *vacant = entry,
            None => self.entries.push(entry),
        }
        let id = Id { index, generation };
        self.ready.push_back(id);
        id
    }

    /// Queues a poll of `id` that receives `signal`.
    ///
    /// # Errors
    /// Gives the signal back if the thing has ended, or has yet to take an earlier signal.
    pub fn wake(&mut self, id: Id, signal: T::Signal) -> Result<(), T::Signal> {
        match self.entries.get_mut(id.index as usize) {
            Some(entry) if entry.is(id) && entry.signal.is_none() => {
                entry.signal = Some(signal);
                if !std::mem::replace(&mut entry.queued, true) {
                    self.ready.push_back(id);
                }
                Ok(())
            }
            _ => Err(signal),
        }
    }

    /// The thing named `id`, unless it has ended or is being polled.
    pub fn get(&self, id: Id) -> Option<&T> {
        self.entries.get(id.index as usize).filter(|entry| entry.is(id))?.thing.as_ref()
    }

    /// Every thing that is not being polled.
    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.entries.iter().zip(0..).filter_map(|(entry, index)| {
            Some((Id { index, generation: entry.generation }, entry.thing.as_ref()?))
        })
    }

    /// The number of living things.
    pub fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    /// Whether no thing is alive.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether [`run`] has anything to poll.
    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    fn take_ready(&mut self) -> Option<(Id, T, Option<T::Signal>)> {
        loop {
            let id = self.ready.pop_front()?;
            let entry = &mut self.entries[id.index as usize];
            if entry.is(id) {
                entry.queued = false;
                return Some((id, entry.thing.take()?, entry.signal.take()));
            }
        }
    }

    fn retire(&mut self, id: Id) {
        let entry = &mut self.entries[id.index as usize];
        entry.alive = false;
        entry.signal = None;
        entry.generation = entry.generation.wrapping_add(1);
        self.vacant.push(id.index);
    }
}

impl<T: Thing> Entry<T> {
    fn is(&self, id: Id) -> bool {
        self.alive && self.generation == id.generation
    }
}

/// Polls up to `budget` woken things, oldest first, and returns how many it polled.
///
/// It must not be called from within a poll.
pub fn run<T: Thing>(owner: &mut impl Owner<T>, budget: usize) -> usize {
    for polled in 0..budget {
        let Some((id, thing, signal)) = owner.things().take_ready() else { return polled };
        let mut step = owner.poll(id, thing, signal);
        loop {
            match step {
                Step::Next(follow_up) => {
                    step = owner.poll(id, follow_up, None);
                    continue;
                }
                Step::Wait(thing) => owner.things().entries[id.index as usize].thing = Some(thing),
                Step::Done => owner.things().retire(id),
                Step::Failed(error) => {
                    owner.things().retire(id);
                    owner.failed(error);
                }
            }
            break;
        }
    }
    budget
}
