"""A pytest plugin that runs each test marked ``stand_in`` in one process that has the stand-in device."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

_POOLS = {}


def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("stand_in"):
        return None
    if not find_spec("triton") or torch.cuda.is_available():
        pytest.skip("the stand-in device needs Triton, and a machine without a GPU")
    test = pyfuncitem.obj
    arguments = {
        name: pyfuncitem.funcargs[name] for name in test.__code__.co_varnames[: test.__code__.co_argcount]
    }
    pool("tests").submit(_call, test.__module__, test.__name__, arguments).result()
    return True


def pytest_sessionfinish():
    for own in _POOLS.values():
        own.submit(_shut_down).result()  # a test may have started a second rank from there
    _shut_down()


def pool(name):
    """Return a process that has the stand-in device. It lasts until the tests end."""
    if name not in _POOLS:
        _POOLS[name] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)
    return _POOLS[name]


def _shut_down():
    while _POOLS:
        _POOLS.popitem()[1].shutdown()


def _start():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    import_module("tests.cuda.stand_in").install()


def _call(module, name, arguments):
    torch.manual_seed(0)
    getattr(import_module(module), name)(**arguments)
