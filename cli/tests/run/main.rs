//! `rankwire run`, with shell scripts for ranks.

mod endings;
mod options;
mod signals;
mod streams;
mod support;
