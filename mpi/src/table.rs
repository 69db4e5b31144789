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

/// The handle that follows `handle` at its index.
#[inline(always)]
pub fn renewed<H: Handle>(handle: H) -> H {
    H::from_bits(handle.bits() & !GENERATION | (handle.bits() + (1 << INDEX_BITS)) & GENERATION)
}

pub struct Slots<H, T> {
    /// Each with the handle that it has, or will have next.
    entries: Vec<(usize, Option<T>)>,
    vacant: Vec<u32>,
    handle: PhantomData<H>,
}

impl<H: Handle, T> Slots<H, T> {
    pub const fn new() -> Self {
        Self { entries: Vec::new(), vacant: Vec::new(), handle: PhantomData }
    }

    /// Gives a handle that stands for nothing until it is [filled](Self::fill).
    #[inline(always)]
    pub fn set_aside(&mut self) -> Result<H> {
        match self.vacant.pop() {
            Some(index) => Ok(H::from_bits(self.entries[index as usize].0)),
            None => self.grow(),
        }
    }

    fn grow(&mut self) -> Result<H> {
        let index = self.entries.len();
        if index > INDEX {
            fail!(MPI_ERR_NO_MEM, "{index} {} handles are in use; free some", H::NOUN);
        }
        let bits = H::KIND << (INDEX_BITS + GENERATION_BITS) | index;
        self.entries.push((bits, None));
        Ok(H::from_bits(bits))
    }

    /// Builds the object of a handle that was set aside, and may have been [`renewed`] since.
    #[inline(always)]
    pub fn fill(&mut self, handle: H, make: impl FnOnce() -> T) {
        let (bits, place) = &mut self.entries[handle.bits() & INDEX];
        *bits = handle.bits();
        // The place is empty, and dropping it would cost a copy of the object.
        std::mem::forget(place.replace(make()));
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Result<H> {
        let handle = self.set_aside()?;
        self.fill(handle, || value);
        Ok(handle)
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

    /// Takes the object out, and makes the handle null.
    #[inline(always)]
    pub fn free(&mut self, handle: &mut H) -> Result<T> {
        self.get(*handle)?;
        let index = handle.bits() & INDEX;
        self.vacant.push(index as u32);
        let (bits, place) = &mut self.entries[index];
        (*bits, *handle) = (renewed(*handle).bits(), H::NULL);
        Ok(place.take().expect("it was found"))
    }
}

/// A value behind a lock, which is taken only if calls can overlap.
pub struct Guarded<T> {
    lock: Mutex<()>,
    /// For the objects whose functions any thread may call at any thread level.
    always_locked: bool,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time is in `with`, by the lock or by the program's thread level.
unsafe impl<T: Send> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub const fn holding(value: T) -> Self {
        Self { lock: Mutex::new(()), always_locked: false, value: UnsafeCell::new(value) }
    }

    /// For a caller that knows that calls are serial, and keeps the rules of [`with`](Self::with).
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.value.get()
    }

    /// `action` may not come here again, nor call the program.
    #[inline(always)]
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        let _held = (self.always_locked || calls_are_concurrent()).then(|| lock(&self.lock));
        // SAFETY: no other thread is here, and `action` does not come back.
        action(unsafe { &mut *self.value.get() })
    }
}

pub type Table<H, T> = Guarded<Slots<H, T>>;

impl<H: Handle, T> Table<H, T> {
    pub const fn new() -> Self {
        Self::holding(Slots::new())
    }

    pub const fn always_locked() -> Self {
        let mut table = Self::new();
        table.always_locked = true;
        table
    }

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
        self.with(|slots| slots.free(handle))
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
