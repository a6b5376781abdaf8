import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lowprec import ZCHEmbedding, freeze
from lowprec.distributed.owners import shards_of

SAVED = Path(__file__).parents[1] / "saved"


def delta(shard, log, number, ids, value):
    """What shard 0 or 1 of two would send, if all its vectors held ``value``."""
    own = ids[shards_of(ids, 2) == shard]
    numbers = {"delta_version": 2, "shard": [shard, 2], "position": [log, number]}
    rows = {"ids": own, "vectors": torch.full((len(own), 8), float(value)), "evicted": own[:0]}
    return {name: torch.tensor(each) for name, each in numbers.items()} | rows


def test_a_lookup_or_a_freeze_during_updates_sees_whole_deltas():
    ids, table, is_done = torch.arange(2000), ZCHEmbedding(2000, 8).eval(), threading.Event()
    owners = shards_of(ids, 2)

    def send(value):  # every third is the base of a new log
        for shard in (0, 1):
            table.apply_delta(delta(shard, 1 + value // 3, value % 3, ids, 1 + value))

    def watch(prepare):
        with torch.no_grad():
            while True:
                vectors = prepare(table)(ids)
                assert all(len(vectors[owners == shard].unique()) == 1 for shard in (0, 1)) and vectors.all()
                if is_done.is_set():
                    return

    send(0)
    with ThreadPoolExecutor() as threads:
        watchers = [threads.submit(watch, prepare) for prepare in (lambda table: table, freeze)]
        try:
            for value in range(1, 30):
                send(value)
        finally:
            is_done.set()
    for watcher in watchers:
        watcher.result()


@pytest.mark.parametrize("shard", [[2, 2], [-2, 2], [-1, 0], [0, 2**40]])
def test_a_delta_from_no_possible_shard_is_refused(shard):
    with pytest.raises(ValueError, match="damaged"):
        ZCHEmbedding(9, 8).apply_delta(delta(0, 1, 0, torch.arange(4), 1) | {"shard": torch.tensor(shard)})


@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_saved_examples_apply(is_resumed):
    """They come from two ranks, whose table held each id's number in its vector, and then its negative."""
    table = ZCHEmbedding(20, 4).eval()
    if is_resumed:
        table.load(SAVED / "table_following_shards.safetensors")
    for name in () if is_resumed else ("shard_0_delta_0", "shard_1_delta_0"):
        table.apply_delta(SAVED / f"{name}.safetensors")
    assert table(torch.arange(10))[:, 0].tolist() == list(range(10))
    table.apply_delta(path := SAVED / "shard_1_delta_1.safetensors")
    changed = load_file(path)["ids"].tolist()
    assert changed and table(torch.arange(10))[:, 0].tolist() == [
        -i if i in changed else i for i in range(10)
    ]
