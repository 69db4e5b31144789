//! cudarc's slices and views, which exist only on a real GPU.

mod cuda {
    use std::sync::Arc;
    use std::time::Duration;

    use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, result, sys};
    use rankwire::{Layout, Partition, Path, RawBuffer};

    use crate::support::kernel::{self, CONTEXT, added};
    use crate::support::*;

    /// Launches the kernel as cudarc would, so that the slices' events are kept.
    fn add_later(
        stream: &Arc<CudaStream>,
        to: &mut CudaSlice<u8>,
        from: &CudaSlice<u8>,
        delay: Duration,
    ) {
        let len = to.len().min(from.len());
        let ((to, _written), (from, _read)) = (to.device_ptr_mut(stream), from.device_ptr(stream));
        // SAFETY: cudarc orders later uses and the frees after the two guards' events.
        unsafe { kernel::add_later_at(stream.cu_stream(), (to, from), len, 1, delay) };
    }

    fn upload(stream: &Arc<CudaStream>, bytes: &[u8]) -> CudaSlice<u8> {
        let slice = stream.clone_htod(bytes).unwrap();
        stream.synchronize().unwrap();
        slice
    }

    #[track_caller]
    fn check(slice: &CudaSlice<u8>, expected: &[u8]) {
        let found = slice.stream().clone_dtoh(slice).unwrap();
        slice.stream().synchronize().unwrap();
        assert_same(&found, expected, 0, "the slice");
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn slices_and_views() {
        Backend::Cuda.job(2).run(|r| {
            let (me, peer, stream) = (r.rank() as u64, r.peer(), CONTEXT.default_stream());
            r.over(Link::HOST, |r| {
                for len in [8, 100 * KIB, RING] {
                    r.case(format!("slices of {len} bytes"));
                    let (source, blank) = (upload(&stream, &pattern(me, len)), vec![BLANK; len]);
                    let mut sink = upload(&stream, &blank);
                    let status = r.sendrecv(&source, peer, 0, &mut sink, peer, 0).unwrap();
                    check(&sink, &pattern(peer as u64, len));
                    if len == RING && r.link == Link::Shm {
                        assert_eq!(status.path, Some(Path::CudaRing), "{}", r.stats());
                        assert!(r.stats().fallbacks.iter().any(|it| it.reason.contains("pool")));
                    }

                    r.case(format!("views of {len} bytes"));
                    let mut sink = upload(&stream, &blank);
                    let (from, to) = (source.slice(3..), sink.slice_mut(1..len - 2));
                    r.sendrecv(from, peer, 0, to, peer, 0).unwrap();
                    let middle = &pattern(peer as u64, len)[3..];
                    check(&sink, &[&[BLANK], middle, &[BLANK; 2]].concat());

                    r.case(format!("owned slices of {len} bytes"));
                    let (sent, received) = (r.isend(source, peer, 0), r.irecv(sink, peer, 0));
                    check(&received.wait().into_result().unwrap().0, &pattern(peer as u64, len));
                    check(&sent.wait().into_result().unwrap().0, &pattern(me, len));
                }

                r.case("a column of f32 into the next column of the same slice");
                let column = |at| Layout::subarray::<f32>(&[5000, 4], &[0..5000, at..at + 1]);
                let halo = Partition::new([column(0).unwrap()], [column(1).unwrap()]).unwrap();
                let grid = |rank: usize| (0..20_000).map(move |at| (at * 2 + rank) as f32);
                let mut expected: Vec<_> = grid(r.rank()).collect();
                let mut slice = stream.clone_htod(&expected).unwrap();
                let (edges, mut ghosts) = halo.split(&mut slice).unwrap();
                r.sendrecv(&edges[0], peer, 0, &mut ghosts[0], peer, 0).unwrap();
                drop((edges, ghosts));
                expected.chunks_mut(4).zip(grid(peer).step_by(4)).for_each(|(row, it)| row[1] = it);
                let found = stream.clone_dtoh(&slice).unwrap();
                stream.synchronize().unwrap();
                assert!(found == expected);
            });
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn slices_that_several_streams_use() {
        Backend::Cuda.job(2).run(|r| {
            kernel::load();
            let (me, peer) = (r.rank() as u64, r.peer());
            let (made, other) = (CONTEXT.new_stream().unwrap(), CONTEXT.new_stream().unwrap());
            let owns = [("a new stream", made), ("the default stream", CONTEXT.default_stream())];
            for ((name, own), len) in owns.iter().flat_map(|it| [(it, 64), (it, RING)]) {
                for enqueued in [false, true] {
                    r.case(format!("{len} bytes on {name}, enqueued: {enqueued}"));
                    let input = upload(own, &pattern(me, len));
                    let [mut out, mut back, mut result] =
                        [7, 8, 9].map(|seed| upload(own, &pattern(seed, len)));
                    add_later(&other, &mut out, &input, millis(50));
                    if enqueued {
                        r.enqueue(|batch| {
                            batch.send(&out, peer, 0);
                            batch.recv(&mut back, peer, 0);
                        })
                        .unwrap();
                    } else {
                        r.sendrecv(&out, peer, 0, &mut back, peer, 0).unwrap();
                    }
                    add_later(&other, &mut result, &back, Duration::ZERO);
                    add_later(&other, &mut out, &result, Duration::ZERO);
                    r.synchronize().unwrap();
                    check(&result, &added(pattern(peer as u64, len), 2));
                    check(&out, &added(pattern(peer as u64, len), 3));
                }
            }
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn host_traffic_makes_no_context() {
        Backend::Cuda.job(2).run(|r| {
            let traffic = || {
                r.over(Link::HOST, |r| {
                    for len in [8, MIB] {
                        let (source, mut sink) = (pattern(1, len), vec![0u8; len]);
                        // SAFETY: `source` outlives the call below.
                        let from = unsafe { RawBuffer::new(source.as_ptr().cast(), len) }.unwrap();
                        r.sendrecv(from, r.peer(), 0, &mut sink, r.peer(), 0).unwrap();
                        assert_pattern(&sink, 1);
                    }
                });
            };
            traffic();
            assert!(!rankwire::device::cuda_devices().unwrap().is_empty());
            // Again, now that the driver is loaded and can be asked about pointers.
            traffic();
            result::init().unwrap();
            assert_eq!(result::ctx::get_current().unwrap(), None);
            for ordinal in 0..result::device::get_count().unwrap() {
                let (device, mut flags, mut active) = (result::device::get(ordinal).unwrap(), 0, 0);
                // SAFETY: the pointers are to locals.
                unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut active) }
                    .result()
                    .unwrap();
                assert_eq!(active, 0, "device {ordinal} has a context");
            }
        });
    }
}
