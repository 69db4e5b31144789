//! `init` under launchers other than our own, and with none.

use std::net::TcpListener;
use std::time::Duration;

use rankwire::testing::Job;
use rankwire::{Comm, Config, ErrorKind, Rendezvous};

fn pass_around_the_ring(world: Comm) {
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mut received = [0];
    world.sendrecv(&[rank as u64][..], next, 0, &mut received[..], previous, 0).unwrap();
    assert_eq!(received, [previous as u64]);
    world.shutdown().unwrap();
}

/// Runs `body` in `ranks` processes whose only sign of a launcher is `variables`, in which `{}`
/// stands for the rank.
#[track_caller]
fn started_with(ranks: usize, variables: &str, body: impl FnOnce()) {
    let job = Job::new(ranks).env("RANKWIRE_TEST_VARIABLES", variables);
    job.launch(|| {
        let rank = std::env::var("RANKWIRE_RANK").unwrap();
        let variables = std::env::var("RANKWIRE_TEST_VARIABLES").unwrap().replace("{}", &rank);
        for word in format!("PMI_FD= PMI_RANK= PMI_SIZE= {variables}").split_whitespace() {
            let (name, value) = word.split_once('=').unwrap();
            // SAFETY: the rank's only other thread is the harness's, which waits for this one.
            unsafe { std::env::set_var(name, value) };
        }
        body();
    });
}

#[test]
fn with_no_launcher_a_process_is_rank_0_of_1() {
    started_with(1, "", || {
        let world = rankwire::init().unwrap();
        assert_eq!((world.rank(), world.size(), world.local_rank()), (0, 1, 0));
    });
}

#[test]
fn a_launcher_that_cannot_be_joined_is_refused() {
    for variables in ["OMPI_COMM_WORLD_SIZE=2", "SLURM_STEP_NUM_TASKS=2", "PMIX_RANK={}"] {
        started_with(2, variables, || {
            let error = rankwire::init().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Startup);
            assert!(error.to_string().contains("srun --mpi=pmi2"), "{error}");
        });
    }
}

#[test]
fn torch_variables_form_a_job_while_the_master_port_is_taken() {
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = store.local_addr().unwrap().port();
    let variables = format!("RANK={{}} WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}");
    started_with(3, &variables, || pass_around_the_ring(rankwire::init().unwrap()));
    started_with(2, &variables, || {
        let error = Config::new().startup_timeout(Duration::from_secs(3)).init().unwrap_err();
        assert!(error.to_string().contains("rank 2 did not join"), "{error}");
    });
}

#[test]
fn a_job_id_forms_a_second_world() {
    rankwire::testing::run(3, |world| {
        let rendezvous = if world.rank() == 2 {
            let (rendezvous, id) = Rendezvous::host("127.0.0.1:0", 3)?;
            (0..2).try_for_each(|rank| world.send(id.to_string().as_bytes(), rank, 0))?;
            rendezvous
        } else {
            let id = String::from_utf8(world.mprobe(2, 0)?.recv_vec()?).unwrap();
            Rendezvous::join(&id.parse()?, 2 - world.rank())?
        };
        let second = Config::new().init_with(rendezvous)?;
        assert_eq!(second.rank(), 2 - world.rank());
        pass_around_the_ring(second);
        world.barrier()
    });
}

#[test]
fn a_job_of_128_ranks_starts_and_ends() {
    rankwire::testing::run(128, pass_around_the_ring);
}
