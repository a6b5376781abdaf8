"""Kernels run wherever a training job takes them: forks, threads and read-only installs."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import lowprec
from lowprec import stochastic_round
from lowprec.kernels.cpu import launch
from lowprec.kernels.cpu import threads as pool
from lowprec.zch import LFU, MinCount
from tests.kernels.support import BF16, bits, same_bits, threads

pytestmark = pytest.mark.usefixtures("cpu")

LARGE = 2**18  # enough for several threads
CAST = """
import lowprec, torch
print(lowprec.__file__)
print(lowprec.stochastic_round(torch.arange(1000) / 7, torch.bfloat16, seed=1).view(torch.int16).tolist())
"""
WITHOUT_F16C = """
import torch
from lowprec.kernels import cpu, ops, rules, streams
assert ops.load("cpu") is cpu
every = torch.arange(-2**15, 2**15).short().view(torch.float16)
wide = torch.cat([every.float() * factor for factor in (1, 1 + 2**-11, 1 - 2**-12, 1.0003)])
weight = torch.cat([every, torch.zeros(len(wide), dtype=torch.float16)])[:, None]
grad = torch.cat([torch.zeros(len(every)), -wide])[:, None]
expected = (weight.float() - grad).half()
cpu.dense_step_(weight, [], grad, rules.Rule.SGD, rules.Scalars(lr=1.0), streams.new_stream(0), True)
torch.testing.assert_close(weight, expected, rtol=0, atol=0, equal_nan=True)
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


@pytest.mark.parametrize("suffix", [".nbc", ".nbi"])
def test_a_damaged_cache_file_is_compiled_again_once(tmp_path, suffix):
    root = Path(lowprec.__file__).parents[1]
    cast_in_new_process(root, NUMBA_CACHE_DIR=str(tmp_path))
    for path in tmp_path.rglob(f"*{suffix}"):
        os.truncate(path, 40)
    assert "data saved" in cast_in_new_process(root, NUMBA_CACHE_DIR=str(tmp_path))
    assert "data saved" not in cast_in_new_process(root, NUMBA_CACHE_DIR=str(tmp_path))


def test_unlike_processors_share_no_file_in_the_cache(tmp_path):
    root = Path(lowprec.__file__).parents[1]
    cast_in_new_process(root, NUMBA_CACHE_DIR=str(tmp_path))
    first = set(tmp_path.rglob("*.nbi"))
    cast_in_new_process(root, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert len(set(tmp_path.rglob("*.nbi"))) == 2 * len(first) > 0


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


def test_lasting_python_threads_stand_in_where_torch_has_no_gnu_openmp(monkeypatch):
    x = torch.randn(LARGE)
    expected = stochastic_round(x, BF16, seed=1)
    monkeypatch.setattr(pool, "_openmp", lambda: None)
    with threads(3):
        assert all(same_bits(stochastic_round(x, BF16, seed=1), expected) for _ in range(30))
    assert 1 <= sum(thread.name.startswith("lowprec") for thread in threading.enumerate()) <= 2


def test_a_preloaded_openmp_runtime_is_preferred_to_the_one_beside_torch(monkeypatch):
    preloaded, linked = (SimpleNamespace(GOMP_parallel=mock.Mock()) for _ in range(2))
    monkeypatch.setattr(ctypes, "CDLL", lambda path: linked if path else preloaded)
    assert pool._openmp.__wrapped__() is preloaded
    del preloaded.GOMP_parallel
    assert pool._openmp.__wrapped__() is linked


@pytest.mark.parametrize(
    "policies", [{}, {"eviction": LFU(), "admission": MinCount(1)}], ids=["known", "new"]
)
def test_every_phase_of_a_large_step_asks_for_torchs_team_and_has_work_for_it(policies, monkeypatch):
    table = lowprec.ZCHEmbeddingBag(100_000, 17, mode="sum", **policies)
    optimizer = lowprec.optim.RowwiseAdagrad(table.parameters(), sparse_step=True)
    table(torch.arange(100_000).view(1, -1))
    teams, items, run = [], [], pool.run

    def counted(function, block, team):
        run(function, block, team)
        teams.append(team)
        at = launch._FIRST_STAGE
        for _ in range(block[launch._NUM_STAGES]):
            items.append(block[at + launch._DONE])
            at += launch._NEXT + max(block[at + launch._NUM_PARTS], launch._MOST_SPLITS)

    monkeypatch.setattr(pool, "run", counted)
    with threads(16):
        table(torch.randperm(150_000 if policies else 100_000)[:81_920].view(-1, 20)).sum().backward()
        optimizer.step()
    assert set(teams) == {16}
    # Find, pool, number the bags, deal, sort and step; with policies, also start new rows and score.
    assert sum(count >= 16 for count in items) >= (8 if policies else 6)
    # Choosing rows, giving them out and moving the noise on are one item for each table.
    assert [count for count in items if 0 < count < 16] == [1] * (3 if policies else 2)


def test_a_processor_without_fp16_instructions_gets_kernels_with_the_same_bits(tmp_path):
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command, folder = [sys.executable, "-c", WITHOUT_F16C], Path(lowprec.__file__).parents[1]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("width", [64, 48, 40])
def test_vectors_and_gradients_that_are_written_past_the_caches_arrive_whole(width):
    count = 2**23 // (4 * width) + 3
    table = lowprec.ZCHEmbedding(count, width, dtype=torch.float32)
    optimizer = lowprec.optim.SGD(table.parameters(), lr=1, sparse_step=True)
    ids, values, gradient = torch.randperm(count), torch.randn(count, width), torch.randn(count, width)
    table.import_rows(torch.arange(count), values)
    with threads(3):
        vectors = table(ids)
        assert torch.equal(vectors, values[ids])
        vectors.backward(gradient)
        optimizer.step()
    assert torch.equal(table(ids), values[ids] - gradient)
