//! What the options do to the ranks.

use std::path::Path;
use std::process::Command;

use crate::support::{Ended, RANKWIRE, finish, job, sorted_lines};

#[test]
fn ranks_know_their_place() {
    let ended =
        finish(&mut job("-np 2", "echo $RANKWIRE_RANK $RANKWIRE_LOCAL_RANK $RANKWIRE_SIZE"));
    assert_eq!(sorted_lines(&ended.stdout), ["0 0 2", "1 1 2"]);
}

#[test]
fn options_after_the_program_are_the_programs() {
    let words = "run -n 1 printf %s, -np 3 --timeout --help".split(' ');
    assert_eq!(finish(Command::new(RANKWIRE).args(words)).stdout, "-np,3,--timeout,--help,");
}

#[test]
fn many_ranks_start_under_a_low_limit_on_open_files() {
    let script = "ulimit -Sn 64; exec \"$0\" run -n 128 --timeout 60 echo up";
    assert_eq!(
        finish(Command::new("sh").args(["-c", script, RANKWIRE])).stdout,
        "up\n".repeat(128)
    );
}

#[test]
fn binding_to_cores_narrows_the_ranks_and_none_does_not() {
    let allowed = "grep Cpus_allowed_list /proc/self/status";
    let ours = finish(Command::new("sh").args(["-c", allowed])).stdout;
    assert_eq!(finish(&mut job("-n 2 --bind-to none", allowed)).stdout, ours.repeat(2));
    let bound = finish(&mut job("-n 2 --bind-to core", allowed));
    match sorted_lines(&bound.stdout)[..] {
        [first, second] => assert_ne!(first, second),
        _ => assert!(bound.code == Some(2) && bound.stderr.contains("core"), "{bound:?}"),
    }
}

#[test]
fn the_ranks_traces_become_one_file() {
    let scratch = tempfile::tempdir().unwrap();
    let script = r#"cd "$RANKWIRE_TRACE"; part=rank-$RANKWIRE_RANK.$$.jsonl
        [ $RANKWIRE_RANK = 3 ] || echo "{\"pid\":$RANKWIRE_RANK}" > $part
        [ $RANKWIRE_RANK != 1 ] || printf '{"cut sh' >> $part"#;
    let mut command = job("-n 4 --trace t.json", script);
    let ended = finish(command.current_dir(&scratch).env("TMPDIR", scratch.path()));
    assert_eq!(ended.stderr, "rankwire: the trace lacks ranks that did not shut down: 1, 3\n");
    let trace = std::fs::read(scratch.path().join("t.json")).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&trace).unwrap();
    assert_eq!(trace["traceEvents"], serde_json::json!([{"pid": 0}, {"pid": 1}, {"pid": 2}]));
    assert_eq!(std::fs::read_dir(&scratch).unwrap().count(), 1);
}

#[test]
fn a_trace_that_cannot_be_written_stops_the_job_from_starting() {
    let ended = finish(&mut job("-n 1 --trace /no/such/directory/t.json", "echo ran"));
    assert_eq!((ended.code, &*ended.stdout), (Some(2), ""));
    assert!(ended.stderr.contains("/no/such/directory/t.json"));
}

fn shell(directory: &Path, script: &str) -> Ended {
    finish(Command::new("sh").args(["-ec", script, RANKWIRE]).current_dir(directory))
}

#[test]
fn mpi_programs_get_our_library_whatever_their_run_path_says() {
    let prefix = tempfile::Builder::new().prefix("with space").tempdir().unwrap();
    let built = shell(
        prefix.path(),
        r#"mkdir bin lib other; cp "$0" bin/
        echo 'const char *who(void) { return WHO; }' > who.c
        echo 'int puts(const char *); const char *who(void); int main() { puts(who()); }' > main.c
        shared='cc -shared -fPIC who.c -Wl,-soname,libmpi_abi.so.1'
        $shared -DWHO='"other"' -o other/libmpi_abi.so.1
        $shared -DWHO='"ours"' -o ours.so
        cc main.c other/libmpi_abi.so.1 -Wl,--disable-new-dtags,-rpath,"$PWD/other" -o program
        ./program"#,
    );
    assert_eq!(built.stdout, "other\n", "{built:?}");
    let run = "bin/rankwire run --mpi -n 1 --timeout 60 ./program";
    let missing = shell(prefix.path(), run);
    assert!(missing.code == Some(127) && missing.stderr.contains("libmpi_abi.so.1 is neither in"));
    for place in ["lib/libmpi_abi.so.1", "bin/libmpi_abi.so"] {
        let ended = shell(prefix.path(), &format!("cp ours.so {place}; {run}; rm {place}"));
        assert_eq!(ended.stdout, "ours\n", "{ended:?}");
    }
}
