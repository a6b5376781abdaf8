import copy
import functools
import types
import warnings

import pytest
import torch
from torch import nn
from torchao.core.config import AOBaseConfig
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, quant_api, quantize_

import lowprec
from lowprec import SRTensor, is_embedding, stochastic_rounding_config
from lowprec.integrations.torchao import take_over_walk
from tests.tensor.drift import STORAGES, assert_stored, assert_trains, converted, same_bits, table, ulp

pytestmark = pytest.mark.usefixtures("device")


def recommender():
    return nn.ModuleDict(
        {"users": table(), "towers": nn.Sequential(table(kind=nn.EmbeddingBag), nn.Linear(32, 32))}
    )


def converted_names(model):
    return [name for name, parameter in model.named_parameters() if isinstance(parameter, SRTensor)]


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("selection", [{}, {"filter_fn": None}, {"filter_fn": is_embedding}, {"device": ...}])
def test_embeddings_are_converted_and_linear_layers_are_not(storage, selection, device):
    model, selection = recommender(), {"device": device} if "device" in selection else selection
    quantize_(model, stochastic_rounding_config(storage), **selection)
    assert converted_names(model) == ["users.weight", "towers.0.weight"]
    assert isinstance(model.users.weight, nn.Parameter)
    assert model.users.weight.dtype == torch.float32
    assert_trains(model.users, storage)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_model_that_is_an_embedding_takes_its_nearest_values(storage):
    model = nn.Embedding(100, 8)
    expected = model.weight.detach().to(storage)
    assert same_bits(converted(model, storage).weight, expected)
    assert model.weight.nbytes == 100 * 8 * 2


def test_filter_selects_a_linear_layer():
    model = nn.Sequential(table(), nn.Linear(256, 32))
    quantize_(model, stochastic_rounding_config(), lambda module, _: isinstance(module, nn.Linear))
    assert converted_names(model) == ["1.weight"]
    assert_trains(model[1], forward=lambda _: model[1](torch.eye(256)))


@pytest.mark.parametrize("name", ["users", "users.weight", r"re:us.*"])
def test_fqn_to_config_selects_by_name(name):
    model = recommender()
    quantize_(model, FqnToConfig({name: stochastic_rounding_config()}), filter_fn=None)
    assert converted_names(model) == ["users.weight"]
    assert_trains(model.users)


@pytest.mark.parametrize("pooled", [True, False])
def test_torchrec_collection_gives_the_same_output_and_trains(pooled):
    import torchrec

    kind, config = (
        (torchrec.EmbeddingBagCollection, torchrec.EmbeddingBagConfig)
        if pooled
        else (torchrec.EmbeddingCollection, torchrec.EmbeddingConfig)
    )
    plain = kind([config(name="t", num_embeddings=256, embedding_dim=32, feature_names=["f"])])
    plain.bfloat16().float()
    model = converted(copy.deepcopy(plain))

    def forward(ids, model=model):
        lengths = torch.ones_like(ids)
        output = model(torchrec.KeyedJaggedTensor(keys=["f"], values=ids, lengths=lengths))
        return output["f"] if pooled else output["f"].values()

    assert torch.equal(forward(torch.arange(256)), forward(torch.arange(256), plain))
    assert {key: value.dtype for key, value in model.state_dict().items()} == dict.fromkeys(
        plain.state_dict(), torch.bfloat16
    )
    assert_trains((model.embedding_bags if pooled else model.embeddings)["t"], forward=forward)


def test_tie_survives_and_gets_both_gradients():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20, bias=False)).bfloat16().float()
    model[1].weight = model[0].weight
    plain = copy.deepcopy(model)
    converted(model)
    assert model[1].weight is model[0].weight
    assert_stored(model[1].weight)
    for each in (model, plain):
        each(torch.arange(5)).square().sum().backward()
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


def test_hooks_attributes_and_gradient_survive():
    model, calls = table(), []
    model.register_forward_hook(lambda *_: calls.append("forward"))
    handle = model.weight.register_hook(lambda grad: calls.append("grad") or 2 * grad)
    model.weight.register_post_accumulate_grad_hook(lambda weight: calls.append(type(weight)))
    model.weight._optimizer_classes = [torch.optim.SGD]
    model.weight.grad = torch.ones(256, 32)
    converted(model)(torch.arange(256)).sum().backward()
    assert calls == ["forward", "grad", SRTensor]
    assert model.weight._optimizer_classes == [torch.optim.SGD]
    assert (model.weight.grad == 3).all()
    handle.remove()
    model(torch.arange(256)).sum().backward()
    assert (model.weight.grad == 4).all()


def test_frozen_weight_stays_frozen_until_it_is_thawed():
    model = converted(nn.Embedding.from_pretrained(torch.ones(256, 32)))
    assert not model(torch.arange(3)).requires_grad
    assert_trains(model.requires_grad_())


def test_optimizer_that_has_already_stepped_goes_on_training():
    model = table()
    optimizer = torch.optim.SGD(model.parameters(), lr=ulp(torch.bfloat16) / 8)
    loss = model(torch.arange(3)).sum()
    loss.backward()
    optimizer.step()
    assert_trains(converted(model), optimizer=optimizer)


def test_second_call_warns_and_changes_nothing():
    model = converted(recommender())
    assert_trains(model.users)
    stored, state = model.users.weight.stored, lowprec.get_rng_state(model)
    with pytest.warns(UserWarning, match=r"converted nothing \(users.weight, towers.0.weight: already"):
        converted(model, torch.float16, seed=5)
    assert model.users.weight.stored is stored
    torch.testing.assert_close(lowprec.get_rng_state(model), state)


def test_call_that_converts_nothing_warns_at_the_caller():
    with pytest.warns(UserWarning, match="no nn.Embedding or nn.EmbeddingBag") as caught:
        quantize_(nn.Linear(2, 2), stochastic_rounding_config())
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="no module matched"):
        quantize_(recommender(), stochastic_rounding_config(), lambda *_: False)


def test_fp16_overflow_is_refused_by_name_before_anything_is_converted():
    model = recommender()
    model.towers[0].weight.data[7, 7] = -70_000
    with pytest.raises(ValueError, match=r"towers\.0\.weight holds 70000, which would overflow"):
        converted(model, torch.float16)
    assert converted_names(model) == []


def test_fp16_flush_is_reported_by_name_and_bf16_is_not():
    model = recommender()
    model.users.weight.data.uniform_(-(2**-25), 2**-25)
    with warnings.catch_warnings(action="error"):
        converted(copy.deepcopy(model))
    with pytest.warns(UserWarning, match=r"100% of the nonzero values of users\.weight flush to zero"):
        converted(model, torch.float16)


def test_fp16_model_is_warned_of_eps():
    with pytest.warns(UserWarning, match="eps underflows"):
        converted(table().half())


def test_weight_in_use_is_refused_before_anything_is_converted():
    model = recommender()
    view = model.towers[0].weight[0]
    with pytest.raises(RuntimeError, match=r"towers\.0\.weight cannot be replaced"):
        converted(model)
    assert converted_names(model) == []
    del view
    assert len(converted_names(converted(model))) == 2


def test_module_without_a_weight_is_refused_by_name():
    with pytest.raises(ValueError, match=r"cannot convert towers\.weight"):
        quantize_(recommender(), stochastic_rounding_config(), lambda _, name: name == "towers")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dtype": torch.float32}, "dtype must be torch.bfloat16 or torch.float16"),
        ({"state_dtype": torch.float16}, "underflow in fp16"),
        ({"seed": 0.5}, "seed must be an integer"),
    ],
)
def test_bad_config_is_refused(options, error):
    with pytest.raises((ValueError, TypeError), match=error):
        stochastic_rounding_config(**options)


def noise(weight):
    """Return which way each element goes when it is half way between two neighbours."""
    before = weight.stored.clone()
    weight.data.add_(ulp(torch.bfloat16) / 2)
    return (weight.stored > before).view(-1)


def assert_independent(a, b):
    assert abs((a == b).double().mean() - 0.5) < 5 * 0.5 / len(a) ** 0.5


def test_noise_depends_on_the_seed_and_the_table_but_not_on_torch():
    first = converted(recommender())
    torch.manual_seed(1)
    again, other = converted(recommender()), converted(recommender(), seed=1)
    expected = noise(first.users.weight)
    assert torch.equal(noise(again.users.weight), expected)
    assert_independent(noise(other.users.weight), expected)
    assert_independent(noise(first.towers[0].weight), expected)


def test_tables_converted_by_separate_calls_have_separate_noise():
    model = recommender()
    for kind in (nn.Embedding, nn.EmbeddingBag):
        quantize_(model, stochastic_rounding_config(), lambda module, _, kind=kind: type(module) is kind)
    assert_independent(noise(model.users.weight), noise(model.towers[0].weight))


def test_other_configs_still_select_linear_layers():
    model = recommender()
    assert isinstance(stochastic_rounding_config(), AOBaseConfig)
    quantize_(model, Int8WeightOnlyConfig())
    changed = [name for name, parameter in model.named_parameters() if type(parameter) is not nn.Parameter]
    assert changed == ["towers.1.weight"]
    assert converted_names(model) == []


WALK = "_replace_with_custom_fn_if_matches_filter"


@pytest.mark.parametrize(
    "change",
    [
        {WALK: None},
        {WALK: lambda model, replacement_fn, filter_fn: None},
        {"quantize_": lambda model, config, filter_fn=None: None},
        {"_is_linear": lambda *_: True},
    ],
    ids=["removed", "other arguments", "no longer called", "other default filter"],
)
def test_converting_fails_loudly_if_torchao_internals_move(change):
    api = functools.partial(types.SimpleNamespace, **vars(quant_api))
    take_over_walk(api(), print, print)
    with pytest.raises(RuntimeError, match=f"{WALK} for quantize_, but it has changed"):
        take_over_walk(api(**change), print, print)


def test_a_field_that_is_set_later_is_checked_too():
    config = stochastic_rounding_config()
    config.dtype = torch.float32
    with pytest.raises(ValueError, match=r"dtype must be torch\.bfloat16 or torch\.float16"):
        quantize_(nn.Embedding(2, 2), config)


@pytest.mark.parametrize(("dtype", "first_packed"), [(torch.int8, 9), (torch.int4, 6)], ids=str)
def test_models_narrow_tables_are_bf16_and_the_planner_agrees(dtype, first_packed):
    widths = range(1, 12)
    model = converted(nn.ModuleList(nn.Embedding(100, width) for width in widths), dtype)
    expected = [torch.bfloat16 if width < first_packed else dtype for width in widths]
    assert [each.weight.storage_dtype for each in model] == expected
    plan = lowprec.plan.estimate([(100, width) for width in widths], dtype=dtype)
    assert plan.ranks[0].weights == sum(each.weight.nbytes for each in model)


def test_table_that_is_named_or_passed_alone_is_packed_though_bf16_is_smaller():
    model = nn.Sequential(nn.Embedding(100, 4))
    quantize_(model, FqnToConfig({"0": stochastic_rounding_config(torch.int8)}), filter_fn=None)
    assert model[0].weight.storage_dtype == torch.int8
    assert converted(nn.Embedding(100, 4), torch.int8).weight.storage_dtype == torch.int8
    assert converted(nn.Embedding(100, 1), torch.int8).weight.nbytes == 200
