//! The list of back ends. Code above this folder asks all of them through these functions.

use super::Located;
#[cfg(feature = "cudarc-0-19")]
pub(crate) use super::cuda::from_cudarc;
pub(crate) use super::cuda::{identities as cuda_identities, open as open_cuda, warm_up};
pub(crate) use super::emulated::open as open_emulated;
use crate::Result;
use crate::types::Span;

/// A macro and not a table of functions, so that `none_is_loaded` is inlined into every send.
macro_rules! back_ends {
    ($($back_end:ident),*) => {
        /// The device that `span` belongs to, or `None` for ordinary host memory.
        pub(crate) fn locate(span: Span) -> Result<Option<Located>> {
            $(if let Some(found) = super::$back_end::locate(span)? {
                return Ok(Some(found));
            })*
            Ok(None)
        }

        /// Whether it is certain that no driver is loaded, so that every pointer is host memory.
        /// `false` proves nothing.
        #[inline(always)]
        pub(crate) fn none_is_loaded() -> bool {
            $(super::$back_end::surely_absent())&&*
        }
    };
}

back_ends!(emulated, cuda);
