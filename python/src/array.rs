//! Makes a buffer of a Python object.
//!
//! What has the buffer protocol is read here. `rankwire._arrays` describes everything else.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rankwire::{Layout, RawBuffer};

use crate::buffer_protocol::Export;
use crate::error::{exception, refuse};

/// The most layouts that are kept for use again.
const KEPT_LAYOUTS: usize = 256;

type Dimensions = Vec<(usize, isize)>;

/// What keeps a buffer's memory valid.
pub enum Owner {
    Export(Export),
    Object(Py<PyAny>),
}

/// The elements of an array in logical order. `raw` may be in a request only while `owner` lives.
pub struct Array {
    pub raw: RawBuffer,
    /// In bytes.
    pub len: usize,
    /// Where the bytes begin, if they are contiguous.
    pub address: Option<usize>,
    /// The CUDA stream that it is used on.
    pub stream: Option<usize>,
    pub owner: Owner,
}

/// Pieces of memory that stand for an array.
#[pyclass(frozen, module = "rankwire._native")]
pub struct Scattered {
    /// The address from which the layout's offsets count.
    pub base: usize,
    pub layout: Layout,
    pub writable: bool,
    /// An array whose framework's current stream is the pieces'. With none, they wait for no stream.
    pub like: Option<Py<PyAny>>,
    pub _owners: Vec<Owner>,
}

impl Scattered {
    /// Memory that the program vouches for.
    pub fn vouched(base: usize, layout: Layout) -> Self {
        Self { base, layout, writable: true, like: None, _owners: Vec::new() }
    }
}

/// `rankwire._arrays.Memory`.
#[derive(FromPyObject)]
struct Memory(usize, usize, Option<Dimensions>, Option<usize>, Py<PyAny>);

impl Array {
    #[inline]
    pub fn to_read(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::of(object, false)
    }

    #[inline]
    pub fn to_write(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::of(object, true)
    }

    #[inline]
    pub fn of(object: &Bound<'_, PyAny>, writable: bool) -> PyResult<Self> {
        let Some(export) = Export::of(object, writable) else {
            return Self::described(object, writable);
        };
        if export.holds_objects() {
            let problem = "the array holds Python objects, which only `send_pickled` can send";
            return Err(refuse("InvalidBuffer", problem));
        }
        let address = export.address();
        match export.contiguous_len() {
            Some(len) => Self::at(address, len, None, Owner::Export(export)),
            None => Self::at(
                address,
                export.item_size(),
                Some(export.dimensions()),
                Owner::Export(export),
            ),
        }
    }

    /// For a use that lasts, and so must see the array's later contents.
    pub fn lasting(object: &Bound<'_, PyAny>, writable: bool) -> PyResult<Self> {
        object.py().import("rankwire._arrays")?.call_method1("check_not_lazy", (object,))?;
        Self::of(object, writable)
    }

    fn described(object: &Bound<'_, PyAny>, writable: bool) -> PyResult<Self> {
        if let Ok(scattered) = object.cast_exact::<Scattered>() {
            return Self::scattered(scattered, writable);
        }
        static DESCRIBE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let describe = DESCRIBE.import(object.py(), "rankwire._arrays", "describe")?;
        let Memory(address, block, dimensions, stream, owner) =
            describe.call1((object, writable))?.extract()?;
        Ok(Self::at(address, block, dimensions, Owner::Object(owner))?.on(stream))
    }

    fn scattered(object: &Bound<'_, Scattered>, to_write: bool) -> PyResult<Self> {
        let Scattered { base, layout, writable, like, .. } = object.get();
        if to_write && !writable {
            let problem = "these pages are read-only, so nothing can be received into them";
            return Err(refuse("InvalidBuffer", problem));
        }
        let array =
            Self::laid_out(*base, layout, Owner::Object(object.clone().into_any().unbind()))?;
        Ok(match like {
            Some(like) => array.on(Self::to_read(like.bind(object.py()))?.stream),
            None => Self { raw: array.raw.already_synchronized(), ..array },
        })
    }

    /// `block` bytes at `address`, repeated along `dimensions`.
    #[inline]
    fn at(
        address: usize,
        block: usize,
        dimensions: Option<Dimensions>,
        owner: Owner,
    ) -> PyResult<Self> {
        if let Some(dimensions) = dimensions {
            return Self::laid_out(address, &layout(block, dimensions).map_err(exception)?, owner);
        }
        // SAFETY: `owner` keeps the memory valid. As with any Python extension, it is up to the program
        // to leave it alone while a request uses it.
        let raw = unsafe { RawBuffer::new(address as *const c_void, block) }.map_err(exception)?;
        Ok(Self { raw, len: block, address: Some(address), stream: None, owner })
    }

    fn laid_out(base: usize, layout: &Layout, owner: Owner) -> PyResult<Self> {
        // SAFETY: as in `at`.
        let raw =
            unsafe { RawBuffer::with_layout(base as *const c_void, layout) }.map_err(exception)?;
        Ok(Self { raw, len: layout.bytes(), address: None, stream: None, owner })
    }

    fn on(self, stream: Option<usize>) -> Self {
        let Some(handle) = stream else { return self };
        // SAFETY: it is the framework's current stream on the array's device, and the owner holds it
        // where the framework could destroy it.
        Self { raw: unsafe { self.raw.on_stream(handle as *mut c_void) }, stream, ..self }
    }
}

/// Raises what a send of `array` would find wrong with it.
#[pyfunction]
pub fn check(array: &Bound<'_, PyAny>) -> PyResult<()> {
    Array::to_read(array).map(drop)
}

/// A layout that is used again is not checked, uploaded or sent to a peer again.
fn layout(block: usize, dimensions: Dimensions) -> rankwire::Result<Layout> {
    static KEPT: Mutex<BTreeMap<(usize, Dimensions), Layout>> = Mutex::new(BTreeMap::new());
    let (mut kept, key) =
        (KEPT.lock().unwrap_or_else(PoisonError::into_inner), (block, dimensions));
    if let Some(layout) = kept.get(&key) {
        return Ok(layout.clone());
    }
    let layout = Layout::strided(0, block, &key.1)?;
    if kept.len() == KEPT_LAYOUTS {
        kept.clear();
    }
    kept.insert(key, layout.clone());
    Ok(layout)
}
