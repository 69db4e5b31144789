//! The tables behind handles.
//!
//! A handle holds a kind, a generation and an index, so one that is stale, made up or of another
//! kind is refused and never followed. It fits an `int`, as `MPI_Comm_toint` needs.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::abi::*;
use crate::error::{Failure, Result, fail};

const INDEX_BITS: u32 = 22;
const GENERATION_BITS: u32 = 5;
const INDEX: usize = (1 << INDEX_BITS) - 1;
const GENERATION: usize = ((1 << GENERATION_BITS) - 1) << INDEX_BITS;

/// Whether the program may call from several threads at once.
static CONCURRENT: AtomicBool = AtomicBool::new(true);

/// # Safety
/// From now on, no two threads are in calls at once, but for those that are always thread-safe.
pub unsafe fn assume_serial_calls() {
    CONCURRENT.store(false, Ordering::Relaxed);
}

#[inline]
pub fn calls_are_concurrent() -> bool {
    CONCURRENT.load(Ordering::Relaxed)
}

/// Locks `mutex`, even after a panic, which has been raised as an error by then.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub trait Handle: Copy + PartialEq {
    const KIND: usize;
    const NOUN: &str;
    /// The class of a bad one.
    const CLASS: c_int;
    const NULL: Self;

    fn from_bits(bits: usize) -> Self;
    fn bits(self) -> usize;

    #[cold]
    fn refuse(self) -> Failure {
        let (noun, bits) = (Self::NOUN, self.bits());
        let message = match bits {
            _ if self == Self::NULL => format!("the {noun} is the null handle"),
            1..4096 => {
                format!("the predefined handle {bits:#x} is no {noun} that can be used here")
            }
            _ => format!("{bits:#x} is no {noun}, or has been freed"),
        };
        Failure::new(Self::CLASS, message)
    }
}

pub struct Slots<H, T> {
    /// Each with the handle that it has, or will have next.
    entries: Vec<(usize, Option<T>)>,
    vacant: Vec<u32>,
    handle: PhantomData<H>,
}

impl<H: Handle, T> Slots<H, T> {
    /// Makes sure that there is room for one more.
    #[inline]
    pub fn reserve(&mut self) -> Result {
        if self.vacant.is_empty() {
            let index = self.entries.len();
            if index > INDEX {
                fail!(MPI_ERR_NO_MEM, "{index} {} handles are in use; free some", H::NOUN);
            }
            self.entries.push((H::KIND << (INDEX_BITS + GENERATION_BITS) | index, None));
            self.vacant.push(index as u32);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Result<H> {
        self.insert_with(|| Ok(value))
    }

    /// Finds a place first, so that the object can be built there.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> Result<T>) -> Result<H> {
        self.reserve()?;
        let index = *self.vacant.last().expect("one was reserved");
        let (bits, place) = &mut self.entries[index as usize];
        // The place is empty, and dropping it would cost a copy of the object.
        std::mem::forget(place.replace(make()?));
        self.vacant.pop();
        Ok(H::from_bits(*bits))
    }

    #[inline(always)]
    pub fn find(&mut self, handle: H) -> Option<&mut T> {
        let (bits, place) = self.entries.get_mut(handle.bits() & INDEX)?;
        place.as_mut().filter(|_| *bits == handle.bits())
    }

    #[inline(always)]
    pub fn get(&mut self, handle: H) -> Result<&mut T> {
        self.find(handle).ok_or_else(|| handle.refuse())
    }

    #[inline(always)]
    pub fn remove(&mut self, handle: H) -> Result<T> {
        self.remove_if(handle, |_| true).ok_or_else(|| handle.refuse())
    }

    /// Takes the object out, if there is one and it is `done`.
    #[inline(always)]
    pub fn remove_if(&mut self, handle: H, done: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let index = handle.bits() & INDEX;
        let (bits, place) = self.entries.get_mut(index)?;
        if *bits != handle.bits() || !done(place.as_mut()?) {
            return None;
        }
        *bits = *bits & !GENERATION | (*bits + (1 << INDEX_BITS)) & GENERATION;
        self.vacant.push(index as u32);
        place.take()
    }
}

/// Slots behind a lock, which is taken only if calls can overlap.
pub struct Table<H, T> {
    lock: Mutex<()>,
    /// For the objects whose functions any thread may call at any thread level.
    always_locked: bool,
    slots: UnsafeCell<Slots<H, T>>,
}

// SAFETY: one thread at a time is in `with`, by the lock or by the program's thread level.
unsafe impl<H: Send, T: Send> Sync for Table<H, T> {}

impl<H: Handle, T> Table<H, T> {
    pub const fn new() -> Self {
        let slots = Slots { entries: Vec::new(), vacant: Vec::new(), handle: PhantomData };
        Self { lock: Mutex::new(()), always_locked: false, slots: UnsafeCell::new(slots) }
    }

    pub const fn always_locked() -> Self {
        let mut table = Self::new();
        table.always_locked = true;
        table
    }

    /// `action` may not use this table again, nor call the program.
    #[inline(always)]
    pub fn with<R>(&self, action: impl FnOnce(&mut Slots<H, T>) -> R) -> R {
        let _held = (self.always_locked || calls_are_concurrent()).then(|| lock(&self.lock));
        // SAFETY: no other thread is here, and `action` does not come back.
        action(unsafe { &mut *self.slots.get() })
    }

    #[inline(always)]
    pub fn insert(&self, value: T) -> Result<H> {
        self.with(|slots| slots.insert(value))
    }

    pub fn get(&self, handle: H) -> Result<T>
    where
        T: Clone,
    {
        self.with(|slots| slots.get(handle).cloned())
    }

    /// Takes the object out, and makes the handle null.
    pub fn free(&self, handle: &mut H) -> Result<T> {
        let value = self.with(|slots| slots.remove(*handle))?;
        *handle = H::NULL;
        Ok(value)
    }
}

/// An object that stays alive while it is used. A predefined one needs no counting.
pub enum Shared<T: 'static> {
    Predefined(&'static T),
    Counted(Arc<T>),
}

impl<T> Clone for Shared<T> {
    #[inline]
    fn clone(&self) -> Self {
        match self {
            Self::Predefined(object) => Self::Predefined(object),
            Self::Counted(object) => Self::Counted(object.clone()),
        }
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        match self {
            Self::Predefined(object) => object,
            Self::Counted(object) => object,
        }
    }
}
