//! Lists of page numbers and the like, which may have 100,000 entries.

use pyo3::prelude::*;

use crate::buffer_protocol::{Export, Integers};
use crate::error::refuse;

/// The entries of a sequence or array of integers. A buffer of them is read with no Python object for each.
pub fn numbers(given: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    with_integers(given, checked)?
}

/// Calls `read` with the entries of `given`, where they lie if that is a buffer.
pub fn with_integers<T>(
    given: &Bound<'_, PyAny>,
    read: impl FnOnce(Integers<'_>) -> T,
) -> PyResult<T> {
    if let Some(integers) = Export::of(given, false).as_ref().and_then(Export::integers) {
        return Ok(read(integers));
    }
    let listed: Vec<i64> = match given.hasattr("tolist")? {
        true => given.call_method0("tolist")?.extract()?,
        false => given.try_iter()?.map(|it| it?.extract()).collect::<PyResult<_>>()?,
    };
    Ok(read(Integers::Long(&Vec::from_iter(listed.into_iter().map(i64::to_ne_bytes)))))
}

/// Refuses a number below zero.
pub fn checked(integers: Integers<'_>) -> PyResult<Vec<usize>> {
    let signed = Vec::from_iter(integers.iter());
    // Unlike a search, this is done with vector instructions.
    if signed.iter().fold(0, |bits, number| bits | number) < 0 {
        let lowest = signed.iter().fold(0, |lowest, &number| number.min(lowest));
        return Err(refuse("InvalidLayout", &format!("{lowest} is no page, index or address")));
    }
    Ok(signed.into_iter().map(|number| number as usize).collect())
}
