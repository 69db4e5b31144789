//! The `rankwire` command.

use clap::Parser;

/// MPI-style messages between ranks, built for GPU memory.
#[derive(Parser)]
#[command(name = "rankwire", version, arg_required_else_help = true)]
struct Arguments {}

fn main() {
    Arguments::parse();
}
