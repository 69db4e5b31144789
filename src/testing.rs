//! Runs the body of a `#[test]` on several real processes, under `cargo test` or nextest.
//!
//! Each rank is the test binary, started again to run only the calling test. The test function
//! therefore runs from its top in every rank, up to the call that belongs to the rank's job; the
//! rank runs that call's body and exits. A test may start several jobs, provided that it makes the
//! same calls in the same order each time it runs. The ranks pass over the earlier ones, so checks
//! on a finished job belong in [`Finished::inspect`].
//!
//! The ranks of a job share a fresh [`std::env::temp_dir`], which is removed afterwards.

use std::cell::Cell;
use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, Location};
use std::path::PathBuf;
use std::process::{ExitCode, Termination};
use std::time::Duration;

use crate::launch::{Failure, Launch, Outcome};
use crate::{Binding, Comm};

/// In a rank: which of the test's calls it is to run, as `INDEX LINE`.
const CALL: &str = "RANKWIRE_INTERNAL_TEST_CALL";
/// In a rank: the file in which it records how far the body got.
const RECORD: &str = "RANKWIRE_INTERNAL_TEST_RECORD";
const BEGUN: &str = "begun";
const PASSED: &str = "passed";

thread_local! {
    /// The jobs that this test has called for so far. Each test has a thread of its own.
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

/// Runs `body` on `ranks` ranks. See [`Job::run`], and [`Job`] for options.
///
/// ```no_run
/// rankwire::testing::run(4, |world| {
///     assert_eq!(world.size(), 4);
///     world.barrier()
/// });
/// ```
#[track_caller]
pub fn run<T: Termination>(ranks: usize, body: impl FnOnce(Comm) -> T) -> Finished {
    Job::new(ranks).run(body)
}

/// A test's job, with options.
///
/// ```no_run
/// use rankwire::testing::Job;
///
/// Job::new(2)
///     .rank_env(1, "GREETING", "hello")
///     .launch(|| println!("{:?}", std::env::var("GREETING")))
///     .expect_output("hello");
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing starts until `run` or `launch` is called"]
pub struct Job {
    launch: Launch,
    ranks: usize,
    doomed: Vec<usize>,
    must_fail: bool,
}

impl Job {
    /// A job of `ranks` ranks, all of which must pass within two minutes.
    pub fn new(ranks: usize) -> Self {
        let program = std::env::current_exe().unwrap_or_else(|_| "/proc/self/exe".into());
        let launch = Launch::new(program, ranks).capture(true).timeout(Duration::from_secs(120));
        // Tests run side by side, and would all be bound to the same cores.
        Self { launch: launch.bind_to(Binding::None), ranks, doomed: Vec::new(), must_fail: false }
    }

    /// Sets an environment variable for every rank.
    pub fn env(self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        Self { launch: self.launch.env(name, value), ..self }
    }

    /// Sets an environment variable for one rank.
    pub fn rank_env(
        self,
        rank: usize,
        name: impl Into<OsString>,
        value: impl Into<OsString>,
    ) -> Self {
        Self { launch: self.launch.rank_env(rank, name, value), ..self }
    }

    /// Fails the test if the job takes longer than this.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { launch: self.launch.timeout(timeout), ..self }
    }

    /// See [`Launch::stall_timeout`].
    pub fn stall_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { launch: self.launch.stall_timeout(timeout), ..self }
    }

    /// Requires that `rank` dies, panics or exits non-zero. The other ranks go on, and must pass.
    pub fn expect_failure_of(mut self, rank: usize) -> Self {
        self.doomed.push(rank);
        Self { launch: self.launch.keep_going(true), ..self }
    }

    /// Requires that the job as a whole fails, by a rank's failure or a deadlock. Running into the
    /// timeout does not count.
    pub fn expect_failure(self) -> Self {
        Self { must_fail: true, ..self }
    }

    /// Runs `body` on every rank, between [`init`](crate::init) and [`Comm::shutdown`]. It may
    /// return `()` or a `Result`. A rank that leaves messages unsent or unreceived fails, unless
    /// `body` has shut it down itself.
    ///
    /// # Panics
    /// As [`launch`](Self::launch) does.
    #[track_caller]
    pub fn run<T: Termination>(self, body: impl FnOnce(Comm) -> T) -> Finished {
        self.launch(|| -> crate::Result<ExitCode> {
            let world = crate::init()?;
            let code = body(world.clone()).report();
            if code == ExitCode::SUCCESS {
                world.shutdown()?;
            } else {
                // Shutting down would wait for sends that nobody may receive now.
                std::mem::forget(world);
            }
            Ok(code)
        })
    }

    /// Runs `body` on every rank, and leaves it to `body` to join the job. It may return `()` or
    /// a `Result`.
    ///
    /// # Panics
    /// If the job does not end as expected, with the ranks' output in the message; or if it is not
    /// called on the thread of a `#[test]`.
    #[track_caller]
    pub fn launch<T: Termination>(self, body: impl FnOnce() -> T) -> Finished {
        let index = CALLS.replace(CALLS.get() + 1);
        let call = format!("{index} {}", Location::caller().line());
        let Ok(wanted) = std::env::var(CALL) else { return Finished(Some(self.supervise(&call))) };
        if wanted == call {
            be_a_rank(body);
        }
        let earlier = wanted.split(' ').next().and_then(|wanted| wanted.parse().ok()) > Some(index);
        assert!(earlier, "the test must start the same jobs in the same order each time it runs");
        Finished(None)
    }

    #[track_caller]
    fn supervise(self, call: &str) -> Outcome {
        let thread = std::thread::current();
        let Some(test) = thread.name().filter(|&name| name != "main") else {
            panic!("rankwire::testing must be called on the thread of a #[test] function");
        };
        let scratch = Scratch::new().expect("could not make a temporary directory");
        let record = |rank| scratch.0.join(format!(".rank-{rank}"));
        let flags = ["--exact", "--include-ignored", "--nocapture", "--test-threads=1", "--quiet"];
        let launch = self.launch.clone().args([test]).args(flags);
        let launch = launch.env(CALL, call).env("TMPDIR", &scratch.0);
        let launch =
            (0..self.ranks).fold(launch, |job, rank| job.rank_env(rank, RECORD, record(rank)));
        let outcome = match launch.run() {
            Ok(outcome) => outcome,
            Err(error) => panic!("{error}"),
        };
        let records = (0..self.ranks).map(|rank| std::fs::read_to_string(record(rank)).ok());
        if let Some(fault) = self.fault(&outcome, &records.collect::<Vec<_>>()) {
            panic!("{fault}\n{}", outcome.transcript());
        }
        // The harness shows this if a later assertion fails, or under --nocapture.
        print!("{}", outcome.transcript());
        outcome
    }

    /// How the job's end differs from what the test expects.
    fn fault(&self, outcome: &Outcome, records: &[Option<String>]) -> Option<String> {
        let unreached = |rank| Some(format!("rank {rank} never reached the test's body"));
        match outcome.failure {
            None if self.must_fail => return Some("the job was to fail, but passed".to_owned()),
            Some(Failure::TimedOut(_)) => return outcome.failure(),
            Some(Failure::Rank(rank, _)) if records[rank].is_none() => return unreached(rank),
            Some(_) if self.must_fail => return None,
            Some(Failure::Rank(..)) if !self.doomed.is_empty() => {}
            Some(_) => return outcome.failure(),
            None => {}
        }
        if let Some(rank) = self.doomed.iter().find(|&&rank| rank >= self.ranks) {
            return Some(format!("rank {rank} was to fail, but the job has {} ranks", self.ranks));
        }
        records.iter().enumerate().find_map(|(rank, record)| {
            let status = outcome.status(rank)?;
            match (record.as_deref(), status.success(), self.doomed.contains(&rank)) {
                (None, ..) => unreached(rank),
                (_, false, true) | (Some(PASSED), true, false) => None,
                (_, false, false) => Some(Failure::Rank(rank, status).describe()),
                (_, true, true) => Some(format!("rank {rank} was to fail, but passed")),
                (_, true, false) => Some(format!("rank {rank} exited before the body's end")),
            }
        })
    }
}

fn be_a_rank<T: Termination>(body: impl FnOnce() -> T) -> ! {
    let record = PathBuf::from(std::env::var_os(RECORD).unwrap_or_default());
    let note = |stage| std::fs::write(&record, stage).expect("could not write the rank's record");
    // The harness's main thread only waits for this one, and must not hide a deadlock.
    crate::boot::discount_other_threads();
    note(BEGUN);
    let code = match std::panic::catch_unwind(AssertUnwindSafe(|| body().report())) {
        Ok(code) if code == ExitCode::SUCCESS => {
            note(PASSED);
            0
        }
        Ok(code) => {
            (1..=u8::MAX).find(|&number| ExitCode::from(number) == code).map_or(1, i32::from)
        }
        Err(_) => 101,
    };
    std::process::exit(code)
}

/// A job that ended as the test expected.
#[derive(Debug)]
pub struct Finished(Option<Outcome>);

impl Finished {
    /// Calls `check` with the job's outcome and output. In the ranks of a later job of the same
    /// test, which pass over this one, `check` is not called.
    pub fn inspect(self, check: impl FnOnce(&Outcome)) -> Self {
        if let Some(outcome) = &self.0 {
            check(outcome);
        }
        self
    }

    /// Requires that a rank or the launcher printed `text`.
    ///
    /// # Panics
    /// If none did.
    #[track_caller]
    pub fn expect_output(self, text: &str) -> Self {
        if let Some(all) = self.0.as_ref().map(Outcome::transcript) {
            assert!(all.contains(text), "the job did not print {text:?}:\n{all}");
        }
        self
    }
}

/// A private directory that is removed on drop.
struct Scratch(PathBuf);

impl Scratch {
    fn new() -> std::io::Result<Self> {
        let name = format!("rankwire-test-{}", hex::encode(crate::boot::random::<6>()?));
        let path = std::env::temp_dir().join(name);
        rustix::fs::mkdir(&path, rustix::fs::Mode::RWXU)?;
        Ok(Self(path))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
