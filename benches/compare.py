#!/usr/bin/env python3
"""Measures rankwire beside Open MPI and the hardware's ceilings, and prints each target's ratio.

Run it on a machine with a GPU, from a folder made by scripts/pack-gpu. Machines differ, so only
figures of one run may be compared.
"""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = Path(tempfile.gettempdir()) / f"rankwire-compare-{os.getuid()}"
MIB = 1 << 20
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


def run(*command: object, settings: str = "") -> str:
    """Runs a command with `settings` (NAME=VALUE words) in its environment, and logs its output."""
    words = ["env", *settings.split(), "timeout", "120", *map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    print("$", settings, *command, f"\n{done.stdout}{done.stderr}", file=sys.stderr, flush=True)
    if done.returncode:
        raise LookupError(f"{command[0]} exited with {done.returncode}")
    return done.stdout


@functools.cache
def ceilings(name: str) -> str:
    """The output of one of the bare programs in peers/."""
    program = WORK / name
    if name == "limits":
        run("nvcc", "-O2", "-arch=native", HERE / "peers/limits.cu", "-o", program, "-lcuda")
        return run(program)
    run("cc", "-O2", HERE / "peers/loopback.c", "-o", program, "-lpthread")
    return run(program, 1, 4)


def streams(count: int) -> float:
    return float(re.findall(rf"\b{count} streams?: ([\d.]+)", ceilings("loopback"))[0])


def bare_ring() -> float:
    rates = re.findall(r"^262144 \d+ [\d.]+ ([\d.]+)$", ceilings("limits").split("pinned ring")[1], re.M)
    return max(map(float, rates))


@functools.cache
def open_mpi(memory: str, setup: str) -> dict[int, list[str]]:
    if not (WORK / "ompi").exists():
        run("tar", "-xf", HERE / "openmpi.tar.xz", "-C", WORK)
    sizes = PEER_SIZES[memory, setup.removesuffix("-tuned")]
    rows = [line.split(",") for line in run(WORK / "ompi/run-openmpi", setup, memory, *sizes).splitlines()]
    return {int(row[2]): row for row in rows if row[0].startswith("openmpi")}


def peer(test: str, memory: str, size: int, *setups: str, tunings: tuple[str, ...] = ("", "-tuned")) -> float:
    """The best figure of these Open MPI setups."""
    figures = [float(open_mpi(memory, s + t)[size][COLUMNS[test]]) for s in setups for t in tunings]
    return min(figures) if test == "latency" else max(figures)


@functools.cache
def ours(test: str, memory: str, size: int, path: str, settings: str = "", layout: str = "contiguous") -> float:
    """One figure of `rankwire bench`, which must have been verified and have taken `path`."""
    arguments = ["--memory", memory, "--sizes", size, "--layout", layout, "--json", "--no-ceiling"]
    line = json.loads(run(HERE / "rankwire", "bench", test, *arguments, settings=settings).splitlines()[0])
    if not line["verified"] or line["path"] != path:
        raise LookupError(f"it took {line['path']}, verified: {line['verified']}")
    return float(line["latency_us" if test == "latency" else "gbps"])


@dataclass
class Target:
    """Ours over the reference must reach `ratio`, or for a latency stay within it."""

    name: str
    measured: Callable[[], float]
    reference: Callable[[], float]
    ratio: float


def targets() -> list[Target]:
    big, mid = 256 * MIB, 16 * MIB
    no_ipc, ofi = "RANKWIRE_IPC=off", "RANKWIRE_TRANSPORT=ofi"
    one_rail = f"{ofi} RANKWIRE_RAILS=1"
    newer = f"{one_rail} LD_LIBRARY_PATH={HERE / 'libfabric2'}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    tcp = ("ucx-tcp", "ob1-tcp")
    p = functools.partial
    rows = [
        Target("device 8 B latency / UCX", p(ours, "latency", "device", 8, "shm-eager"), p(peer, "latency", "DD", 8, "ucx"), 1 / 6),
        Target("cuda-ipc 1 MiB latency / UCX", p(ours, "latency", "device", MIB, "cuda-ipc"), p(peer, "latency", "DD", MIB, "ucx"), 1 / 5),
        Target("cuda-ipc 256 MiB / UCX", p(ours, "bw", "device", big, "cuda-ipc"), p(peer, "bw", "DD", big, "ucx"), 0.98),
        Target("cuda-ipc 256 MiB both ways / UCX", p(ours, "bibw", "device", big, "cuda-ipc"), p(peer, "bibw", "DD", big, "ucx"), 1.5),
    ]
    staged = p(ours, "bw", "device", big, "shm-pipeline", no_ipc)
    rows += [
        Target("shm-pipeline 256 MiB / bare ring", staged, bare_ring, 0.95),
        Target("shm-pipeline 256 MiB / UCX", staged, p(peer, "bw", "DD", big, "ucx-noipc"), 1),
        Target("shm-pipeline 1 MiB latency / UCX", p(ours, "latency", "device", MIB, "shm-pipeline", no_ipc), p(peer, "latency", "DD", MIB, "ucx-noipc"), 1.05),
        Target("host to device 16 MiB / UCX", p(ours, "bw", "host,device", mid, "shm-pipeline"), p(peer, "bw", "HD", mid, "ucx"), 1.3),
    ]
    for size in (mid, big):
        ring, rails = p(ours, "bw", "pool", size, "cuda-ring"), p(ours, "bw", "device", size, "ofi-pipeline", ofi)
        label = f"{size // MIB} MiB"
        rows += [
            Target(f"cuda-ring {label} / default UCX", ring, p(peer, "bw", "AA", size, "ucx", tunings=("",)), 1.25),
            Target(f"cuda-ring {label} / tuned UCX", ring, p(peer, "bw", "AA", size, "ucx", tunings=("-tuned",)), 1),
            Target(f"ofi-pipeline {label} / four streams", rails, p(streams, 4), 0.75),
            Target(f"ofi-pipeline {label} / Open MPI", rails, p(peer, "bw", "DD", size, *tcp), 3),
        ]
    for version, settings in (("1.17", one_rail), ("2.x", newer)):
        rail = p(ours, "bw", "device", mid, "ofi-pipeline", settings)
        rows += [
            Target(f"one rail 16 MiB, libfabric {version} / one stream", rail, p(streams, 1), 0.9),
            Target(f"one rail 16 MiB, libfabric {version} / Open MPI", rail, p(peer, "bw", "DD", mid, *tcp), 1.2),
        ]
    rows += [
        Target("host 8 B latency / Open MPI", p(ours, "latency", "host", 8, "shm-eager"), p(peer, "latency", "HH", 8, "ucx", "ob1"), 1.25),
        Target("host 64 B rate / Open MPI", p(ours, "bw", "host", 64, "shm-eager"), p(peer, "bw", "HH", 64, "ucx", "ob1"), 0.9),
        Target("host 16 MiB / Open MPI", p(ours, "bw", "host", mid, "shm-pipeline"), p(peer, "bw", "HH", mid, "ucx", "ob1"), 1.25),
        Target("host TCP 8 B latency / Open MPI", p(ours, "latency", "host", 8, "ofi-eager", one_rail), p(peer, "latency", "HH", 8, *tcp), 1.3),
        Target("host TCP 16 MiB / Open MPI", p(ours, "bw", "host", mid, "ofi-direct", one_rail), p(peer, "bw", "HH", mid, *tcp), 0.95),
    ]
    for path, settings, ratio in (("cuda-ipc", "", 0.4), ("shm-pipeline", no_ipc, 0.8), ("ofi-pipeline", ofi, 0.8)):
        whole = p(ours, "bw", "device", 512 * MIB, path, settings)
        rows.append(Target(f"16 KiB pages, {path} / contiguous", p(whole, "pages:16K"), whole, ratio))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression that picks rows")
    only = parser.parse_args().only
    WORK.mkdir(mode=0o700, exist_ok=True)
    print("| Measure (latency in µs, else GB/s) | rankwire | Reference | Ratio | Target | |\n|---|--:|--:|--:|--:|---|")
    broken = 0
    for target in (row for row in targets() if re.search(only, row.name)):
        try:
            measured, reference = target.measured(), target.reference()
        except (LookupError, ValueError) as error:
            print(f"| {target.name} | | | | | not measured: {error} |", flush=True)
            broken += 1
            continue
        ratio, lower = measured / reference, "latency" in target.name
        met = ratio <= target.ratio if lower else ratio >= target.ratio
        goal = f"{'≤' if lower else '≥'} {target.ratio:.2f}"
        print(f"| {target.name} | {measured:.4g} | {reference:.4g} | {ratio:.2f} | {goal} | {'met' if met else 'missed'} |", flush=True)
    return int(broken > 0)


if __name__ == "__main__":
    sys.exit(main())
