//! `rankwire bench`, `tune` and `info` as a user runs them, with tiny sizes and times.

mod bench;
mod info;
mod support;
mod tune;
