"""What a ``ZCHManagedCollisionModule`` does to the table behind it. New rows here start at ``START``."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchao.quantization import quantize_
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import ManagedCollisionCollection
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import lowprec
from lowprec.torchrec import ZCHEmbeddingBagCollection, ZCHManagedCollisionModule, shard
from lowprec.zch import LRU, TTL, MinCount
from tests.torchrec.collisions import by_torchrec
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import ones, vectors

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore:.*is full")]

START = 0.5
either_kind = pytest.mark.parametrize("pooled", [True, False], ids=["bags", "sequences"])


def config_of(size, name="t", pooled=True, data_type=DataType.FP32):
    kind = EmbeddingBagConfig if pooled else EmbeddingConfig
    return kind(size, 4, name, data_type, [name], init_fn=partial(nn.init.constant_, val=START))


def collection(size=2, pooled=True, data_type=DataType.FP32, **policies):
    """By default it has one row to give."""
    configs = [config_of(size, pooled=pooled, data_type=data_type)]
    module = ZCHManagedCollisionModule(size, **policies or {"eviction": LRU()})
    maps = ManagedCollisionCollection({"t": module}, configs)
    if pooled:
        return ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(configs), maps)
    return ManagedCollisionEmbeddingCollection(EmbeddingCollection(configs), maps)


def look(model, *ids):
    return vectors(model(ones(t=ids))[0])["t"]


def peek(model, *ids):
    """Return the first column of each id's vector, and give no id a row."""
    with torch.no_grad():
        found = look(model.eval(), *ids)[:, 0].tolist()
    model.train()
    return found


def train(model, optimizer, id, steps=3):
    for _ in range(steps):
        (look(model, id) - 9).square().sum().backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()
    return peek(model, id)[0]


def trained_alone(make, steps=3):
    """Return what ``train`` makes of a plain parameter that has its own optimizer."""
    optimizer = make([weight := nn.Parameter(torch.full((1, 4), START))])
    for _ in range(steps):
        (weight - 9).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return pytest.approx(weight[0, 0].item(), rel=1e-4)


ADAGRAD = partial(torch.optim.Adagrad, lr=0.5, initial_accumulator_value=100)
OPTIMIZERS = {
    "adagrad": ADAGRAD,
    "momentum": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "torchrec": partial(RowWiseAdagrad, lr=0.5),
    "lowprec": partial(lowprec.optim.RowwiseAdagrad, lr=0.5),
}


@either_kind
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_new_id_in_a_reused_row_trains_as_if_the_row_were_new(pooled, make):
    model = collection(pooled=pooled)
    optimizer = make(model.parameters())
    assert [train(model, optimizer, id) for id in (1, 2, 3)] == [trained_alone(make)] * 3


def test_a_row_that_expired_earlier_is_new_when_it_is_given_out():
    model = collection(3, eviction=TTL(2))
    optimizer = ADAGRAD(model.parameters())
    train(model, optimizer, 1)
    train(model, optimizer, 2, steps=5)
    assert peek(model, 1) == [0]
    assert train(model, optimizer, 3) == trained_alone(ADAGRAD)


def test_a_loaded_optimizer_loses_the_state_of_a_row_that_is_reused_before_its_first_step():
    first, second = collection(), collection()
    old, new = ADAGRAD(first.parameters()), ADAGRAD(second.parameters())
    train(first, old, 1)
    second.load_state_dict(first.state_dict())
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert train(second, new, 2) == trained_alone(ADAGRAD)


def test_a_load_keeps_the_state_of_a_row_that_was_reused_before_it():
    first, second = collection(), collection()
    old, new = ADAGRAD(first.parameters()), ADAGRAD(second.parameters())
    train(first, old, 1)
    for id in (5, 6):
        look(second, id)
    second.load_state_dict(first.state_dict())
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert train(second, new, 1) == trained_alone(ADAGRAD, steps=6)


@either_kind
def test_a_row_keeps_its_id_from_the_lookup_until_its_gradient_is_cleared(pooled):
    model = collection(pooled=pooled)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    first = look(model, 1)
    assert look(model, 2).tolist() == [[0] * 4]
    first.sum().backward()
    assert look(model, 2).tolist() == [[0] * 4]
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    assert peek(model, 1) == [START - 1]
    assert look(model, 2).tolist() == [[START] * 4]


def test_a_retained_graph_holds_its_rows_until_it_is_dropped():
    model = collection()
    loss = look(model, 1).sum()
    loss.backward(retain_graph=True)
    model.zero_grad()
    assert look(model, 2).tolist() == [[0] * 4]
    del loss
    assert look(model, 2).tolist() == [[START] * 4]


def test_a_lookup_in_an_activation_checkpoint_holds_its_rows():
    model = collection()
    loss = checkpoint(lambda: look(model, 1).square().sum(), use_reentrant=False)
    look(model, 2)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert peek(model, 1, 2) == [-START, 0]


@either_kind
def test_misses_read_zeros_and_give_no_gradient(pooled):
    model = collection(4, pooled, admission=MinCount(2))
    found = look(model, 1, 1, 2, 3)
    assert found[:, 0].tolist() == [START, START, 0, 0]
    found.sum().backward()
    [weight] = model.parameters()
    assert weight.grad[:, 0].tolist() == [2, 0, 0, 0]
    weight.data.fill_(7)  # as the weights of release 0.2 would be loaded
    assert peek(model, 1, 4) == [7, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("sparse_step", [True, False])
@pytest.mark.filterwarnings("error:.*sparse_step")
def test_a_converted_table_gets_new_rows_pins_and_zeros_too(dtype, sparse_step):
    model = collection()
    quantize_(model, lowprec.stochastic_rounding_config(dtype))
    optimizer = lowprec.optim.RowwiseAdagrad(model.parameters(), lr=0.5, sparse_step=sparse_step)
    for id in (1, 2):
        look(model, id).sum().backward()
        look(model, 3).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert peek(model, id, 3) == pytest.approx([START - 0.5, 0], abs=1e-2)  # Adagrad's first step is lr


@pytest.mark.parametrize("data_type", [DataType.BF16, DataType.FP16])
def test_a_16_bit_table_trains_only_once_it_is_converted(data_type):
    model = collection(data_type=data_type)
    with pytest.raises(ValueError, match=rf"{data_type.name}, is stored as torch.float16 .*quantize_"):
        look(model, 1)
    assert peek(model, 1) == [0]
    quantize_(model, lowprec.stochastic_rounding_config())
    assert look(model, 1).tolist() == [[START] * 4]


def test_a_copy_resets_its_own_table():
    model = collection()
    optimizer = ADAGRAD(model.parameters())
    trained, pending = train(model, optimizer, 1), look(model, 1)
    twin = copy.deepcopy(model)
    assert train(twin, ADAGRAD(twin.parameters()), 2) == trained_alone(ADAGRAD)
    assert peek(model, 1) == [trained] == pending[:, 0].tolist()


def test_a_dropped_model_is_freed_without_a_collection():
    model = collection()
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), 1)
    [table] = [weakref.ref(module) for module in model.modules() if isinstance(module, nn.EmbeddingBag)]
    gc.disable()
    try:
        del model
        assert table() is None
    finally:
        gc.enable()


def test_modules_listed_in_another_order_reset_the_tables_that_they_map_for():
    configs = [config_of(2, "t"), config_of(2, "u")]
    modules = {name: ZCHManagedCollisionModule(2, eviction=LRU()) for name in "ut"}
    tables = EmbeddingBagCollection(configs)
    model = ManagedCollisionEmbeddingBagCollection(tables, ManagedCollisionCollection(modules, configs))
    model(ones(t=[1], u=[1]))
    for weight in model.parameters():
        weight.data.fill_(7)
    assert model(ones(t=[2], u=[1]))[0].values().tolist() == [[START] * 4 + [7] * 4]


def test_a_map_that_two_collections_share_resets_both():
    configs = [config_of(2)]
    maps = ManagedCollisionCollection({"t": ZCHManagedCollisionModule(2, eviction=LRU())}, configs)
    models = [ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(configs), maps) for _ in range(2)]
    for model in models:
        train(model, ADAGRAD(model.parameters()), 1)
    assert [look(model, 2)[0, 0].item() for model in models] == [START] * 2


def test_a_map_with_no_table_in_sight_raises_unless_its_reused_rows_are_taken():
    maps = ManagedCollisionCollection({"t": ZCHManagedCollisionModule(2, eviction=LRU())}, [config_of(2)])
    for id in (1, 2):
        maps(ones(t=[id]))
    with pytest.raises(RuntimeError, match="would keep the evicted ids' vectors"):
        maps(ones(t=[3]))
    assert maps.evict()["t"].tolist() == [0]
    assert maps(ones(t=[3])).values().tolist() == [0]


def test_a_zch_collection_behind_the_map_is_refused():
    configs = [config_of(2)]
    maps = ManagedCollisionCollection({"t": ZCHManagedCollisionModule(2)}, configs)
    with pytest.raises(TypeError, match="maps ids itself"):
        ManagedCollisionEmbeddingBagCollection(ZCHEmbeddingBagCollection(configs), maps)


def fused(optimizer, pooled=True, spread=shard, **options):
    """Return a sharded model that has one row to give on each rank."""
    model = collection(2 * dist.get_world_size(), pooled, **options)
    apply_optimizer_in_backward(optimizer, model.parameters(), {"lr": 1.0})
    return spread(model)


@on_ranks(2)
def test_sharded_a_new_id_in_a_reused_row_trains_as_if_the_row_were_new():
    for optimizer, pooled, spread in [
        (torch.optim.Adagrad, True, shard),
        (RowWiseAdagrad, True, by_torchrec),
        (RowWiseAdagrad, False, shard),
        (torch.optim.SGD, True, shard),
    ]:
        model = fused(optimizer, pooled, spread)
        expected = trained_alone(partial(optimizer, lr=1.0))
        assert [train(model, None, id) for id in range(6)] == [expected] * 6


@on_ranks(1, 2)
def test_sharded_a_row_keeps_its_id_until_the_backward_pass_and_misses_train_nothing():
    for pooled in (True, False):
        model, others = fused(torch.optim.Adagrad, pooled), range(2, 12)
        first = look(model, 1)
        second = look(model, *others)
        is_miss = second[:, 0] == 0
        assert sorted(second[~is_miss, 0].tolist()) == [START] * (dist.get_world_size() - 1)
        (first.sum() + second.sum()).backward()
        [saved] = [value for key, value in model.state_dict().items() if key.endswith("weight")]
        assert_close(saved.local_shards()[0].tensor[:, 0], torch.tensor([START - 1, 0]))
        assert peek(model, 1) == pytest.approx([START - 1])
        assert look(model, others[int(is_miss.nonzero()[0])]).tolist() == [[START] * 4]


@on_ranks(2)
def test_sharded_tables_that_could_not_be_kept_right_are_refused():
    for data_type in (DataType.BF16, DataType.FP16):
        model = fused(torch.optim.SGD, data_type=data_type)
        with pytest.raises(ValueError, match=rf"{data_type.name}, but FBGEMM .*ZCHEmbeddingBagCollection"):
            look(model, 1)
    assert peek(model, 1) == [0]
    with pytest.raises(ValueError, match="cannot reset the rows of table 't' in the 'dense' kernel"):
        by_torchrec(collection(4), kernel="dense")
    quantize_(model := collection(4), lowprec.stochastic_rounding_config())
    with pytest.raises(TypeError, match=r"lose their rounding.*ZCHEmbeddingBagCollection"):
        shard(model)
