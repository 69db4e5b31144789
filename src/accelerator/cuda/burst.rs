//! Loads and launches the kernel of `burst.cu`.

use cudarc::driver::sys::{CUdevice_attribute, CUstream};

use super::alloc::device_view;
use super::driver::{Context, attribute, call, launch};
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

pub(super) struct BurstKernel {
    function: u64,
    /// Whether it finds pinned memory at the host's addresses.
    shares_addresses: bool,
}

impl BurstKernel {
    /// May wait.
    pub fn load(context: Context) -> Result<Self> {
        let (_current, mut device) = (context.enter()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuCtxGetDevice(&mut device)) }?;
        let shares =
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
        let function = context.load_function(PTX, c"rankwire_burst")?;
        Ok(Self { function, shares_addresses: attribute(device, shares) != 0 })
    }

    /// # Safety
    /// As for `Accelerator::copy_many`. The kernel's context is current.
    pub unsafe fn launch(
        &self,
        stream: CUstream,
        hosts: [bool; 2],
        copies: &[ShortCopy],
    ) -> Result<()> {
        let longest = copies.iter().map(|copy| copy.len).max().unwrap_or(1);
        let blocks = longest.div_ceil(BLOCK).min(MAX_BLOCKS / copies.len() as u64);
        let mut burst = Burst { blocks, copies: [ShortCopy::default(); _] };
        let seen = |address, host| match host && !self.shares_addresses {
            true => device_view(address),
            false => Ok(address),
        };
        for (slot, &ShortCopy { to, from, len }) in burst.copies.iter_mut().zip(copies) {
            *slot = ShortCopy { to: seen(to, hosts[0])?, from: seen(from, hosts[1])?, len };
        }
        let grid = blocks as u32 * copies.len() as u32;
        // SAFETY: the kernel takes one `Burst`, and touches only the bytes of its first copies.
        unsafe { launch(self.function, [grid, THREADS], stream, burst) }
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
