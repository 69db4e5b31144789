//! `rankwire run`: starts the ranks of a job on this machine.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use rankwire::ErrorKind;
use rankwire::launch::Launch;

/// The options of `rankwire run`.
#[derive(clap::Args)]
pub struct Arguments {
    /// The number of ranks (-np works too)
    #[arg(short = 'n', long, alias = "np", value_name = "N")]
    ranks: usize,

    /// Let the other ranks run on when one fails
    #[arg(long)]
    keep_going: bool,

    /// End the job after this long, such as 90s or 10m
    #[arg(long, value_name = "TIME", value_parser = rankwire::parse_duration)]
    timeout: Option<Duration>,

    /// Report a stall when every rank has been blocked this long; 0 never does
    #[arg(long, value_name = "TIME", value_parser = rankwire::parse_duration, default_value = "10s")]
    stall_timeout: Duration,

    /// Put [RANK] before each line of output
    #[arg(long)]
    tag_output: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Runs the job and returns its exit code.
pub fn main(arguments: Arguments) -> ExitCode {
    let mut command = arguments.command.into_iter();
    let launch = Launch::new(command.next().unwrap_or_default(), arguments.ranks)
        .args(command)
        .keep_going(arguments.keep_going)
        .timeout(arguments.timeout.filter(|limit| !limit.is_zero()))
        .stall_timeout(Some(arguments.stall_timeout).filter(|limit| !limit.is_zero()))
        .tag_output(arguments.tag_output)
        .foreground(true);
    match launch.run() {
        Ok(outcome) => {
            if let Some(failure) = outcome.failure() {
                eprintln!("rankwire: {failure}");
            }
            ExitCode::from(outcome.code())
        }
        Err(error) => {
            eprintln!("rankwire: {error}");
            ExitCode::from(match error.kind() {
                ErrorKind::Unavailable => 127,
                ErrorKind::InvalidSetting => 2,
                _ => 126,
            })
        }
    }
}

/// The command line with `run`'s `-np` spelt `-n`; the parser would take it for `-n p`.
pub fn respell(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut words: Vec<OsString> = words.collect();
    if words.get(1).is_some_and(|word| word == "run") {
        // The count comes before the program, so the first such word is not the program's.
        let is_count = |word: &str| ["-n", "--np", "--ranks"].iter().any(|n| word.starts_with(n));
        let count = words.iter_mut().find(|word| word.to_str().is_some_and(is_count));
        if let Some(word) = count.filter(|word| *word == "-np") {
            *word = "-n".into();
        }
    }
    words
}
