//! Standard input, output and error.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use rustix::pty::{self, OpenptFlags};

use crate::support::{RANKWIRE, Running, finish, job, sorted_lines};

#[test]
fn megabytes_of_input_reach_rank_0_whole_and_no_other() {
    let text: String =
        (0..700_000).map(|number| format!("{number}\n")).chain(["end".into()]).collect();
    let mut running = Running::start(job("-n 3", "cat").stdin(Stdio::piped()));
    let (mut stdin, input) = (running.child.stdin.take().unwrap(), text.clone());
    std::thread::spawn(move || stdin.write_all(input.as_bytes()));
    assert!(running.finish().stdout == text);
}

#[test]
fn lines_stay_whole_when_eight_ranks_print_at_once() {
    // Lines are longer than a pipe's atomic write, and the writes end in mid-line.
    let script = r#"yes "$(printf %05000d 0 | tr 0 $RANKWIRE_RANK)" | head -n 200"#;
    let ended = finish(&mut job("-n 8 --tag-output", script));
    let line = |rank: usize| format!("[{rank}] {}", rank.to_string().repeat(5000));
    let expected: Vec<_> = (0..8).flat_map(|rank| vec![line(rank); 200]).collect();
    assert!(sorted_lines(&ended.stdout) == expected);
}

#[test]
fn the_two_streams_stay_apart_and_last_lines_do_not_run_together() {
    let ended = finish(&mut job("-n 2", "printf out; echo err >&2"));
    assert_eq!((&*ended.stdout, &*ended.stderr), ("out\nout", "err\nerr\n"));
}

const ASK: &str = "printf 'name? '; read name; echo hello $name";

fn answer_the_prompt(mut running: Running, mut keyboard: impl Write) {
    let mut prompt = [0; 6];
    running.stdout.read_exact(&mut prompt).unwrap();
    assert_eq!(&prompt, b"name? ");
    keyboard.write_all(b"Ada\n").unwrap();
    assert_eq!(running.finish().stdout, "hello Ada\n");
}

#[test]
fn a_prompt_shows_before_it_is_answered() {
    let mut running = Running::start(job("-n 1", ASK).stdin(Stdio::piped()));
    let stdin = running.child.stdin.take().unwrap();
    answer_the_prompt(running, stdin);
}

#[test]
fn rank_0_reads_from_the_launchers_terminal() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = pty::openpt(flags).unwrap();
    pty::unlockpt(&keyboard).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    let mut command = Command::new("setsid");
    command.args(["--ctty", RANKWIRE, "run", "-n", "1", "--timeout", "60", "sh", "-c", ASK]);
    answer_the_prompt(Running::start(command.stdin(terminal)), File::from(keyboard));
}

#[test]
fn a_reader_that_leaves_ends_the_job() {
    let script = "\"$0\" run -n 2 --timeout 60 yes | head -n 1";
    let ended = finish(Command::new("sh").args(["-c", script, RANKWIRE]).stdin(Stdio::null()));
    assert_eq!(ended.stdout, "y\n");
    assert!(ended.stderr.contains("SIGPIPE"), "{ended:?}");
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    let output =
        job("-n 1", "echo lost").stdout(File::create("/dev/full").unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("No space left"));
}
