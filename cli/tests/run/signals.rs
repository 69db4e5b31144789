//! Signals to the launcher.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Signal};

use crate::support::{Running, job, sorted_lines, state, within_five_seconds};

/// Prints three process ids: the shell's, a child's without the rank's environment, and that of
/// a child in another session.
const WRAPPED: &str = "echo $$; env -i sh -c 'echo $$; exec sleep 100' & setsid sh -c 'echo $$; exec sleep 100' & wait";

#[test]
fn nothing_outlives_the_launcher() {
    for (signal, code) in
        [(Signal::INT, Some(130)), (Signal::TERM, Some(143)), (Signal::KILL, None)]
    {
        let scratch = tempfile::tempdir().unwrap();
        let mut command = job("-n 3", WRAPPED);
        let mut running = Running::start(command.env("TMPDIR", scratch.path()).process_group(0));
        let pids: Vec<String> = (0..9).map(|_| running.line()).collect();
        // To its whole group, as a terminal or `timeout` sends it.
        rustix::process::kill_process_group(Pid::from_child(&running.child), signal).unwrap();
        within_five_seconds("all are gone", || pids.iter().all(|pid| state(pid).is_none()));
        assert_eq!(running.finish().code, code);
        assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 0);
    }
}

#[test]
fn ranks_get_the_signal_and_time_to_act_on_it() {
    let script = "trap 'echo user' USR2; trap 'echo saved $RANKWIRE_RANK; exit' TERM; echo ready
                  while :; do sleep 0.05; done";
    let mut running = Running::start(&mut job("-n 2", script));
    assert_eq!([running.line(), running.line()], ["ready"; 2]);
    running.signal(Signal::USR2);
    assert_eq!([running.line(), running.line()], ["user"; 2]);
    running.signal(Signal::TERM);
    let ended = running.finish();
    assert_eq!((ended.code, sorted_lines(&ended.stdout)), (Some(143), vec!["saved 0", "saved 1"]));
}

#[test]
fn a_program_inside_a_shell_gets_that_time_too() {
    let script = r#"sh -c 'trap "sleep 0.2; echo saved; exit" TERM; echo ready
                           while :; do sleep 0.05; done'; echo unreached"#;
    let mut running = Running::start(&mut job("-n 1", script));
    running.line();
    running.signal(Signal::TERM);
    assert_eq!(running.finish().stdout, "saved\n");
}

#[test]
fn suspending_the_launcher_suspends_the_job() {
    let mut running = Running::start(&mut job("-n 1", "echo $$; exec sleep 100"));
    let pids = [running.line(), running.child.id().to_string()];
    running.signal(Signal::TSTP);
    within_five_seconds("both are stopped", || pids.iter().all(|pid| state(pid) == Some('T')));
    running.signal(Signal::CONT);
    within_five_seconds("both run again", || pids.iter().all(|pid| state(pid) == Some('S')));
}

#[test]
fn sigusr1_reports_and_lets_the_job_run_on() {
    let mut running = Running::start(&mut job("-n 2", "echo ready; sleep 3"));
    running.line();
    running.signal(Signal::USR1);
    let ended = running.finish();
    assert_eq!(ended.code, Some(0));
    assert!(ended.stderr.contains("ranks 0 and 1: no answer"), "{ended:?}");
}

#[test]
fn a_reader_that_is_stuck_does_not_delay_a_signal() {
    let mut running = Running::start(&mut job("-n 1", "echo $$; exec yes"));
    let pid = running.line();
    std::thread::sleep(std::time::Duration::from_millis(300));
    running.signal(Signal::TERM);
    within_five_seconds("the rank is gone", || state(&pid).is_none());
    within_five_seconds("the launcher is gone", || running.child.try_wait().unwrap().is_some());
}

#[test]
fn sigusr1_shows_what_real_ranks_wait_for() {
    if std::env::var_os("RANKWIRE_RANK").is_some() {
        let world = rankwire::init().unwrap();
        println!("\nready");
        world.recv(&mut [0u32; 4][..], 1 - world.rank(), 5).unwrap();
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = job("-n 2 --stall-timeout 0", "exec \"$0\" --exact --nocapture \"$1\"");
    let mut running = Running::start(command.arg(std::env::current_exe().unwrap()).arg(test));
    while running.line() != "ready" {}
    let mut report = BufReader::new(running.child.stderr.take().unwrap()).lines();
    // The first report may come before rank 1 has posted its receive.
    loop {
        running.signal(Signal::USR1);
        if report.next().unwrap().unwrap().contains("waits to recv from rank 0, tag 5, 16 bytes") {
            break;
        }
    }
}
