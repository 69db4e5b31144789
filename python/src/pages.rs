//! Pages of local arrays, as one array.

use pyo3::prelude::*;
use rankwire::Layout;

use crate::array::{Array, Scattered};
use crate::error::{exception, refuse};
use crate::numbers::numbers;

/// Where the pages with these `numbers` lie, if `arrays` are laid end to end and cut into `page_size` bytes.
#[pyfunction]
pub fn pick_pages(
    arrays: Vec<Bound<'_, PyAny>>,
    page_size: usize,
    page_numbers: &Bound<'_, PyAny>,
) -> PyResult<Scattered> {
    let invalid = |problem: String| refuse("InvalidLayout", &problem);
    let (mut writable, mut owners, mut total) = (true, Vec::new(), 0);
    // The address of each array, and the pages in it and all before it.
    let mut ends = Vec::new();
    for (index, object) in arrays.iter().enumerate() {
        let array = Array::to_write(object).inspect_err(|_| writable = false);
        let Array { address, len, owner, .. } = array.or_else(|_| Array::lasting(object, false))?;
        let address =
            address.filter(|_| page_size > 0 && len % page_size == 0).ok_or_else(|| {
                invalid(format!(
                    "array {index} is not a contiguous run of pages of {page_size} bytes"
                ))
            })?;
        total += len / page_size;
        ends.push((address + len, total));
        owners.push(owner);
    }
    let pages = numbers(page_numbers)?;
    if let Some(page) = pages.iter().find(|&&page| page >= total) {
        return Err(invalid(format!("there is no page {page} among the {total} of the arrays")));
    }
    let place = |page: usize| {
        let (end, pages) = ends[ends.partition_point(|&(_, pages)| pages <= page)];
        ((end - (pages - page) * page_size) as isize, page_size)
    };
    let (base, layout) = match ends[..] {
        [(end, _)] => (end - total * page_size, Layout::pages(page_size, pages)),
        _ => (0, Layout::pieces(pages.into_iter().map(place))),
    };
    let like = arrays.first().map(|first| first.clone().unbind());
    Ok(Scattered { base, layout: layout.map_err(exception)?, writable, like, _owners: owners })
}

/// The `len` bytes at `address`, which the caller vouches for.
#[pyfunction]
pub fn vouch_for(address: isize, len: usize) -> PyResult<Scattered> {
    Layout::pieces([(address, len)]).map(|it| Scattered::vouched(0, it)).map_err(exception)
}
