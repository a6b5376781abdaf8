"""Plans against the tensors and messages of real training on two ranks."""

import datetime
import importlib.util
import json
import multiprocessing
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import lowprec
from lowprec.plan import Table, estimate
from tests.kernels.support import BF16, FP16, FP32

ROWS, WIDTH, BATCH, BAG = 20_001, 25, 2048, 3
ADMISSION = lowprec.zch.MinCount(1)
HAS_TORCHREC = importlib.util.find_spec("torchrec") is not None


def held(tensor):
    """Return the plain tensor that this rank keeps for a parameter, a gradient or a state."""
    local = getattr(tensor, "_local_tensor", tensor)
    return getattr(local, "stored", local)


def measured(weight, optimizer):
    state = [value for value in optimizer.state[weight].values() if torch.is_tensor(value) and value.dim()]
    return {
        "shard": [held(weight).shape, held(weight).stride()],
        "weights": held(weight).nbytes,
        "state": sum(held(value).nbytes for value in state),
    }


def train_with_fsdp(dim, dtype, state_dtype):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, init_device_mesh
    from torchao.quantization import quantize_

    table = nn.EmbeddingBag(ROWS, WIDTH + dim, mode="sum")  # FSDP2 only splits columns evenly
    quantize_(table, lowprec.stochastic_rounding_config(dtype, state_dtype=state_dtype))
    fully_shard(table, mesh=init_device_mesh("cpu", (2,)), shard_placement_fn=lambda _: Shard(dim))
    optimizer = torch.optim.Adam(table.parameters())
    table(torch.randint(ROWS, (8, BAG))).sum().backward()
    optimizer.step()
    return {**measured(table.weight, optimizer), "gradients": held(table.weight.grad).nbytes, "zch_index": 0}


def train_with_torchrec(sharding):
    from lowprec.torchrec import shard

    model = shard(
        nn.Sequential(lowprec.ZCHEmbeddingBag(ROWS, WIDTH, mode="sum", admission=ADMISSION)), sharding
    )
    table, rank = model.module[0], dist.get_rank()
    optimizer = lowprec.optim.RowwiseAdagrad([table.weight], sparse_step=True)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        model(torch.randint(2**50, (BATCH, BAG))).sum().backward()
    optimizer.step()
    sent = 0
    for call in exchange.call_args_list:
        arguments = (
            dict(zip(["output", "input", "", "input_split_sizes"], call.args, strict=False)) | call.kwargs
        )
        sizes = arguments.get("input_split_sizes") or [1, 1]
        sent += arguments["input"].nbytes * sizes[1 - rank] / max(1, sum(sizes))
    if not table._is_holder:
        return {"bytes_sent": sent}
    return {
        **measured(table.weight, optimizer),
        "shard": [(table.capacity, WIDTH), held(table.weight).stride()],  # its spare rows count only as bytes
        "gradients": sum(part.nbytes for part in table.weight.grad.entries() if part is not None),
        "zch_index": table.stats()["bytes"] - held(table.weight).nbytes,
        "bytes_sent": sent,
    }


def run_rank(rank, folder):
    store, timeout = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(seconds=120)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    torch.manual_seed(rank)
    results = {"fsdp row": train_with_fsdp(0, BF16, FP32), "fsdp column": train_with_fsdp(1, FP16, BF16)}
    if HAS_TORCHREC:
        results |= {f"zch {kind}": train_with_torchrec(f"{kind}_wise") for kind in ("row", "table")}
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    # Forked ranks share these imports and compiled kernels, which take longer than the training.
    for name in ["torch.distributed.fsdp", "lowprec.quantize", *["lowprec.torchrec"] * HAS_TORCHREC]:
        importlib.import_module(name)
    torch.set_num_threads(1)
    table = lowprec.ZCHEmbeddingBag(4, WIDTH, mode="sum")
    optimizer = lowprec.optim.RowwiseAdagrad(table.parameters(), sparse_step=True)
    table(torch.tensor([[1]])).sum().backward()
    optimizer.step()
    folder = tmp_path_factory.mktemp("ranks")
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(n, folder)) for n in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(200)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def check(plan, ranks):
    for shards, cost, spare, found in zip(plan.shards, plan.ranks, plan.spare, ranks, strict=True):
        assert json.loads(json.dumps(shards.get("table0"))) == found.get("shard")
        sizes = {name: size for name, size in found.items() if name != "shard"}
        assert {name: getattr(cost, name) for name in sizes} == pytest.approx(sizes, rel=0.05)
        assert cost.weights + cost.state + spare == sizes.get("weights", 0) + sizes.get("state", 0)
        assert cost.zch_index == sizes.get("zch_index", 0)
        assert cost.total == 0 or "weights" in sizes


@pytest.mark.parametrize(
    ("sharding", "width", "dtype", "state_dtype"),
    [("row", WIDTH, BF16, FP32), ("column", WIDTH + 1, FP16, BF16)],
)
def test_plan_is_within_five_percent_of_a_converted_table_under_fsdp(
    runs, sharding, width, dtype, state_dtype
):
    options = {"dtype": dtype, "state_dtype": state_dtype, "optimizer": "adam", "gradients": "dense"}
    plan = estimate([Table(ROWS, width, zch=False)], sharding=sharding, ranks=2, **options)
    check(plan, [run[f"fsdp {sharding}"] for run in runs])


@pytest.mark.skipif(not HAS_TORCHREC, reason="needs torchrec")
@pytest.mark.parametrize("sharding", ["row", "table"])
def test_plan_is_within_five_percent_of_a_sharded_zch_table_and_its_messages(runs, sharding):
    plan = estimate(
        [Table(ROWS, WIDTH, ids_per_example=BAG, admission=ADMISSION)],
        sharding=sharding,
        ranks=2,
        batch_size=BATCH,
    )
    check(plan, [run[f"zch {sharding}"] for run in runs])
