"""Small configs, batches and models that the tests share."""

import random

import torch
import torch.distributed as dist
from torch import nn
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType

import lowprec
from lowprec.tables.zch_table import table_of

FEATURES = ["user", "seen", "bought"]
WIDE_IDS = [-(2**63), -1, 0, 2**63 - 1, *range(-(2**50), 2**50, 2**46 + 1)]


def bag_configs(rows=101, data_type=DataType.BF16, pooling=PoolingType.SUM):
    """Two features share "films", and the feature "seen" has two tables."""
    return [
        EmbeddingBagConfig(rows, 8, "films", data_type, ["seen", "bought"], pooling=pooling),
        EmbeddingBagConfig(rows, 4, "users", data_type, ["user", "seen"]),
    ]


def sequence_configs(rows=101, data_type=DataType.BF16):
    return [
        EmbeddingConfig(rows, 8, "films", data_type, ["seen", "bought"]),
        EmbeddingConfig(rows, 8, "users", data_type, ["user", "seen"]),
    ]


def examples(count, seed, ids=WIDE_IDS, longest=4):
    """Return, for each example, each feature's bag of (id, weight). Some bags are empty."""
    draw = random.Random(seed)
    return [
        {
            f: [(draw.choice(ids), draw.uniform(-2, 2)) for _ in range(draw.randint(0, longest))]
            for f in FEATURES
        }
        for _ in range(count)
    ]


def jagged(batch, keys=FEATURES, learned=False):
    bags = [example[key] for key in keys for example in batch]
    return KeyedJaggedTensor(
        list(keys),
        torch.tensor([id for bag in bags for id, _ in bag], dtype=torch.int64),
        torch.tensor([weight for bag in bags for _, weight in bag], requires_grad=learned),
        torch.tensor([len(bag) for bag in bags], dtype=torch.int32),
    )


def ones(**ids):
    """Return an input in which each feature has one id in each bag."""
    values = torch.tensor([id for own in ids.values() for id in own], dtype=torch.int64)
    return KeyedJaggedTensor(list(ids), values, lengths=torch.ones_like(values))


def vectors(output):
    """Return a collection's output as a dict of plain tensors."""
    output = output.wait() if hasattr(output, "wait") else output
    return {k: v.values() for k, v in output.items()} if isinstance(output, dict) else output.to_dict()


def loss_of(output):
    """A loss that adds up over examples, and whose gradient differs between columns and rows."""
    return sum(((v + 0.3) ** 2 * torch.arange(1, v.shape[1] + 1)).sum() for v in vectors(output).values())


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.head = tables, nn.Linear(4, 1)

    def forward(self, features):
        output = self.tables(features)
        return loss_of(output) + self.head(vectors(output)["user"][:, :4]).square().sum()


def everywhere(value):
    values = [value]
    if dist.is_initialized():
        values *= dist.get_world_size()
        dist.all_gather_object(values, value)
    return values


def by_id(table, values):
    """Return a dict from id to its row of ``values``, over all the shards of a table of any kind."""
    if hasattr(table, "export_rows"):
        index = table_of(table).index
        rows = index.occupied().nonzero().view(-1)
        ids = index.ids_of(rows).tolist()
    elif hasattr(table, "_layout"):
        ids = [i for s in table._layout.spans_of(dist.get_rank()) for i in range(s.start, s.start + s.size)]
        rows = torch.arange(len(ids))
    else:
        ids, rows = range(len(table.weight)), torch.arange(len(table.weight))
    own = dict(zip(ids, values.detach().to_dense()[rows].tolist() if len(ids) else [], strict=True))
    if not hasattr(table, "_layout"):
        return own
    parts = everywhere(own)
    joined = {id: row for part in parts for id, row in part.items()}
    assert len(joined) == sum(map(len, parts)), "an id has two owners"
    return joined


def assert_same_by_id(actual, expected, scale=1.0):
    assert actual.keys() == expected.keys()
    actual, expected = (torch.tensor([rows[id] for id in expected]) for rows in (actual, expected))
    torch.testing.assert_close(actual * scale, expected, rtol=1e-4, atol=1e-4)


class Remembering(nn.Module):
    """A table, and a ``value`` that is saved as extra state."""

    def __init__(self, value):
        super().__init__()
        self.table, self.value = lowprec.ZCHEmbedding(4, 2), value

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, value):
        self.value = value
