import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
)
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import ManagedCollisionCollection

from lowprec.torchrec import ZCHManagedCollisionModule, load, save, shard
from lowprec.zch import LRU, TTL, MinCount
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import WIDE_IDS, everywhere, examples, jagged, ones

pytestmark = pytest.mark.usefixtures("device")


def rows(module, ids):
    features = {"t": JaggedTensor(torch.tensor(ids), lengths=torch.tensor([len(ids)]))}
    return module(features)["t"].values().tolist()


def test_ids_get_rows_of_their_own_and_misses_read_the_last():
    module = ZCHManagedCollisionModule(len(WIDE_IDS) + 1)
    given = rows(module, WIDE_IDS)
    assert sorted(given) == list(range(len(WIDE_IDS)))
    assert (module.open_slots().item(), module.evict()) == (0, None)
    with pytest.warns(UserWarning, match="full"):
        assert rows(module, [5, 6, *WIDE_IDS]) == [len(WIDE_IDS)] * 2 + given


def test_eval_and_admission_give_no_rows():
    module = ZCHManagedCollisionModule(10, admission=MinCount(2))
    assert rows(module.eval(), [5, 5]) == [9, 9]
    assert [rows(module.train(), [5]) for _ in range(2)] == [[9], [0]]


def test_evict_names_the_rows_that_changed_hands_even_after_a_load():
    first, second = (ZCHManagedCollisionModule(4, eviction=LRU()) for _ in range(2))
    given = {id: rows(first, [id])[0] for id in (7, 8, 9, 7)}
    second.load_state_dict(first.state_dict())
    for module in (first, second):
        assert module.evict() is None
        assert rows(module, [10, 7]) == [given[8], given[7]]
        assert module.evict().tolist() == [given[8]]
        assert module.evict() is None


def test_weighted_bags_read_torchrecs_table_at_their_ids_rows():
    configs = [EmbeddingBagConfig(50, 4, "t", feature_names=["seen", "bought"])]
    module, tables = ZCHManagedCollisionModule(50), EmbeddingBagCollection(configs, is_weighted=True)
    model = ManagedCollisionEmbeddingBagCollection(tables, ManagedCollisionCollection({"t": module}, configs))
    batch, weight = examples(6, 0), tables.embedding_bags["t"].weight
    output, _ = model(jagged(batch, ["seen", "bought"]))
    expected = [
        sum((w * weight[rows(module, [id])[0]] for id, w in e["bought"]), torch.zeros(4)) for e in batch
    ]
    assert_close(output["bought"], torch.stack(expected))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="at least 2"):
        ZCHManagedCollisionModule(1)
    with pytest.raises(ValueError, match="one TTL"):
        ZCHManagedCollisionModule(10, eviction=TTL({"a": 1}))
    with pytest.raises(TypeError, match="eviction"):
        ZCHManagedCollisionModule(10, eviction="lru")


def sharded(size=120, pooled=False, sharding="row_wise", admission=None):
    configs = [(EmbeddingBagConfig if pooled else EmbeddingConfig)(size, 4, "t", feature_names=["t"])]
    module = ZCHManagedCollisionModule(size, "meta", eviction=LRU(), admission=admission)
    maps = ManagedCollisionCollection({"t": module}, configs)
    tables = (EmbeddingBagCollection if pooled else EmbeddingCollection)(configs, device=torch.device("meta"))
    kind = ManagedCollisionEmbeddingBagCollection if pooled else ManagedCollisionEmbeddingCollection
    return shard(kind(tables, maps, return_remapped_features=True), sharding)


def remapped(model, ids):
    return model(ones(t=ids))[1].values().tolist()


@on_ranks(2, 3)
def test_sharded_by_torchrec_it_spreads_even_ids_and_survives_a_checkpoint(tmp_path):
    model, ids = sharded(), [*range(-40, 40, 2), 2**63 - 1, -(2**63)]
    given = remapped(model, ids)
    assert everywhere(given) == [given] * dist.get_world_size()
    assert len(set(given)) == len(ids)
    assert {row * dist.get_world_size() // 120 for row in given} == set(range(dist.get_world_size()))
    expected = model(ones(t=ids))[0]["t"].values()
    save(tmp_path, model)
    model = sharded()
    load(tmp_path, model)
    assert remapped(model.eval(), ids[::-1]) == given[::-1]
    assert_close(model(ones(t=ids))[0]["t"].values(), expected)


@on_ranks(2)
def test_sharded_by_torchrec_a_reused_row_gets_new_weights():
    model = sharded(4, pooled=True)  # one usable row on each rank
    with torch.no_grad():
        seen = {tuple(model(ones(t=[id]))[0]["t"][0].tolist()) for id in range(12)}
    assert len(seen) > 2


def save_on_two(path):
    model = sharded()
    remapped(model, [1, 2, 3])
    save(path, model)


def load_on_three(path):
    model = sharded()
    before = model(ones(t=[5, 6]))[0]["t"].values().detach()
    with pytest.raises(ValueError, match="cannot be resharded"):
        load(path, model)
    assert_close(model.eval()(ones(t=[5, 6]))[0]["t"].values(), before)


def test_resharding_is_refused_and_nothing_changes(pool, tmp_path):
    pool.run(2, save_on_two, path=tmp_path)
    pool.run(3, load_on_three, path=tmp_path)


def test_a_load_that_leaves_the_map_out_keeps_its_ids_and_a_part_of_one_is_refused():
    module = ZCHManagedCollisionModule(10)
    given = rows(module, [5, 6, 7])
    module.load_state_dict({}, strict=False)
    with pytest.raises(ValueError, match=r"lacks its .*occupied"):
        module.load_state_dict({"ids": torch.zeros(10, dtype=torch.int64)}, strict=False)
    assert rows(module.eval(), [5, 6, 7]) == given


@on_ranks(2)
def test_sharded_by_torchrec_it_keeps_its_ids_through_a_load_of_weights_and_is_never_table_wise():
    model = sharded()
    given = remapped(model, [5, 6, 7])
    weights = {key: value for key, value in model.state_dict().items() if key.endswith("weight")}
    given += remapped(model, [8])  # the map has moved on since it was last saved
    model.load_state_dict(weights, strict=False)
    assert remapped(model.eval(), [5, 6, 7, 8]) == given
    with pytest.raises(ValueError, match="only row_wise"):
        sharded(sharding="table_wise")


def test_sightings_of_ids_without_rows_count_on_after_a_load():
    module, resumed = (ZCHManagedCollisionModule(10, admission=MinCount(3)) for _ in range(2))
    assert rows(module, [5, 5, 6]) == [9, 9, 9]
    resumed.load_state_dict(module.state_dict())
    resumed.validate_state()
    assert rows(resumed, [5, 6]) == rows(module, [5, 6]) == [0, 9]


@on_ranks(2, 3)
def test_sightings_count_on_after_a_sharded_load(tmp_path):
    model, resumed = (sharded(121, admission=MinCount(2)) for _ in range(2))
    ids = list(range(10 * dist.get_rank(), 10 * dist.get_rank() + 10))
    assert len(set(remapped(model, ids))) <= dist.get_world_size()  # each shard's row for misses
    save(tmp_path, model)
    load(tmp_path, resumed)
    assert len(set(remapped(resumed, ids))) == len(ids)


@pytest.mark.parametrize(
    "admissions", [(None, MinCount(2)), (MinCount(1), None), (MinCount(1, 99), MinCount(2))]
)
def test_a_checkpoint_with_other_counts_or_none_still_gives_its_ids(tmp_path, admissions):
    module, by_state, by_folder = (ZCHManagedCollisionModule(10, admission=admissions[n]) for n in (0, 1, 1))
    rows(module, [5, 6])
    by_state.load_state_dict(module.state_dict())
    save(tmp_path, module)
    load(tmp_path, by_folder)
    for loaded in (by_state, by_folder):
        loaded.validate_state()
        assert rows(loaded.eval(), [6, 5]) == [1, 0]


@pytest.mark.parametrize("eviction", [None, LRU()])
def test_an_averaged_model_follows_the_map_unless_it_evicts(eviction):
    configs = [EmbeddingBagConfig(10, 4, "t", feature_names=["t"])]
    maps = ManagedCollisionCollection({"t": ZCHManagedCollisionModule(10, eviction=eviction)}, configs)
    model = ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(configs), maps)
    average, features = torch.optim.swa_utils.AveragedModel(model), ones(t=[5, 6, 7])
    expected = model(features)[0].values()
    if eviction is None:
        average.update_parameters(model)
        assert expected.all() and torch.equal(average.eval()(features)[0].values(), expected)
    else:
        with pytest.raises(RuntimeError, match="cannot average"):
            average.update_parameters(model)
