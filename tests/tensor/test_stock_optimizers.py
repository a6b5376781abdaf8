"""Every optimizer of ``torch.optim``, unchanged, against its own run in fp32."""

import functools
import inspect

import pytest
import torch
from torch import optim

from lowprec import SRTensor
from tests.tensor.drift import START, STORAGES, assert_follows, assert_stored, converted, table, ulp

pytestmark = pytest.mark.usefixtures("device")

ROWS, TOUCHED, WIDTH, STEPS = 300, 256, 64, 12

OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if inspect.isclass(kind) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
}
VARIANTS = {
    "SGD-momentum": {"momentum": 0.5},
    "SGD-nesterov": {"momentum": 0.5, "nesterov": True, "maximize": True},
    "SGD-decay": {"weight_decay": 0.5},
    "Adam-amsgrad": {"amsgrad": True},
    "Adam-decay": {"weight_decay": 0.5},
    "AdamW-decay": {"weight_decay": 0.5},
    "RMSprop-centered": {"centered": True, "momentum": 0.5},
}
SPARSE = {"SGD", "SGD-momentum", "Adagrad", "SparseAdam"}
NO_DECAY = {"AdamW": {"weight_decay": 0}, "Muon": {"weight_decay": 0}, "ASGD": {"lambd": 0}}


def modes(case):
    accepted = inspect.signature(OPTIMIZERS[case.split("-")[0]]).parameters
    dense = [] if case == "SparseAdam" else ["default", *(m for m in ("foreach", "fused") if m in accepted)]
    return dense + ["sparse"] * (case in SPARSE)


CASES = [(case, mode) for case in (*OPTIMIZERS, *VARIANTS) if case != "LBFGS" for mode in modes(case)]


def train(module, case, mode, lr, after_step=lambda: None):
    """The loss is linear, so every run sees the same gradients whatever its weights are."""
    options = {**NO_DECAY.get(case, {}), **VARIANTS.get(case, {})}
    options |= {mode: True} if mode in ("foreach", "fused") else {}
    optimizer = OPTIMIZERS[case.split("-")[0]](module.parameters(), lr=lr, **options)
    generator = torch.Generator("cpu").manual_seed(1)
    slopes = (torch.rand(TOUCHED, WIDTH, generator=generator, device="cpu") + 1) / 2
    slopes *= torch.randint(2, slopes.shape, generator=generator, device="cpu") * 2 - 1
    slopes = slopes.to(module.weight.device)
    for _ in range(STEPS):
        optimizer.zero_grad()
        vectors = module(torch.arange(TOUCHED))
        vectors.backward(slopes.to(vectors.dtype))
        optimizer.step()
        after_step()
    return optimizer


@functools.cache
def in_fp32(case, is_sparse, storage, _device):
    """Return a rate at which the largest step is 0.4 of the spacing, and where fp32 gets with it."""
    mode, lr = "sparse" if is_sparse else "default", ulp(storage)
    module = table(ROWS, WIDTH, sparse=is_sparse)
    path = [module.weight.detach().clone()]
    train(module, case, mode, lr, lambda: path.append(module.weight.detach().clone()))
    lr *= 0.4 * ulp(storage) / torch.stack(path).diff(dim=0).abs().max().item()
    module = table(ROWS, WIDTH, sparse=is_sparse)
    train(module, case, mode, lr)
    return lr, module.weight.detach()


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=["state32", "state16"])
@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize(("case", "mode"), CASES)
def test_optimizer_follows_fp32_and_leaves_other_rows_alone(case, mode, storage, state_dtype):
    lr, expected = in_fp32(case, mode == "sparse", storage, torch.get_default_device())
    module = converted(table(ROWS, WIDTH, sparse=mode == "sparse"), storage, state_dtype=state_dtype)
    optimizer = train(module, case, mode, lr)

    assert_stored(module.weight, storage)
    writes = 2 if case == "AdamW-decay" else 1
    assert_follows(module.weight[:TOUCHED], expected[:TOUCHED], storage, writes * STEPS)
    if "decay" not in case:
        assert (module.weight.stored[TOUCHED:] == START).all()
    for value in optimizer.state[module.weight].values():
        if torch.is_tensor(value) and value.shape == (ROWS, WIDTH) and not value.is_sparse:
            assert value.nbytes == ROWS * WIDTH * state_dtype.itemsize
            assert getattr(value, "stored", value).dtype == state_dtype


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize(("case", "mode"), [pair for pair in CASES if pair[1] in ("default", "sparse")])
def test_plain_16_bit_weights_stall_at_the_same_rate(case, mode, storage):
    lr, expected = in_fp32(case, mode == "sparse", storage, torch.get_default_device())
    module = table(ROWS, WIDTH, sparse=mode == "sparse").to(storage)
    try:
        train(module, case, mode, lr)
    except NotImplementedError:
        assert (mode, storage) == ("sparse", torch.float16)  # torch cannot even add these
        return
    assert (module.weight[:TOUCHED].nan_to_num(START, START, START) == START).all()  # fp16 also loses eps
    with pytest.raises(AssertionError):
        assert_follows(module.weight[:TOUCHED], expected[:TOUCHED], storage, STEPS)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_lbfgs_follows_fp32_where_plain_weights_stall(storage):
    def run(module):
        # With a constant gradient there is no curvature, so each step after the first is lr.
        optimizer = optim.LBFGS(module.parameters(), lr=ulp(storage) / 4, max_iter=1)

        def closure():
            optimizer.zero_grad()
            loss = module(torch.arange(TOUCHED)).float().sum()
            loss.backward()
            return loss

        for _ in range(STEPS):
            optimizer.step(closure)
        return module.weight

    weight = run(converted(table(ROWS, WIDTH), storage))
    assert_stored(weight, storage)
    assert_follows(weight[:TOUCHED], run(table(ROWS, WIDTH))[:TOUCHED], storage, STEPS)
    assert (weight.stored[TOUCHED:] == START).all()
    assert (run(table(ROWS, WIDTH).to(storage)) == START).all()


@pytest.mark.parametrize("mode", ["default", "foreach", "fused", "sparse"])
@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_untouched_rows_keep_every_bit_pattern(storage, mode):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(storage)
    patterns = patterns[~patterns.isnan() & (patterns != 0)]  # 0 - lr * 0 has a sign of its own
    patterns = patterns[: len(patterns) // WIDTH * WIDTH].view(-1, WIDTH)
    module = converted(table(TOUCHED + len(patterns), WIDTH, sparse=mode == "sparse"), storage)
    module.weight.stored[TOUCHED:] = patterns
    train(module, "Adagrad", mode, 0.1)
    assert torch.equal(module.weight.stored[TOUCHED:].view(torch.int16), patterns.view(torch.int16))


@pytest.mark.parametrize("model_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bf16_adagrad_sum_keeps_growing_past_256(model_dtype):
    state_dtype = torch.bfloat16 if model_dtype == torch.float32 else torch.float32
    module = converted(table(64, 64).to(model_dtype), state_dtype=state_dtype)
    optimizer = optim.Adagrad(module.parameters(), initial_accumulator_value=256)
    module.weight.grad = torch.ones(64, 64, dtype=model_dtype)
    for _ in range(64):
        optimizer.step()
    total = optimizer.state[module.weight]["sum"]
    assert_stored(total)
    # The spacing is 2 there, so each step has a standard deviation of 1.
    assert total.stored.double().mean().item() == pytest.approx(256 + 64, abs=5 * (64 / 64**2) ** 0.5)


def test_repeated_id_gets_its_whole_gradient():
    module = converted(table(4, 2))
    module(torch.zeros(2001, dtype=torch.int64)).sum().backward()
    assert module.weight.grad.dtype == torch.float32
    assert module.weight.grad[0].tolist() == [2001, 2001]


def test_state_of_an_optimizer_built_before_conversion_is_halved_at_its_next_step():
    module = table()
    optimizer = optim.Adagrad(module.parameters())
    converted(module, state_dtype=torch.bfloat16)
    module.weight.grad = torch.full(module.weight.shape, 2.0)
    optimizer.step()
    total = optimizer.state[module.weight]["sum"]
    assert isinstance(total, SRTensor)
    assert (total.stored == 4).all()
