//! Finds the entry or dimension that makes a layout unfit.

use super::{Dimension, Layout, Shape};

/// Describes a place where `layout` names a byte twice.
pub(super) fn find(layout: &Layout) -> Option<String> {
    let shape = &*layout.0;
    if let Some((first, second, at)) = collision(shape.spans()) {
        let (first, second) = (shape.entry(first), shape.entry(second));
        return Some(format!("entries {first} and {second} both cover byte {at}"));
    }
    // Sorted by stride, dimensions that each clear all the smaller ones cannot collide.
    let mut dimensions = shape.dimensions.clone();
    dimensions.sort_by_key(|dimension| dimension.stride.unsigned_abs());
    let (low, high) = piece_extent(shape);
    let mut width = high.abs_diff(low);
    let suspect = dimensions.iter().find(|dimension| {
        let stride = dimension.stride.unsigned_abs();
        let clears = stride >= width;
        width += (dimension.count - 1) * stride;
        !clears
    })?;
    // They interleave, which is fine as long as no two runs meet.
    let crowded = shape.bytes > shape.extent.end.abs_diff(shape.extent.start);
    (crowded || collision(layout.runs(0, shape.bytes)).is_some())
        .then(|| format!("{} overlaps itself", name(suspect)))
}

/// Names the innermost dimension that carries the pieces out of a buffer of `len` bytes.
pub(super) fn first_dimension_outside(shape: &Shape, len: u64) -> String {
    let (mut low, mut high) = piece_extent(shape);
    let found = shape.dimensions.iter().find(|dimension| {
        let reach = (dimension.count as i64 - 1) * dimension.stride;
        (low, high) = (low + reach.min(0), high + reach.max(0));
        low < 0 || high as u64 > len
    });
    found.map_or_else(|| "the layout".to_owned(), name)
}

fn name(dimension: &Dimension) -> String {
    format!("the dimension of count {} and stride {}", dimension.count, dimension.stride)
}

fn piece_extent(shape: &Shape) -> (i64, i64) {
    let low = shape.spans().map(|(at, _)| at).min();
    let high = shape.spans().map(|(at, len)| at + len as i64).max();
    (low.unwrap_or(0), high.unwrap_or(0))
}

/// The indices of two spans that share a byte, and that byte.
fn collision(spans: impl Iterator<Item = (i64, u64)>) -> Option<(usize, usize, i64)> {
    let mut sorted: Vec<_> = spans.enumerate().map(|(index, (at, len))| (at, len, index)).collect();
    sorted.sort_unstable();
    sorted.windows(2).find_map(|pair| {
        let ((at, len, one), (next, _, other)) = (pair[0], pair[1]);
        (at + len as i64 > next).then_some((one.min(other), one.max(other), next))
    })
}
