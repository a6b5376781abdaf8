"""``lowprec.optim`` on sharded parameters."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from lowprec import get_rng_state, optim, set_rng_state
from tests.distributed.ranks import WORLD, from_all, mesh, on_every_rank
from tests.distributed.test_shards import assert_independent, local, train, whole
from tests.tensor.drift import assert_follows, assert_stored, converted, same_bits, table, ulp

BF16 = torch.bfloat16


@on_every_rank
def test_uneven_and_empty_shards_follow_fp32_and_plain_ones_match_it(rank, _):
    for kind in (optim.Adam, optim.RowwiseAdagrad):
        ours = fully_shard(converted(table(5, 4099), state_dtype=BF16), mesh=mesh(WORLD))
        plain, single = fully_shard(table(5, 4099), mesh=mesh(WORLD)), table(5, 4099)
        for module in (single, plain, ours):
            optimizer = kind(module.parameters(), lr=ulp(BF16) / 4)
            train(module, optimizer, 5, 8)
        assert_stored(local(ours.weight))
        for value in optimizer.state[ours.weight].values():
            if torch.is_tensor(value):
                assert (len(value), len(local(value)), value.dtype) == (5, [2, 2, 1, 0][rank], BF16)
        torch.testing.assert_close(plain.weight.full_tensor(), single.weight)
        assert_follows(ours.weight.full_tensor(), single.weight, BF16, 8)


@on_every_rank
def test_replicas_agree_and_shards_are_independent(rank, _):
    module = fully_shard(converted(table()), mesh=mesh(2, 2))
    train(module, optim.SGD(module.parameters(), lr=ulp(BF16) / 2), 256, 1)
    shards = from_all(local(module.weight).stored)
    assert same_bits(shards[rank], shards[rank % 2])
    assert_independent(shards[:2])


@on_every_rank
def test_rowwise_state_refuses_split_rows(rank, _):
    module = parallelize_module(converted(table()), mesh(WORLD), ColwiseParallel())
    with pytest.raises(ValueError, match="needs whole rows"):
        train(module, optim.RowwiseAdagrad(module.parameters()), 256, 1)


@on_every_rank
def test_checkpoint_resumes_exactly(rank, folder):
    def start(kind):
        module = fully_shard(converted(nn.Embedding(5, 1024), state_dtype=BF16), mesh=mesh(WORLD))
        return module, kind(module.parameters())

    def state_of(module, optimizer):
        weights, state = get_state_dict(module, optimizer)
        return {"model": weights, "optimizer": state, "noise": get_rng_state(module)}

    for kind in (optim.Adam, optim.RowwiseAdagrad):
        module, optimizer = start(kind)
        train(module, optimizer, 5, 3)
        dcp.save(state_of(module, optimizer), checkpoint_id=folder / kind.__name__)
        train(module, optimizer, 5, 3)

        resumed, optimizer = start(kind)
        state = state_of(resumed, optimizer)
        dcp.load(state, checkpoint_id=folder / kind.__name__)
        set_state_dict(
            resumed, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        set_rng_state(resumed, state["noise"])
        train(resumed, optimizer, 5, 3)
        assert same_bits(whole(resumed.weight), whole(module.weight))
