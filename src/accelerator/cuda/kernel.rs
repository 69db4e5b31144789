//! Loads and launches the gather and scatter kernel. The structs mirror those of `kernel.cu`.

use cudarc::driver::sys::CUstream;

use super::alloc::device_view;
use super::driver::{Context, launch};
use crate::Result;
use crate::accelerator::End;
use crate::layout::{MAX_DIMENSIONS, PieceList};

const PTX: &str = concat!(include_str!("kernel.ptx"), "\0");

const THREADS: u32 = 256;

/// A thread copies cells of this many bytes: one, or [`DEEP`] of them in a long copy.
const CELL: u64 = 16;
const DEEP: u64 = 4;

/// From this length on, the GPU is kept busy even when each thread copies several cells.
const DEEP_FROM: u64 = 4 << 20;

/// This many blocks fill the link to the host, and leave the other cores to the program.
const HOST_BLOCKS: u64 = 64;
const MAX_BLOCKS: u64 = 1 << 30;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Divisor {
    value: u64,
    magic: u64,
    shift: u64,
}

#[derive(Default)]
#[repr(C)]
struct Side {
    base: u64,
    skip: u64,
    pieces: u64,
    table: u64,
    numbered: u64,
    unit: Divisor,
    piece: Divisor,
    rank: u64,
    dimensions: [Dimension; MAX_DIMENSIONS],
}

#[derive(Default)]
#[repr(C)]
struct Dimension {
    count: Divisor,
    stride: i64,
}

#[repr(C)]
struct Job {
    len: u64,
    phase: u64,
    depth: u64,
    to: Side,
    from: Side,
}

impl Divisor {
    /// `value` is in `1..=2^62`.
    fn new(value: u64) -> Self {
        let shift = value.next_power_of_two().trailing_zeros();
        let magic = (1u128 << (63 + shift)) / u128::from(value) + 1;
        Self { value, magic: magic as u64, shift: shift.into() }
    }
}

impl Side {
    fn new(end: &End<'_>, table: u64) -> Result<Self> {
        let Some(shape) = end.layout.map(|layout| layout.shape()) else {
            let start = end.base.wrapping_add(end.skip);
            let base = if end.host { device_view(start)? } else { start };
            return Ok(Self { base, ..Self::default() });
        };
        let only = if shape.pieces.len() == 1 { shape.pieces.get(0).0 } else { 0 };
        let mut side = Self {
            base: end.base.wrapping_add_signed(only),
            skip: end.skip,
            pieces: shape.pieces.len() as u64,
            table,
            numbered: matches!(shape.pieces, PieceList::Pages { .. }).into(),
            unit: Divisor::new(shape.unit()),
            piece: shape.uniform.map(Divisor::new).unwrap_or_default(),
            rank: shape.dimensions.len() as u64,
            dimensions: Default::default(),
        };
        for (slot, by) in side.dimensions.iter_mut().zip(&shape.dimensions) {
            *slot = Dimension { count: Divisor::new(by.count), stride: by.stride };
        }
        Ok(side)
    }
}

/// The kernel, as loaded into one context.
pub(super) struct Kernel(u64);

impl Kernel {
    /// May wait.
    pub fn load(context: Context) -> Result<Self> {
        context.load_function(PTX, c"rankwire_copy").map(Self)
    }

    /// Queues a copy between `ends`, the destination first.
    ///
    /// # Safety
    /// As for `Accelerator::copy`. Each end whose layout has several pieces has them at its entry
    /// of `tables`, until the stream has passed the copy. The kernel's context is current.
    pub unsafe fn launch(
        &self,
        stream: CUstream,
        ends: [&End<'_>; 2],
        tables: [u64; 2],
        len: u64,
    ) -> Result<()> {
        let (to, from) = (Side::new(ends[0], tables[0])?, Side::new(ends[1], tables[1])?);
        // Cells are aligned to the host end or the contiguous end, which can then move them whole.
        let anchor = if from.pieces == 0 && !ends[0].host { ends[1] } else { ends[0] };
        let first = anchor.layout.and_then(|layout| layout.runs(anchor.skip, 1).next());
        let phase = anchor.base.wrapping_add(first.map_or(anchor.skip, |run| run.0 as u64)) % CELL;
        let depth = if len >= DEEP_FROM { DEEP } else { 1 };
        let most = if ends.iter().any(|end| end.host) { HOST_BLOCKS } else { MAX_BLOCKS };
        let blocks = (phase + len).div_ceil(u64::from(THREADS) * CELL * depth).min(most) as u32;
        let job = Job { len, phase, depth, to, from };
        // SAFETY: the kernel takes one `Job`, and touches only its bytes.
        unsafe { launch(self.0, [blocks, THREADS], stream, job) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_ptx_takes_a_job_of_this_size() {
        assert!(PTX.contains(&format!("rankwire_copy_param_0[{}]", size_of::<Job>())));
    }

    proptest! {
        #[test]
        fn multiplying_divides(value in 1..=1u64 << 62, fewer in 0..63u32, number in 0..1u64 << 63) {
            let value = (value >> fewer).max(1);
            let Divisor { magic, shift, .. } = Divisor::new(value);
            let multiple = number / value * value;
            for number in [number, multiple, multiple.saturating_sub(1), u64::MAX >> 1] {
                let high = (u128::from(magic) * u128::from(number << 1)) >> 64;
                prop_assert_eq!(high as u64 >> shift, number / value);
            }
        }
    }
}
