"""Every kernel compiles for sm_80 and sm_90, with the arguments that the launch code gives it."""

import os
import pickle
import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from lowprec.kernels import ops
from lowprec.kernels.descriptors import Batch, Entries, Layout, NewRows
from lowprec.kernels.device_steps import Clock, DeviceStep
from lowprec.kernels.rules import Pointwise, Rule, Scalars
from lowprec.kernels.streams import new_stream
from tests.cuda import test_idmap
from tests.cuda.compiler import CAPABILITIES, portable
from tests.cuda.interpreter import interpreted
from tests.kernels.support import BF16, FP16, FP32

pytestmark = pytest.mark.triton
triton = pytest.importorskip("triton")

STREAM, SCALARS = new_stream(1), list(Scalars(0.1))


def launch_every_kernel():
    """Take each branch that a kernel has on its constants and formats at least once."""

    def ones(dtype, *shape):
        return torch.ones(shape, dtype=dtype)

    ops.round_(ones(BF16, 64), ones(FP32, 64), STREAM, 0)
    ops.round_(ones(FP16, 1), ones(BF16, 1), STREAM, 1, True)  # Triton makes a constant of any 1
    for op, count in zip(Pointwise, (0, 1, 1, 2, 2), strict=True):
        ops.pointwise_(ones(BF16, 64), [ones(FP32, 64)] * count, op, 0.5, STREAM, 0)

    rows, offsets, weights = torch.arange(40) % 3, torch.tensor([0, 40]), ones(FP32, 40)
    ops.init_rows_(ones(FP16, 3, 5), rows[:3], rows[:3], 1, [0, 1, 0, 1])
    ops.gather(ones(FP16, 3, 1), rows)
    ops.pool(ones(BF16, 3, 64), rows, offsets, weights, False)
    ops.pool(ones(BF16, 3, 300), rows, offsets, None, True)
    for mean in (False, True):
        ops.bag_entries(rows, offsets, mean)

    from lowprec.kernels import cuda

    steps = []  # which share one kernel
    for rule, dtype, state_dtype, nearest in [
        (Rule.SGD, BF16, FP32, True),
        (Rule.MOMENTUM, FP32, FP32, False),
        (Rule.NESTEROV, FP32, FP32, False),
        (Rule.ADAGRAD, BF16, FP32, False),
        (Rule.ADAM, BF16, BF16, False),
    ]:
        weight, *states = [ones(dtype, 3, 64), *(ones(state_dtype, 3, 64) for _ in range(rule.num_states))]
        steps += [DeviceStep(weight, states, ones(FP32, 3, 64), rule, Scalars(0.1), [0] * 4, nearest)]
    cuda.step_(steps)
    rest = (Rule.ROWWISE_ADAGRAD, SCALARS, STREAM, False)
    ops.dense_step_(ones(FP32, 3, 300), [ones(BF16, 3, 1)], ones(FP32, 3, 300), *rest)
    rowwise = ones(BF16, 3, 64), [ones(FP32, 3, 1)], Entries(rows, ones(FP32, 3, 64), rows, weights), rest[0]
    amsgrad = (
        ones(BF16, 3, 8),
        [ones(FP32, 3, 8) for _ in range(3)],
        Entries(rows, ones(FP32, 40, 8)),
        Rule.AMSGRAD,
    )
    cuda.step_([DeviceStep(*own, Scalars(0.1), [0] * 4, False) for own in (rowwise, amsgrad)])

    for rule in (Rule.ROWWISE_ADAM, Rule.ROWWISE_RMSPROP):
        states = [ones(FP32, 3, width) for width in rule.state_widths(8)]
        ops.dense_step_(ones(BF16, 3, 8), states, ones(FP32, 3, 8), rule, SCALARS, STREAM, False)

    clock = Clock(torch.tensor(0), 0.1, 0.0, 0.9, 0.99, 0.0, False)
    step = (Rule.SGD, Scalars(0.1), [0] * 4, False, clock)
    cuda.step_([DeviceStep(ones(BF16, 3, 5), [], ones(FP32, 3, 5), *step)])
    cuda.sum_rows(torch.zeros(1024, dtype=torch.int64), ones(BF16, 1024, 1), None, None, 1)
    batch = Batch(rows, offsets, weights, (0, 40), (0, 1))
    cuda.spread([8], Layout((0, 1), (0,), (False,), False), batch, rows, [ones(FP32, 1, 8)])
    (
        cuda.checked_rows(rows, 3),
        cuda.closed_offsets(offsets, 40, True),
        cuda.arranged(batch, offsets[1:], [0], True),
    )

    widths = [64, 67]
    tables = [ones(torch.uint8, 3, size) for size in (64 + 8, 34 + 8)]
    for table, width, nearest in [
        *zip(tables, widths, (False, False), strict=True),
        (ones(torch.uint8, 3, 12), 8, True),
    ]:
        ops.scatter_(table, rows[:3], ones(FP32, 3, width), STREAM, 0, nearest)
    both = Batch(rows, torch.tensor([0, 9, 40]), None, (0, 9, 40), (0, 1, 2))
    cuda.read(tables, widths, Layout((0, 1, 2), (0, 1), (False, False), False), both)
    pairs = list(zip(tables, widths, strict=True))
    cuda.start_rows_(
        [NewRows(table, rows[:3], rows[:3], 1, [0, 1, 0, 1], (), width) for table, width in pairs]
    )
    step = Rule.ROWWISE_ADAGRAD, Scalars(0.1), [0] * 4, False
    cuda.step_([DeviceStep(table, [ones(FP32, 3, 1)], ones(FP32, 3, width), *step) for table, width in pairs])


@pytest.fixture(scope="module")
def launches():
    from lowprec.kernels.cuda.launch import recorded

    route = interpreted() if triton.knobs.runtime.interpret else torch.device("cuda")
    with route, recorded() as made:
        launch_every_kernel()
        test_idmap.launch_every_kernel()
    return made


@pytest.fixture(scope="module")
def ptx(launches, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    (folder / "launches").write_bytes(pickle.dumps([portable(launch) for launch in launches]))
    command = [sys.executable, "-m", "tests.cuda.compiler", folder / "launches", folder / "ptx"]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return pickle.loads((folder / "ptx").read_bytes())


def ours(namespace):
    """Return the package's Triton functions among the values of ``namespace``."""
    kernels = [x for x in namespace.values() if isinstance(x, triton.runtime.KernelInterface)]
    return {x.fn for x in kernels if x.fn.__module__.startswith("lowprec.")}


def test_every_triton_function_is_launched_or_called_by_one_that_is(launches):
    package = import_module("lowprec.kernels.cuda")
    modules = [import_module(f"{package.__name__}.{x.name}") for x in pkgutil.iter_modules(package.__path__)]
    reached, new = set(), {launch.kernel.fn for launch in launches}
    while new:
        reached |= new
        named = [{name: f.__globals__.get(name) for name in f.__code__.co_names} for f in new]
        new = set().union(*map(ours, named)) - reached
    assert reached == set().union(*(ours(vars(module)) for module in modules))


def test_every_launch_compiles_for_both_gpus_with_ieee_arithmetic(launches, ptx):
    names = {"{}.{}".format(*portable(launch)) for launch in launches}
    assert {key[:2] for key in ptx} == {(name, gpu) for name in names for gpu in CAPABILITIES}
    for (name, capability, _), code in ptx.items():
        assert f".target sm_{capability}" in code
        if not re.search("idmap|ranking|admission|assignment", name):
            # No fused, approximate or flushing operation, and no sum whose order may vary.
            assert not re.findall(
                r"^\s*(?:@\S+\s+)?(fma\S*|atom\S*|red\.\S*|\S+\.(?:approx|full|ftz)\S*)", code, re.M
            ), name


def test_moving_a_field_of_a_record_changes_the_key_of_a_compiled_kernel(tmp_path):
    def key():
        program = "from lowprec.kernels.cuda import assignment as a; print(a._free.cache_key)"
        command = [sys.executable, "-c", program]
        return subprocess.check_output(command, cwd=tmp_path, env={**os.environ, "TRITON_INTERPRET": "0"})

    package = Path(import_module("lowprec").__file__).parent
    shutil.copytree(package, tmp_path / "lowprec", ignore=shutil.ignore_patterns("__pycache__"))
    before, records = key(), tmp_path / "lowprec/kernels/cuda/idmap_record.py"
    records.write_text(records.read_text().replace("HEADS, LINKS, IDS, FLAGS", "FLAGS, IDS, LINKS, HEADS"))
    assert key() != before
