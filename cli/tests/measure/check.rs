use serde_json::{Value, json};

use crate::support::{Place, Ran, figure, run};

const CHECK: &str = "rankwire check --size 256K";
const FAULT: &str = "RANKWIRE_INTERNAL_EMULATED_FAULT";

/// Runs `script` on each of `ranks` ranks, with the command as its arguments.
fn job(ranks: usize, script: &str, options: &str) -> Ran {
    let place = Place::new();
    std::fs::write(place.file("rank.sh"), format!("{script}\nexec \"$@\"")).unwrap();
    place.run(&format!("rankwire run -n {ranks} --keep-going sh rank.sh {CHECK} {options}"))
}

/// The report of a run that must exit with `code`.
#[track_caller]
fn report(ran: &Ran, code: i32) -> Value {
    assert_eq!(ran.code, Some(code), "{ran:#?}");
    let report: Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!((&report["version"], &report["ok"]), (&json!(1), &json!(code == 0)));
    report
}

/// Each trial's ranks, link, memory, and its path or else its status.
fn outline(report: &Value) -> Vec<String> {
    let line = |trial: &Value| {
        let end = if trial["status"] == "ok" { &trial["path"] } else { &trial["status"] };
        format!("{} {} {} {end}", trial["ranks"], trial["link"], trial["memory"]).replace('"', "")
    };
    report["trials"].as_array().unwrap().iter().map(line).collect()
}

#[track_caller]
fn assert_problem(trial: &Value, problem: &str, cure: &str) {
    let says = |field: &str, words| trial["problems"][0][field].as_str().unwrap().contains(words);
    assert!(says("problem", problem) && says("cure", cure), "{trial:#}");
}

#[test]
fn alone_it_tries_shared_memory_and_libfabric() {
    let report = report(&run(&format!("{CHECK} --json")), 0);
    assert_eq!(
        outline(&report)[..2],
        ["[0,1] node host shm-pipeline", "[0,1] loopback host ofi-direct"]
    );
    let [near, far] = [0, 1].map(|index| &report["trials"][index]);
    for trial in [near, far] {
        assert!(figure(trial, "latency_us") < 1e6 && figure(trial, "gbps") < 1e3, "{trial}");
        assert_eq!(trial["problems"], json!([]));
    }
    assert!(near["network"].is_null() && far["network"].as_str().unwrap().contains(" on lo, "));
    assert_eq!(report["nodes"][0]["ranks"], json!([0, 1]));
    figure(&report["nodes"][0]["info"]["topology"], "cores");
}

#[test]
fn every_rank_and_every_node_is_reached() {
    let script = "export RANKWIRE_NODE=$((RANKWIRE_RANK / 2)) RANKWIRE_IFACE=lo";
    let report = report(&job(5, script, "--memory emulated --json"), 0);
    let within =
        |ranks| ["host shm-pipeline", "emulated cuda-ipc"].map(|it| format!("{ranks} node {it}"));
    let ways = ["host ofi-direct", "emulated ofi-pipeline", "host ofi-direct"];
    let between = |ranks| ways.map(|it| format!("{ranks} network {it}"));
    let all = [within("[0,1]"), within("[2,3]")].concat();
    assert_eq!(outline(&report), [all, between("[0,2]").into(), between("[2,4]").into()].concat());
    assert_problem(&report["trials"][5], "FI_HMEM", "--with-cuda");
    let rail = &report["trials"][6];
    assert!(rail["only"].as_str().unwrap().ends_with(" on lo"), "{rail}");
    assert!(rail["network"].as_str().unwrap().ends_with(" on lo, 1 rail"), "{rail}");
    assert_eq!(report["nodes"].as_array().unwrap().len(), 3);
}

#[test]
fn a_slower_path_passes_with_its_reason_and_cure() {
    for (setting, problem, cure) in [
        ("RANKWIRE_IPC=off", "because RANKWIRE_IPC is off", "Cure: Unset RANKWIRE_IPC"),
        (&format!("{FAULT}=import"), "shm-pipeline in place of cuda-ipc", "Cure: CUDA IPC needs"),
    ] {
        let ran = run(&format!("{setting} {CHECK} --memory emulated"));
        let place = "Where: node, emulated memory, ranks 0 and 1";
        for words in ["In the way of a faster path:", problem, place, cure, "No link is broken."] {
            assert!(ran.succeeded().contains(words), "no {words:?} in {ran:#?}");
        }
    }
}

#[test]
fn a_pair_of_devices_without_peer_access_is_named() {
    // The emulated machine's device 7 can map no other.
    let script = "export RANKWIRE_INTERNAL_EMULATED_VISIBLE=$((5 + RANKWIRE_RANK)),$((RANKWIRE_RANK ? 5 : 7))";
    let report = report(&job(3, script, "--memory emulated --json"), 0);
    let [near, far] = [1, 3].map(|index| outline(&report).swap_remove(index));
    assert_eq!([near, far], ["[0,1] node emulated cuda-ipc", "[0,2] node emulated shm-pipeline"]);
    assert_problem(&report["trials"][3], "cannot reach each other", "no peer access");
}

#[test]
fn a_failing_device_is_broken_and_the_other_trials_go_on() {
    let script = format!("[ $RANKWIRE_RANK != 2 ] || export {FAULT}=copy:1,import");
    let report = report(&job(3, &script, "--memory emulated --json"), 1);
    let expected = [
        "[0,1] node emulated cuda-ipc",
        "[0,2] node host shm-pipeline",
        "[0,2] node emulated broken",
    ];
    assert_eq!(outline(&report)[1..4], expected);
    assert_problem(&report["trials"][3], "rank 1 for rank 2", "RANKWIRE_LOG");
    assert_eq!(report["trials"][4]["status"], "ok");
}

#[test]
fn a_link_that_hangs_is_broken_after_the_timeout() {
    let ran = run(&format!("{FAULT}=slow:100000000 {CHECK} --memory emulated --timeout 4s"));
    assert_eq!(ran.code, Some(1), "{ran:#?}");
    for words in
        ["BROKEN", "the trial did not end within 4s", "shm-pipeline", "found a broken link"]
    {
        assert!(ran.stdout.contains(words), "no {words:?} in {ran:#?}");
    }
}

#[test]
fn a_rank_that_ends_is_reported_and_the_rest_are_checked() {
    // `bench` joins the job, and leaves because the job has three ranks.
    let report = report(&job(3, "[ $RANKWIRE_RANK != 1 ] || exec \"$1\" bench bw", "--json"), 1);
    assert_eq!(outline(&report)[..2], ["[0,1] node host broken", "[0,2] node host shm-pipeline"]);
    assert_problem(&report["trials"][0], "rank 1", "RANKWIRE_LOG");
}

#[test]
fn memory_that_cannot_be_had_is_skipped() {
    let report = report(&run(&format!("{CHECK} --memory device --json")), 0);
    assert_eq!(outline(&report)[1], "[0,1] node device skipped");
    assert_problem(&report["trials"][1], "device memory needs a GPU", "CUDA_VISIBLE_DEVICES");
}

#[test]
fn bad_usage_is_refused() {
    run("rankwire run -n 1 rankwire check").failed(1, "needs 2 ranks or more");
    run("rankwire check --timeout 0").failed(2, "above 0");
    run("RANKWIRE_RAILS=0 rankwire check").failed(1, "RANKWIRE_RAILS");
}
