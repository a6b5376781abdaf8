import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import lowprec
from tests.distributed.ranks import WORLD, from_all, on_every_rank
from tests.tensor.drift import (
    START,
    STORAGES,
    assert_follows,
    assert_stored,
    constant,
    converted,
    same_bits,
    table,
    ulp,
)

BF16 = torch.bfloat16


def assert_replicated(weight):
    first, *others = from_all(weight.stored)
    assert all(same_bits(first, other) for other in others)


def train(ddp, optimizer, rank, steps=12, rows=256):
    """Each rank reads its own rows, and the averaged gradient is 1 everywhere."""
    for _ in range(steps):
        optimizer.zero_grad()
        (ddp(torch.arange(rank, rows, WORLD)).sum() * WORLD).backward()
        optimizer.step()


@on_every_rank
def test_replicas_stay_identical_though_ranks_seed_torch_differently(rank, _):
    torch.manual_seed(rank)
    for storage, state_dtype, kind, sparse in [
        (BF16, torch.float32, torch.optim.SGD, False),
        (BF16, torch.float32, torch.optim.SGD, True),
        (torch.float16, BF16, torch.optim.Adam, False),
        (BF16, BF16, lowprec.optim.Adam, False),
    ]:
        module = table(sparse=sparse) if rank == 0 else nn.Embedding(256, 32, sparse=sparse)
        ddp = DDP(converted(module, storage, state_dtype=state_dtype), gradient_as_bucket_view=not sparse)
        if rank == 0:  # what one rank does alone must not set it apart
            ddp.to("cpu").state_dict()
            torch.zeros_like(module.weight.clone().add_(1)), torch.zeros_like(module.weight)
        train(ddp, kind(ddp.parameters(), lr=ulp(storage) / 5), rank)
        assert_stored(module.weight, storage)
        assert_replicated(module.weight)
        assert_follows(module.weight, START - 12 * ulp(storage) / 5, storage, 12)


@on_every_rank
def test_replicas_take_the_first_rank_s_weights_and_noise(rank, _):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 256))
    model[1].weight = model[0].weight
    first = from_all(converted(model, seed=rank)[0].weight.stored)[0]
    ddp = DDP(model)
    assert same_bits(model[0].weight, first)
    train(ddp, torch.optim.Adagrad(ddp.parameters(), lr=1e-3), rank, 3)
    assert not same_bits(model[0].weight, first)
    assert_replicated(model[0].weight)


@on_every_rank
def test_zero_redundancy_optimizer_broadcasts_rounded_weights(rank, _):
    ddp = DDP(converted(table()))
    train(ddp, ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, lr=ulp(BF16) / 5), rank)
    assert_replicated(ddp.module.weight)
    assert_follows(ddp.module.weight, START - 12 * ulp(BF16) / 5, BF16, 12)


@on_every_rank
def test_sparse_step_keeps_a_table_lazy(rank, _):
    for sparse in (True, False):
        ddp = DDP(converted(table(300, sparse=sparse)))
        lr = ulp(BF16) / 5
        optimizer = lowprec.optim.SGD(ddp.parameters(), lr=lr, weight_decay=1 / START, sparse_step=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*sparse_step")
            train(ddp, optimizer, rank)
        weight = ddp.module.weight
        assert_replicated(weight)
        assert (weight.stored[256:] == START).all()  # a dense step would have decayed these
        assert_follows(weight[:256], 2 * START * (1 - lr / START) ** 12 - START, BF16, 12)


@on_every_rank
def test_max_norm_rescales_a_row_on_every_rank_whichever_looked_it_up(rank, _):
    def by_all(values):
        return torch.cat(from_all(values))

    for storage, kind in [(BF16, nn.Embedding), (torch.int8, nn.EmbeddingBag)]:
        torch.manual_seed(rank)
        ddp = DDP(converted(kind(64, 32, max_norm=1.0), storage))
        weight, optimizer = ddp.module.weight, torch.optim.SGD(ddp.parameters(), lr=1e-3)
        for number in range(3):
            if rank == 1:  # an evaluation on one rank writes too
                with torch.no_grad():
                    for _ in range(20):
                        ddp.eval()(torch.tensor([[60 + number]]))
            optimizer.zero_grad()
            with ddp.train().no_sync():
                ddp(torch.tensor([[rank], [10]])).sum().backward()
            ddp(torch.arange(20, 20 + 2 * rank + number).view(-1, 1)).sum().backward()
            optimizer.step()
            assert len(by_all(weight.stored[None]).unique(dim=0)) == 1
        is_rescaled = weight[torch.arange(64)].norm(dim=1) < 1.1
        assert is_rescaled.nonzero().view(-1).tolist() == [*range(WORLD), 10, *range(20, 28), 60, 61, 62]


@on_every_rank
def test_a_backward_pass_that_the_reducer_is_told_of_by_hand_is_averaged(rank, _):
    """accelerate and torch's pipelines do this after a forward pass under ``no_sync``."""
    ddp = DDP(converted(table()))
    with ddp.no_sync():
        output = ddp(torch.tensor([rank]))
    ddp.reducer.prepare_for_backward([])
    output.sum().backward()
    assert ddp.module.weight.grad[: WORLD + 1, 0].tolist() == [1 / WORLD] * WORLD + [0]


@on_every_rank
def test_a_wrapped_model_is_left_as_it_was_and_a_copy_of_its_wrapper_syncs(rank, _):
    model = nn.Sequential(converted(table()))
    before = set(vars(model)), list(model.state_dict())
    ddp = copy.deepcopy(DDP(model))
    assert (set(vars(model)), list(model.state_dict())) == before and type(ddp) is DDP
    assert list(ddp.module.state_dict()) == before[1]
    ddp.forward(torch.tensor([rank])).sum().backward()
    assert ddp.module[0].weight.grad[:WORLD, 0].tolist() == [1 / WORLD] * WORLD
    assert model[0].weight.grad is None


class BareTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = converted(table(512)).weight

    def forward(self, ids):
        return nn.functional.embedding(ids, self.weight)


@on_every_rank
def test_sparse_step_on_a_weight_outside_any_embedding_warns_and_steps_densely(rank, _):
    ddp = DDP(BareTable())
    lr = ulp(BF16) / 5
    optimizer = lowprec.optim.SGD(ddp.parameters(), lr=lr, weight_decay=1 / START, sparse_step=True)
    with pytest.warns(UserWarning, match="takes dense steps"):
        train(ddp, optimizer, rank)
    weight = ddp.module.weight
    assert_replicated(weight)
    assert_follows(weight[256:], START * (1 - lr / START) ** 12, BF16, 12)
    assert_follows(weight[:256], 2 * START * (1 - lr / START) ** 12 - START, BF16, 12)


@on_every_rank
def test_reducing_a_row_gradient_by_hand_builds_it_and_the_ranks_agree(rank, _):
    module = converted(table())
    optimizer = lowprec.optim.SGD(module.parameters(), lr=ulp(BF16) / 5, sparse_step=True)
    for _ in range(12):
        optimizer.zero_grad()
        module(torch.arange(rank, 256, WORLD)).sum().backward()
        with pytest.warns(UserWarning, match="this step is dense"):
            dist.all_reduce(module.weight.grad)
        optimizer.step()
    assert_replicated(module.weight)
    assert_follows(module.weight, START - 12 * ulp(BF16) / 5, BF16, 12)


@on_every_rank
def test_zch_table_with_fixed_ids_trains_identically_on_every_rank(rank, _):
    torch.manual_seed(rank)
    module = lowprec.ZCHEmbedding(256, 32)
    module.import_rows(torch.arange(256), torch.full((256, 32), START))
    ddp = DDP(module.eval())
    train(ddp, torch.optim.SGD(ddp.parameters(), lr=ulp(BF16) / 5), rank)
    assert_replicated(module.weight)
    assert_follows(module.weight, START - 12 * ulp(BF16) / 5, BF16, 12)


@on_every_rank
def test_collectives_write_through_to_the_storage(rank, _):
    for storage in STORAGES:
        weight = constant(64, 64, storage=storage).add_(ulp(storage) * 9 * (rank == 1))
        dist.all_reduce(weight, dist.ReduceOp.SUM, async_op=True).wait()
        assert_replicated(weight)
        assert_follows(weight / WORLD, START + ulp(storage) * 9 / WORLD, storage, 1)

    # The other ranks need not know that this one stores 16 bits.
    for holder in (0, 1):
        tensor = (constant(4) if rank == holder else torch.empty(4)).fill_(rank + 1)
        dist.broadcast(tensor, 0)
        assert tensor.tolist() == [1] * 4
    parts = constant(WORLD, 2)
    dist.all_gather(list(parts), constant(2).fill_(rank))
    assert parts.stored[:, 0].tolist() == list(range(WORLD))
    with pytest.raises(NotImplementedError, match="use a plain tensor, then copy_ it"):
        dist.irecv(parts, (rank + 1) % WORLD)
