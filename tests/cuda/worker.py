"""A pytest plugin that runs each test marked ``stand_in`` in one process that has the stand-in device."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch


def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("stand_in"):
        return None
    if not find_spec("triton") or torch.cuda.is_available():
        pytest.skip("the stand-in device needs Triton, and a machine without a GPU")
    test = pyfuncitem.obj
    arguments = {
        name: pyfuncitem.funcargs[name] for name in test.__code__.co_varnames[: test.__code__.co_argcount]
    }
    _pool().submit(_call, test.__module__, test.__name__, arguments).result()
    return True


def pytest_sessionfinish():
    if _pool.cache_info().currsize:
        _pool().shutdown()


@cache
def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def _start():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    import_module("tests.cuda.stand_in").install()


def _call(module, name, arguments):
    torch.manual_seed(0)
    getattr(import_module(module), name)(**arguments)
