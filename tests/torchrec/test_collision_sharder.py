import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection

from lowprec.torchrec import ZCHManagedCollisionModule, shard
from tests.torchrec.collisions import by_torchrec
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import WIDE_IDS, examples, jagged, ones, vectors

KEYS = ["user", "seen", "bought"]


def collection(is_weighted=True):
    configs = [
        EmbeddingBagConfig(300, 4, "films", feature_names=["bought"]),
        EmbeddingBagConfig(300, 8, "users", feature_names=["user"]),
    ]
    maps = {config.name: ZCHManagedCollisionModule(300) for config in configs}
    return ManagedCollisionEmbeddingBagCollection(
        EmbeddingBagCollection(configs, is_weighted), ManagedCollisionCollection(maps, configs)
    )


def each_id(model):
    """Return each feature's vector for each id."""
    features = ones(**dict.fromkeys(KEYS, WIDE_IDS))
    values = features.values()
    output, _ = model(KeyedJaggedTensor(KEYS, values, torch.ones(len(values)), features.lengths()))
    return {key: dict(zip(WIDE_IDS, found.detach(), strict=True)) for key, found in vectors(output).items()}


@on_ranks(1, 2)
def test_a_sharded_bag_is_the_weighted_sum_of_its_ids_vectors():
    model, batch = shard(collection()), examples(6, dist.get_rank())
    found, output = each_id(model), vectors(model(jagged(batch, KEYS))[0])
    for key, own in found.items():
        sums = [sum((w * own[id] for id, w in example[key]), 0 * own[0]) for example in batch]
        assert all(vector.any() for vector in own.values())
        assert_close(output[key], torch.stack(sums))


@on_ranks(2)
def test_weights_do_not_change_which_row_an_id_has():
    """Release 0.2 sharded a weighted collection as it does any other, and its checkpoints rely on that."""
    plain, weighted = shard(collection(is_weighted=False)), shard(collection())
    expected = each_id(plain)
    weighted.load_state_dict(plain.state_dict())
    assert_close(each_id(weighted.eval()), expected)


@on_ranks(2)
def test_weights_that_would_be_dropped_or_get_no_gradient_are_refused():
    with pytest.raises(ValueError, match=r"drop the per-sample weights.*get_sharders"):
        by_torchrec(collection(), ["films", "users"])
    with pytest.raises(ValueError, match="require a gradient"):
        shard(collection())(jagged(examples(6, 0), KEYS, learned=True))
