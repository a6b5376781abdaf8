"""Weights of 8 and 4 bits under DDP, FSDP2 and DTensor."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import WORLD, from_all, mesh, on_every_rank
from tests.tensor.test_scaled import assert_within_a_step, converted, values


@on_every_rank
def test_replicas_take_the_first_ranks_bits_and_keep_in_step(rank, _):
    for dtype, sparse in [(torch.int8, False), (torch.int4, True)]:
        torch.manual_seed(rank)
        module = converted(dtype, 40, sparse=sparse)
        with torch.no_grad():
            module.weight.add_(torch.randn(40, 7))
        first = from_all(module.weight.stored.clone())[0]
        ddp = DistributedDataParallel(module)
        assert torch.equal(module.weight.stored, first)
        expected = values(module.weight)
        expected[:WORLD] -= torch.arange(7) / WORLD
        (ddp(torch.tensor([rank])) * torch.arange(7)).sum().backward()
        torch.optim.SGD(ddp.parameters(), lr=1).step()
        assert_within_a_step(module.weight, expected)
        assert all(torch.equal(other, module.weight.stored) for other in from_all(module.weight.stored))


@on_every_rank
def test_fsdp_and_dtensor_are_refused_by_name(rank, _):
    with pytest.raises(NotImplementedError, match=r"cannot shard a weight stored as torch\.int8"):
        fully_shard(converted(torch.int8), mesh=mesh(WORLD))
    for dim in (0, 1):
        with pytest.raises(NotImplementedError, match=r"cannot shard a weight stored as torch\.int4"):
            distribute_tensor(converted(torch.int4, 12, 8).weight, mesh(WORLD), [Shard(dim)])
