"""Running a module's tests on several real processes, joined by gloo, that start only once."""

import datetime
import functools
import importlib
import multiprocessing.connection
import os
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

WORLD = 4

_CHECKS = {}


def on_every_rank(check):
    """Turn ``check(rank, folder)`` into a test that passes if it does on each rank."""
    name = f"{check.__module__}.{check.__name__}"
    _CHECKS[name] = check

    def test(ranks):
        ranks.run(name)

    test.__doc__ = check.__doc__
    return test


class Ranks:
    """The processes. They are replaced after a failure, which may leave some in a collective."""

    def __init__(self, folders):
        self.folders, self.workers = folders, []

    def start(self):
        context = processes()
        store = self.folders.mktemp("store") / "file"
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def run(self, name):
        if not self.workers:
            self.start()
        folder = self.folders.mktemp("check")
        for _, pipe in self.workers:
            pipe.send((name, folder))
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self.workers)}
        while waiting:
            ready = multiprocessing.connection.wait(waiting, timeout=300)
            for pipe in ready or [None]:
                try:
                    error = pipe.recv() if pipe else "timed out"
                except EOFError:
                    error = "the process died"
                rank = waiting.pop(pipe, list(waiting.values()))
                if error:
                    self.stop()
                    pytest.fail(f"rank {rank}: {error}", pytrace=False)

    def stop(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers = []


def processes():
    """Return a context that forks from one fresh process, so that torch is imported only once."""
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.distributed.preload"])
    return context


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=WORLD, timeout=timeout)
    while True:
        name, folder = pipe.recv()
        try:
            importlib.import_module(name.rpartition(".")[0])
            torch.manual_seed(0)
            _CHECKS[name](rank, folder)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


def from_all(value):
    """Return every rank's ``value``, in order."""
    values = [None] * WORLD
    dist.all_gather_object(values, value)
    return values


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])
