//! Loads and launches the kernel of `burst.cu`.

use cudarc::driver::sys::CUstream;

use super::driver::{Context, launch};
use crate::Result;
use crate::accelerator::{MAX_BURST, ShortCopy};

const PTX: &str = concat!(include_str!("burst.ptx"), "\0");

const THREADS: u32 = 256;

/// A block copies this many bytes with one aligned access by each thread.
const BLOCK: u64 = 16 * THREADS as u64;

/// This many fill the largest GPU.
const MAX_BLOCKS: u64 = 2048;

#[repr(C)]
struct Burst {
    blocks: u64,
    copies: [ShortCopy; MAX_BURST],
}

pub(super) struct BurstKernel(u64);

impl BurstKernel {
    /// May wait.
    pub fn load(context: Context) -> Result<Self> {
        context.load_function(PTX, c"rankwire_burst").map(Self)
    }

    /// # Safety
    /// As for `Accelerator::copy_many`, between device buffers. The kernel's context is current.
    pub unsafe fn launch(&self, stream: CUstream, copies: &[ShortCopy]) -> Result<()> {
        let longest = copies.iter().map(|copy| copy.len).max().unwrap_or(1);
        let blocks = longest.div_ceil(BLOCK).min(MAX_BLOCKS / copies.len() as u64);
        let mut burst = Burst { blocks, copies: [ShortCopy::default(); _] };
        burst.copies[..copies.len()].copy_from_slice(copies);
        let grid = blocks as u32 * copies.len() as u32;
        // SAFETY: the kernel takes one `Burst`, and touches only the bytes of its first copies.
        unsafe { launch(self.0, [grid, THREADS], stream, burst) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ptx_takes_a_burst_of_this_size() {
        assert!(PTX.contains(&format!("rankwire_burst_param_0[{}]", size_of::<Burst>())));
    }
}
