"""Converted tables on the Triton route: torch's results, the CPU's bits, and no wait for the device."""

import io
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import lowprec
from lowprec import optim
from lowprec.kernels import devices

pytestmark = [pytest.mark.triton_only, pytest.mark.usefixtures("device")]

_READS = {
    "aten::_local_scalar_dense",
    "aten::nonzero",
    "aten::_unique2",
    "aten::masked_select",
    "aten::equal",
}


def converted(mode, **options):
    kind, options = (nn.Embedding, options) if mode is None else (nn.EmbeddingBag, {"mode": mode, **options})
    table = kind(9, 8, padding_idx=3, **options)
    table.weight = nn.Parameter(lowprec.SRTensor(table.weight.detach().bfloat16(), seed=0))
    return table


def inputs(mode):
    """Return ids with repeats and padding, in bags of which one is empty and one all padding."""
    ids, offsets = torch.tensor([1, 3, 1, 3, 8, 0, 5, 3]), torch.tensor([0, 3, 3, 4])
    return {None: (ids,), "sum": (ids, offsets, torch.rand(8, requires_grad=True))}.get(mode, (ids, offsets))


@contextmanager
def no_copy_to_the_host(device, stream=None):
    """Fail if a value is read. Without a GPU to say so, look for the calls that would read one."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    reads, words = [], torch._C.TensorBase.tolist

    def watched(name):
        def method(tensor, *args, **kwargs):
            if stream is None or tensor.shape != (4,) or words(tensor)[:2] != words(stream)[:2]:
                reads.append(name)
            return getattr(torch._C.TensorBase, name)(tensor, *args, **kwargs)

        return method

    with pytest.MonkeyPatch.context() as patch, torch.autograd.profiler.profile() as trace:
        for name in ("tolist", "numpy", "cpu"):
            patch.setattr(torch.Tensor, name, watched(name))
        yield
    for event in trace.function_events:
        callers = [event]
        while callers[-1].cpu_parent is not None:
            callers.append(callers[-1].cpu_parent)
        # These read values in their CPU kernels only.
        is_queued = any("_assert_async" in x.name or "embedding_bag" in x.name for x in callers)
        if event.name in _READS and not is_queued:
            reads.append([x.name for x in callers])
    assert not reads, f"synchronizing: {reads}"


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.nonzero, lambda x: x.tolist(), lambda x: x[x > 0]])
def test_the_watch_notices_a_copy_to_the_host(device, read):
    x = torch.ones(1)
    with pytest.raises((AssertionError, RuntimeError), match="synchronizing"), no_copy_to_the_host(device):
        read(x)


@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_outputs_and_gradients_are_torchs(mode):
    table, arguments, results = converted(mode), inputs(mode), []
    options = {"freeze": False, "padding_idx": 3} | ({"mode": mode} if mode else {})
    for module in (table, type(table).from_pretrained(table.weight.stored.float(), **options)):
        out = module(*arguments)
        results.append((out, torch.autograd.grad(out.square().sum(), [module.weight, *arguments[2:]])))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("mode", "make"),
    [
        (None, lambda params: optim.AdamW(params, sparse_step=True)),
        ("sum", lambda params: optim.RowwiseAdagrad(params, sparse_step=True)),
        ("mean", optim.AdamW),
        ("max", lambda params: torch.optim.SGD(params, 0.1)),
    ],
)
def test_a_lookup_and_a_step_copy_nothing_to_the_host(device, mode, make):
    table, arguments = converted(mode), inputs(mode)
    optimizer, before = make(table.parameters()), table.weight.stored.clone()
    with no_copy_to_the_host(device, table.weight._stream):  # a noise stream lives on the host
        table(*arguments).sum().backward()
        optimizer.step()
    assert not torch.equal(table.weight.stored, before)


def test_a_checkpoint_resumes_on_the_cpu_with_the_same_bits():
    def train(table, optimizer):
        optimizer.zero_grad()
        table(torch.tensor([1, 1, 8])).sum().backward()
        optimizer.step()
        return table.weight.stored.cpu()

    def start():
        table = converted(None)
        return table, optim.Adagrad(table.parameters(), state_dtype=torch.bfloat16, sparse_step=True)

    (table, optimizer), file = start(), io.BytesIO()
    train(table, optimizer)
    torch.save((table.state_dict(), optimizer.state_dict(), lowprec.get_rng_state(table)), file)
    expected = train(table, optimizer)
    with torch.device("cpu"), devices._route_cpu_to("cpu"):
        weights, state, rng = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        table, optimizer = start()
        table.load_state_dict(weights)
        optimizer.load_state_dict(state)
        lowprec.set_rng_state(table, rng)
        assert torch.equal(train(table, optimizer), expected)


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("ids", "offsets", "include_last_offset", "message"),
    [
        ([0, 9], [0], False, "out of range"),
        ([0, -1], [0], False, "out of range"),
        ([0, 1], [1], False, "offsets must"),
        ([0, 1], [0, 2, 1], False, "offsets must"),
        ([0, 1], [0, 3], False, "offsets must"),
        ([0, 1], [0, 1], True, "offsets must"),
    ],
)
def test_bad_ids_and_offsets_trip_an_assertion(ids, offsets, include_last_offset, message):
    table = converted("sum", include_last_offset=include_last_offset)
    with pytest.raises(RuntimeError, match=message):
        table(torch.tensor(ids), torch.tensor(offsets))
