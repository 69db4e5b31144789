//! The cure for each thing that can break a link or slow it down.

use serde::{Deserialize, Serialize};

/// Something that is wrong, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub problem: String,
    pub cure: String,
}

impl Problem {
    pub fn new(problem: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { problem: problem.into(), cure: cure.into() }
    }

    /// `problem` with the cure that its words call for, or else with the `general` one.
    pub fn explain(problem: String, general: &str) -> Self {
        let known = CURES.iter().find(|(words, _)| problem.contains(words));
        Self::new(problem, known.map_or(general, |(_, cure)| cure))
    }

    /// Why contiguous messages went through staging memory on the network, if no rank gave a reason.
    pub fn staged(on_device: bool) -> Self {
        if on_device {
            let cure = "Give a --size of 64K or more. Shorter messages never use GPUDirect.";
            return Self::new("device memory is staged through the host", cure);
        }
        Self::new("host memory is staged, because the network could not lock it", LOCKED_MEMORY)
    }
}

pub const LOCKED_MEMORY: &str = "Raise the limit with `ulimit -l unlimited`. Under Slurm, give slurmd \
    LimitMEMLOCK=infinity and set PropagateResourceLimitsExcept=MEMLOCK; under Docker, pass \
    `--ulimit memlock=-1`.";

pub const NETWORK: &str = "Name an interface that reaches the other nodes in RANKWIRE_IFACE, and let \
    every TCP port through between them. RANKWIRE_PROVIDER=tcp leaves the RDMA devices out.";

pub const RAIL: &str = "Check this device's cable, address and subnet on both nodes. If it is not \
    meant to reach the other node, list only the devices that are in RANKWIRE_IFACE.";

pub const UNKNOWN: &str = "Run the check again with RANKWIRE_LOG=debug, and send that output and the \
    --json report to rankwire's maintainers.";

/// Words of the library's errors and fallback reasons, each with its cure. The first match counts.
const CURES: [(&str, &str); 14] = [
    (
        "needs a GPU",
        "Give that rank a GPU: see its CUDA_VISIBLE_DEVICES and the launcher's GPU options, and start \
         no more ranks on a node than it has GPUs for. `--memory host` leaves GPUs out.",
    ),
    (
        "does not offer FI_HMEM",
        "GPUDirect needs an RDMA NIC, a libfabric that was configured --with-cuda, and either \
         NVIDIA's open kernel driver on Linux 5.12 or later, for dma-buf, or the module \
         nvidia-peermem. `fi_info -c FI_HMEM` lists the providers that have it.",
    ),
    ("RANKWIRE_GPUDIRECT is off", "Unset RANKWIRE_GPUDIRECT on both ranks."),
    ("staging faster at this size", "None is needed. RANKWIRE_GPUDIRECT=on overrides the profile."),
    ("managed memory can move", "This is in the nature of the memory. Use plain device memory."),
    ("locked memory", LOCKED_MEMORY),
    ("ulimit -l", LOCKED_MEMORY),
    ("ulimit -n", "Raise the limit on open files with `ulimit -n`, or lower RANKWIRE_RAILS."),
    ("RANKWIRE_IPC is off", "Unset RANKWIRE_IPC on both ranks."),
    (
        "cannot reach each other",
        "The GPUs have no peer access. `nvidia-smi topo -p2p r` shows which pairs do; give ranks \
         that talk much such a pair. Between GPUs on PCIe, ACS or an IOMMU often prevents it.",
    ),
    (
        "be exported",
        "This is in the nature of the memory. Buffers from cuMemAlloc or cudaMalloc take cuda-ipc.",
    ),
    (
        "in place of cuda-ipc",
        "CUDA IPC needs the ranks to share their GPUs' device files and their IPC and PID \
         namespaces. Run a node's ranks in one container, and give the job all the GPUs that it uses.",
    ),
    (
        "in place of ofi-gpudirect",
        "\"Function not implemented\" means that libfabric was built without CUDA, or cannot load \
         libcudart.so. Otherwise load nvidia-peermem or use NVIDIA's open kernel driver, and see \
         whether `nvidia-smi -q -d MEMORY` shows free BAR1 memory.",
    ),
    ("eager credit", "Raise RANKWIRE_UNEXPECTED_SIZE or RANKWIRE_STAGING_SIZE."),
];
