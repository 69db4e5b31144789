//! NIXL's prepared descriptor lists: pieces of registered memory, from which each transfer picks some.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use rankwire::Layout;

use crate::array::Scattered;
use crate::buffer_protocol::Integers;
use crate::error::{exception, refuse};
use crate::numbers::{checked, numbers, with_integers};
use crate::remote::{Part, Remote};

/// An address and a length, the index of their registration, and the offset that stands for the address.
#[derive(FromPyObject, Clone, Copy)]
pub struct Region(usize, usize, usize, usize);

/// Descriptors of one length that follow each other in the list, and lie a `stride` apart in one
/// registration. The blocks of a cache's layer are one run, so a lookup stays in the processor's cache.
#[derive(Clone, Copy, Default)]
struct Run {
    first: usize,
    count: usize,
    registration: usize,
    offset: isize,
    stride: isize,
    len: usize,
}

impl Run {
    fn holds(&self, index: usize) -> bool {
        index.wrapping_sub(self.first) < self.count
    }

    /// The offset and length of the descriptor at `index` of the list.
    fn piece(&self, index: usize) -> (isize, usize) {
        let steps = (index - self.first) as isize;
        (self.offset.wrapping_add(steps.wrapping_mul(self.stride)), self.len)
    }

    /// Adds the next descriptor, if it fits.
    fn grow(&mut self, next: &Self) -> bool {
        if self.count == 1 {
            self.stride = next.offset.wrapping_sub(self.offset);
        }
        let fits = self.registration == next.registration
            && self.piece(next.first) == (next.offset, next.len);
        self.count += usize::from(fits);
        fits
    }
}

#[pyclass(frozen, module = "rankwire._native")]
pub struct Table(Vec<Run>);

/// Looks descriptors up, first in the run of the last one.
struct Cursor<'a>(&'a Table, Run);

impl Cursor<'_> {
    #[inline]
    fn find(&mut self, index: usize) -> Option<Run> {
        if !self.1.holds(index) {
            let Table(runs) = self.0;
            let last = runs[..runs.partition_point(|run| run.first <= index)].last();
            self.1 = *last.filter(|run| run.holds(index))?;
        }
        Some(self.1)
    }
}

impl Table {
    fn cursor(&self) -> Cursor<'_> {
        Cursor(self, Run::default())
    }

    /// The descriptors at `indices` as a page list, which is the quickest kind of layout, if they all
    /// lie in one run with no gaps. `first_page` numbers that run's first descriptor.
    fn pages(
        &self,
        indices: Integers<'_>,
        first_page: impl FnOnce(&Run) -> Option<usize>,
    ) -> Option<(Run, Layout)> {
        let run = self.cursor().find(indices.iter().next()? as usize)?;
        let first_page =
            (run.len > 0 && run.stride == run.len as isize).then(|| first_page(&run))??;
        // An index outside the run becomes the page after it, and so shows in the extent.
        let page = |index| first_page + (index as usize).wrapping_sub(run.first).min(run.count);
        let layout = Layout::pages(run.len, indices.iter().map(page));
        let is_inside = |it: &Layout| it.extent().end as usize / run.len <= first_page + run.count;
        Some((run, layout.ok().filter(is_inside)?))
    }

    /// The descriptors at `indices`, which are in the list.
    fn layout(&self, indices: &[usize]) -> PyResult<Layout> {
        let mut cursor = self.cursor();
        let piece = |&index| cursor.find(index).map_or((0, 0), |run| run.piece(index));
        Layout::pieces(indices.iter().map(piece)).map_err(exception)
    }
}

/// This side's indices and the peer's, by their two registrations.
type Groups = BTreeMap<[usize; 2], [Vec<usize>; 2]>;

fn group(tables: [&Table; 2], [here, there]: [Vec<usize>; 2]) -> Result<Groups, String> {
    if here.len() != there.len() {
        let (here, there) = (here.len(), there.len());
        return Err(format!("{here} local descriptors cannot be paired with {there} remote ones"));
    }
    let [mut ours, mut theirs] = tables.map(Table::cursor);
    // Where the pair of registrations changes, and to what.
    let mut starts = Vec::<(usize, [usize; 2])>::new();
    for (at, (&index, &their_index)) in here.iter().zip(&there).enumerate() {
        let (Some(local), Some(remote)) = (ours.find(index), theirs.find(their_index)) else {
            return Err(format!(
                "local descriptor {index} or remote descriptor {their_index} is not in its list"
            ));
        };
        if local.len != remote.len {
            let (here, there) = (local.len, remote.len);
            return Err(format!(
                "local descriptor {index} has {here} bytes, but remote descriptor {their_index} has {there}"
            ));
        }
        let registrations = [local.registration, remote.registration];
        if starts.last().is_none_or(|last| last.1 != registrations) {
            starts.push((at, registrations));
        }
    }
    if let [(_, registrations)] = starts[..] {
        return Ok(Groups::from([(registrations, [here, there])]));
    }
    let (mut groups, ends) = (Groups::new(), starts.iter().skip(1).map(|it| it.0));
    for (&(start, registrations), end) in starts.iter().zip(ends.chain([here.len()])) {
        let [local, remote] = groups.entry(registrations).or_default();
        local.extend(&here[start..end]);
        remote.extend(&there[start..end]);
    }
    Ok(groups)
}

#[pymethods]
impl Table {
    /// `rows` has an address, a length and a device for each descriptor. Each must lie in one of `regions`.
    #[new]
    fn new(rows: &Bound<'_, PyAny>, mut regions: Vec<Region>) -> PyResult<Self> {
        // Regions may overlap. With those gone that lie within another, the last to begin reaches furthest.
        let end = |region: &Region| region.0.saturating_add(region.1);
        regions.sort_by_key(|region| region.0);
        regions.dedup_by(|later, earlier| end(later) <= end(earlier));
        let mut runs = Vec::<Run>::new();
        for (index, &[address, len, _]) in numbers(rows)?.as_chunks().0.iter().enumerate() {
            let found = regions[..regions.partition_point(|it| it.0 <= address)].last();
            let Some(&Region(start, _, registration, offset)) =
                found.filter(|it| address + len <= end(it))
            else {
                let problem = format!(
                    "descriptor {index} ({len} bytes at {address:#x}) is not in registered memory"
                );
                return Err(refuse("InvalidBuffer", &problem));
            };
            let offset = offset.wrapping_add(address - start) as isize;
            let run = Run { first: index, count: 1, registration, offset, stride: 0, len };
            if !runs.last_mut().is_some_and(|last| last.grow(&run)) {
                runs.push(run);
            }
        }
        Ok(Self(runs))
    }

    /// Pairs the entries at `indices` with those of `theirs` at `their_indices`, which lie in `remotes`.
    /// Gives the bytes in all, their number, and a transfer for each pair of registrations.
    #[expect(clippy::type_complexity)]
    fn pair(
        &self,
        indices: &Bound<'_, PyAny>,
        theirs: &Self,
        their_indices: &Bound<'_, PyAny>,
        remotes: &Bound<'_, PyAny>,
    ) -> PyResult<(usize, usize, Vec<(usize, Scattered, Part)>)> {
        let remote_part = |registration: usize, layout: &Layout| {
            let remote = remotes.get_item(registration)?.cast_into::<Remote>()?;
            PyResult::Ok(Part(remote.get().0.part(layout)))
        };
        with_integers([indices, their_indices], |[here, there]| {
            let whole_pages = |run: &Run| {
                let offset = usize::try_from(run.offset).ok()?;
                offset.is_multiple_of(run.len).then(|| offset / run.len)
            };
            if let Some((local, layout)) = self.pages(here, |_| Some(0))
                && let Some((remote, part)) = theirs.pages(there, whole_pages)
                && (local.len, layout.bytes()) == (remote.len, part.bytes())
            {
                let (total, part) = (layout.bytes(), remote_part(remote.registration, &part)?);
                let array = Scattered::vouched(local.offset as usize, layout);
                return Ok((total, total / local.len, vec![(local.registration, array, part)]));
            }
            let indices = [checked(here.iter())?, checked(there.iter())?];
            let (count, mut total) = (indices[0].len(), 0usize);
            let groups =
                group([self, theirs], indices).map_err(|it| refuse("InvalidLayout", &it))?;
            let transfer = |([local, remote], [here, there]): ([usize; 2], [Vec<usize>; 2])| {
                let (layout, part) =
                    (self.layout(&here)?, remote_part(remote, &theirs.layout(&there)?)?);
                total = total.saturating_add(layout.bytes());
                Ok((local, Scattered::vouched(0, layout), part))
            };
            let transfers = groups.into_iter().map(transfer).collect::<PyResult<_>>()?;
            Ok((total, count, transfers))
        })
    }
}
