//! `rankwire::testing` itself: it must fail the tests that deserve it.

use std::time::Duration;

use rankwire::testing::Job;

fn rank() -> usize {
    std::env::var("RANKWIRE_RANK").unwrap().parse().unwrap()
}

#[test]
fn each_job_of_a_test_runs_its_own_body_with_its_own_variables() {
    for round in 0..3 {
        Job::new(2)
            .env("WHO", "all")
            .rank_env(1, "WHO", "one")
            .launch(|| println!("round {round} for {}", std::env::var("WHO").unwrap()))
            .expect_output(&format!("[0] round {round} for all"))
            .inspect(|outcome| {
                assert_eq!(outcome.stdout(1).matches("round").count(), 1);
                assert!(outcome.stdout(1).contains(&format!("round {round} for one")));
            });
    }
}

#[test]
#[should_panic(expected = "[1] the body's own words")]
fn a_panic_fails_the_test_and_is_shown() {
    Job::new(2).launch(|| assert_eq!(rank(), 0, "\nthe body's own words"));
}

#[test]
#[should_panic(expected = "rank 0 exited with code 1")]
fn a_returned_error_fails_the_test() {
    Job::new(1).launch(|| "x".parse::<u8>().map(drop));
}

#[test]
#[should_panic(expected = "rank 1 never reached the test's body")]
fn a_rank_that_runs_no_body_fails_the_test() {
    if std::env::var_os("SHIRK").is_some() {
        std::process::exit(0);
    }
    Job::new(2).rank_env(1, "SHIRK", "1").launch(|| ());
}

#[test]
#[should_panic(expected = "rank 0 exited before the body's end")]
fn a_rank_that_leaves_early_fails_the_test() {
    Job::new(1).launch::<()>(|| std::process::exit(0));
}

#[test]
#[should_panic(expected = "timed out after 0.5 s")]
fn a_hang_fails_the_test_even_if_it_expects_a_failure() {
    let job = Job::new(1).timeout(Duration::from_millis(500)).expect_failure();
    job.launch(|| std::thread::sleep(Duration::from_secs(600)));
}

#[test]
fn the_others_outlive_a_rank_that_is_meant_to_die() {
    let job = Job::new(2).expect_failure_of(1);
    job.launch(|| match rank() {
        0 => std::thread::sleep(Duration::from_millis(300)),
        _ => std::process::exit(9),
    })
    .inspect(|outcome| {
        assert_eq!((outcome.code(), outcome.status(0).unwrap().code()), (9, Some(0)))
    });
}

#[test]
#[should_panic(expected = "rank 1 was to fail, but passed")]
fn a_rank_that_is_meant_to_die_must_die() {
    Job::new(2).expect_failure_of(1).launch(|| ());
}

#[test]
#[should_panic(expected = "rank 0 exited with code 101")]
fn only_the_rank_that_is_meant_to_die_may() {
    Job::new(2).expect_failure_of(1).launch::<()>(|| panic!("both"));
}

#[test]
#[should_panic(expected = "1 message(s) unreceived")]
fn a_message_that_is_left_over_fails_the_test() {
    rankwire::testing::run(2, |world| match world.rank() {
        0 => world.send(&[0u8][..], 1, 0),
        _ => world.probe(0, 0).map(drop),
    });
}
