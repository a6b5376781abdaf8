"""Forward-mode AD, batched gradients and per-sample gradients give what they give in fp32."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import func, nn

import lowprec
from tests.tensor.test_scaled import converted

pytestmark = pytest.mark.usefixtures("device", "constants_on_device")

IDS = torch.tensor([[1, 2, 2], [3, 0, 9]])
TANGENT = torch.linspace(-1, 1, 40).view(10, 4)

READS = {
    "index": lambda w, ids=None: w[IDS if ids is None else ids],
    "embedding": lambda w, ids=None: F.embedding(IDS if ids is None else ids, w),
    "view": lambda w, ids=None: w.T[1:] * 2,
    "square": lambda w, ids=None: w.clone() * w,
}


def dual(read, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(read(forward_ad.make_dual(weight, TANGENT))).tangent


def batched(read, weight):
    output = read(weight)
    return torch.autograd.grad(output, weight, torch.randn(3, *output.shape), is_grads_batched=True)


def vmapped_backward(read, weight):
    output = read(weight)
    return func.vmap(lambda seed: torch.autograd.grad(output, weight, seed))(torch.randn(3, *output.shape))


def per_sample(read, weight):
    return func.vmap(func.grad(lambda w, ids: read(w, ids).square().sum()), (None, 0))(weight, IDS)


TRANSFORMS = {
    "dual": dual,
    "jvp": lambda read, weight: func.jvp(read, (weight,), (TANGENT,)),
    "jacfwd": lambda read, weight: func.jacfwd(read)(weight),
    "jacrev": lambda read, weight: func.jacrev(read)(weight),
    "batched": batched,
    "vmapped backward": vmapped_backward,
    "per sample": per_sample,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("read", READS)
def test_transform_gives_the_result_of_fp32_or_refuses_by_name(read, transform):
    stored = torch.randn(10, 4).half()

    def outcome(weight):
        torch.manual_seed(1)
        return TRANSFORMS[transform](READS[read], nn.Parameter(weight))

    if read == "embedding" and transform in ("batched", "vmapped backward"):
        with pytest.raises(NotImplementedError, match="batched gradients"):
            outcome(lowprec.SRTensor(stored))
    else:
        torch.testing.assert_close(outcome(lowprec.SRTensor(stored)), outcome(stored.float()))
        packed = converted(torch.int4, 10, 4).weight.detach()
        torch.testing.assert_close(outcome(packed), outcome(packed + 0))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_zch_table_refuses_by_name_and_goes_on_training(transform):
    table = lowprec.ZCHEmbedding(10, 4)
    with pytest.raises(
        NotImplementedError, match=r"forward-mode AD|torch\.func's transforms|batched gradients"
    ):
        TRANSFORMS[transform](
            lambda w, ids=IDS: func.functional_call(table, {"weight": w}, ids), table.weight
        )
    table(IDS).sum().backward()
    assert table.weight.grad.sum() == IDS.numel() * 4


@pytest.mark.parametrize(
    "round_",
    [
        lambda x: lowprec.stochastic_round(x, torch.bfloat16, seed=0),
        lambda x: lowprec.stochastic_round_integer(x, seed=0),
    ],
)
def test_vmap_rounds_a_batch_as_one_tensor(round_):
    assert torch.equal(func.vmap(round_, 1)(TANGENT), round_(TANGENT.T))


def test_tangent_passes_through_rounding_to_integers_and_not_through_a_cast():
    def both(x):
        return lowprec.stochastic_round_integer(x) + lowprec.stochastic_round(x, torch.bfloat16)

    assert torch.equal(func.jvp(both, (TANGENT,), (TANGENT,))[1], TANGENT)
    assert torch.equal(func.grad(lambda x: both(x).sum())(TANGENT), torch.ones(10, 4))
