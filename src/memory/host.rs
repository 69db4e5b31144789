//! Copies between regions of host memory.

use std::ptr;

use super::region::Region;

/// Shorter runs are too few whole cache lines to stream.
const STREAMED_FROM: usize = 4096;

/// Whether `bypass` would apply to a usual run of `region`.
pub(super) fn has_long_runs(region: &Region) -> bool {
    region.layout.as_ref().is_none_or(|it| it.bytes() / STREAMED_FROM >= it.run_count())
}

/// Copies the bytes of `from` at `skip..skip + len` to the address `to`. With `bypass`, long runs
/// are written past the cache.
///
/// # Safety
/// Those bytes are readable, and `to` is writable for `len` bytes and apart from them.
#[inline(always)]
pub(super) unsafe fn gather(to: *mut u8, from: &Region, skip: u64, len: u64, bypass: bool) {
    // SAFETY: the runs add up to `len` bytes, which the caller vouches for at both ends.
    unsafe { copy_runs(from, skip, len, bypass, |run, at| (to.add(at), run)) }
}

/// Copies `len` bytes from the address `from` to those of `to` at `skip..`. With `bypass`, long
/// runs are written past the cache.
///
/// # Safety
/// Those bytes are writable, and `from` is readable for `len` bytes and apart from them.
#[inline(always)]
pub(super) unsafe fn scatter(to: &Region, skip: u64, from: *const u8, len: u64, bypass: bool) {
    // SAFETY: the runs add up to `len` bytes, which the caller vouches for at both ends.
    unsafe { copy_runs(to, skip, len, bypass, |run, at| (run, from.add(at))) }
}

/// `ends` gives the destination and the source, for a run's address and its place in the range.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], for each run.
#[inline(always)]
unsafe fn copy_runs(
    region: &Region,
    skip: u64,
    len: u64,
    bypass: bool,
    ends: impl Fn(*mut u8, usize) -> (*mut u8, *const u8),
) {
    for_each_run(region, skip, len, |run, at, len| {
        let (to, from) = ends(run, at);
        // SAFETY: the caller's promise, and the fence below.
        unsafe {
            match bypass && len >= STREAMED_FROM {
                true => stream_run(to, from, len),
                false => copy_run(to, from, len),
            }
        }
    });
    #[cfg(target_arch = "x86_64")]
    if bypass {
        // SAFETY: every x86-64 processor has it.
        unsafe { std::arch::x86_64::_mm_sfence() };
    }
}

/// Visits the address, the place in the range, and the length of each run.
#[inline(always)]
fn for_each_run(
    region: &Region,
    skip: u64,
    len: u64,
    mut visit: impl FnMut(*mut u8, usize, usize),
) {
    let Some(layout) = &region.layout else {
        return visit((region.base + skip) as *mut u8, 0, len as usize);
    };
    let mut at = 0;
    for (offset, len) in layout.runs(skip, len) {
        visit(region.base.wrapping_add_signed(offset) as *mut u8, at, len as usize);
        at += len as usize;
    }
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_run(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise. The constant lengths turn a call into a move.
    unsafe {
        match len {
            0 => {}
            4 => ptr::copy_nonoverlapping(from, to, 4),
            8 => ptr::copy_nonoverlapping(from, to, 8),
            _ => ptr::copy_nonoverlapping(from, to, len),
        }
    }
}

/// Copies with stores that do not first read the lines that they replace.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and `len` is at least 64. The caller orders the stores with
/// `sfence` before whatever announces the copy.
#[cfg(target_arch = "x86_64")]
unsafe fn stream_run(to: *mut u8, from: *const u8, len: usize) {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
    let head = to.align_offset(64);
    let tail = head + (len - head) / 64 * 64;
    // SAFETY: every access is below `len`, and the streaming stores are aligned.
    unsafe {
        ptr::copy_nonoverlapping(from, to, head);
        for line in (head..tail).step_by(64) {
            crate::cache::prefetch(from as u64 + line as u64 + 1024);
            for at in [line, line + 16, line + 32, line + 48] {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
            }
        }
        ptr::copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
    }
}

#[cfg(not(target_arch = "x86_64"))]
use copy_run as stream_run;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;
    use crate::memory::region::Extent;

    #[test]
    fn either_kind_of_store_writes_the_range_and_nothing_around_it() {
        let mut random = fastrand::Rng::with_seed(2);
        for round in 0..400 {
            let (page, bypass) = (random.usize(4000..9000), round % 2 == 0);
            let (order, skip, offset) = ([2, 0, 3], random.usize(..page), random.usize(..64));
            let len = random.usize(..=order.len() * page - skip);
            let place = |at: usize| order[(skip + at) / page] * page + (skip + at) % page;
            let region = |base: *const u8| {
                let (base, len) = (base as u64, (order.len() * page) as u64);
                let layout = Some(Layout::pages(page, order).unwrap());
                // SAFETY: the buffers outlive the copies.
                unsafe { Region::new(Extent { base, len, layout, device: None }) }
            };
            let mut source = vec![0; 4 * page];
            random.fill(&mut source);
            let (mut slot, mut sink) = (vec![0; offset + len + 64], vec![0; source.len()]);
            let (mut right_slot, mut right_sink) = (slot.clone(), sink.clone());
            for at in 0..len {
                right_slot[offset + at] = source[place(at)];
                right_sink[place(at)] = source[place(at)];
            }
            let (start, skip, len) = (slot[offset..].as_mut_ptr(), skip as u64, len as u64);
            // SAFETY: the range lies within the pages, and the slot has room for it.
            unsafe {
                gather(start, &region(source.as_ptr()), skip, len, bypass);
                scatter(&region(sink.as_mut_ptr()), skip, start, len, bypass);
            }
            assert!(slot == right_slot && sink == right_sink, "round {round}");
        }
    }
}
