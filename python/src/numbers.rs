//! Lists of page numbers and the like, which may have 100,000 entries.

use pyo3::prelude::*;

use crate::buffer_protocol::{Export, Integers};
use crate::error::refuse;

/// The entries of a sequence or array of integers. A buffer of them is read with no Python object for each.
pub fn numbers(given: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    match Export::of(given, false).as_ref().and_then(Export::integers) {
        Some(integers) => checked(integers.iter()),
        None => checked(listed(given)?),
    }
}

/// Calls `read` with the entries of two lists, where they lie if both are buffers. Python code could
/// change those, so `read` must have finished with them before it runs any.
pub fn with_integers<T>(
    given: [&Bound<'_, PyAny>; 2],
    read: impl FnOnce([Integers<'_>; 2]) -> PyResult<T>,
) -> PyResult<T> {
    let exports = given.map(|it| Export::of(it, false));
    if let [Some(first), Some(second)] = exports.each_ref().map(|it| it.as_ref()?.integers()) {
        return read([first, second]);
    }
    let copy = |it| {
        numbers(it).map(|all| Vec::from_iter(all.into_iter().map(|it| (it as i64).to_ne_bytes())))
    };
    read([Integers::Long(&copy(given[0])?), Integers::Long(&copy(given[1])?)])
}

fn listed(given: &Bound<'_, PyAny>) -> PyResult<Vec<i64>> {
    match given.hasattr("tolist")? {
        true => given.call_method0("tolist")?.extract(),
        false => given.try_iter()?.map(|it| it?.extract()).collect(),
    }
}

/// Refuses a number below zero.
pub fn checked(integers: impl IntoIterator<Item = i64>) -> PyResult<Vec<usize>> {
    let signed = Vec::from_iter(integers);
    // Unlike a search, this is done with vector instructions.
    if signed.iter().fold(0, |bits, number| bits | number) < 0 {
        let lowest = signed.iter().fold(0, |lowest, &number| number.min(lowest));
        return Err(refuse("InvalidLayout", &format!("{lowest} is no page, index or address")));
    }
    Ok(signed.into_iter().map(|number| number as usize).collect())
}
