"""Reads and writes random pages of another process through NIXL's interface.

    pages.py MODULE cpu|cuda COUNT BYTES

It prints the median time of a read and of a write, in microseconds. Each transfer has new page numbers
on both sides, and is timed from `make_prepped_xfer` until it is done. The owner sleeps meanwhile.
"""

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
    """An agent with twice as many registered pages as a transfer moves. Each page holds its number."""

    def __init__(self, name: str, module: str, device: str, count: int, size: int) -> None:
        self.agent = importlib.import_module(module).nixl_agent(name)
        self.pages: Any = np.arange(2 * count).repeat(size // 8).reshape(2 * count, -1)
        if device == "cuda":
            self.pages = importlib.import_module("torch").from_numpy(self.pages).cuda()
        base = self.pages.data_ptr() if device == "cuda" else self.pages.ctypes.data
        self.kind = "VRAM" if device == "cuda" else "DRAM"
        self.agent.register_memory([(base, self.pages.nbytes, 0, "")], self.kind)
        self.rows = np.array([(base + page * size, size, 0) for page in range(2 * count)], np.uint64)

    def contents(self) -> Any:  # noqa: ANN401
        """What each page holds, or -1 if that is not one number."""
        mixed = (self.pages != self.pages[:, :1]).any(1)
        return np.where(mixed.tolist(), -1, self.pages[:, 0].tolist())


def own(pipe: Connection, module: str, device: str, count: int, size: int) -> None:
    cache = Cache("owner", module, device, count, size)
    pipe.send((cache.agent.get_agent_metadata(), cache.rows))
    pipe.recv()
    pipe.send(cache.contents())
    os._exit(0)


def main(module: str, device: str, count: int, size: int) -> None:
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    context.Process(target=own, args=(other_end, module, device, count, size), daemon=True).start()
    other_end.close()
    cache = Cache("initiator", module, device, count, size)
    agent, (metadata, rows), random = cache.agent, pipe.recv(), np.random.default_rng(1)
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", cache.rows, cache.kind)
    remote = agent.prep_xfer_dlist(agent.add_remote_agent(metadata), rows, cache.kind)
    here, there = np.arange(2 * count), np.arange(2 * count)

    for operation in ("READ", "WRITE"):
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
        print(statistics.median(times[1:]) * 1e6, flush=True)
    pipe.send(None)
    if (pipe.recv() != there).any() or (cache.contents() != here).any():
        sys.exit("wrong bytes have arrived")
    # NIXL can crash in its teardown. rankwire prints its statistics there.
    if module != "rankwire.nixl":
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
