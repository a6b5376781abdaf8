"""What is particular to the Triton kernels. tests/kernels checks them against the reference too."""

from importlib import import_module

import pytest
import torch
from torch._subclasses import FakeTensorMode

from lowprec.kernels import ops, reference
from lowprec.kernels.rules import Rule, Scalars
from lowprec.kernels.streams import new_stream
from lowprec.tables.index.device import DeviceIndex
from lowprec.tables.index.interface import IndexRequest, Policies
from lowprec.tables.index.torch_batch import DeviceBatch
from tests.kernels.support import BF16, FP16, FP32, Guards, any_floats, every_value, same_bits, spread

pytestmark = [pytest.mark.triton_only, pytest.mark.usefixtures("device")]

STEP = (Rule.SGD, list(Scalars(lr=1.0)), new_stream(0))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_cast_gives_the_bits_that_the_reference_does_on_the_cpu(dtype):
    special = torch.tensor(
        [0.0, torch.inf, torch.nan, torch.finfo(dtype).max, torch.finfo(FP32).max, 2.0**-14]
    )
    wide = torch.cat([any_floats(4000), spread(4001, 2.0**-45, 2.0**17), special, -special])
    sources = [wide, every_value(FP16)[::23], every_value(BF16)[::23]]
    for x, step in zip(sources, (0, 2**32 - 1, 2**40), strict=True):
        stream, expected = new_stream(step, 6, step), torch.empty(len(x), dtype=dtype, device="cpu")
        reference.round_(expected, x.cpu(), stream, 3)
        ops.round_(found := torch.empty(len(x), dtype=dtype), x, stream, 3)
        assert same_bits(found.cpu(), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_nearest_rounding_is_torchs_at_ties_and_at_both_ends_of_the_range(dtype):
    exact = torch.cat([torch.arange(0, 0x7BFF, 29), torch.arange(0x3F0, 0x410)]).short()
    ties = (exact.view(dtype).double() + (exact + 1).view(dtype).double()).float() / 2
    ends = torch.tensor([65519.9, 65520, 2.0**-25, torch.finfo(FP32).max, torch.inf])
    x = torch.cat(
        [ties, ties.nextafter(ties * 0), -ties.nextafter(ties * 2), spread(2000, 2.0**-30, 2.0**18), ends]
    )
    weight = torch.zeros(len(x), 1, dtype=dtype)
    ops.dense_step_(weight, [], -x[:, None], *STEP, True)
    assert torch.equal(weight[:, 0].cpu(), x.cpu().to(dtype))


@pytest.mark.parametrize("lengths", [(32, 64), (1, 31, 33, 95), (7, 200, 1, 1, 62)])
def test_hot_rows_count_each_entry_once_wherever_their_runs_fall(lengths):
    rows = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    rows = rows[torch.randperm(len(rows))] - len(lengths) // 5  # in the last case, some have no row
    # Whole numbers make every order of summation exact.
    values, scales = torch.randint(1, 99, (len(rows), 5)).float(), torch.randint(1, 5, rows.shape).float()
    for num_rows in (9, 2**40) if len(rows) < 100 else (9,):
        with Guards():
            found = ops.sum_rows(rows, values, None, scales, num_rows)
        assert all(map(torch.equal, found, reference.sum_rows(rows, values, None, scales, num_rows)))


def test_new_rows_pass_over_a_negative_row():
    found, expected, bounds = torch.ones(3, 5), torch.ones(3, 5), [0, 1, 0, 1]
    ops.init_rows_(found, torch.tensor([-1, 1, -1]), torch.tensor([5, 6, 7]), 1, bounds)
    reference.init_rows_(expected, torch.tensor([1]), torch.tensor([6]), 1, bounds)
    assert torch.equal(found, expected)


def test_rows_past_2_to_the_32_elements_are_read_and_written_in_place(device, tmp_path):
    num_rows, width, bounds = 2**32 // 64 + 9, 64, [0, 1, 0, 1]
    if device.type == "cpu":  # a file with holes, so only the touched pages exist
        memory = torch.from_file(str(tmp_path / "table"), shared=True, size=num_rows * width, dtype=BF16)
        (tmp_path / "table").unlink()
    elif torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    else:
        memory = torch.empty(num_rows * width, dtype=BF16)
    table, rows = memory.view(-1, width), torch.tensor([2**31 // width, 2**32 // width, num_rows - 1])
    grad, results = torch.randn(3, width), []
    for backend in (ops, reference):
        table[rows] = 0
        backend.init_rows_(table, rows, rows, 1, bounds)
        backend.sparse_step_(table, [], rows, grad, None, None, *STEP, False)
        results += [backend.gather(table, rows), backend.pool(table, rows, torch.arange(4), None, False)]
    assert all(torch.equal(result, table[rows].float()) for result in results)


@pytest.mark.no_gpu
@pytest.mark.parametrize("is_asserted", [True, False])
def test_a_bad_index_is_asserted_and_cannot_take_a_kernel_out_of_bounds(is_asserted, monkeypatch):
    bad, good = torch.tensor([9, 2**32, 2**63 - 1]), torch.arange(3)
    with Guards() as guards:
        table, values = guards.around(torch.ones(9, 5, dtype=BF16)), guards.around(torch.ones(3, 5))
        for call in (
            lambda: ops.gather(table, bad),
            lambda: ops.pool(table, bad, torch.tensor([0, 3]), None, False),
            lambda: ops.init_rows_(table, bad, bad, 0, [0, 1, 0, 1]),
            lambda: ops.sparse_step_(table, [], bad, values, None, None, *STEP, False),
            lambda: ops.sparse_step_(table, [], good, values, torch.tensor([-1, 3, 4]), None, *STEP, False),
        ):
            if is_asserted:
                with pytest.raises(RuntimeError, match="out of range"):
                    call()
            else:
                builder = import_module("triton.runtime.interpreter").interpreter_builder
                monkeypatch.setattr(builder, "create_assert", lambda *_: None)
                assert (result := call()) is None or not result.any()
    assert (table == 1).all()


def test_what_depends_on_the_step_refuses_to_be_captured_in_a_cuda_graph(monkeypatch):
    from lowprec.kernels import cuda

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    index = DeviceIndex(3, Policies(0, None, None), torch.device("cpu"))
    batch = DeviceBatch([index], torch.arange(3), (0, 3))
    with FakeTensorMode():  # its tensors can be on a GPU that is not here
        x = index.map.count = torch.empty(3, 5, device="cuda")
        with pytest.raises(RuntimeError, match="reuse one step's noise"):
            cuda.round_(x.new_empty(3, 5, dtype=BF16), x, STEP[2], 0)
        with pytest.raises(RuntimeError, match="one step's bias correction"):
            cuda.dense_step_(x, [x, x], x, Rule.ADAM, *STEP[1:], False)
        with pytest.raises(RuntimeError, match="clocks standing still"):
            batch.assign([IndexRequest(0, None, None, False)])
