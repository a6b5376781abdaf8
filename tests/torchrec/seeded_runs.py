"""Seeded training runs, each reduced to a digest. ``python -m tests.torchrec.seeded_runs`` prints them.

They use only the API of 0.1.0, and no arithmetic but lowprec's own, so any processor gets the same bits.
"""

import hashlib
import json
import random
import warnings
from functools import partial

import torch
from torchao.quantization import quantize_
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)

import lowprec
from lowprec.torchrec import ZCHEmbeddingBagCollection, ZCHEmbeddingCollection
from lowprec.zch import LFU, LRU, TTL, MinCount, Probability

FEATURES = ["c", "a1", "b", "unused", "a2", "d1", "d2", "e"]
TABLES = {"a": ["a2", "a1"], "b": ["b"], "c": ["c"], "d": ["d1", "d2"], "e": ["e"]}
ROWWISE = partial(lowprec.optim.RowwiseAdagrad, lr=0.1, sparse_step=True)
POLICIES = {
    "eviction": {"a": LRU(), "b": LFU(2), "c": TTL(2), "d": LRU()},
    "admission": {"b": MinCount(2, counters=900), "d": Probability(0.6)},
    "on_miss": {"d": "fallback"},
}


def bag_configs(rows, weighted=False):
    forms = [(17, "BF16"), (64, "BF16"), (5, "FP16"), (17, "FP32"), (5, "BF16")]
    return [
        EmbeddingBagConfig(
            rows,
            width,
            name,
            DataType[kind],
            features,
            pooling=PoolingType.MEAN if name in "ac" and not weighted else PoolingType.SUM,
        )
        for (name, features), (width, kind) in zip(TABLES.items(), forms, strict=True)
    ]


def sequence_configs(rows):
    return [EmbeddingConfig(rows, 17, name, DataType.BF16, features) for name, features in TABLES.items()]


def exact(chance, *shape):
    count = torch.Size(shape).numel()
    return torch.tensor([chance.randint(-999, 999) / 7 for _ in range(count)]).view(shape)


def converted(collection):
    collection.float()
    for weight in collection.parameters():
        weight.data = exact(random.Random(1), *weight.shape) / 64
    quantize_(collection, lowprec.stochastic_rounding_config(seed=4))
    return collection


def by_feature(model, outputs, grads):
    """Sum each feature's dense gradient first, as 0.1.0 did."""
    weights = list(model.parameters())
    for weight, grad in zip(weights, torch.autograd.grad(outputs, weights, grads), strict=True):
        weight.grad = grad


def run(build, optimize=ROWWISE, weighted=False, ids=400, bags=24, micro_batches=1, backward=None):
    model, chance, digest = build(), random.Random(0), hashlib.sha256()
    optimizer = optimize(model.parameters())

    def take(tensor):
        digest.update(bytes(tensor.detach().clone().reshape(-1).view(torch.uint8).numpy()))

    for _ in range(12):
        optimizer.zero_grad()
        for _ in range(micro_batches):
            lengths = [chance.choice([0, 1, 1, 2, 5]) for _ in range(len(FEATURES) * bags)]
            values = [chance.randrange(chance.randint(1, ids)) for _ in range(sum(lengths))]
            weights = exact(chance, len(values)) if weighted else None
            result = model(KeyedJaggedTensor(FEATURES, torch.tensor(values), weights, torch.tensor(lengths)))
            outputs = [
                each.values() for each in ([result] if isinstance(result, KeyedTensor) else result.values())
            ]
            grads = [exact(chance, *output.shape) for output in outputs]
            if backward is None:
                torch.autograd.backward(outputs, grads)
            else:
                backward(model, outputs, grads)
            for output in outputs:
                take(output)
        optimizer.step()

    for table in model.modules():
        if weights := list(table.parameters(recurse=False)):
            state = table.state_dict()
            rows = state.get("occupied", slice(None))  # a free row holds whatever it likes
            take(state.pop("vectors" if "ids" in state else "weight")[rows])
            if state.pop("last_digest", None) is not None:  # the first release had none, and format 1
                state["format_version"] = torch.tensor(1)
            state.pop("start", None)
            for _, value in sorted(state.items()):
                take(value)
            for _, value in sorted(optimizer.state[weights[0]].items()):
                take(value[rows] if torch.is_tensor(value) else torch.tensor(value))
    for stream in lowprec.get_rng_state(model).values():
        take(stream)
    return digest.hexdigest()[:16]


def zch_bags(rows=120, weighted=False, **options):
    return partial(ZCHEmbeddingBagCollection, bag_configs(rows, weighted), weighted, seed=3, **options)


def stock_bags():
    return converted(EmbeddingBagCollection(bag_configs(400)))


RUNS = {
    "mixed policies": partial(run, zch_bags(**POLICIES)),
    "large batches": partial(run, zch_bags(5000, **POLICIES), ids=30_000, bags=700),
    "accumulation": partial(run, zch_bags(**POLICIES), micro_batches=3),
    "weights": partial(run, zch_bags(weighted=True, **POLICIES), weighted=True),
    "dense steps": partial(run, zch_bags(**POLICIES), partial(lowprec.optim.SGD, lr=0.01, momentum=0.5)),
    "a TTL for each feature": partial(run, zch_bags(eviction={"a": TTL({"a1": 1, "a2": 3}), "b": LRU()})),
    "sequences, Adam, bf16 state": partial(
        run,
        partial(ZCHEmbeddingCollection, sequence_configs(120), seed=3, **POLICIES),
        partial(lowprec.optim.AdamW, state_dtype=torch.bfloat16, sparse_step=True),
    ),
    "converted bags": partial(run, stock_bags),
    "converted bags, dense steps": partial(
        run, stock_bags, partial(lowprec.optim.SGD, lr=0.01, momentum=0.5), backward=by_feature
    ),
    "converted sequences": partial(run, lambda: converted(EmbeddingCollection(sequence_configs(400)))),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps({name: each() for name, each in RUNS.items()}, indent=2))
