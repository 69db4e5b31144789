"""NIXL's interface."""

import itertools
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from rankwire.nixl import _bindings as bindings
from rankwire.nixl import nixl_agent, nixl_agent_config, nixl_thread_sync_t
from support import DEVICES, launcher, needs, on_ranks, run

PAGE = 256


def finish(agent, handle):
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    return state


def notifications(agent, count):
    got = []
    while len(got) < count:
        got += [(name, message) for name, messages in agent.get_new_notifs().items() for message in messages]
        time.sleep(0.001)
    return got


def region(array):
    return array.ctypes.data, array.nbytes, 0, ""


@needs("torch")
@pytest.mark.parametrize("device", DEVICES)
@on_ranks(2)
def test_the_calls_of_a_serving_engine(world, device):
    """A region for each layer, and lists of all blocks that are prepared once."""
    import torch

    kind, peer = "VRAM" if device == "cuda" else "DRAM", 1 - world.rank
    config = nixl_agent_config(
        backends=[], num_threads=8, sync_mode=nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
    )
    agent = nixl_agent(f"engine {world.rank}", config)
    agent.create_backend("UCX", {"num_threads": "8"})
    blocks = torch.arange(6, device=device).repeat_interleave(PAGE // 8).reshape(3, 2, -1) + 10 * world.rank
    layers = [layer.clone() for layer in blocks]

    def contents():
        pages = torch.cat(layers).tolist()
        assert all(len(set(page)) == 1 for page in pages)
        return [page[0] for page in pages]

    contents()  # It waits for the GPU, as NIXL's callers must.
    descs = agent.register_memory(
        agent.get_reg_descs([(it.data_ptr(), it.nbytes, 0, "") for it in layers], kind)
    )
    rows = [(page.data_ptr(), PAGE, 0) for layer in layers for page in layer]
    world.send_pickled((agent.get_agent_metadata(), rows), peer)
    metadata, their_rows = world.recv_pickled(peer)
    name = agent.add_remote_agent(metadata)
    if world.rank == 1:
        local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", agent.get_xfer_descs(rows, kind))
        remote = agent.prep_xfer_dlist(name, np.array(their_rows, np.uint64), kind)
        handle = agent.make_prepped_xfer("READ", local, np.array([0, 5]), remote, [3, 0], notif_msg=b"read")
        assert finish(agent, handle) == "DONE" and contents() == [3, 11, 12, 13, 14, 0]
        telemetry = agent.get_xfer_telemetry(handle)
        assert (telemetry.totalBytes, telemetry.descCount) == (2 * PAGE, 2)
        assert 0 <= telemetry.postDuration <= telemetry.xferDuration
        agent.release_xfer_handle(handle)
        agent.release_dlist_handle(local)
        theirs = agent.deserialize_descs(
            agent.get_serialized_descs(agent.get_xfer_descs(their_rows[4:], kind))
        )
        handle = agent.initialize_xfer("WRITE", agent.get_xfer_descs([*layers[1]]), theirs, name, "written")
        assert finish(agent, handle) == finish(agent, handle) == "DONE"
        agent.send_notif(name, b"bye")
    else:
        got = sorted(notifications(agent, 4))
        assert got == [("engine 1", it) for it in (b"bye", b"read", b"written", b"written")]
        assert contents() == [0, 1, 2, 3, 12, 13]
    world.barrier()
    agent.remove_remote_agent(name)
    agent.deregister_memory(descs)


@on_ranks(1)
def test_a_transfer_spans_registrations_and_notifies_after_all_with_no_poll(world):
    owner, agent = nixl_agent("owner"), nixl_agent("agent")
    sources, targets = ([np.full(1 << 17, base + index) for index in range(3)] for base in (1, -9))
    for source, target in zip(sources, targets, strict=True):
        agent.register_memory([region(source)], "DRAM")
        owner.register_memory([region(target)], "cpu")
    agent.add_remote_agent(owner.get_agent_metadata())
    here, there = (
        agent.get_xfer_descs([region(it)[:3] for it in side], "DRAM") for side in (sources, targets)
    )
    handle = agent.initialize_xfer("WRITE", here, there, "owner", b"request 7")
    agent.transfer(handle)
    while not owner.check_remote_xfer_done("agent", b"request"):
        time.sleep(0.001)
    assert np.array_equal(sources, targets) and owner.update_notifs() == {"agent": []}

    # Every other word of the first array, into the second, within one agent.
    sources[0][:] = range(len(sources[0]))
    local = agent.prep_xfer_dlist("", np.array([[sources[1].ctypes.data, 8, 0, 8, 3]]), "DRAM")
    loopback = agent.prep_xfer_dlist("agent", np.array([[sources[0].ctypes.data, 8, 0, 16, 3]]), "DRAM")
    assert finish(agent, agent.make_prepped_xfer("READ", local, [0, 1, 2], loopback, [2, 1, 0])) == "DONE"
    assert sources[1][:4].tolist() == [4, 2, 0, 2]


@on_ranks(1)
def test_indices_pick_the_same_bytes_however_the_descriptors_lie(world):
    owner, agent = nixl_agent("owner"), nixl_agent("agent")
    source, target, random = np.arange(400), np.zeros(400, int), np.random.default_rng(1)
    owner.register_memory([region(source)], "DRAM")
    agent.register_memory([region(target)], "DRAM")
    agent.add_remote_agent(owner.get_agent_metadata())

    def prepare(name, array, starts):
        return agent.prep_xfer_dlist(name, [(array[it:].ctypes.data, 32, 0) for it in starts], "DRAM")

    pages, off_the_grid, with_gaps = 8 + 4 * np.arange(20), 3 + 4 * np.arange(20), 9 * np.arange(20)
    two_runs = np.concatenate([pages[:10] + 200, pages[:10]])
    for here, there in itertools.product([pages, off_the_grid, with_gaps, two_runs], repeat=2):
        local, remote = prepare("", target, here), prepare("owner", source, there)
        for low, high, kind in [(0, 20, np.int32), (10, 20, np.int64), (4, 5, np.int16)]:
            mine, theirs = (random.permutation(np.arange(low, high, dtype=kind)) for _ in range(2))
            expected = np.zeros_like(target)
            expected[here[mine, None] + np.arange(4)] = there[theirs, None] + np.arange(4)
            target[:] = 0
            assert finish(agent, agent.make_prepped_xfer("READ", local, mine, remote, theirs)) == "DONE"
            assert np.array_equal(target, expected)
        for wrong in ([0, 20], [0, -1], [0]):
            with pytest.raises(bindings.nixlInvalidParamError):
                agent.make_prepped_xfer("READ", local, np.array(wrong), remote, np.array([0, 1]))

    def changing(indices):
        indices[:] = 5
        yield 1

    mine, target[:] = np.array([0]), 0
    assert finish(agent, agent.make_prepped_xfer("READ", local, mine, remote, changing(mine))) == "DONE"
    assert np.flatnonzero(target).tolist() == [*range(here[0], here[0] + 4)]


@on_ranks(1)
def test_notifications_that_nobody_asks_for_hold_up_no_transfer(world):
    owner, agent, data = nixl_agent("owner"), nixl_agent("agent"), np.zeros(1)
    descs = [it.register_memory([region(data)], "DRAM").trim() for it in (owner, agent)][0]
    agent.add_remote_agent(owner.get_agent_metadata())
    # It is too long to be sent before it is received.
    assert finish(agent, agent.initialize_xfer("READ", descs, descs, "owner", bytes(1 << 20))) == "DONE"
    assert notifications(owner, 1) == [("agent", bytes(1 << 20))]


@on_ranks(1)
def test_mistakes_raise_nixls_errors_and_retired_memory_is_out_of_reach(world):
    owner, agent = nixl_agent("owner"), nixl_agent("agent")
    first, second, mine = np.arange(4), np.arange(4) + 4, np.zeros(4, int)
    owner.register_memory([region(first), region(second)], "DRAM")
    # One region lies within the other.
    registered = agent.register_memory([region(mine), region(mine[1:2])], "DRAM")
    agent.add_remote_agent(owner.get_agent_metadata())

    def reading(into, array, name="owner", kind="DRAM"):
        here, there = (
            agent.get_xfer_descs([region(into)], "DRAM"),
            agent.get_xfer_descs([region(array)], kind),
        )
        return agent.initialize_xfer("READ", here, there, name)

    local, remote = (
        agent.prep_xfer_dlist("", registered.trim()),
        agent.prep_xfer_dlist("owner", [region(first)], "DRAM"),
    )
    for error, mistake in [
        (bindings.nixlNotFoundError, lambda: reading(mine, first, name="nobody")),
        (bindings.nixlNotFoundError, lambda: reading(mine, mine)),
        (bindings.nixlNotFoundError, lambda: reading(first, first)),
        (bindings.nixlNotFoundError, lambda: reading(mine, first, kind="VRAM")),
        (bindings.nixlNotFoundError, lambda: agent.prep_xfer_dlist("", [(mine.ctypes.data, 33, 0)], "DRAM")),
        (
            bindings.nixlNotFoundError,
            lambda: agent.deregister_memory(agent.get_reg_descs([region(first)], "DRAM")),
        ),
        (bindings.nixlInvalidParamError, lambda: reading(mine[1:], first)),
        (bindings.nixlInvalidParamError, lambda: agent.make_prepped_xfer("READ", local, [0], remote, [1])),
        (bindings.nixlInvalidParamError, lambda: agent.make_prepped_xfer("READ", local, [0], remote, [])),
        (bindings.nixlInvalidParamError, lambda: agent.make_prepped_xfer("READ", remote, [0], local, [0])),
        (bindings.nixlInvalidParamError, lambda: agent.add_remote_agent(b"nonsense")),
        (bindings.nixlInvalidParamError, lambda: agent.deserialize_descs(b"nonsense")),
        (bindings.nixlNotSupportedError, lambda: agent.register_memory([(0, 1, 0, "")], "FILE")),
        (bindings.nixlNotSupportedError, lambda: agent.create_backend("GDS")),
        (bindings.nixlNotPostedError, lambda: agent.check_xfer_state(reading(mine, first))),
    ]:
        with pytest.raises(error):
            mistake()

    stale = reading(mine, first)
    owner.deregister_memory(owner.get_reg_descs([region(first)], "DRAM"))
    assert finish(agent, stale) == "ERR" and not mine.any()
    agent.add_remote_agent(owner.get_agent_metadata())
    assert agent.check_remote_metadata("owner") and not agent.check_remote_metadata("nobody")
    assert finish(agent, reading(mine[2:], second[2:])) == "DONE" and mine.tolist() == [0, 0, 6, 7]
    agent.deregister_memory(registered)
    with pytest.raises(bindings.nixlNotFoundError):
        agent.transfer(stale)


def test_import_nixl_gives_this_only_on_request_and_then_in_children_too(tmp_path):
    (tmp_path / "nixl.py").write_text("nixl_agent = type('real', (), {})")
    show = "import nixl; print(nixl.nixl_agent.__module__)"
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {show!r}])"
    submodules = "from nixl._api import nixl_agent_config; from nixl._bindings import nixlXferTelemetry"
    ours = "rankwire.nixl._api\n"
    for command, wanted in [
        (["-c", f"import rankwire.nixl; {show}; {child}"], "nixl\n" * 2),
        (["-c", f"import rankwire.nixl; rankwire.nixl.install(); {submodules}; {show}; {child}"], ours * 2),
        (["-m", "rankwire.nixl", sys.executable, "-c", f"{submodules}; {show}; {child}"], ours * 2),
    ]:
        assert run([sys.executable, *command], also_on_path=tmp_path).stdout == wanted


@pytest.mark.parametrize(("transport", "path"), [("auto", "shm-pipeline"), ("ofi", "ofi-pipeline")])
def test_the_benchmarks_pages_arrive_and_it_names_their_path(transport, path):
    script = Path(__file__).parents[2] / "benches/python/pages.py"
    command = [*launcher(1), sys.executable, script, "rankwire.nixl", "cpu", 3000, 4096]
    ended = run(command, RANKWIRE_STATS="on", RANKWIRE_TRANSPORT=transport)
    assert len(ended.stdout.splitlines()) == 2
    assert f": {path} " in ended.stderr
