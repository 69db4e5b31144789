//! Runs the command in a folder of its own, always with a time limit.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

pub const RANKWIRE: &str = env!("CARGO_BIN_EXE_rankwire");

pub struct Place(TempDir);

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// [`Place::run`] where no file matters.
pub fn run(line: &str) -> Ran {
    Place::new().run(line)
}

impl Place {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.file(name)).unwrap()
    }

    /// `line` is as in a shell: variables, and then words, of which `rankwire` is the command. It
    /// sees no GPU and no other setting. A signal that it is sent reaches the command.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--kill-after=5", "120", "env", "CUDA_VISIBLE_DEVICES="]);
        command.args(line.split(' ').map(|word| if word == "rankwire" { RANKWIRE } else { word }));
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("RANKWIRE_")) {
            command.env_remove(name);
        }
        command.current_dir(&self.0).stdin(Stdio::null());
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        let output = self.command(line).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub fn succeeded(&self) -> &str {
        assert_eq!(self.code, Some(0), "{self:#?}");
        &self.stdout
    }

    #[track_caller]
    pub fn json(&self) -> Vec<Value> {
        self.succeeded().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn failed(&self, code: i32, cause: &str) {
        assert_eq!((self.code, self.stderr.matches(cause).count()), (Some(code), 1), "{self:#?}");
    }
}

#[track_caller]
pub fn figure(object: &Value, name: &str) -> f64 {
    let figure = object[name].as_f64().filter(|&figure| figure > 0.0);
    figure.unwrap_or_else(|| panic!("{name} is not a positive number in {object}"))
}

#[track_caller]
pub fn assert_close(a: f64, b: f64) {
    assert!((a / b - 1.0).abs() < 1e-9, "{a} is not {b}");
}
