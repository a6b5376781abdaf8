"""Small models and batches for the tests on the stand-in device."""

from dataclasses import replace
from functools import partial

import torch
from torchao.quantization import quantize_

import lowprec
from lowprec import optim
from tests.cuda.stand_in import NAME

DEVICE = f"{NAME}:0"
ROWS = 11

OPTIMIZERS = {
    "sgd": partial(optim.SGD, momentum=0.5, dampening=0.25),
    "adagrad": partial(optim.Adagrad, lr_decay=0.5, state_dtype=torch.bfloat16),
    "adamw": partial(optim.AdamW, weight_decay=0.125),
}


def configs(widths, rows=ROWS, averages=True, **options):
    """Return a table for each width, with a feature each. Every other one ``averages``."""
    from torchrec import EmbeddingBagConfig, PoolingType

    kinds = PoolingType.SUM, PoolingType.MEAN
    return [
        EmbeddingBagConfig(
            rows, width, f"t{n}", feature_names=[f"f{n}"], pooling=kinds[n % 2 * averages], **options
        )
        for n, width in enumerate(widths)
    ]


def converted(tables, dtypes=(torch.bfloat16,), **options):
    from torchrec import EmbeddingBagCollection

    model = EmbeddingBagCollection(
        [replace(table, data_type=type(table.data_type).FP32) for table in tables], **options
    )
    for n, table in enumerate(model.embedding_bags.values()):
        config = lowprec.stochastic_rounding_config(dtypes[n % len(dtypes)], seed=1)
        quantize_(model, config, lambda m, _: m is table)  # noqa: B023
    return model


def hashed(tables, device, eviction, **options):
    from lowprec.torchrec import ZCHEmbeddingBagCollection

    admission = lowprec.zch.MinCount(1, counters=400)
    return ZCHEmbeddingBagCollection(
        tables, device=device, eviction=eviction, admission=admission, seed=1, **options
    )


def features(count, size, seed=0, most=ROWS, is_weighted=False):
    """Return ``size`` ids for each feature, in three bags."""
    from torchrec import KeyedJaggedTensor

    chance = torch.Generator().manual_seed(seed)
    first = torch.randint(size, (count,), generator=chance)
    lengths = torch.stack([first, first * 0, size - first], 1).view(-1)
    ids = torch.randint(most, (count * size,), generator=chance)
    weights = torch.rand(len(ids), generator=chance) if is_weighted else None
    return KeyedJaggedTensor([f"f{n}" for n in range(count)], ids, weights, lengths).sync()


def assorted(count):
    """Return tables of five widths and three formats, with two features each, in no order."""
    from torchrec import DataType

    tables = configs([(8, 12, 64, 3, 300)[n % 5] for n in range(count)], averages=False)
    for n, table in enumerate(tables):
        table.feature_names = [f"f{2 * count - 1 - n}", f"f{n}"]
        table.data_type = (DataType.BF16, DataType.INT8, DataType.FP16)[n % 3]
    return tables


def train(model, optimizer, batches):
    for given in batches:
        optimizer.zero_grad()
        model(given).values().square().sum().backward()
        optimizer.step()


def held(model, optimizer):
    """Return the model's state and the optimizer's, on the CPU."""
    states = [
        {
            name: int(value) if name == "step" else value
            for name, value in state.items()
            if name != "noise_offset"
        }
        for state in optimizer.state_dict()["state"].values()
    ]
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, torch.Tensor.cpu, [dict(model.state_dict()), states]
    )


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
