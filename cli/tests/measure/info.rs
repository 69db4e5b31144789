use crate::support::{figure, run};

#[test]
fn json_has_every_part_and_the_origin_of_each_setting() {
    let info = &run("RANKWIRE_DEPTH=3 rankwire info --json").json()[0];
    assert!(info["libfabric"]["providers"][0]["interfaces"][0].is_string(), "{info}");
    assert!(info["cuda"]["error"].is_string());
    figure(&info["topology"], "cores");
    let settings = info["settings"].as_array().unwrap();
    let set: Vec<_> = settings.iter().filter(|setting| setting["origin"] != "default").collect();
    let expected = serde_json::json!({
        "name": "RANKWIRE_DEPTH", "scope": null, "value": "3", "origin": "environment",
    });
    assert_eq!(set, [&expected]);
}

#[test]
fn a_bad_setting_fails_but_hides_nothing_else() {
    let ran = run("RANKWIRE_DEPTH=deep rankwire info");
    ran.failed(1, "RANKWIRE_DEPTH");
    for words in ["provider ", "CUDA is unavailable", "NUMA nodes"] {
        assert!(ran.stdout.contains(words), "no {words:?} in {ran:#?}");
    }
}
