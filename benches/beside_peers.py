#!/usr/bin/env python3
"""Measures the installed Python package beside mpi4py, gloo and NIXL, on one machine. It prints a table.

    pip install . numpy torch mpi4py nixl-cu12
    benches/beside_peers.py --mpirun PREFIX/bin/mpirun

The two libraries take turns, and each figure is the median of the repeats. Leave the machine idle.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from launches import check_paths, figures

PROGRAMS = Path(__file__).parent / "python"
PAGES = [(1, 8), (128, 64 << 10), (32_768, 16 << 10), (100_000, 4 << 10), (1, 256 << 20)]
LOOPBACK = {"RANKWIRE_IFACE": "lo", "GLOO_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo"}
# Without the first, NIXL's reads of another process's GPU memory are ten times slower.
TUNING = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", "NIXL_LOG_LEVEL": "ERROR", "OMP_NUM_THREADS": "1"}

Command = list[object]


def cases(options: argparse.Namespace) -> Iterator[tuple[str, list[str], list[str], Command, Command]]:
    """The peer, the rows that a run prints, rankwire's paths, and the commands for it and for the peer."""
    messages: Command = [sys.executable, PROGRAMS / "messages.py"]
    run = [sys.executable, "-m", "rankwire", "run", "-n", 2, "--timeout", 300, *messages]
    mpirun = [
        options.mpirun,
        "--allow-run-as-root",
        "--mca",
        "pml",
        "ob1",
        "--mca",
        "btl",
        "self,sm",
        "-n",
        2,
    ]
    yield "mpi4py", ["NumPy, 8 B"], ["shm-eager"], [*run, "rankwire", 8], [*mpirun, *messages, "mpi4py", 8]
    rows, sizes = ["torch send and recv, 8 B", "torch send and recv, 16 MiB"], [8, 16 << 20]
    paths = ["shm-eager", "shm-pipeline"]
    yield "gloo", rows, paths, [*run, "torch-rankwire", *sizes], [*run, "torch-gloo", *sizes]
    for count, size in PAGES:
        rows = [f"{verb} {count:,} pages of {size:,} B, {options.device}" for verb in ("read", "write")]
        pages, shape = [sys.executable, PROGRAMS / "pages.py"], [options.device, count, size]
        path = "cuda-ipc" if options.device == "cuda" else "shm-eager" if size == 8 else "shm-pipeline"
        yield "NIXL", rows, [path], [*pages, "rankwire.nixl", *shape], [*pages, options.nixl, *shape]


def measure(command: Command, rows: int, paths: list[str]) -> list[float]:
    """The figures of one run, in which rankwire must take just `paths`."""
    environment = {**TUNING, **os.environ, **LOOPBACK, "RANKWIRE_STATS": "on"}
    words = [str(word) for word in command]
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode or len(figures(done.stdout)) != rows:
        sys.exit(f"{words} printed:\n{done.stdout}{done.stderr}")
    check_paths(done.stderr, *paths)
    return figures(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", nargs="+", choices=["mpi4py", "gloo", "NIXL"], help="by default all")
    parser.add_argument("--mpirun", default="mpirun", help="Open MPI's, whose library mpi4py must find")
    parser.add_argument("--nixl", default="nixl_cu12._api", help="NIXL's module")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="where the pages are")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Case | rankwire, µs | Peer | Its time, µs | Speed-up |\n|---|--:|---|--:|--:|")
    for peer, rows, paths, mine, other in cases(options):
        if peer not in (options.peers or [peer]):
            continue
        runs = [
            (measure(mine, len(rows), paths), measure(other, len(rows), [])) for _ in range(options.repeats)
        ]
        for index, row in enumerate(rows):
            ours, theirs = (statistics.median(run[side][index] for run in runs) for side in (0, 1))
            print(f"| {row} | {ours:,.2f} | {peer} | {theirs:,.2f} | {theirs / ours:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
