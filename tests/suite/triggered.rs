//! Channels that the device starts: in stream order, from a CUDA graph, and inside a kernel.

use std::ffi::c_void;
use std::process::Command;
use std::sync::LazyLock;

use cudarc::driver::{result, sys};
use rankwire::device::DeviceBuffer;
use rankwire::{ChannelHandle, ErrorKind, RawBuffer, Triggered};

use crate::support::Memory::Device;
use crate::support::*;

on_each_device!(
    rounds_run_in_stream_order,
    a_kernel_marks_and_awaits_parts,
    a_send_behind_a_failed_receive_fails_at_both_ends,
    a_waiting_kernel_is_released_with_an_error,
);

/// A channel from `out` to the other rank of a pair, and one from that rank into `into`.
fn both_ways(r: &Rank, [out, into]: [&mut Buf; 2], parts: usize) -> [Triggered<RawBuffer>; 2] {
    // SAFETY: each test uses the buffers only in the order of the stream, and drops the channels first.
    let [out, into] = [out, into].map(|buf| unsafe { buf.raw().on_stream(r.stream().handle()) });
    let channels =
        [r.send_channel(out, r.peer(), 0, parts), r.recv_channel(into, r.peer(), 0, parts)];
    channels.map(|channel| channel.unwrap().into_triggered().unwrap())
}

/// Lengths whose parts travel in the words, eagerly, and by rendezvous. The last is likely to lie where
/// the one before it did, which the peer has mapped.
const LENS: [usize; 7] = [8, 4 * 4, 4 * 12, 4 * 64, 4 * 1001, MIB, 4 * MIB];

/// Each round sends what the last one received, plus one.
fn queue_round(r: &Rank, channels: &mut [Triggered<RawBuffer>; 2], out: &mut Buf, into: &Buf) {
    kernel::add_later(out, into, 1, millis(0));
    r.trigger(channels).unwrap();
}

fn rounds_run_in_stream_order(backend: Backend) {
    backend.job(2).run(|r| {
        if backend == Backend::Cuda {
            kernel::load();
        }
        r.over(Link::HOST, |r| {
            for len in LENS {
                r.case(len);
                let (mut out, mut into) =
                    (r.sink(Device, len), r.source(Device, len, r.rank() as u64));
                let mut channels =
                    both_ways(r, [&mut out, &mut into], if len == 8 { 1 } else { 4 });
                (0..11).for_each(|_| queue_round(r, &mut channels, &mut out, &into));
                r.stream().synchronize().unwrap();
                r.barrier().unwrap();
                for channel in channels {
                    channel.status().unwrap();
                    channel.close();
                }
                into.check_equals(&kernel::added(pattern(r.peer() as u64, len), 11));
            }
            let fallbacks = r.stats().fallbacks;
            assert!(fallbacks.iter().all(|it| !it.what.contains("cuda-ipc")), "{fallbacks:?}");
        });
    });
}

fn a_send_behind_a_failed_receive_fails_at_both_ends(backend: Backend) {
    backend.job(2).run(|r| {
        if r.rank() == 1 {
            r.send_channel(vec![0u8; 8], 0, 0, 1).unwrap().close().wait().result.unwrap();
            let mut receiver = r.recv_channel(vec![0u8; 8], 0, 0, 1).unwrap();
            fails(receiver.start().wait().result, ErrorKind::PeerFailed, &["earlier transfer"]);
            return r.barrier().unwrap();
        }
        let (mut out, mut into) = (r.sink(Device, 8), r.sink(Device, 8));
        let [mut sender, mut receiver] = both_ways(r, [&mut out, &mut into], 1);
        r.trigger([&mut receiver]).and_then(|()| r.trigger([&mut sender])).unwrap();
        r.stream().synchronize().unwrap();
        fails(sender.status(), ErrorKind::PeerFailed, &["earlier transfer"]);
        r.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_cuda_graph_replays_rounds_and_refuses_other_calls() {
    Backend::Cuda.job(2).run(|r| {
        kernel::load();
        for len in LENS {
            r.case(len);
            let (mut out, mut into) = (r.sink(Device, len), r.source(Device, len, r.rank() as u64));
            let (mut channels, mut other) =
                (both_ways(r, [&mut out, &mut into], 1), r.sink(Device, 8));
            let stream = r.stream().handle().cast();
            // SAFETY: the graph names only the buffers and channels above, and is destroyed before them.
            unsafe {
                result::stream::begin_capture(
                    stream,
                    sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
                )
                .unwrap();
                queue_round(r, &mut channels, &mut out, &into);
                refuses_calls_while_capturing(r, &mut other);
                // Calls on other memory go on, and so does the progress thread.
                r.barrier().unwrap();
                let graph = result::stream::end_capture(stream).unwrap();
                let mut replay = std::ptr::null_mut();
                sys::cuGraphInstantiateWithFlags(&mut replay, graph, 0).result().unwrap();
                (0..11).for_each(|_| result::graph::launch(replay, stream).unwrap());
                r.stream().synchronize().unwrap();
                result::graph::exec_destroy(replay).and(result::graph::destroy(graph)).unwrap();
            }
            r.barrier().unwrap();
            channels.iter().for_each(|channel| channel.status().unwrap());
            into.check_equals(&kernel::added(pattern(r.peer() as u64, len), 11));
        }
    });
}

/// Each world's first device message also makes its streams and pins its staging memory.
#[test]
#[ignore = "needs a GPU"]
fn transfers_on_another_cuda_stream_leave_a_capture_intact() {
    Backend::Cuda.job(2).run(|r| {
        let capturing = Backend::Cuda.open().stream().unwrap();
        let stream = capturing.handle().cast();
        r.over(Link::MAIN, |r| {
            let sending = r.rank() == 0;
            let buffer = |len| if sending { r.source(Device, len, 1) } else { r.sink(Device, len) };
            let mut bursts = [8, 1001, 64 * KIB, 4 * MIB].map(|len| [len; 9].map(buffer));
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
            // SAFETY: the stream is live, and nothing is queued on it.
            unsafe { result::stream::begin_capture(stream, mode) }.unwrap();
            for [alone, together @ ..] in &mut bursts {
                r.transfer(sending, alone.all()).unwrap();
                r.scope(|s| {
                    let requests = together.each_mut().map(|buf| match sending {
                        true => s.isend(buf.all(), r.peer(), 0),
                        false => s.irecv(buf.all(), r.peer(), 0),
                    });
                    requests.into_iter().try_for_each(|request| request.wait().map(drop))
                })
                .unwrap();
            }
            // SAFETY: as above. A capture that was disturbed gives an error in place of a graph.
            unsafe { result::graph::destroy(result::stream::end_capture(stream).unwrap()) }
                .unwrap();
            bursts.iter().flatten().for_each(|buf| buf.check(1));
        });
    });
}

fn refuses_calls_while_capturing(r: &Rank, buf: &mut Buf) {
    let refused = |result: rankwire::Result<()>| {
        fails(result, ErrorKind::InvalidBuffer, &["capturing a CUDA graph"])
    };
    refused(r.send(buf.all(), r.rank(), 0));
    refused(r.recv(buf.all(), r.rank(), 0).map(drop));
    refused(r.enqueue(|batch| batch.send(buf.all(), r.rank(), 0)).map(drop));
    refused(r.subset([r.rank()]).unwrap().broadcast(buf.all(), 0));
    // SAFETY: it is refused.
    let raw = unsafe { buf.raw().on_stream(r.stream().handle()) };
    refused(r.agent().register(vec![raw]).map(drop).map_err(Into::into));
}

#[test]
fn calls_on_a_capturing_stream_are_refused() {
    job(1).env(FAULT, "capture").run(|r| refuses_calls_while_capturing(r, &mut r.sink(Device, 8)));
}

type OnHost = unsafe extern "C" fn(ChannelHandle, ChannelHandle, u64, u64, u64, u64, u64, u64);

/// The kernel of `triggered.cu`, compiled by the host's compiler.
static ON_HOST: LazyLock<OnHost> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap().keep();
    std::fs::write(folder.join("rankwire.cuh"), include_str!("../../include/rankwire.cuh"))
        .unwrap();
    std::fs::write(folder.join("kernel.cc"), include_str!("triggered.cu")).unwrap();
    let mut compiler = Command::new("c++");
    compiler.args([
        "-D__global__=",
        "-D__device__=",
        "-D__forceinline__=inline",
        "-D__threadfence_system=__sync_synchronize",
    ]);
    assert!(
        compiler
            .args(["-shared", "-fPIC", "-o", "kernel.so", "kernel.cc"])
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    // SAFETY: the library has no initialisers, is never unloaded, and its function has that signature.
    unsafe {
        *Box::leak(Box::new(libloading::Library::new(folder.join("kernel.so")).unwrap()))
            .get(b"exchange")
            .unwrap()
    }
});

/// The same on the GPU.
static ON_GPU: LazyLock<usize> = LazyLock::new(|| {
    kernel::CONTEXT.bind_to_thread().unwrap();
    // SAFETY: the text ends in a zero, and the module is never unloaded.
    unsafe {
        let module =
            result::module::load_data(concat!(include_str!("triggered.ptx"), "\0").as_ptr().cast())
                .unwrap();
        result::module::get_function(module, c"exchange".to_owned()).unwrap() as usize
    }
});

/// A running `exchange` kernel. The channels come first, so that they are dropped before the buffers.
struct Exchange {
    channels: [Triggered<RawBuffer>; 2],
    outcome: DeviceBuffer<u32>,
    _buffers: [Buf; 2],
}

impl Exchange {
    fn prepare(r: &Rank, parts: usize, words: usize) -> Self {
        let mut buffers = [(); 2].map(|()| r.sink(Device, 4 * parts * words));
        let outcome = r.stream().upload(&[0u32; 2]).unwrap();
        // Loading a kernel would wait for one that is running.
        if r.backend == Backend::Cuda {
            LazyLock::force(&ON_GPU);
        }
        Self { channels: both_ways(r, buffers.each_mut(), parts), outcome, _buffers: buffers }
    }

    fn launch(&self, r: &Rank, [parts, words, rounds]: [usize; 3]) {
        let ([out, into], mut handles) = (
            self._buffers.each_ref().map(|it| it.for_kernel().1),
            self.channels.each_ref().map(Triggered::handle),
        );
        let outcome =
            self.outcome.emulated_pointer().map_or(self.outcome.address(), |it| it as u64);
        let mut numbers = [out, into, outcome, parts as u64, words as u64, rounds as u64];
        if r.backend == Backend::Emulated {
            let (kernel, [a, b, c, d, e, f]) = (*ON_HOST, numbers);
            // SAFETY: these are the kernel's arguments, which outlive it.
            return r
                .stream()
                .launch_emulated(move || unsafe {
                    kernel(handles[0], handles[1], a, b, c, d, e, f)
                })
                .unwrap();
        }
        let handles = handles.iter_mut().map(|it| std::ptr::from_mut(it).cast::<c_void>());
        let mut arguments = Vec::from_iter(
            handles.chain(numbers.iter_mut().map(|it| std::ptr::from_mut(it).cast())),
        );
        kernel::CONTEXT.bind_to_thread().unwrap();
        // SAFETY: as above.
        unsafe {
            result::launch_kernel(
                *ON_GPU as _,
                (1, 1, 1),
                (1, 1, 1),
                0,
                r.stream().handle().cast(),
                &mut arguments,
            )
        }
        .unwrap();
    }
}

fn a_kernel_marks_and_awaits_parts(backend: Backend) {
    backend.job(2).run(|r| {
        r.over(Link::HOST, |r| {
            for [parts, words] in [[1, 2], [3, 16], [2, 17], [3, 5000]] {
                r.case(format!("{parts} parts of {words} words"));
                let exchange = Exchange::prepare(r, parts, words);
                exchange.launch(r, [parts, words, 8]);
                assert_eq!(exchange.outcome.to_vec().unwrap(), [0, 0]);
                r.barrier().unwrap();
                exchange.channels.iter().for_each(|channel| channel.status().unwrap());
            }
        });
    });
}

fn a_waiting_kernel_is_released_with_an_error(backend: Backend) {
    const PEER: u32 = 1;
    const CANCELLED: u32 = 2;
    backend.job(2).with(|job| job.expect_failure_of(1)).launch(|| {
        let r = &Rank::join(backend);
        let exchanges = [2, 5000, 2, 5000].map(|words| (Exchange::prepare(r, 1, words), words));
        if r.rank() == 1 {
            r.barrier().unwrap();
            process::die();
        }
        for (nth, (exchange, words)) in exchanges.iter().enumerate() {
            exchange.launch(r, [1, *words, 1000]);
            match nth {
                0 | 1 => exchange.channels.iter().for_each(Triggered::cancel),
                2 => r.barrier().unwrap(),
                _ => {}
            }
            let (code, kind) = if nth < 2 {
                (CANCELLED, ErrorKind::Cancelled)
            } else {
                (PEER, ErrorKind::PeerLost)
            };
            assert_eq!(exchange.outcome.to_vec().unwrap(), [0, code]);
            fails(exchange.channels[1].status(), kind, &[]);
        }
    });
}
