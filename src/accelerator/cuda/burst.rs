//! Loads and launches the kernel of `burst.cu`.

use cudarc::driver::sys::CUstream;

use super::alloc::device_view;
use super::driver::{Context, launch};
use crate::Result;
use crate::accelerator::{MAX_BURST, ShortCopy};

const PTX: &str = concat!(include_str!("burst.ptx"), "\0");

const THREADS: u32 = 256;

/// A block copies this many bytes with one aligned access by each thread.
const BLOCK: u64 = 16 * THREADS as u64;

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
    /// As for `Accelerator::copy_many`. The kernel's context is current.
    pub unsafe fn launch(
        &self,
        stream: CUstream,
        hosts: [bool; 2],
        copies: &[ShortCopy],
    ) -> Result<()> {
        let blocks = copies.iter().map(|copy| copy.len.div_ceil(BLOCK)).max().unwrap_or(1);
        let mut burst = Burst { blocks, copies: [ShortCopy::default(); _] };
        let seen = |address, host| if host { device_view(address) } else { Ok(address) };
        for (slot, &ShortCopy { to, from, len }) in burst.copies.iter_mut().zip(copies) {
            *slot = ShortCopy { to: seen(to, hosts[0])?, from: seen(from, hosts[1])?, len };
        }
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
