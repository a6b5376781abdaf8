"""Kernels run wherever a training job takes them: forks, threads and read-only installs."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import lowprec
from lowprec import stochastic_round
from tests.kernels.support import BF16, bits, same_bits, threads

pytestmark = pytest.mark.usefixtures("cpu")

LARGE = 2**18  # enough for several threads
CAST = """
import lowprec, torch
print(lowprec.__file__)
print(lowprec.stochastic_round(torch.arange(1000) / 7, torch.bfloat16, seed=1).view(torch.int16).tolist())
"""


def cast_in_new_process(folder, **variables):
    """Check a cast by the package in ``folder``, and return all that the process printed."""
    environment = {**os.environ, "NUMBA_DEBUG_CACHE": "1", **variables}
    command = [sys.executable, "-c", CAST]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert Path(lines[0]).is_relative_to(folder)
    assert lines[-1] == str(bits(stochastic_round(torch.arange(1000) / 7, BF16, seed=1)).tolist())
    return done.stdout


def test_a_second_process_loads_the_kernel_from_the_cache():
    stochastic_round(torch.ones(1), BF16)
    printed = cast_in_new_process(Path(lowprec.__file__).parents[1])
    assert "data loaded" in printed and "data saved" not in printed


def test_kernels_work_with_no_writable_cache_folder(tmp_path):
    # Permissions do not stop root, but nobody can make a folder where a file is.
    package = tmp_path / "lowprec"
    shutil.copytree(Path(lowprec.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in {path.parent for path in package.rglob("*.py")}:
        (folder / "__pycache__").touch()
    blocked = str(package / "__pycache__" / "cache")
    printed = cast_in_new_process(tmp_path, HOME=blocked, XDG_CACHE_HOME=blocked, NUMBA_CACHE_DIR=blocked)
    assert "[cache]" not in printed


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_can_round_after_its_parent_has_used_threads():
    x = torch.randn(LARGE)

    def round_in_worker(seed):
        torch.set_num_threads(2)
        rounded = stochastic_round(x, BF16, seed=seed)
        torch.set_num_threads(1)  # torch's own threaded ops would hang here
        return bits(rounded).numpy()

    with threads(2):
        expected = [bits(stochastic_round(x, BF16, seed=seed)).numpy() for seed in range(2)]
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
        found = list(DataLoader(range(2), batch_size=None, collate_fn=round_in_worker, **options))
    assert all((a == b).all() for a, b in zip(found, expected, strict=True))


def test_several_python_threads_can_run_threaded_kernels_at_once():
    inputs = torch.randn(16, LARGE)

    def rounded(seed):
        return stochastic_round(inputs[seed], BF16, seed=seed)

    expected = list(map(rounded, range(16)))
    with threads(2), ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        assert all(map(same_bits, pool.map(rounded, range(16)), expected))


def test_python_threads_stand_in_where_torch_has_no_gnu_openmp(monkeypatch):
    from lowprec.kernels.cpu import launch

    x = torch.randn(LARGE)
    expected = stochastic_round(x, BF16, seed=1)
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda _: object())
        fallback = launch._thread_pool.__wrapped__()
    counts = []

    def counted(function, block, count, flags):
        counts.append(count)
        fallback(function, block, count, flags)

    monkeypatch.setattr(launch, "_thread_pool", lambda: counted)
    with threads(3):
        assert same_bits(stochastic_round(x, BF16, seed=1), expected)
        stochastic_round(x[:1000], BF16)  # too small to be worth a thread
    assert counts == [3]
