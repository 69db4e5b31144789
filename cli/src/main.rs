//! The `rankwire` command.

mod run;

use std::process::ExitCode;

use clap::Parser;

/// MPI-style messages between ranks, built for GPU memory.
#[derive(Parser)]
#[command(name = "rankwire", version, arg_required_else_help = true)]
enum Command {
    /// Start the ranks of a job on this machine
    Run(run::Arguments),
}

fn main() -> ExitCode {
    match Command::parse_from(run::respell(std::env::args_os())) {
        Command::Run(arguments) => run::main(arguments),
    }
}
