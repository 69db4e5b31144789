//! How a job ends, and with which code.

use std::process::Command;

use crate::support::{RANKWIRE, finish, job, state, within_five_seconds};

#[test]
fn the_failing_rank_is_named_and_gives_the_code_every_time() {
    for _ in 0..10 {
        let ended = finish(&mut job("-n 4", "[ $RANKWIRE_RANK = 2 ] && exit 3; exec sleep 100"));
        assert_eq!(
            (ended.code, &*ended.stderr),
            (Some(3), "rankwire: rank 2 exited with code 3\n")
        );
    }
}

#[test]
fn a_signal_that_kills_a_rank_is_named() {
    let ended = finish(&mut job("-n 2", "[ $RANKWIRE_RANK = 1 ] && kill -KILL $$; exec sleep 100"));
    assert_eq!(
        (ended.code, &*ended.stderr),
        (Some(137), "rankwire: rank 1 was killed by SIGKILL\n")
    );
}

#[test]
fn keep_going_lets_the_rest_finish() {
    let script = "[ $RANKWIRE_RANK = 0 ] && exit 3; sleep 0.5; echo finished";
    let ended = finish(&mut job("-n 3 --keep-going", script));
    assert_eq!((ended.code, &*ended.stdout), (Some(3), "finished\nfinished\n"));
}

#[test]
fn the_timeout_ends_even_ranks_that_ignore_sigterm() {
    let ended = finish(&mut job("-n 2 --timeout 500ms", "trap '' TERM; sleep 100; echo survived"));
    assert_eq!((ended.code, &*ended.stdout), (Some(124), ""));
    assert_eq!(ended.stderr, "rankwire: the job timed out after 0.5 s\n");
}

#[test]
fn what_a_rank_leaves_running_ends_with_the_job() {
    let script = "sleep 100 & echo $!; echo $(setsid sh -c 'echo $$; exec sleep 100 >&2' &)";
    let ended = finish(&mut job("-n 2", script));
    assert_eq!((ended.code, ended.stdout.lines().count()), (Some(0), 4));
    within_five_seconds("all are gone", || ended.stdout.lines().all(|pid| state(pid).is_none()));
}

#[test]
fn a_pmi_abort_gives_the_code() {
    let script =
        "[ $RANKWIRE_RANK = 1 ] && bash -c 'echo cmd=abort exitcode=7 >&$PMI_FD'; sleep 100";
    let ended = finish(&mut job("-n 2", script));
    assert_eq!(ended.code, Some(7));
    assert_eq!(ended.stderr, "rankwire: rank 1 aborted the job with code 7\n");
}

#[test]
fn a_job_that_cannot_start_is_one_clear_line() {
    for (arguments, code, line) in [
        ("-n 8 no-such-program", 127, "could not start no-such-program: no such program"),
        (
            "-n 8 Cargo.toml",
            127,
            "could not start Cargo.toml: it is not on PATH; write ./Cargo.toml",
        ),
        ("-n 8 ./Cargo.toml", 126, "could not start ./Cargo.toml: Permission denied (os error 13)"),
        ("-n 0 true", 2, "a job has 1 to 4096 ranks on a machine, not 0"),
    ] {
        let mut command = Command::new(RANKWIRE);
        let ended =
            finish(command.env("PATH", "/usr/bin:/bin").arg("run").args(arguments.split(' ')));
        assert_eq!((ended.code, ended.stderr), (Some(code), format!("rankwire: {line}\n")));
    }
}

#[test]
fn the_code_is_kept_under_a_parent_that_ignores_sigchld() {
    let script = "trap '' CHLD; exec \"$0\" run -n 1 --timeout 60 sh -c 'exit 3'";
    assert_eq!(finish(Command::new("bash").args(["-c", script, RANKWIRE])).code, Some(3));
}
