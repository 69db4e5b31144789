//! Tests of the public API on real processes.
//!
//! A test that uses a device exists as `TOPIC::emulated::NAME` and, ignored, as `TOPIC::cuda::NAME`.
//! On a machine with a GPU this binary needs nothing else: `suite --ignored cuda --test-threads 4`.

mod foreign;
mod paths;
mod pipeline;
mod sharing;
mod streams;
mod support;
