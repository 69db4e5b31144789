//! Finds the entry or dimension that makes a layout unfit.

use super::{Dimension, Layout, PieceList, Shape};

/// The most runs that are listed to tell whether interleaved dimensions meet.
const MAX_LISTED: u64 = 1 << 22;

/// Describes a place where `layout` names a byte twice, or where that cannot be ruled out.
pub(super) fn find(layout: &Layout) -> Option<String> {
    let shape = &*layout.0;
    if is_list_of_distinct_pages(shape) {
        return None;
    }
    if let Some((first, second, at)) = collision(shape.spans()) {
        return Some(match shape.entry(first).zip(shape.entry(second)) {
            Some((first, second)) => format!("entries {first} and {second} both cover byte {at}"),
            None => format!("the inner dimensions cover byte {at} twice"),
        });
    }
    // Sorted by stride, dimensions that each clear all the smaller ones cannot collide.
    let mut dimensions = shape.dimensions.clone();
    dimensions.sort_by_key(|dimension| dimension.stride.unsigned_abs());
    let (low, high) = piece_extent(shape);
    let last = tangled(&dimensions, high.abs_diff(low)).last()?;
    let (inner, suspect) = (&dimensions[..=last], name(&dimensions[last]));

    // Nor can pieces that lie far apart and are each repeated without overlap, like parallel
    // arrays.
    let longest = shape.spans().map(|(_, len)| len).max()?;
    let spread: u64 = inner.iter().map(reach).sum();
    let hulls = shape.spans().map(|(at, len)| (at, len + spread));
    if tangled(inner, longest).next().is_none() && collision(hulls).is_none() {
        return None;
    }

    // They interleave, which is fine as long as no two runs meet.
    let overlaps = |dimension| Some(format!("{} overlaps itself", name(dimension)));
    if inner[0].stride.unsigned_abs() < longest {
        return overlaps(&inner[0]);
    }
    let repeats: u64 = inner.iter().map(|dimension| dimension.count).product();
    let crowded = repeats * shape.unit() > high.abs_diff(low) + spread;
    if !crowded && repeats * shape.pieces.len() as u64 > MAX_LISTED {
        return Some(format!(
            "{suspect} interleaves more than {MAX_LISTED} runs, too many to check \
             (receive them in parts)"
        ));
    }
    let origin = |mut repeat: u64| {
        let step = |by: &Dimension| {
            let outer = repeat / by.count;
            (std::mem::replace(&mut repeat, outer) % by.count) as i64 * by.stride
        };
        inner.iter().map(step).sum::<i64>()
    };
    let origins = (0..repeats).map(origin);
    let runs = origins.flat_map(|origin| shape.spans().map(move |(at, len)| (origin + at, len)));
    if crowded || collision(runs).is_some() { overlaps(&dimensions[last]) } else { None }
}

/// Clears the usual page list with a bitmap, which is many times quicker than sorting it.
fn is_list_of_distinct_pages(shape: &Shape) -> bool {
    let Some(size) = shape.uniform.filter(|_| shape.dimensions.is_empty()) else { return false };
    let words = (shape.extent.end.abs_diff(shape.extent.start) / size).div_ceil(64);
    if words > 4 * shape.pieces.len() as u64 {
        return false;
    }
    let (mut taken, origin) = (vec![0u64; words as usize], shape.extent.start);
    let is_repeated = |page: usize| {
        let (word, bit) = (&mut taken[page / 64], 1 << (page % 64));
        *word ^= bit;
        *word & bit == 0
    };
    let is_page = |(at, _): (i64, u64)| match at.abs_diff(origin) {
        at if size.is_power_of_two() => at & (size - 1) == 0,
        at => at.is_multiple_of(size),
    };
    (matches!(shape.pieces, PieceList::Pages { .. }) || shape.spans().all(is_page))
        && shape.find_page(origin, size, is_repeated).is_none()
}

/// How far a dimension carries its last repetition from its first.
fn reach(dimension: &Dimension) -> u64 {
    (dimension.count - 1) * dimension.stride.unsigned_abs()
}

/// The indices of the sorted `dimensions` that do not clear `width` bytes and the ones before them.
fn tangled(dimensions: &[Dimension], mut width: u64) -> impl Iterator<Item = usize> {
    dimensions.iter().enumerate().filter_map(move |(index, dimension)| {
        let clears = dimension.stride.unsigned_abs() >= width;
        width += reach(dimension);
        (!clears).then_some(index)
    })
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
