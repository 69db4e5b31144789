"""Runs rankwire, its peers and the bare programs of a GPU folder, and reads their figures."""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
WORK = Path(tempfile.gettempdir()) / f"rankwire-compare-{os.getuid()}"
MIB = 1 << 20
UCX = ("ucx", "ucx-tuned")
NIXL = os.environ.get("NIXL_MODULE", "nixl_cu13._api")
COLUMNS = {"latency": 3, "bw": 4, "bibw": 5}

# The sizes that one launch of the peer measures, by memory and setup.
PEER_SIZES = {
    ("DH", "ucx"): [8, 64 << 10, MIB, 16 * MIB],
    ("DD", "ucx"): [8, 64 << 10, MIB, 256 * MIB],
    ("AA", "ucx"): [16 * MIB, 256 * MIB],
    ("DD", "ucx-noipc"): [MIB, 256 * MIB],
    ("HD", "ucx"): [16 * MIB],
    ("DD", "ucx-tcp"): [16 * MIB, 256 * MIB],
    ("DD", "ob1-tcp"): [16 * MIB, 256 * MIB],
    ("HH", "ucx"): [8, 64, 256, 1024, 4096, 16 * MIB],
    ("HH", "ob1"): [8, 64, 256, 1024, 4096, 16 * MIB],
    ("HH", "ucx-tcp"): [8, 16 * MIB],
    ("HH", "ob1-tcp"): [8, 16 * MIB],
}


def run(*command: object, settings: str = "", with_stderr: bool = False) -> str:
    """Runs a command with `settings` (NAME=VALUE words), and logs it. If it fails, gives no output."""
    words = ["env", *settings.split(), "timeout", "40", *map(str, command)]
    done = subprocess.run(words, capture_output=True, errors="replace", check=False)
    print("$", settings, *command, f"\n{done.stdout}{done.stderr}", file=sys.stderr, flush=True)
    output = done.stdout + done.stderr if with_stderr else done.stdout
    return output if done.returncode == 0 else ""


def check_paths(output: str, *wanted: str) -> None:
    """Requires that the statistics which `RANKWIRE_STATS=on` has printed name just these paths."""
    sent: Counter[str] = Counter()
    for path, count in re.findall(r": ([\w-]+) +(\d+)(?: +\d+){3}$", output, re.M):
        sent[path] += int(count)
    if set(sent) != set(wanted):
        raise LookupError(f"it took {sorted(sent)}, not {sorted(wanted)}")
    # A few eager messages are only the program's own barriers and counts.
    if any("eager" in path and 10 * count <= sent.total() for path, count in sent.items()):
        raise LookupError(f"too few of its messages went eagerly: {dict(sent)}")


def figures(output: str) -> list[float]:
    """What the programs in python/ print."""
    return [float(line) for line in output.splitlines() if line.replace(".", "").isdigit()]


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
def open_mpi_launcher() -> Path:
    run("tar", "-xf", HERE / "openmpi.tar.xz", "-C", WORK)
    return WORK / "ompi/run-openmpi"


@functools.cache
def open_mpi(memory: str, setup: str) -> dict[int, list[str]]:
    sizes = PEER_SIZES[memory, setup.removesuffix("-tuned")]
    return table(run(open_mpi_launcher(), setup, memory, *sizes))


def peer(test: str, memory: str, size: int, *setups: str) -> float:
    """The best figure of these Open MPI setups."""
    results = [float(open_mpi(memory, setup)[size][COLUMNS[test]]) for setup in setups]
    return min(results) if test == "latency" else max(results)


@functools.cache
def bench(
    build: Path, test: str, memory: str, size: int, path: str, settings: str = "", options: str = ""
) -> list[dict[str, Any]]:
    """The lines of one `rankwire bench`, which must have been verified and have taken `path`."""
    arguments = ["--memory", memory, "--sizes", size, *options.split(), "--json", "--no-ceiling"]
    lines = [
        json.loads(line)
        for line in run(build / "rankwire", "bench", test, *arguments, settings=settings).splitlines()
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
    build: Path = HERE,
) -> float:
    field = field or ("latency_us" if test == "latency" else "gbps")
    return float(bench(build, test, memory, size, path, settings, options)[line][field])


@functools.cache
def p2p_on_rankwire(build: Path, memory: str, settings: str) -> dict[int, list[str]]:
    """The program that measures Open MPI, on rankwire's MPI library, which must take the fast paths."""
    command = [build / "rankwire", "run", "--mpi", "-n", 2, build / "p2p", "rankwire", memory]
    output = run(
        *command, *PEER_SIZES[memory, "ucx"], settings=f"RANKWIRE_STATS=on {settings}", with_stderr=True
    )
    check_paths(output, "shm-eager", "cuda-ipc" if memory == "DD" else "shm-pipeline")
    return table(output)


def through_mpi(test: str, memory: str, size: int, settings: str = "", build: Path = HERE) -> float:
    return float(p2p_on_rankwire(build, memory, settings)[size][COLUMNS[test]])


def allreduce_latency(output: str) -> float:
    """The figure that peers/allreduce.c prints for its one size."""
    return float(re.findall(r"^(?:openmpi|rankwire)[\w-]*,\w,\d+,([\d.]+)$", output, re.M)[0])


def our_allreduce(ranks: int, memory: str, size: int, build: Path = HERE) -> float:
    program = [build / "allreduce", "rankwire", memory, size]
    return allreduce_latency(run(build / "rankwire", "run", "--mpi", "-n", ranks, *program))


def peer_allreduce(ranks: int, memory: str, size: int) -> float:
    """The best figure of Open MPI's setups for one node."""
    settings = f"PROGRAM=allreduce RANKS={ranks}"
    outputs = (run(open_mpi_launcher(), setup, memory, size, settings=settings) for setup in (*UCX, "ob1"))
    return min(allreduce_latency(output) for output in outputs if output)


@functools.cache
def nixl_folder() -> Path:
    run("tar", "-xf", HERE / "nixl.tar.xz", "-C", WORK)
    return WORK / "nixl"


@functools.cache
def pages(module: str, device: str, count: int, size: int, settings: str) -> str:
    program = [sys.executable, HERE / "python/pages.py", module, device, count, size]
    return run(*program, settings=settings, with_stderr=True)


def nixl(verb: str, device: str, count: int, size: int, *setups: str) -> float:
    """The microseconds of a read or a write, under the best of these settings."""
    usual = f"PYTHONPATH={nixl_folder()} UCX_NET_DEVICES=lo NIXL_LOG_LEVEL=ERROR"
    return min(figures(pages(NIXL, device, count, size, f"{it} {usual}"))[verb == "write"] for it in setups)


def our_nixl(verb: str, device: str, count: int, size: int, path: str, settings: str) -> float:
    """The same program on `rankwire.nixl`, which must take `path`."""
    usual = f"PYTHONPATH={HERE / 'package/site'} RANKWIRE_IFACE=lo RANKWIRE_STATS=on"
    output = pages("rankwire.nixl", device, count, size, f"{settings} {usual}")
    check_paths(output, path)
    return figures(output)[verb == "write"]


def forget_figures() -> None:
    """Has every figure measured anew."""
    for launches in (ceilings, open_mpi, bench, p2p_on_rankwire, pages):
        launches.cache_clear()
