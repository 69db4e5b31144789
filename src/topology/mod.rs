//! Where the cores, GPUs and NICs of this machine are.

/// Describes this machine's hardware in one line, without touching CUDA.
pub(crate) fn hardware() -> String {
    std::env::consts::ARCH.to_owned()
}
