//! Starts `rankwire run` and watches it, always with a time limit.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

pub const RANKWIRE: &str = env!("CARGO_BIN_EXE_rankwire");

/// `rankwire run OPTIONS sh -c SCRIPT`. It ends itself after a minute, unless OPTIONS say when.
pub fn job(options: &str, script: &str) -> Command {
    let mut command = Command::new(RANKWIRE);
    command.arg("run").args(options.split(' '));
    if !options.contains("--timeout") {
        command.args(["--timeout", "60"]);
    }
    command.args(["sh", "-c", script]).stdin(Stdio::null());
    command
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn finish(command: &mut Command) -> Ended {
    Running::start(command).finish()
}

/// A launcher, which is killed on drop.
pub struct Running {
    pub child: Child,
    pub stdout: BufReader<ChildStdout>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.stdout.read_line(&mut line).unwrap(), 0, "the output ended");
        line.trim_end().to_owned()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn finish(mut self) -> Ended {
        let stderr = self.child.stderr.take().unwrap();
        let stderr = std::thread::spawn(|| std::io::read_to_string(stderr).unwrap());
        let mut stdout = String::new();
        self.stdout.read_to_string(&mut stdout).unwrap();
        Ended { code: self.child.wait().unwrap().code(), stdout, stderr: stderr.join().unwrap() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A process's state as `ps` shows it; `None` once it is dead.
pub fn state(pid: &str) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|state| !"ZX".contains(*state))
}

#[track_caller]
pub fn within_five_seconds(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(5);
    while !condition() {
        assert!(Instant::now() < deadline, "after 5 s it is still not so that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}
