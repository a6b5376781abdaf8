"""PyTorch's own samples for every op, with an ``SRTensor`` in place of each float32 argument in turn.

``python -m tests.tensor.opinfo`` runs them all, and ``--some N`` a seeded few. This is a program of its
own because importing the samples changes the settings of torch and Hypothesis.
"""

import argparse
import random
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lowprec import SRTensor

# Those that give whatever the memory held, and those that need a GPU.
LEFT_OUT = ("empty", "new_empty", "jiterator")
REFUSED = ["resize_", "resize_as_", "view_as_complex"]
ONCE_WRONG = ["addcdiv", "nn.functional.dropout", "nn.functional.hinge_embedding_loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--some", type=int, help="how many ops to try, with four samples each")
    some, seeded = parser.parse_args().some, random.Random(0)
    ops = {op.full_name: op for op in op_db if op.supports_dtype(torch.float32, "cpu")}
    names = sorted(name for name in ops if not name.startswith(LEFT_OUT))
    warnings.simplefilter("ignore")
    compared = Counter()
    for name in names if some is None else ONCE_WRONG + seeded.sample(names, some):
        op = ops[name]
        samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
        for sample in samples if some is None else seeded.sample(samples, min(4, len(samples))):
            try:
                compared[name] += compare(op, sample)
            except Exception as error:
                if not (name in REFUSED and "SRTensor" in str(error)):
                    error.add_note(f"in {name}, on {sample.summary()}")
                    raise
    print(f"{compared.total()} calls of {len(+compared)} ops agree with fp32")


def compare(op, sample):
    """Raise unless results and gradients are those in fp32. Return how many calls were compared."""
    leaves, compared = tree_leaves((sample.input, sample.args, sample.kwargs)), 0
    for place in (i for i, leaf in enumerate(leaves) if is_weight(leaf)):
        try:
            expected, is_written = outcome(op, sample, place, lambda x: with_storage(x, torch.float32))
        except RuntimeError:  # in fp16 the sample is no longer valid: a matrix has become singular, say
            continue
        actual, _ = outcome(op, sample, place, lambda x: SRTensor(x, state_dtype=torch.bfloat16, seed=0))
        # A write is rounded, and a rounding to fp16 is off by up to 1e-3.
        tolerance = 2e-3 if is_written else 2e-5
        for got, want in zip(actual, expected, strict=True):
            torch.testing.assert_close(got, want, rtol=0, atol=tolerance * largest(want), equal_nan=True)
        compared += 1
    return compared


def is_weight(value):
    return type(value) is torch.Tensor and value.dtype == torch.float32 and value.layout == torch.strided


def with_storage(value, dtype):
    """Cast the whole memory under ``value``, so that strides and offsets stay as they are."""
    memory = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
    return memory.to(dtype, copy=True).as_strided(value.shape, value.stride(), value.storage_offset())


def outcome(op, sample, place, convert):
    """Return the outputs, their gradients, and whether the op wrote to the argument at ``place``."""
    leaves, shape = tree_flatten((sample.input, sample.args, sample.kwargs))
    stored = with_storage(leaves[place].detach(), torch.float16)
    before = stored.clone()
    for i, leaf in enumerate(leaves):
        if is_weight(leaf):
            own = convert(stored) if i == place else with_storage(leaf.detach(), leaf.dtype)
            leaves[i] = own.requires_grad_(leaf.requires_grad)
    first, args, kwargs = tree_unflatten(leaves, shape)
    torch.manual_seed(0)
    outputs = tree_leaves(op(first, *args, **kwargs))
    tensors = [each for each in outputs if torch.is_tensor(each)]
    tensors = [each for each in tensors if each.requires_grad and each.layout == torch.strided]
    inputs = [leaf for leaf in leaves if is_leaf(leaf)]
    if tensors and inputs:
        seeds = [torch.randn(each.shape, dtype=each.dtype) for each in tensors]
        outputs += torch.autograd.grad(tensors, inputs, seeds, allow_unused=True)
    is_written = not torch.equal(leaves[place].detach().nan_to_num(), before.float().nan_to_num())
    return [each.stored.float() if isinstance(each, SRTensor) else each for each in outputs], is_written


def is_leaf(value):
    return torch.is_tensor(value) and value.requires_grad and value.is_leaf


def largest(value):
    if (
        not torch.is_tensor(value)
        or not value.numel()
        or not (value.is_floating_point() or value.is_complex())
    ):
        return 0
    return value.detach().to_dense().abs().nan_to_num(0, 0, 0).max().item()


if __name__ == "__main__":
    main()
