//! Datatypes, and the buffers that they describe.

pub mod build;
pub mod pack;
mod pattern;
pub mod predefined;
pub mod query;

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use rankwire::{Layout, RawBuffer};

use self::pattern::Pattern;
use self::query::Recipe;
use crate::abi::*;
use crate::arguments::Integer;
use crate::error::{Failure, Result, fail};
use crate::table::{Shared, Table, lock};

/// No buffer lies in the first page. This refuses null and `MPI_IN_PLACE`, also with an offset.
pub const LOWEST_ADDRESS: usize = 4096;

/// For how many counts a datatype keeps its layout, and so what the device has of it.
const KEPT_LAYOUTS: usize = 8;

#[derive(Default)]
pub struct Datatype {
    /// The bytes of data in one.
    pub size: usize,
    /// The lower and upper bound. The upper is the smaller if the extent is negative.
    pub bounds: Range<isize>,
    /// Whether the bounds come from a resize, and so override those of data beside this.
    resized: bool,
    /// From its lowest byte to just past its highest.
    pub hull: Range<isize>,
    alignment: usize,
    pattern: Pattern,
    /// How many of what it consists of, in message order. Empty for a basic type.
    parts: Vec<(usize, TypeRef)>,
    /// The basic elements in one.
    elements: usize,
    /// The predefined type that it is, or is wholly made of.
    pub uniform: Option<DatatypeHandle>,
    /// `None` for a predefined type.
    recipe: Option<Recipe>,
    name: Mutex<Vec<u8>>,
    /// Set when it is committed.
    layout: OnceLock<Layout>,
    repeated: Mutex<Vec<(usize, Layout)>>,
}

pub type TypeRef = Shared<Datatype>;

static TYPES: Table<DatatypeHandle, Arc<Datatype>> = Table::new();

#[cold]
pub fn overflow() -> Failure {
    Failure::new(MPI_ERR_COUNT, "the size overflows the address space".into())
}

impl Datatype {
    pub fn of(handle: DatatypeHandle) -> Result<TypeRef> {
        match predefined::find(handle) {
            Some(datatype) => Ok(Shared::Predefined(datatype)),
            None => TYPES.get(handle).map(Shared::Counted),
        }
    }

    pub fn committed(handle: DatatypeHandle) -> Result<TypeRef> {
        let datatype = Self::of(handle)?;
        if datatype.recipe.is_some() && datatype.layout.get().is_none() {
            fail!(MPI_ERR_TYPE, "the datatype has not been given to MPI_Type_commit");
        }
        Ok(datatype)
    }

    pub fn extent(&self) -> isize {
        self.bounds.end - self.bounds.start
    }

    /// The bytes of data in `count` of them.
    pub fn bytes(&self, count: usize) -> Result<usize> {
        count.checked_mul(self.size).filter(|&it| it <= isize::MAX as usize).ok_or_else(overflow)
    }

    fn commit(&self) -> Result<&Layout> {
        match self.layout.get() {
            Some(layout) => Ok(layout),
            None => self.pattern.to_layout().map(|layout| self.layout.get_or_init(|| layout)),
        }
    }

    fn layout_for(&self, count: usize) -> Result<Layout> {
        let one = self.commit()?;
        if count == 1 {
            return Ok(one.clone());
        }
        let mut kept = lock(&self.repeated);
        if let Some((_, layout)) = kept.iter().find(|(known, _)| *known == count) {
            return Ok(layout.clone());
        }
        let layout = one.repeat(count, self.extent())?;
        kept.truncate(KEPT_LAYOUTS - 1);
        kept.insert(0, (count, layout.clone()));
        Ok(layout)
    }

    /// `count` of them at `base`.
    pub fn describe(&self, base: Address, count: usize) -> Result<Data> {
        let bytes = self.bytes(count)?;
        let abutting = count == 1 || self.extent() == self.size as isize;
        if bytes == 0 || abutting && self.pattern.is_one_piece() {
            return Data::contiguous(base.offset(self.hull.start), bytes);
        }
        let layout = self.layout_for(count)?;
        check_address(base.offset(layout.extent().start))?;
        // SAFETY: the program keeps a buffer valid, and its hands off it, until the operation ends.
        Ok(Data { raw: unsafe { RawBuffer::with_layout(base.0 as _, &layout) }?, bytes })
    }
}

#[inline]
fn check_address(Address(start): Address) -> Result {
    if start < LOWEST_ADDRESS {
        fail!(MPI_ERR_BUFFER, "the buffer is null, or MPI_IN_PLACE where that is not allowed");
    }
    Ok(())
}

/// A buffer of the program, in any memory.
#[derive(Clone)]
pub struct Data {
    pub raw: RawBuffer,
    pub bytes: usize,
}

impl Data {
    #[inline]
    pub fn new(base: Address, count: impl Integer, datatype: DatatypeHandle) -> Result<Self> {
        let count = count.count()?;
        match predefined::gapless_size(datatype) {
            Some(size) => Self::contiguous(base, count.checked_mul(size).ok_or_else(overflow)?),
            None => Datatype::committed(datatype)?.describe(base, count),
        }
    }

    #[inline]
    pub fn contiguous(start: Address, bytes: usize) -> Result<Self> {
        if bytes > 0 {
            check_address(start)?;
        }
        // SAFETY: the program keeps a buffer valid, and its hands off it, until the operation ends.
        Ok(Self { raw: unsafe { RawBuffer::new(start.0 as _, bytes) }?, bytes })
    }
}
