"""An ``SRTensor`` in everyday PyTorch."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

import lowprec
from lowprec import SRTensor
from tests.tensor.drift import (
    START,
    STORAGES,
    assert_follows,
    assert_stored,
    assert_trains,
    constant,
    converted,
    same_bits,
    table,
    ulp,
)

pytestmark = pytest.mark.usefixtures("device", "constants_on_device")

BF16, ALL = torch.bfloat16, torch.arange(256)


def through_torch_save(value, weights_only=False):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copy_of_a_model_is_separate_tied_and_trains_as_the_original_would(duplicate, storage):
    model = nn.Sequential(table(), nn.Linear(32, 256))
    model[1].weight = model[0].weight
    assert_trains(converted(model, storage)[0], storage)
    model[0].weight.note = "kept"
    before, twin = model[0].weight.stored.clone(), duplicate(model)

    assert_trains(twin[0], storage)
    assert same_bits(model[0].weight, before)
    assert_trains(model[0], storage)
    assert same_bits(model[0].weight, twin[0].weight)
    assert twin[1].weight is twin[0].weight
    assert twin[0].weight.note == "kept"
    assert not any(isinstance(value, SRTensor) for value in twin.state_dict().values())
    assert (twin.double()[0].weight.dtype, model[0].weight.dtype) == (torch.float64, torch.float32)


def test_tensor_itself_loads_with_weights_only():
    weight = constant(64, 64)
    loaded = through_torch_save(weight, weights_only=True)
    assert same_bits(loaded.add_(1e-3), weight.add_(1e-3))


def test_view_shares_the_storage_and_a_clone_does_not():
    weight = constant(4, 4)
    clone = weight.clone()
    weight[1].zero_()
    weight.T[0].fill_(2)
    weight.detach().diagonal()[3] = 3
    assert weight.tolist() == [[2, *[START] * 3], [2, 0, 0, 0], [2, *[START] * 3], [2, START, START, 3]]
    assert_stored(clone)
    assert (clone.stored == START).all()


def test_cast_to_its_own_dtype_is_the_tensor_and_any_other_cast_is_plain():
    weight = constant(4)
    assert (
        weight.to(weight.dtype) is weight.float() is weight.to(weight.device) is weight.contiguous() is weight
    )
    assert_stored(weight.to(torch.float32, copy=True))
    for dtype in (torch.float64, torch.float16, BF16):
        cast = weight.to(dtype)
        assert (type(cast), cast.dtype, cast.tolist()) == (torch.Tensor, dtype, [START] * 4)
        cast.zero_()
        assert (weight.stored == START).all()


@pytest.mark.parametrize(
    "make",
    [torch.full, lambda *args: torch.full(*args).bfloat16().float(), lambda shape, _: constant(*shape)],
)
def test_assigning_data_takes_the_values_and_shape_and_stays_converted(make):
    module = converted(table(8, 8))
    optimizer = torch.optim.SGD(module.parameters(), lr=ulp(BF16) / 8)
    module.weight.data.zero_()
    module.weight.data = make((256, 32), START)
    assert (module(ALL) == START).all()
    assert_trains(module, optimizer=optimizer)


@pytest.mark.parametrize(
    "value",
    [torch.ones(4, dtype=torch.int64), torch.ones(4).to(torch.float8_e5m2), 1.0, torch.ones(5).to_sparse()],
)
def test_assigning_data_that_is_not_a_weight_raises(value):
    weight = constant(4)
    with pytest.raises(TypeError, match="an SRTensor's data must"):
        weight.data = value
    assert weight.tolist() == [START] * 4


def test_plain_tensor_refuses_an_srtensor_as_its_data():
    plain = nn.Parameter(torch.zeros(4))
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.data = constant(4)
    assert (plain + 1).tolist() == [1] * 4


def test_dlpack_is_refused_with_the_way_out():
    with pytest.raises(BufferError, match=r"export its \.stored"):
        torch.from_dlpack(constant(4))


def test_activation_checkpoints_and_per_sample_gradients_work():
    module = converted(table())
    assert_trains(module, forward=lambda ids: checkpoint(module, ids, use_reentrant=False))

    def loss(weight, ids):
        return torch.func.functional_call(module, {"weight": weight}, ids).sum()

    grads = torch.func.vmap(torch.func.grad(loss), (None, 0))(module.weight, ALL[:3, None])
    assert torch.equal(grads, torch.eye(3, 256)[..., None].expand(3, 256, 32))


def test_data_ptr_tells_tied_weights_from_separate_ones():
    weight, other = constant(4, 4), constant(4, 4)
    assert weight.data_ptr() == weight.detach().data_ptr() != other.data_ptr()
    assert weight.data_ptr() != weight.stored.data_ptr()


@pytest.mark.no_gpu
def test_python_sees_the_values_and_the_true_size():
    weight = constant(2, 3, storage=torch.float16)
    assert (weight.nbytes, weight.element_size(), weight[0, 0].item()) == (12, 2, START)
    assert weight.numpy().tolist() == weight.tolist() == [[START] * 3] * 2
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0
    assert repr(nn.Parameter(constant(2))) == (
        "SRTensor(tensor([1.5000, 1.5000], dtype=torch.bfloat16), dtype=torch.float32, requires_grad=True)"
    )
    assert f"{weight[0, 0]:.2f}" == "1.50"


@pytest.mark.parametrize(
    "init",
    [
        nn.init.uniform_,
        nn.init.normal_,
        nn.init.xavier_uniform_,
        nn.init.kaiming_normal_,
        nn.init.eye_,
        nn.init.zeros_,
        nn.init.ones_,
        lambda weight: nn.init.trunc_normal_(weight, std=0.02),
        lambda weight: nn.init.constant_(weight, 0.1),
        lambda weight: nn.init.sparse_(weight, 0.5),
    ],
)
def test_nn_init_gives_neighbours_of_what_it_gives_in_fp32(init):
    module, plain = converted(table()), table()
    for each in (module, plain):
        torch.manual_seed(1)
        init(each.weight)
    torch.testing.assert_close(module.weight.stored.float(), plain.weight.data, rtol=ulp(BF16), atol=0)
    assert_trains(module)


def test_orthogonal_init_is_orthogonal_to_within_rounding():
    weight = nn.init.orthogonal_(converted(table()).weight)
    assert_stored(weight)
    torch.testing.assert_close(weight.T @ weight, torch.eye(32), rtol=0, atol=ulp(BF16))


@pytest.mark.parametrize("dtype", STORAGES, ids=str)
def test_autocast_reaches_a_tied_linear_layer_and_the_table_trains(dtype):
    module = converted(table())

    def forward(ids):
        with torch.autocast(torch.get_default_device().type, dtype):
            scores = nn.functional.linear(torch.eye(32), module.weight)
            assert (scores.dtype, module(ids).dtype) == (dtype, torch.float32)
            return (scores.T + module(ids)) / 2

    assert_trains(module, forward=forward)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"sparse": True}], ids=str)
def test_grad_scaler_unscales_steps_and_skips_those_that_overflow(options):
    module = converted(table(sparse="sparse" in options), torch.float16)
    optimizer = torch.optim.SGD(module.parameters(), lr=ulp(torch.float16) / 8, fused=options.get("fused"))
    scaler = torch.amp.GradScaler(torch.get_default_device().type)
    for factor in [1] * 16 + [torch.inf]:
        before = module.weight.stored.clone()
        optimizer.zero_grad()
        scaler.scale(module(ALL).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert same_bits(module.weight, before)
    assert_follows(module.weight, START - 2 * ulp(torch.float16), torch.float16, 16)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("clip", "limit"), [(nn.utils.clip_grad_norm_, 8192**0.5 / 8), (nn.utils.clip_grad_value_, 1 / 8)]
)
def test_clipped_steps_add_up(clip, limit, foreach):
    module = converted(table())
    optimizer = torch.optim.SGD(module.parameters(), lr=ulp(BF16))
    for _ in range(16):
        optimizer.zero_grad()
        module(ALL).sum().backward()
        clip(module.parameters(), limit, foreach=foreach)
        optimizer.step()
    assert_follows(module.weight, START - 2 * ulp(BF16), BF16, 16)


def test_inference_mode_reads_views_and_writes_and_training_goes_on():
    module = converted(table(kind=nn.EmbeddingBag))
    with torch.inference_mode():
        assert (module(ALL.view(-1, 4)) == START).all()
        assert nn.functional.linear(torch.ones(32), module.weight[:2]).tolist() == [32 * START] * 2
        assert module.weight.T.reshape(-1).chunk(2)[0].mean() == START
        assert module.state_dict()["weight"].dtype == BF16
        for _ in range(8):
            module.weight[:].add_(ulp(BF16) / 4)
        assert_follows(module.weight.clone(), START + 2 * ulp(BF16), BF16, 8)
    assert_trains(module, forward=lambda ids: module(ids[:, None]))


@pytest.mark.no_gpu
def test_share_memory_moves_the_values_and_the_stream():
    module = converted(table()).share_memory()
    assert module.weight.is_shared()
    assert module.weight.stored.is_shared()
    assert module.weight._stream.is_shared()
    assert_trains(module)


def by_hand(update):
    def average(model):
        twin = copy.deepcopy(model)
        return twin.weight, lambda: update(twin.weight.data, model.weight.data)

    return average


def by_torch(**options):
    def average(model):
        twin = swa_utils.AveragedModel(model, **options)
        return twin.module.weight, lambda: twin.update_parameters(model)

    return average


AVERAGES = {
    "SWA": by_torch(),
    "EMA": by_torch(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.95)),
    "EMA avg_fn": by_torch(avg_fn=swa_utils.get_ema_avg_fn(0.95)),
    "lerp_": by_hand(lambda mean, weight: mean.lerp_(weight, 0.05)),
    "copy_": by_hand(lambda mean, weight: mean.copy_(0.95 * mean + 0.05 * weight)),
    "add_": by_hand(lambda mean, weight: mean.add_(weight - mean, alpha=0.05)),
}


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("name", AVERAGES)
def test_average_of_the_weights_is_unbiased_though_it_is_a_copy_with_the_same_stream(name, direction):
    means = []
    for model in (converted(table(1024, 64)), table(1024, 64)):
        mean, update = AVERAGES[name](model)
        optimizer = torch.optim.SGD(model.parameters(), lr=ulp(BF16) / 16)
        model.weight.grad = torch.full((1024, 64), float(direction))
        for _ in range(24):
            optimizer.step()
            update()
        means.append(mean)
    assert_stored(means[0])
    assert_follows(*means, BF16, 2 * 24)


class SignDescent(torch.optim.Optimizer):
    """Stands for optimizers from elsewhere, which write to ``p.data`` in their own ways."""

    def __init__(self, parameters, lr, write):
        super().__init__(parameters, {"lr": lr})
        self.write = write

    def step(self):
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p.data))
            momentum.mul_(0.9).add_(p.grad.data, alpha=0.1)
            self.write(p, self.defaults["lr"] * momentum.sign())


def subtract(p, step):
    p.data -= step


def through_a_float_copy(p, step):
    wide = p.data.float().clone()
    wide.add_(-step)
    p.data.copy_(wide)


@pytest.mark.parametrize("state_dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize(
    "write",
    [
        lambda p, step: p.data.add_(step, alpha=-1),
        lambda p, step: p.data.copy_(p.data - step),
        lambda p, step: setattr(p, "data", p.data - step),
        subtract,
        through_a_float_copy,
    ],
)
def test_optimizer_that_writes_through_data_rounds_stochastically(write, storage, state_dtype):
    module = converted(table(), storage, state_dtype=state_dtype)
    assert_trains(module, storage, optimizer=SignDescent(module.parameters(), ulp(storage) / 8, write))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"stored": torch.ones(2)}, "the dtype of stored must be"),
        ({"stored": torch.ones(2, dtype=BF16).to_sparse()}, "plain dense"),
        ({"dtype": torch.int32}, "16 bits or more"),
        ({"rounding": "up"}, "'stochastic' or 'nearest'"),
    ],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises((TypeError, ValueError), match=error):
        SRTensor(**{"stored": torch.ones(2, dtype=BF16), **arguments})


def test_updating_a_clone_and_assigning_it_to_data_draws_new_noise_each_time():
    weight = torch.nn.Parameter(lowprec.SRTensor(torch.ones(10_000, dtype=torch.bfloat16), seed=0))
    for _ in range(200):
        weight.data = weight.data.clone().add_(1e-3)
    # Independent roundings each have a deviation of at most half a spacing. Repeated ones add up instead.
    assert weight.stored.float().std() < 2**-8 * 200**0.5


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "capture", [torch.jit.script, lambda model: torch.jit.trace(model, torch.tensor([1]))]
)
def test_torchscript_is_refused_until_the_model_is_plain_again(capture):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 2))
    model[0].weight = torch.nn.Parameter(lowprec.SRTensor(torch.ones(4, 2, dtype=torch.bfloat16)))
    with pytest.raises(RuntimeError, match="dequantize_"):
        capture(model)
    lowprec.dequantize_(model)
    assert capture(model)(torch.tensor([1])).tolist() == [[1, 1]]
