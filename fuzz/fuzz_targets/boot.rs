//! Everything that is decoded at start-up: PMI-1 at both ends, stall answers, rendezvous and ids.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rankwire::fuzz_boot(bytes));
