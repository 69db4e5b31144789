//! Python's buffer protocol.
//!
//! It is part of the stable ABI from 3.11 on, and so PyO3 leaves it out of a build for 3.10. That version
//! has the same functions and the same structure, which are therefore declared here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::ffi::{PyErr_Clear, PyObject};
use pyo3::prelude::*;

const WRITABLE: c_int = 0x1;
const FORMAT: c_int = 0x4;
const STRIDES: c_int = 0x18;

#[repr(C)]
struct PyBuffer {
    buf: *mut c_void,
    obj: *mut PyObject,
    len: isize,
    itemsize: isize,
    readonly: c_int,
    ndim: c_int,
    format: *const c_char,
    shape: *const usize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut PyBuffer, flags: c_int) -> c_int;
    fn PyBuffer_IsContiguous(view: *const PyBuffer, order: c_char) -> c_int;
    fn PyBuffer_Release(view: *mut PyBuffer);
}

/// An object's memory, which it may not free or resize while this lives. It is boxed because an
/// exporter may point into the structure.
pub struct Export(Box<PyBuffer>);

// SAFETY: the structure is only read, and is released with the GIL.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

/// Signed integers in this machine's byte order, at any alignment.
#[derive(Clone, Copy)]
pub enum Integers<'a> {
    Short(&'a [[u8; 4]]),
    Long(&'a [[u8; 8]]),
}

impl Integers<'_> {
    #[inline]
    pub fn iter(self) -> impl ExactSizeIterator<Item = i64> {
        let count = match self {
            Self::Short(all) => all.len(),
            Self::Long(all) => all.len(),
        };
        (0..count).map(move |index| match self {
            Self::Short(all) => i32::from_ne_bytes(all[index]).into(),
            Self::Long(all) => i64::from_ne_bytes(all[index]),
        })
    }
}

impl Export {
    /// `None` if the object has no buffer, or refuses to give it as asked.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>, writable: bool) -> Option<Self> {
        let flags = STRIDES | FORMAT | if writable { WRITABLE } else { 0 };
        // SAFETY: the GIL is held, and a call that succeeds fills the structure in.
        unsafe {
            if PyObject_CheckBuffer(object.as_ptr()) == 0 {
                return None;
            }
            let mut view = Box::new(MaybeUninit::<PyBuffer>::zeroed());
            if PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) != 0 {
                PyErr_Clear();
                return None;
            }
            Some(Self(view.assume_init()))
        }
    }

    /// Where the element with all indices zero lies.
    pub fn address(&self) -> usize {
        self.0.buf as usize
    }

    /// The length, if the elements lie side by side in logical order.
    #[inline]
    pub fn contiguous_len(&self) -> Option<usize> {
        // SAFETY: the structure is valid, and the call only reads it.
        let contiguous = unsafe { PyBuffer_IsContiguous(&*self.0, b'C' as c_char) } != 0;
        contiguous.then_some(self.0.len as usize)
    }

    pub fn item_size(&self) -> usize {
        self.0.itemsize as usize
    }

    /// The count and the stride in bytes of each dimension, the outermost first.
    pub fn dimensions(&self) -> Vec<(usize, isize)> {
        let PyBuffer { shape, strides, ndim, .. } = *self.0;
        let count = if strides.is_null() { 0 } else { ndim as usize };
        // SAFETY: where there are strides, both arrays have `ndim` entries.
        (0..count).map(|index| unsafe { (*shape.add(index), *strides.add(index)) }).collect()
    }

    /// The elements, if they are this machine's integers of 4 or 8 bytes, side by side. No Python code
    /// may run while they are read.
    pub fn integers(&self) -> Option<Integers<'_>> {
        let len = self.contiguous_len().filter(|&len| len > 0)?;
        // SAFETY: the export has that many bytes, and the GIL keeps Python from changing them.
        let bytes = unsafe { std::slice::from_raw_parts(self.0.buf.cast::<u8>(), len) };
        Some(match (self.format(), self.item_size()) {
            (b"i", 4) => Integers::Short(bytes.as_chunks().0),
            (b"l" | b"L" | b"q" | b"Q", 8) => Integers::Long(bytes.as_chunks().0),
            _ => return None,
        })
    }

    #[inline]
    fn format(&self) -> &[u8] {
        // SAFETY: a format is a C string that lasts as long as the export.
        let format = (!self.0.format.is_null()).then(|| unsafe { CStr::from_ptr(self.0.format) });
        format.map_or(&[], CStr::to_bytes)
    }

    /// Whether the elements hold pointers to Python objects.
    #[inline]
    pub fn holds_objects(&self) -> bool {
        // A field's name stands between colons.
        self.format().split(|&byte| byte == b':').step_by(2).any(|types| types.contains(&b'O'))
    }
}

impl Drop for Export {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the GIL is held, and each export is released once.
        Python::try_attach(|_| unsafe { PyBuffer_Release(&mut *self.0) });
    }
}
