"""Running a test on several real processes, which are started once since torch is slow to import."""

import datetime
import functools
import importlib
import inspect
import itertools
import multiprocessing
import os
import traceback

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import collective_utils

MOST_RANKS = 3
TIMEOUT = 60  # kernels may have to compile


def on_ranks(*sizes):
    """Run the test's body on every rank of a gloo group of each of these sizes."""

    def decorate(body):
        @functools.wraps(body)
        def test(pool, size, **arguments):
            pool.run(size, body, **arguments)

        names = ["pool", "size", *inspect.signature(body).parameters]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


class Pool:
    def __init__(self, folder):
        self._stores = (folder / str(number) for number in itertools.count())
        self._workers = []

    def run(self, size, function, **arguments):
        """Call a module's function on ``size`` ranks, and return what each one returned."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["lowprec.torchrec", "lowprec.quantize", "numba", "pytest"])
        while len(self._workers) < MOST_RANKS:
            ours, theirs = context.Pipe()
            self._workers.append((context.Process(target=_serve, args=(theirs,), daemon=True), ours))
            self._workers[-1][0].start()
            theirs.close()
        store, pipes = next(self._stores), [pipe for _, pipe in self._workers[:size]]
        try:
            for rank, pipe in enumerate(pipes):
                pipe.send((rank, size, store, function.__module__, function.__name__, arguments))
            outcomes = [
                pipe.recv() if pipe.poll(TIMEOUT + 30) else pytest.fail("a rank hung") for pipe in pipes
            ]
        except BaseException:
            self.close()
            raise
        if failures := [f"rank {rank}: {trace}" for rank, (trace, _) in enumerate(outcomes) if trace]:
            self.close()
            pytest.fail("\n".join(failures), pytrace=False)
        return [result for _, result in outcomes]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []


def _serve(pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    while True:
        rank, size, store, module, name, arguments = pipe.recv()
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            timeout = datetime.timedelta(seconds=TIMEOUT)
            dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
            torch.manual_seed(0)
            collective_utils._INITIALIZED = False  # torchrec expects one group in a process's life
            result = function(**arguments)
            dist.barrier()
            dist.destroy_process_group()
        except BaseException:
            pipe.send((traceback.format_exc(), None))
            os._exit(1)  # closing its connections frees the ranks that wait for this one
        pipe.send((None, result))
