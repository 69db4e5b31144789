//! Threads, streams and shutdown that get in each other's way.

use std::time::Duration;

use rankwire::device::{Device, Stream};
use rankwire::{ErrorKind, Result, testing};

fn stream() -> Result<Stream> {
    Device::emulated(0)?.stream()
}

fn slow_kernel() {
    std::thread::sleep(Duration::from_millis(300));
}

#[test]
fn synchronize_reports_a_batch_that_failed_before_its_turn() {
    testing::run(2, |world| {
        if world.rank() == 1 {
            return world.shutdown();
        }
        let stream = stream()?;
        let mut buffer = stream.alloc::<u8>(8)?;
        assert_eq!(world.recv(&mut [0u8], 1, 0).unwrap_err().kind(), ErrorKind::PeerLeft);
        stream.launch_emulated(slow_kernel)?;
        world.enqueue(|batch| batch.recv(&mut buffer, 1, 0))?;
        assert_eq!(world.synchronize().unwrap_err().kind(), ErrorKind::PeerLeft);
        Ok(())
    });
}

#[test]
fn synchronize_reports_a_batch_that_shutdown_ended_before_its_turn() {
    testing::run(1, |world| -> Result<()> {
        let stream = stream()?;
        let mut buffer = stream.alloc::<u8>(8)?;
        stream.launch_emulated(slow_kernel)?;
        world.enqueue(|batch| batch.recv(&mut buffer, 0, 0))?;
        assert_eq!(world.clone().shutdown().unwrap_err().kind(), ErrorKind::Leftovers);
        assert_eq!(world.synchronize().unwrap_err().kind(), ErrorKind::ShutDown);
        Ok(())
    });
}

#[test]
fn threads_enqueue_on_one_stream() {
    testing::run(1, |world| {
        let stream = stream()?;
        let exchange = |tag: u32| -> Result<()> {
            let (from, mut to) = (stream.upload(&[tag])?, stream.upload(&[0u32])?);
            for _ in 0..200 {
                let enqueued = world.enqueue(|batch| {
                    batch.send(&from, 0, tag);
                    batch.recv(&mut to, 0, tag);
                });
                enqueued?.wait()?;
            }
            assert_eq!(to.to_vec()?, [tag]);
            Ok(())
        };
        std::thread::scope(|threads| {
            for tag in 1..=6 {
                threads.spawn(move || exchange(tag).unwrap());
            }
        });
        world.synchronize()
    });
}

#[test]
fn a_kernel_drops_a_buffer_while_the_host_frees_another() {
    testing::run(1, |_| -> Result<()> {
        let stream = stream()?;
        let (captured, other) = (stream.alloc::<u8>(8)?, stream.alloc::<u8>(8)?);
        let (dropped, heard) = std::sync::mpsc::channel();
        stream.launch_emulated(move || {
            slow_kernel();
            drop(captured);
            dropped.send(()).unwrap();
        })?;
        drop(other);
        assert_eq!(heard.try_recv(), Ok(()));
        Ok(())
    });
}

#[test]
fn a_panic_under_the_lock_never_unwinds_past_a_buffer() {
    let job = testing::Job::new(2).env("RANKWIRE_IPC", "off").expect_failure();
    let finished = job.run(|world| -> Result<()> {
        let mut buffer = stream()?.alloc::<u8>(1 << 20)?;
        let broken = || -> std::io::Stderr { panic!("the log is broken") };
        let subscriber = tracing_subscriber::fmt().with_writer(broken).finish();
        tracing::subscriber::set_global_default(subscriber).unwrap();
        // The fallback from `cuda-ipc` is logged.
        match world.rank() {
            0 => world.send(&buffer, 1, 0),
            _ => world.recv(&mut buffer, 0, 0).map(drop),
        }
    });
    finished.expect_output("a panic interrupted transfers");
}
