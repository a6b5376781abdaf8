"""Train a torchrec model whose tables are sharded, on a ratings file or a synthetic stream.

    torchrun --nproc-per-node 2 examples/sharded_training.py [RATINGS] [--save DIR] [--load DIR]

It makes one pass in time order, and scores each batch before it trains on it. A run that is stopped
with ``--stop-at`` and saved can go on from ``--load`` on any number of ranks.
"""

import argparse
import gc
import logging
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import lowprec.torchrec
from lowprec.bench import DataError, Events, read, synthetic

FEATURES = ["user", "item"]


class FactorModel(nn.Module):
    """Plain torchrec, with nothing of lowprec's in it. Its tables are far too large to allocate."""

    def __init__(self) -> None:
        super().__init__()
        configs = [EmbeddingBagConfig(2**50, 16, name, use_virtual_table=True) for name in FEATURES]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        vectors = self.tables(features)
        user, item = vectors["user"], vectors["item"]  # the first column of each is its bias
        return self.bias + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ratings", nargs="?", help="a MovieLens or MovieTweetings file")
    parser.add_argument("--capacity", type=int, default=100_000, help="rows in each table, over all ranks")
    parser.add_argument("--batch-size", type=int, default=1024, help="events in a step, over all ranks")
    parser.add_argument("--stop-at", type=int, help="the number of events to stop at")
    parser.add_argument("--save", metavar="DIR")
    parser.add_argument("--load", metavar="DIR")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error(f"start it with torchrun: torchrun --nproc-per-node 2 {__file__}")
    try:
        events = read(options.ratings) if options.ratings else synthetic()
    except DataError as error:
        parser.error(str(error))

    # torch logs a harmless warning about a call that torchrec makes.
    logging.getLogger("torch.fx._symbolic_trace").addFilter(lambda record: "is_fx_tracing" not in record.msg)

    dist.init_process_group("gloo")
    train(events, options)
    gc.collect()  # the model holds the group, whose threads must end before Python does
    dist.destroy_process_group()


def train(events: Events, options: argparse.Namespace) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    say = print if rank == 0 else lambda *_: None
    ids = torch.from_numpy(np.stack([events.ids(name) for name in events.features[:2]]))
    labels = torch.from_numpy(events.labels).float()
    say(f"{len(events):,} events from {options.ratings or 'the synthetic stream'}, on {size} ranks")

    model = lowprec.torchrec.adapt(
        FactorModel(),
        options.capacity,
        dtype=torch.bfloat16,
        eviction=lowprec.zch.LRU(),
        device="meta",
        seed=0,
    )
    model = lowprec.torchrec.shard(model)
    optimizer = lowprec.optim.RowwiseAdagrad(model.parameters(), lr=0.05, sparse_step=True)
    position = lowprec.load(options.load, model, optimizer) if options.load else 0

    end, losses = min(options.stop_at or len(events), len(events)), []
    while position < end:
        count = min(options.batch_size, end - position)
        own = torch.arange(position, position + count)[rank::size]  # short or even empty at the end
        lengths = torch.ones(len(FEATURES) * len(own), dtype=torch.int32)
        logits = model(KeyedJaggedTensor(FEATURES, ids[:, own].reshape(-1), lengths=lengths))
        loss = F.binary_cross_entropy_with_logits(logits, labels[own], reduction="sum")
        optimizer.zero_grad()
        (loss * size / count).backward()  # gradients are averaged over ranks, so this is the batch's mean
        optimizer.step()
        position += count
        losses.append([loss.item(), len(own)])
        if len(losses) == 50 or position == end:
            totals, losses = torch.tensor(losses).sum(0), []
            dist.all_reduce(totals)
            say(f"{position:>9,} events  log loss {totals[0] / totals[1]:.4f}")

    for name, table in model.module.tables.embedding_bags.items():
        counts = [None] * size
        dist.all_gather_object(counts, table.num_ids)
        say(f"{name}: {counts} ids on each rank")
    if options.save:
        lowprec.save(options.save, model, optimizer, extra=position)
        say(f"saved to {options.save}")


if __name__ == "__main__":
    main()
