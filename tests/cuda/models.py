"""Small models and batches for the tests on the stand-in device."""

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


def converted(widths, dtypes=None):
    from torchrec import EmbeddingBagCollection

    model = EmbeddingBagCollection(configs(widths))
    for table, dtype in zip(
        model.embedding_bags.values(), dtypes or [torch.bfloat16] * len(widths), strict=True
    ):
        quantize_(model, lowprec.stochastic_rounding_config(dtype, seed=1), lambda m, _: m is table)  # noqa: B023
    return model


def hashed(widths, device, eviction):
    from lowprec.torchrec import ZCHEmbeddingBagCollection

    options = {"eviction": eviction, "admission": lowprec.zch.MinCount(1, counters=400), "seed": 1}
    return ZCHEmbeddingBagCollection(configs(widths), device=device, **options)


def features(count, size, seed=0, most=ROWS):
    """Return ``size`` ids for each feature, in three bags."""
    from torchrec import KeyedJaggedTensor

    chance = torch.Generator().manual_seed(seed)
    first = torch.randint(size, (count,), generator=chance)
    lengths = torch.stack([first, first * 0, size - first], 1).view(-1)
    ids = torch.randint(most, (count * size,), generator=chance)
    return KeyedJaggedTensor([f"f{n}" for n in range(count)], ids, lengths=lengths).sync()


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
