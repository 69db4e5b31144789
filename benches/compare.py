#!/usr/bin/env python3
"""Measures rankwire beside Open MPI and the hardware's ceilings, and prints each target's ratio.

Run it on a machine with a GPU, from a folder made by scripts/pack-gpu. Machines differ, so only
figures of one run may be compared. Each command and its output go to stderr.
"""

import argparse
import functools
import itertools
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial as later
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
WORK = Path(tempfile.gettempdir()) / f"rankwire-compare-{os.getuid()}"
MIB = 1 << 20
MID, BIG = 16 * MIB, 256 * MIB
UCX = ("ucx", "ucx-tuned")
NO_IPC, OFI = "RANKWIRE_IPC=off", "RANKWIRE_TRANSPORT=ofi"
ONE_RAIL = f"{OFI} RANKWIRE_RAILS=1"
COLUMNS = {"latency": 3, "bw": 4, "bibw": 5}

# The sizes that one launch of the peer measures, by memory and setup.
PEER_SIZES = {
    ("DD", "ucx"): [8, MIB, 256 * MIB],
    ("AA", "ucx"): [16 * MIB, 256 * MIB],
    ("DD", "ucx-noipc"): [MIB, 256 * MIB],
    ("HD", "ucx"): [16 * MIB],
    ("DD", "ucx-tcp"): [16 * MIB, 256 * MIB],
    ("DD", "ob1-tcp"): [16 * MIB, 256 * MIB],
    ("HH", "ucx"): [8, 64, 16 * MIB],
    ("HH", "ob1"): [8, 64, 16 * MIB],
    ("HH", "ucx-tcp"): [8, 16 * MIB],
    ("HH", "ob1-tcp"): [8, 16 * MIB],
}


def run(*command: object, settings: str = "", with_stderr: bool = False) -> str:
    """Runs a command with `settings` (NAME=VALUE words), and logs it. If it fails, gives no output."""
    words = ["env", *settings.split(), "timeout", "40", *map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    print("$", settings, *command, f"\n{done.stdout}{done.stderr}", file=sys.stderr, flush=True)
    output = done.stdout + done.stderr if with_stderr else done.stdout
    return output if done.returncode == 0 else ""


@functools.cache
def ceilings(name: str) -> str:
    """The output of one of the bare programs in peers/."""
    program = WORK / name
    if name == "limits":
        if not program.exists():
            run("nvcc", "-O2", "-arch=native", HERE / "peers/limits.cu", "-o", program, "-lcuda")
        return run(program)
    run("cc", "-O2", HERE / "peers/loopback.c", "-o", program, "-lpthread")
    return run(program, 1, 4)


def streams(count: int) -> float:
    return float(re.findall(rf"\b{count} streams?: ([\d.]+)", ceilings("loopback"))[0])


def bare_ring() -> float:
    rates = re.findall(r"^262144 \d+ [\d.]+ ([\d.]+)$", ceilings("limits").split("pinned ring")[1], re.M)
    return max(map(float, rates))


def table(output: str) -> dict[int, list[str]]:
    """The rows that peers/p2p.c prints, by size."""
    rows = [line.split(",") for line in output.splitlines()]
    return {int(row[2]): row for row in rows if row[0].startswith(("openmpi", "rankwire")) and len(row) == 6}


@functools.cache
def open_mpi(memory: str, setup: str) -> dict[int, list[str]]:
    if not (WORK / "ompi").exists():
        run("tar", "-xf", HERE / "openmpi.tar.xz", "-C", WORK)
    sizes = PEER_SIZES[memory, setup.removesuffix("-tuned")]
    return table(run(WORK / "ompi/run-openmpi", setup, memory, *sizes))


def peer(test: str, memory: str, size: int, *setups: str) -> float:
    """The best figure of these Open MPI setups."""
    figures = [float(open_mpi(memory, setup)[size][COLUMNS[test]]) for setup in setups]
    return min(figures) if test == "latency" else max(figures)


@functools.cache
def bench(
    test: str, memory: str, size: int, path: str, settings: str = "", options: str = ""
) -> list[dict[str, Any]]:
    """The lines of one `rankwire bench`, which must have been verified and have taken `path`."""
    arguments = ["--memory", memory, "--sizes", size, *options.split(), "--json", "--no-ceiling"]
    lines = [
        json.loads(line)
        for line in run(HERE / "rankwire", "bench", test, *arguments, settings=settings).splitlines()
    ]
    for line in lines:
        if not line["verified"] or line["path"] != path:
            raise LookupError(f"it took {line['path']}, verified: {line['verified']}")
    return lines


def ours(
    test: str,
    memory: str,
    size: int,
    path: str,
    settings: str = "",
    options: str = "",
    field: str = "",
    line: int = 0,
) -> float:
    field = field or ("latency_us" if test == "latency" else "gbps")
    return float(bench(test, memory, size, path, settings, options)[line][field])


@functools.cache
def p2p_on_rankwire(memory: str) -> dict[int, list[str]]:
    """The program that measures Open MPI, on rankwire's MPI library, which must take the fast paths."""
    command = [HERE / "rankwire", "run", "--mpi", "-n", 2, HERE / "p2p", "rankwire", memory]
    output = run(*command, *PEER_SIZES[memory, "ucx"], settings="RANKWIRE_STATS=on", with_stderr=True)
    paths = set(re.findall(r"rank \d: ([\w-]+)(?: +\d+){4}$", output, re.M))
    if paths != {"shm-eager", "cuda-ipc" if memory == "DD" else "shm-pipeline"}:
        raise LookupError(f"it took {sorted(paths)}")
    return table(output)


def through_mpi(test: str, memory: str, size: int) -> float:
    return float(p2p_on_rankwire(memory)[size][COLUMNS[test]])


@dataclass
class Target:
    """Ours over the reference must reach `ratio`, or for a latency stay within it."""

    name: str
    measured: Callable[[], float]
    reference: Callable[[], float]
    ratio: float
    # Microseconds allowed on top.
    slack: float = 0


def device_targets() -> Iterator[Target]:
    for name, test, size, path, ratio in (
        ("device 8 B latency", "latency", 8, "shm-eager", 1 / 6),
        ("cuda-ipc 1 MiB latency", "latency", MIB, "cuda-ipc", 1 / 5),
        ("cuda-ipc 256 MiB", "bw", BIG, "cuda-ipc", 0.98),
        ("cuda-ipc 256 MiB both ways", "bibw", BIG, "cuda-ipc", 1.5),
    ):
        yield Target(
            f"{name} / UCX",
            later(ours, test, "device", size, path),
            later(peer, test, "DD", size, *UCX),
            ratio,
        )
    for size, (setup, ratio) in itertools.product((MID, BIG), zip(UCX, (1.25, 1), strict=True)):
        ring = later(ours, "bw", "pool", size, "cuda-ring")
        yield Target(
            f"cuda-ring {size // MIB} MiB / `{setup}`", ring, later(peer, "bw", "AA", size, setup), ratio
        )
    no_ipc = ("ucx-noipc", "ucx-noipc-tuned")
    staged = later(ours, "bw", "device", BIG, "shm-pipeline", NO_IPC)
    yield Target("shm-pipeline 256 MiB / bare ring", staged, bare_ring, 0.95)
    yield Target("shm-pipeline 256 MiB / UCX", staged, later(peer, "bw", "DD", BIG, *no_ipc), 1)
    staged = later(ours, "latency", "device", MIB, "shm-pipeline", NO_IPC)
    yield Target("shm-pipeline 1 MiB latency / UCX", staged, later(peer, "latency", "DD", MIB, *no_ipc), 1.05)
    staged = later(ours, "bw", "host,device", MID, "shm-pipeline")
    yield Target("host to device 16 MiB / UCX", staged, later(peer, "bw", "HD", MID, *UCX), 1.3)


def network_targets() -> Iterator[Target]:
    # Untuned UCX takes minutes here, at 0.5 GB/s.
    tcp = ("ucx-tcp-tuned", "ob1-tcp", "ob1-tcp-tuned")
    for size in (MID, BIG):
        rails, name = (
            later(ours, "bw", "device", size, "ofi-pipeline", OFI),
            f"ofi-pipeline {size // MIB} MiB",
        )
        yield Target(f"{name} / four TCP streams", rails, later(streams, 4), 0.75)
        yield Target(f"{name} / Open MPI", rails, later(peer, "bw", "DD", size, *tcp), 3)
    newer = f"{ONE_RAIL} LD_LIBRARY_PATH={HERE / 'libfabric2'}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    for version, settings in (("1.17", ONE_RAIL), ("2.6", newer)):
        rail, name = (
            later(ours, "bw", "device", MID, "ofi-pipeline", settings),
            f"one rail 16 MiB, libfabric {version}",
        )
        yield Target(f"{name} / one TCP stream", rail, later(streams, 1), 0.9)
        yield Target(f"{name} / Open MPI", rail, later(peer, "bw", "DD", MID, *tcp), 1.2)
    batches = later(ours, "batch", "device", 64 << 10, "ofi-pipeline", OFI)
    yield Target("12 threads, batches of 128 × 64 KiB / one TCP stream", batches, later(streams, 1), 0.6)


def host_targets() -> Iterator[Target]:
    shm, tcp = ("ucx", "ucx-tuned", "ob1"), ("ucx-tcp", "ucx-tcp-tuned", "ob1-tcp", "ob1-tcp-tuned")
    for name, test, size, path, ratio in (
        ("host 8 B latency", "latency", 8, "shm-eager", 1.25),
        ("host 64 B", "bw", 64, "shm-eager", 0.9),
        ("host 16 MiB", "bw", MID, "shm-pipeline", 1.25),
        ("host TCP 8 B latency", "latency", 8, "ofi-eager", 1.3),
        ("host TCP 16 MiB", "bw", MID, "ofi-direct", 0.95),
    ):
        settings, setups = (ONE_RAIL, tcp) if path.startswith("ofi") else ("", shm)
        mine = later(ours, test, "host", size, path, settings)
        yield Target(f"{name} / Open MPI", mine, later(peer, test, "HH", size, *setups), ratio)


def workload_targets() -> Iterator[Target]:
    for path, settings, ratio in (
        ("cuda-ipc", "", 0.4),
        ("shm-pipeline", NO_IPC, 0.8),
        ("ofi-pipeline", OFI, 0.8),
    ):
        whole = later(ours, "bw", "device", 512 * MIB, path, settings)
        yield Target(f"32,768 pages, {path} / contiguous", later(whole, "--layout pages:16K"), whole, ratio)
    face = later(ours, "latency", "device", 512 << 10, "cuda-ipc", options="--layout face")
    yield Target("strided face latency / pack kernel", face, later(face, line=1), 1 / 0.9)
    paths = ("shm-pipeline", NO_IPC), ("cuda-ipc", "")
    for (path, settings), size in itertools.product(paths, (64 << 10, MID)):
        loop = later(ours, "kernel", "device", size, path, settings)
        ordered, synchronised = (
            later(loop, field="stream_ordered_us"),
            later(loop, field="host_synchronised_us"),
        )
        name = f"stream-ordered round latency, {path}, {size >> 10} KiB / host-synchronised"
        yield Target(name, ordered, synchronised, 1)
    yield Target("enqueue latency / 10 µs", later(loop, field="enqueue_us"), lambda: 10, 1)
    overlap = later(ours, "overlap", "device", BIG, "shm-pipeline", NO_IPC, field="overlap_ratio")
    yield Target("latency of 256 MiB beside host work / the longer alone", overlap, lambda: 1, 1.15)


def mpi_targets() -> Iterator[Target]:
    for name, test, memory, size, path in (
        ("device 8 B latency", "latency", "device", 8, "shm-eager"),
        ("device 1 MiB latency", "latency", "device", MIB, "cuda-ipc"),
        ("device 256 MiB", "bw", "device", BIG, "cuda-ipc"),
        ("host 8 B latency", "latency", "host", 8, "shm-eager"),
        ("host 64 B", "bw", "host", 64, "shm-eager"),
        ("host 16 MiB", "bw", "host", MID, "shm-pipeline"),
    ):
        rust, ratio = later(ours, test, memory, size, path), 1.05 if test == "latency" else 0.95
        mpi = later(through_mpi, test, "DD" if memory == "device" else "HH", size)
        yield Target(
            f"through MPI, {name} / Rust", mpi, rust, *((1, 0.03) if name == "host 8 B latency" else (ratio,))
        )


def targets() -> Iterator[Target]:
    for group in (device_targets, network_targets, host_targets, workload_targets, mpi_targets):
        yield from group()


def row(target: Target, pairs: list[tuple[float, float]]) -> str:
    """The medians of the rounds' figures, their ratio, and the range of the rounds' own ratios."""
    measured, reference = map(statistics.median, zip(*pairs, strict=True))
    ratios = [mine / theirs for mine, theirs in pairs]
    ratio, lower = measured / reference, "latency" in target.name
    bound = target.ratio + target.slack / reference
    met = ratio <= bound if lower else ratio >= bound
    figures = f"{measured:.4g} | {reference:.4g} | {ratio:.2f} | {min(ratios):.2f}–{max(ratios):.2f}"
    return (
        f"| {target.name} | {figures} | {'≤' if lower else '≥'} {bound:.2f} | {'met' if met else 'missed'} |"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression that picks rows")
    parser.add_argument("--rounds", type=int, default=3, help="how often everything is measured (3)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    WORK.mkdir(mode=0o700, exist_ok=True)
    chosen = [target for target in targets() if re.search(arguments.only, target.name)]
    pairs: dict[str, list[tuple[float, float]]] = {target.name: [] for target in chosen}
    errors: dict[str, Exception] = {}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cut_short = False
    try:
        for _ in range(arguments.rounds):
            for launches in (ceilings, open_mpi, bench, p2p_on_rankwire):
                launches.cache_clear()
            for target in chosen:
                try:
                    pairs[target.name].append((target.measured(), target.reference()))
                except (LookupError, ValueError) as error:
                    errors[target.name] = error
    except KeyboardInterrupt:
        cut_short = True
    print("| Measure (latency in µs, else GB/s) | rankwire | Reference | Ratio | Range | Target | |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for target in chosen:
        if target.name in errors:
            print(f"| {target.name} | | | | | | not measured: {errors[target.name]!r}; see the log |")
        elif pairs[target.name]:
            print(row(target, pairs[target.name]))
    if cut_short:
        print(f"\nInterrupted after {min(map(len, pairs.values()), default=0)} whole round(s).")
    return int(cut_short or bool(errors))


if __name__ == "__main__":
    sys.exit(main())
