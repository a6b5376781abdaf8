"""FSDP2, DTensor and ``torch.distributed.checkpoint``."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import lowprec
from lowprec import SRTensor, dequantize_, get_rng_state, set_rng_state
from tests.distributed.ranks import WORLD, from_all, mesh, on_every_rank
from tests.io.test_averaging import UPDATES
from tests.tensor.drift import (
    START,
    STORAGES,
    assert_follows,
    assert_stored,
    constant,
    converted,
    op_by_op,
    same_bits,
    table,
    ulp,
)

BF16 = torch.bfloat16


def local(tensor):
    return tensor.detach().to_local()


def whole(tensor, storage=BF16):
    return tensor.full_tensor().to(storage)


def train(model, optimizer, rows, steps):
    """Every rank reads every row, so the gradient is 1 however the model is sharded."""
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(rows)).sum().backward()
        optimizer.step()


def assert_independent(shards):
    """Check shards that each took one step half way to the next value."""
    for a, b in itertools.combinations([shard.reshape(-1) for shard in shards if shard.numel()], 2):
        count = min(len(a), len(b))
        assert abs((a[:count] == b[:count]).double().mean() - 0.5) < 5 * 0.5 / count**0.5


@on_every_rank
def test_fsdp_keeps_16_bit_shards_and_gives_the_bits_of_the_unsharded_table(rank, _):
    for rows, lengths, storage, kind, options in [
        (8, [2, 2, 2, 2], BF16, torch.optim.SGD, {"momentum": 0.5}),
        (7, [2, 2, 2, 1], torch.float16, torch.optim.Adam, {"foreach": True}),
        (5, [2, 2, 1, 0], BF16, torch.optim.AdamW, {"fused": True}),
        (1, [1, 0, 0, 0], BF16, torch.optim.Adagrad, {}),
    ]:
        sharded, single = (converted(table(rows, 4099), storage, state_dtype=BF16) for _ in range(2))
        fully_shard(sharded, mesh=mesh(WORLD))
        plain = table(rows, 4099)
        for module in (single, plain, sharded):
            own = op_by_op(kind) if module is single else kind
            optimizer = own(module.parameters(), lr=ulp(storage) / 4, **options)
            train(module, optimizer, rows, 8)
        assert_stored(local(sharded.weight), storage)
        assert local(sharded.weight).nbytes == lengths[rank] * 4099 * 2
        for value in optimizer.state[sharded.weight].values():
            if value.dim():
                assert_stored(local(value))
        assert same_bits(whole(sharded.weight, storage), single.weight)
        assert_follows(sharded.weight.full_tensor(), plain.weight, storage, 16)
        torch.testing.assert_close(get_rng_state(sharded), get_rng_state(single))


@on_every_rank
def test_fsdp_gathers_16_bits_beside_fp32_layers_and_matches_the_unsharded_model(rank, _):
    for dtype, placement in [(None, Shard(0)), (BF16, Shard(0)), (None, Shard(1))]:
        model = nn.Sequential(nn.Embedding(9, 12), nn.Linear(12, 12), nn.Linear(12, 9, bias=False))
        model[2].weight = model[0].weight
        single = copy.deepcopy(converted(model)).to(dtype)
        model[0].register_forward_pre_hook(lambda module, _: assert_stored(module.weight))
        fully_shard(
            model,
            mesh=mesh(WORLD),
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(dtype, torch.float32),
            shard_placement_fn=lambda p, placement=placement: placement if p.dim() == 2 else None,
        )
        for _ in range(2):
            outputs = [each(torch.arange(9)) for each in (model, single)]
            torch.testing.assert_close(*outputs)
            for each, output in zip((model, single), outputs, strict=True):
                each.zero_grad()
                output.square().sum().backward()
            torch.testing.assert_close(whole(model[0].weight.grad, dtype), single[0].weight.grad)
        assert [value.dtype for value in model.state_dict().values()] == [BF16, *[torch.float32] * 2, BF16]


@on_every_rank
def test_fsdp_model_from_the_meta_device_stays_converted_through_casts(rank, _):
    with torch.device("meta"):
        module = converted(table(7, 1024))
    fully_shard(module, mesh=mesh(WORLD)).to_empty(device="cpu").double().float()
    nn.init.constant_(module.weight, START)
    train(module, torch.optim.SGD(module.parameters(), lr=ulp(BF16) / 2), 7, 1)
    assert_stored(local(module.weight))
    assert_independent(from_all(local(module.weight).stored))
    with pytest.raises(TypeError, match="weight is sharded"):
        dequantize_(module)
    with pytest.raises(TypeError, match="convert the model before sharding"):
        converted(fully_shard(table(), mesh=mesh(WORLD)))


@on_every_rank
def test_resharding_to_fewer_ranks_needs_the_table_in_a_group_of_its_own(rank, _):
    for has_own_group in (True, False):
        model = converted(nn.Sequential(table(), nn.Linear(32, 4)))
        if has_own_group:
            fully_shard(model[0], mesh=mesh(WORLD))
        fully_shard(model, mesh=mesh(WORLD), reshard_after_forward=2)
        with contextlib.nullcontext() if has_own_group else pytest.raises(NotImplementedError):
            train(model, torch.optim.SGD(model.parameters()), 256, 1)
            assert_stored(local(model[0].weight))


@on_every_rank
def test_zch_table_refuses_to_train_under_fsdp(rank, _):
    model = fully_shard(nn.Sequential(lowprec.ZCHEmbedding(64, 8), nn.Linear(8, 1)), mesh=mesh(WORLD))
    with pytest.raises(RuntimeError, match=r"FSDP.*lowprec\.torchrec\.shard"):
        model(torch.tensor([rank]))
    assert model[0].num_ids == 0


@on_every_rank
def test_hybrid_sharding_keeps_replicas_identical_and_shards_independent(rank, _):
    module = fully_shard(converted(table()), mesh=mesh(2, 2))
    train(module, torch.optim.SGD(module.parameters(), lr=ulp(BF16) / 2), 256, 1)
    shards = from_all(local(module.weight).stored)
    assert same_bits(shards[0], shards[2])
    assert same_bits(shards[1], shards[3])
    assert_independent(shards[:2])


@on_every_rank
def test_compiled_step_on_shards_gives_the_bits_of_the_unsharded_table(rank, _):
    sharded, single = fully_shard(converted(table()), mesh=mesh(WORLD)), converted(table())

    def backend(graph, inputs):
        # That cache would give one rank the graph that was traced for another's noise.
        assert not torch._functorch.config.enable_autograd_cache
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for module in (sharded, single):
        kind = op_by_op(torch.optim.SGD) if module is single else torch.optim.SGD
        optimizer = kind(module.parameters(), lr=ulp(BF16) / 4)
        if module is sharded:
            optimizer.step = torch.compile(optimizer.step, backend=backend)
        train(module, optimizer, 256, 4)
    assert same_bits(whole(sharded.weight), single.weight)


@on_every_rank
def test_distribute_tensor_keeps_the_values_the_storage_and_independent_noise(rank, _):
    layouts = [
        (mesh(WORLD), [Shard(0)], range(4)),
        (mesh(WORLD), [Shard(1)], range(4)),
        (mesh(WORLD), [Replicate()], [0] * 4),
        (mesh(2, 2), [Shard(0), Shard(1)], range(4)),
        (mesh(2, 2), [Shard(1), Replicate()], [0, 0, 2, 2]),
    ]
    for (devices, placements, twins), source, storage in zip(
        layouts * 2, [0] * 5 + [None] * 5, STORAGES * 5, strict=True
    ):
        values = torch.randn(5, 1023).to(storage)
        own = values.clone() if rank == 0 or source is None else torch.zeros_like(values)
        tensor = distribute_tensor(SRTensor(own, seed=0), devices, placements, src_data_rank=source)
        assert_stored(local(tensor), storage)
        assert same_bits(whole(tensor, storage), values)

        tensor.fill_(START).add_(ulp(storage) / 2)
        shards = from_all(local(tensor).stored)
        assert same_bits(shards[rank], shards[twins[rank]])
        assert_independent([shards[i] for i in set(twins)])
        assert_follows(tensor.full_tensor(), START + ulp(storage) / 2, storage, 1)


@on_every_rank
def test_shards_made_by_hand_with_one_seed_have_independent_noise(rank, _):
    tensor = DTensor.from_local(constant(32, 32), mesh(WORLD), [Shard(0)])
    tensor.add_(ulp(BF16) / 2)
    assert_independent(from_all(local(tensor).stored))
    assert same_bits(whole(tensor), constant(32 * WORLD, 32).add_(ulp(BF16) / 2))


@on_every_rank
def test_tensor_parallel_embedding_looks_up_and_trains(rank, _):
    styles = [RowwiseParallel(input_layouts=Replicate()), ColwiseParallel(output_layouts=Replicate())]
    for style in styles:
        module = converted(nn.Embedding(255, 32))
        expected = module.weight.stored.float()
        parallelize_module(module, mesh(WORLD), style)
        assert torch.equal(module(torch.arange(255)), expected)
        nn.init.constant_(module.weight, START)
        train(module, torch.optim.SGD(module.parameters(), lr=ulp(BF16) / 4), 255, 8)
        assert_stored(local(module.weight))
        assert_follows(module.weight.full_tensor(), START - 2 * ulp(BF16), BF16, 8)


@on_every_rank
def test_checkpoint_resumes_exactly_on_any_number_of_shards(rank, folder):
    def start(devices, seed):
        module = converted(nn.Embedding(5, 1024), state_dtype=BF16, seed=seed)
        module = fully_shard(module, mesh=devices) if devices else module
        return module, (torch.optim.AdamW if devices else op_by_op(torch.optim.AdamW))(module.parameters())

    def state_of(module, optimizer):
        weights, state = get_state_dict(module, optimizer)
        return {"model": weights, "optimizer": state, "noise": get_rng_state(module)}

    module, optimizer = start(mesh(WORLD), 0)
    train(module, optimizer, 5, 3)
    saved = whole(module.weight)
    dcp.save(state_of(module, optimizer), checkpoint_id=folder)
    train(module, optimizer, 5, 3)
    expected = whole(module.weight)

    for devices in (mesh(WORLD), mesh(2, 2), None):
        module, optimizer = start(devices, 1)
        state = state_of(module, optimizer)
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            module, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        set_rng_state(module, state["noise"])
        train(module, optimizer, 5, 3)
        assert same_bits(whole(module.weight) if devices else module.weight, expected)

    columns = parallelize_module(converted(nn.Embedding(5, 1024)), mesh(WORLD), ColwiseParallel())
    plain = nn.Embedding(5, 1024)
    for each in (columns, plain):
        dcp.load({"model": each.state_dict()}, checkpoint_id=folder)
    assert same_bits(whole(columns.weight), saved)
    assert torch.equal(plain.weight, saved)
    assert not any(b"lowprec" in file.read_bytes() for file in folder.glob("*.distcp"))


@on_every_rank
def test_full_state_dict_is_plain_and_an_fp32_one_loads_into_shards(rank, _):
    values = torch.randn(5, 1024)
    for device, from_first in itertools.product(("cpu", "meta"), (False, True)):
        module = fully_shard(converted(nn.Embedding(5, 1024, device=device)), mesh=mesh(WORLD))
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=from_first)
        set_model_state_dict(module, {} if from_first and rank else {"weight": values}, options=options)
        saved = get_model_state_dict(module, options=StateDictOptions(full_state_dict=True))["weight"]
        assert (type(saved), saved.dtype) == (torch.Tensor, BF16)
        # torch writes to a real shard before the module sees the load, so either neighbour may result.
        torch.testing.assert_close(saved.float(), values, rtol=ulp(BF16), atol=0)
        torch.testing.assert_close(get_rng_state(module), from_all(get_rng_state(module))[0])

        nn.init.constant_(module.weight, START)
        train(module, torch.optim.SGD(module.parameters(), lr=ulp(BF16) / 2), 5, 1)
        assert_independent(from_all(local(module.weight).stored))


@on_every_rank
def test_average_of_shards_is_unbiased_and_its_replicas_agree_after_one_takes_a_snapshot(rank, _):
    for copies_first in (True, False):
        module = converted(table(255, 64))
        twin = copy.deepcopy(module)
        for each in (module, twin):
            fully_shard(each, mesh=mesh(2, 2))
        if rank == 0:
            module.weight.detach().clone()
        average = twin.weight.detach() if copies_first else module.weight.detach().clone()
        optimizer = torch.optim.SGD(module.parameters(), lr=ulp(BF16) / 16)
        exact = local(average).double()
        for _ in range(24):
            train(module, optimizer, 255, 1)
            average.sub_(0.1 * (average - module.weight.detach()))
            exact.lerp_(local(module.weight).double(), 0.1)
        error = local(average).double() - exact
        assert abs(error.mean()) < 4 * error.std() / error.numel() ** 0.5
        shards = from_all(local(average).stored)
        assert same_bits(shards[0], shards[2])


@on_every_rank
def test_shards_that_resume_without_their_noise_state_never_replay_it(rank, folder):
    for step in range(8):
        module = fully_shard(converted(table(255, 64)), mesh=mesh(2, 2))
        if step:
            state = get_model_state_dict(module)
            dcp.load(state, checkpoint_id=folder / str(step - 1))
            set_model_state_dict(module, state)
        train(module, torch.optim.SGD(module.parameters(), lr=ulp(BF16) / 4), 255, 1)
        dcp.save(get_model_state_dict(module), checkpoint_id=folder / str(step))
    assert_follows(module.weight.full_tensor(), START - 2 * ulp(BF16), BF16, 8)
    assert all(
        torch.equal(each, get_rng_state(module)["weight"])
        for each in from_all(get_rng_state(module)["weight"])
    )


@on_every_rank
def test_dropout_of_a_sharded_weight_is_not_rounded(rank, _):
    module = fully_shard(converted(table()), mesh=mesh(WORLD))
    kept = nn.functional.dropout(module.weight, 0.1).full_tensor().max()
    torch.testing.assert_close(kept, torch.tensor(START / 0.9))


@on_every_rank
def test_an_average_through_a_sharded_state_dict_raises_unless_it_is_kept_in_float32(rank, _):
    model = fully_shard(converted(table(12, 4)), mesh=mesh(WORLD))
    saved, before = model.state_dict()["weight"], whole(model.weight.detach())
    for mean in (saved, saved.detach().clone(), copy.deepcopy(saved)):
        for update in UPDATES.values():
            with pytest.raises(RuntimeError, match="AveragedModel"):
                update(mean, mean.clone())
    with pytest.raises(RuntimeError, match="AveragedModel"):
        model.load_state_dict({"weight": 0.5 * saved + 0.5 * saved})
    assert same_bits(whole(model.weight.detach()), before)
    model.load_state_dict({"weight": saved.float().mul_(1.5).add_(saved, alpha=0.5)})
    assert same_bits(whole(model.weight.detach()), 2 * before)


@on_every_rank
def test_an_fsdp_model_is_saved_whole_straight_after_a_validation_pass(rank, folder):
    model, ids = fully_shard(converted(table(12, 4)), mesh=mesh(WORLD)), torch.arange(12)
    with torch.no_grad():
        expected = model(ids)
    lowprec.save(path := f"{folder}/validated", model)
    lowprec.load(path, alone := converted(nn.Embedding(12, 4)))
    assert torch.equal(alone(ids), expected)
