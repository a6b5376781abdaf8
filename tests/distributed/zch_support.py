"""A small model of ZCH tables, its batches, and checks that replicas agree."""

import contextlib
import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import lowprec
from tests.distributed.ranks import WORLD, from_all

RANKS = range(WORLD)


def zch(capacity=64, kind=lowprec.ZCHEmbedding, **options):
    return kind(capacity, 4, **{"dtype": torch.float32, "init_range": (-1, 1), **options})


class Model(nn.Module):
    """It returns a loss that adds up over ids, so a batch may be split among ranks in any way."""

    def __init__(self, **tables):
        super().__init__()
        self.tables, self.head = nn.ModuleDict(tables), nn.Linear(4, 1)

    def forward(self, **ids):
        vectors = [self.look_up(self.tables[name], each) for name, each in ids.items()]
        return self.head(torch.cat([torch.zeros(0, 4), *vectors])).sin().sum()

    def look_up(self, table, ids):
        if isinstance(table, lowprec.ZCHEmbeddingBag | nn.EmbeddingBag):
            return table(ids.view(-1, 2))
        return table(ids)


def batch(rank, step, most=6, vocabulary=200):
    """Pairs of ids, in a number that differs by rank and is often none."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    size = 2 * int(torch.randint(most, (), generator=generator))
    return torch.randint(vocabulary, (size,), generator=generator)


def everyone(step, **options):
    return torch.cat([batch(rank, step, **options) for rank in RANKS])


def contents(model):
    state = {name: getattr(value, "stored", value) for name, value in model.state_dict().items()}
    return {name: value.contiguous().view(-1).view(torch.uint8).tolist() for name, value in state.items()}


def assert_identical(model):
    first, *others = from_all((contents(model), lowprec.get_rng_state(model)))
    for state, noise in others:
        assert state == first[0]
        assert all(torch.equal(words, first[1][name]) for name, words in noise.items())


def assert_close(model, alone):
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), atol=2e-5, rtol=1e-4)


def wrapped(model, **options):
    """Return the model under DDP, and a copy of it that no DDP knows of."""
    ddp = DDP(model, **options)
    return ddp, copy.deepcopy(model)


def sgd(model, **options):
    return lowprec.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, **options)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@contextlib.contextmanager
def traffic():
    """Yield a list of the bytes that each collective from Python sends to one peer. None may be sparse."""
    sizes = []

    def spy(name, place):
        def call(*args, **kwargs):
            assert args[place].layout == torch.strided
            is_cut = name == "all_to_all_single"  # its input has a part for each rank
            parts = args[3] if is_cut and args[3:] else [len(args[1]) // WORLD] if is_cut else None
            sizes.append(args[place].nbytes if parts is None else max(parts) * args[1][:1].nbytes)
            return real(*args, **kwargs)

        real = getattr(dist, name)
        return mock.patch.object(dist, name, call)

    with spy("all_gather", 1), spy("all_to_all_single", 1), spy("all_reduce", 0), spy("broadcast", 0):
        yield sizes
