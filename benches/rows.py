"""What compare.py measures, and what it holds each figure against."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial as later

from launches import (
    HERE,
    MIB,
    UCX,
    bare_ring,
    nixl,
    our_allreduce,
    our_nixl,
    ours,
    peer,
    peer_allreduce,
    streams,
    through_mpi,
)

MID, BIG = 16 * MIB, 256 * MIB
NO_IPC, OFI = "RANKWIRE_IPC=off", "RANKWIRE_TRANSPORT=ofi"
ONE_RAIL = f"{OFI} RANKWIRE_RAILS=1"


@dataclass
class Row:
    """A figure of rankwire's, which takes the `build` to measure, and what it is held against."""

    name: str
    measured: Callable[..., float]
    reference: Callable[[], float]


def one_gpu_rows() -> Iterator[Row]:
    """One rank has the GPU to itself, and the other uses host memory."""
    for name, test, size, path in (
        ("8 B latency", "latency", 8, "shm-eager"),
        ("64 KiB latency", "latency", 64 << 10, "shm-pipeline"),
        ("1 MiB latency", "latency", MIB, "shm-pipeline"),
        ("windows of 8 B", "bw", 8, "shm-eager"),
        ("windows of 64 KiB", "bw", 64 << 10, "shm-pipeline"),
        ("16 MiB", "bw", MID, "shm-pipeline"),
    ):
        mine = later(ours, test, "device,host", size, path)
        yield Row(f"device to host {name} / UCX", mine, later(peer, test, "DH", size, *UCX))
    yield from short_mpi_rows("", "")
    mine = later(ours, "bw", "host,device", MID, "shm-pipeline")
    yield Row("host to device 16 MiB / UCX", mine, later(peer, "bw", "HD", MID, *UCX))


def short_mpi_rows(how: str, settings: str) -> Iterator[Row]:
    for name, test in (("8 B latency", "latency"), ("windows of 8 B", "bw")):
        mine, theirs = later(through_mpi, test, "DH", 8, settings), later(peer, test, "DH", 8, *UCX)
        yield Row(f"device to host {name} through MPI{how} / UCX", mine, theirs)


def shared_gpu_rows() -> Iterator[Row]:
    for name, test, size, path in (
        ("device 8 B latency", "latency", 8, "shm-eager"),
        ("device windows of 8 B", "bw", 8, "shm-eager"),
        ("device windows of 8 B both ways", "bibw", 8, "shm-eager"),
        ("cuda-ipc windows of 64 KiB", "bw", 64 << 10, "cuda-ipc"),
        ("cuda-ipc windows of 64 KiB both ways", "bibw", 64 << 10, "cuda-ipc"),
        ("cuda-ipc 1 MiB latency", "latency", MIB, "cuda-ipc"),
        ("cuda-ipc windows of 1 MiB", "bw", MIB, "cuda-ipc"),
        ("cuda-ipc windows of 1 MiB both ways", "bibw", MIB, "cuda-ipc"),
        ("cuda-ipc 256 MiB", "bw", BIG, "cuda-ipc"),
        ("cuda-ipc 256 MiB both ways", "bibw", BIG, "cuda-ipc"),
    ):
        yield Row(
            f"{name} / UCX", later(ours, test, "device", size, path), later(peer, test, "DD", size, *UCX)
        )
    for size in (MID, BIG):
        ring = later(ours, "bw", "pool", size, "cuda-ring")
        yield Row(f"cuda-ring {size // MIB} MiB / UCX", ring, later(peer, "bw", "AA", size, *UCX))
    no_ipc = ("ucx-noipc", "ucx-noipc-tuned")
    staged = later(ours, "bw", "device", BIG, "shm-pipeline", NO_IPC)
    yield Row("shm-pipeline 256 MiB / bare ring", staged, bare_ring)
    yield Row("shm-pipeline 256 MiB / UCX", staged, later(peer, "bw", "DD", BIG, *no_ipc))
    staged = later(ours, "latency", "device", MIB, "shm-pipeline", NO_IPC)
    yield Row("shm-pipeline 1 MiB latency / UCX", staged, later(peer, "latency", "DD", MIB, *no_ipc))


def network_rows() -> Iterator[Row]:
    # Untuned UCX takes minutes here, at 0.5 GB/s.
    tcp = ("ucx-tcp-tuned", "ob1-tcp", "ob1-tcp-tuned")
    for size in (MID, BIG):
        rails = later(ours, "bw", "device", size, "ofi-pipeline", OFI)
        yield Row(f"ofi-pipeline {size // MIB} MiB / Open MPI", rails, later(peer, "bw", "DD", size, *tcp))
    yield Row("ofi-pipeline 256 MiB / four TCP streams", rails, later(streams, 4))
    newer = f"{ONE_RAIL} LD_LIBRARY_PATH={HERE / 'libfabric2'}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    for version, settings in (("1.17", ONE_RAIL), ("2.6", newer)):
        rail = later(ours, "bw", "device", MID, "ofi-pipeline", settings)
        name = f"one rail 16 MiB, libfabric {version}"
        yield Row(f"{name} / one TCP stream", rail, later(streams, 1))
        yield Row(f"{name} / Open MPI", rail, later(peer, "bw", "DD", MID, *tcp))
    batches = later(ours, "batch", "device", 64 << 10, "ofi-pipeline", OFI)
    yield Row("12 threads, batches of 128 × 64 KiB / one TCP stream", batches, later(streams, 1))


def host_rows() -> Iterator[Row]:
    shm, tcp = ("ucx", "ucx-tuned", "ob1"), ("ucx-tcp", "ucx-tcp-tuned", "ob1-tcp", "ob1-tcp-tuned")
    for name, test, size, path in (
        ("host 8 B latency", "latency", 8, "shm-eager"),
        ("host 64 B", "bw", 64, "shm-eager"),
        ("host 16 MiB", "bw", MID, "shm-pipeline"),
        ("host TCP 8 B latency", "latency", 8, "ofi-eager"),
        ("host TCP 16 MiB", "bw", MID, "ofi-direct"),
    ):
        settings, setups = (ONE_RAIL, tcp) if path.startswith("ofi") else ("", shm)
        mine = later(ours, test, "host", size, path, settings)
        yield Row(f"{name} / Open MPI", mine, later(peer, test, "HH", size, *setups))
    for size in (8, 64, 256, 1024, 4096):
        mine, theirs = later(through_mpi, "bw", "HH", size), later(peer, "bw", "HH", size, *shm)
        yield Row(f"host windows of {size} B through MPI / Open MPI", mine, theirs)


def workload_rows() -> Iterator[Row]:
    for path, settings in (("cuda-ipc", ""), ("shm-pipeline", NO_IPC), ("ofi-pipeline", OFI)):
        whole = later(ours, "bw", "device", 512 * MIB, path, settings)
        yield Row(f"32,768 pages, {path} / contiguous", later(whole, "--layout pages:16K"), whole)
    face = later(ours, "latency", "device", 512 << 10, "cuda-ipc", options="--layout face")
    yield Row("strided face latency / pack kernel", face, later(face, line=1))
    paths = ("shm-pipeline", NO_IPC), ("cuda-ipc", "")
    for (path, settings), size in itertools.product(paths, (64 << 10, MID)):
        loop = later(ours, "kernel", "device", size, path, settings)
        name = f"stream-ordered round latency, {path}, {size >> 10} KiB / host-synchronised"
        yield Row(name, later(loop, field="stream_ordered_us"), later(loop, field="host_synchronised_us"))
    yield Row(
        "enqueue latency / its round", later(loop, field="enqueue_us"), later(loop, field="stream_ordered_us")
    )
    overlap = later(ours, "overlap", "device", BIG, "shm-pipeline", NO_IPC, field="overlap_ratio")
    yield Row("latency of 256 MiB beside host work / the longer alone", overlap, lambda: 1)


def mpi_rows() -> Iterator[Row]:
    for name, test, memory, size, path in (
        ("device 8 B latency", "latency", "device", 8, "shm-eager"),
        ("device 1 MiB latency", "latency", "device", MIB, "cuda-ipc"),
        ("device 256 MiB", "bw", "device", BIG, "cuda-ipc"),
        ("host 8 B latency", "latency", "host", 8, "shm-eager"),
        ("host 64 B", "bw", "host", 64, "shm-eager"),
        ("host 16 MiB", "bw", "host", MID, "shm-pipeline"),
    ):
        mpi = later(through_mpi, test, "DD" if memory == "device" else "HH", size)
        yield Row(f"through MPI, {name} / Rust", mpi, later(ours, test, memory, size, path))


def allreduce_rows() -> Iterator[Row]:
    """Both libraries run the same program. All ranks share one GPU."""
    host = [("H", f"host {name}", size) for name, size in (("8 B", 8), ("16 MiB", MID))]
    cases = [(2, ("D", "device 64 MiB", 64 * MIB)), *itertools.product((2, 8), host)]
    for ranks, (memory, name, size) in cases:
        mine, theirs = (later(measure, ranks, memory, size) for measure in (our_allreduce, peer_allreduce))
        yield Row(f"allreduce latency, {name}, {ranks} ranks / Open MPI", mine, theirs)


def channel_rows() -> Iterator[Row]:
    """Open MPI's messages are started by the host, with no kernel between them."""
    for start in ("host", "stream", "graph", "kernel"):
        mine = later(ours, "channel", "device,host", 8, "shm-eager", "", f"--start {start}", "latency_us")
        yield Row(f"channel 8 B latency, {start} / UCX", mine, later(peer, "latency", "DH", 8, *UCX))
    produced = later(ours, "produce", "device,host", BIG, "shm-pipeline", field="overlap_ratio")
    yield Row("latency of 256 MiB that a kernel produces in parts / the longer alone", produced, lambda: 1)


def one_sided_rows() -> Iterator[Row]:
    """The same random pages of a cache, by `rankwire bench` and by NIXL."""
    on_node = ("UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on",)
    over_tcp = ("UCX_TLS=tcp,cuda_copy UCX_TCP_TX_SEG_SIZE=512k UCX_TCP_RX_SEG_SIZE=1m",)
    shapes = [(1, 8), (32_768, 16 << 10), (100_000, 4 << 10), (1, BIG)]
    for verb, (count, size) in itertools.product(("read", "write"), shapes):
        name, options = f"{verb} latency, {count:,} × {size:,} B", f"--batch-size {count}"
        staged = "shm-eager" if size == 8 else "shm-pipeline"
        cases = [("host", "cpu", staged, "", ("",)), ("device", "cuda", "cuda-ipc", "", on_node)]
        cases += [("device", "cuda", "ofi-pipeline", OFI, over_tcp)] if size > 8 else []
        for memory, device, path, settings, setups in cases:
            mine = later(ours, verb, memory, size, path, settings, options)
            theirs = later(nixl, verb, device, count, size, *setups)
            yield Row(f"{name}, {memory}, {path} / NIXL", later(mine, "latency_us"), theirs)
            shim = later(our_nixl, verb, device, count, size, path, settings)
            yield Row(f"{name}, {memory}, {path}, rankwire.nixl / NIXL", shim, theirs)
            if count > 1 and memory == "device" and not settings:
                yield Row(f"{name}, submitting / all", later(mine, "enqueue_us"), later(mine, "latency_us"))
            if memory == "device" and size > 8:
                whole = later(ours, "bw", memory, BIG, path, settings)
                yield Row(f"{verb} {count:,} × {size:,} B, {path} / a contiguous message", mine, whole)


def released_rows() -> list[Row]:
    """The rows that every release can run."""
    groups = (one_gpu_rows, shared_gpu_rows, network_rows, host_rows, workload_rows, mpi_rows, allreduce_rows)
    return [row for group in groups for row in group()]


def later_rows() -> list[Row]:
    """The rows that the first release cannot run."""
    unwaited = short_mpi_rows(", no stream wait", "RANKWIRE_STREAM_WAIT=off")
    return [*unwaited, *channel_rows(), *one_sided_rows()]
