"""Reads and writes random pages of another process through NIXL's interface.

    pages.py MODULE cpu|cuda COUNT BYTES

It prints the median time of a read and of a write, in microseconds. Each transfer has new page numbers
on both sides, and is timed from `make_prepped_xfer` until it is done. The owner sleeps meanwhile.
"""

import functools
import importlib
import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

SECONDS = 0.7


class Cache:
    """An agent with twice as many registered pages as a transfer moves."""

    def __init__(self, name: str, module: str, device: str, count: int, size: int) -> None:
        self.agent = importlib.import_module(module).nixl_agent(name)
        if device == "cuda":
            self.arange = functools.partial(importlib.import_module("torch").arange, device="cuda")
        else:
            self.arange = functools.partial(np.arange)
        self.words = size // 8
        self.pages: Any = self.arange(2 * count * self.words).reshape(2 * count, -1)
        base = self.pages.data_ptr() if device == "cuda" else self.pages.ctypes.data
        self.kind = "VRAM" if device == "cuda" else "DRAM"
        self.agent.register_memory([(base, self.pages.nbytes, 0, "")], self.kind)
        self.rows = np.array([(base + page * size, size, 0) for page in range(2 * count)], np.uint64)

    def fill(self, version: int) -> Any:  # noqa: ANN401
        """Writes words that count up and that no other version has, and gives the `contents`."""
        total = len(self.pages) * self.words
        self.pages[:] = self.arange(version * total, (version + 1) * total).reshape(self.pages.shape)
        return self.contents()

    def contents(self) -> Any:  # noqa: ANN401
        """The first word of each page, or -1 if the others do not count up from it."""
        mixed = (self.pages - self.pages[:, :1] != self.arange(self.words)).any(1)
        return np.where(mixed.tolist(), -1, self.pages[:, 0].tolist())


def own(pipe: Connection, module: str, device: str, count: int, size: int) -> None:
    cache = Cache("owner", module, device, count, size)
    pipe.send((cache.agent.get_agent_metadata(), cache.rows, cache.fill(0)))
    pipe.recv()
    pipe.send(cache.contents())
    os._exit(0)


def main(module: str, device: str, count: int, size: int) -> None:
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    context.Process(target=own, args=(other_end, module, device, count, size), daemon=True).start()
    other_end.close()
    cache = Cache("initiator", module, device, count, size)
    agent, (metadata, rows, there), random = cache.agent, pipe.recv(), np.random.default_rng(1)
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", cache.rows, cache.kind)
    remote = agent.prep_xfer_dlist(agent.add_remote_agent(metadata), rows, cache.kind)

    for version, operation in enumerate(("READ", "WRITE"), 1):
        here = cache.fill(version)
        times: list[float] = []
        while len(times) < 4 or sum(times[1:]) < SECONDS and len(times) < 10_000:
            mine, theirs = (random.permutation(2 * count)[:count].astype(np.int32) for _ in range(2))
            began = time.perf_counter()
            handle = agent.make_prepped_xfer(operation, local, mine, remote, theirs)
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            times.append(time.perf_counter() - began)
            agent.release_xfer_handle(handle)
            if state != "DONE":
                sys.exit(f"a transfer has ended as {state}")
            if operation == "READ":
                here[mine] = there[theirs]
            else:
                there[theirs] = here[mine]
        if (cache.contents() != here).any():
            sys.exit("wrong bytes have arrived")
        print(statistics.median(times[1:]) * 1e6, flush=True)
    pipe.send(None)
    if (pipe.recv() != there).any():
        sys.exit("wrong bytes have arrived")
    # NIXL can crash in its teardown. rankwire prints its statistics there.
    if module != "rankwire.nixl":
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
