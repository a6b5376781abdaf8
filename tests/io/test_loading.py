import errno
import os
import stat
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import nn
from torchao.quantization import quantize_

import lowprec
from lowprec import ZCHEmbedding
from tests.io.support import Model, answers, train, trainable
from tests.zch.support import assert_same, ints, vectors

DTYPES = [torch.float32, torch.bfloat16, torch.int8, torch.int4]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", [lowprec.optim.RowwiseAdagrad, lowprec.optim.RowwiseAdam, torch.optim.Adam])
def test_a_resume_is_exact(tmp_path, dtype, kind):
    model, resumed = Model(dtype=dtype), Model(dtype=dtype, seed=1)
    optimizer, second = kind(model.parameters(), lr=0.1), kind(resumed.parameters(), lr=7.0)
    train(model, optimizer, *range(0, 60, 6))
    lowprec.save(tmp_path, model, optimizer, extra={"day": 1})
    assert lowprec.load(tmp_path, resumed, second) == {"day": 1}
    for pair in ((model, optimizer), (resumed, second)):
        train(*pair, 3, 70, 100)
    assert answers(resumed) == answers(model)


def test_new_tables_start_fresh_and_the_rest_keep_their_state(tmp_path):
    old, optimizer = trainable(("a", "b"))
    train(old, optimizer, 0, 4)
    lowprec.save(tmp_path, old, optimizer)
    new, second = trainable(("c", "b"), seed=1)
    before = answers(new)
    with pytest.raises(ValueError, match=r"lacks tables\.c, and .* no place for the checkpoint's tables\.a"):
        lowprec.load(tmp_path, new, second)
    assert lowprec.compare(tmp_path, new, second) == (["tables.c"], ["tables.a"])
    assert answers(new) == before

    with pytest.warns(UserWarning, match=r"tables\.c.*tables\.a"):
        lowprec.load(tmp_path, new, second, strict=False)
    assert (new.tables.c.num_ids, vectors(new.tables.b)) == (0, vectors(old.tables.b))
    for name in ("tables.b.weight", "converted.weight", "top.weight"):
        assert_same(
            second.state[new.get_parameter(name)]["sum"], optimizer.state[old.get_parameter(name)]["sum"]
        )
    train(new, second, 0)
    assert new.tables.c.num_ids == 8


def test_a_resized_layer_starts_fresh_but_a_resized_table_raises(tmp_path):
    lowprec.save(tmp_path, old := Model())
    new = Model(seed=1)
    new.top = nn.Linear(20, 1)
    fresh = new.top.weight.clone()
    with pytest.warns(UserWarning, match=r"top\.weight of shape \(1, 20\)"):
        lowprec.load(tmp_path, new, strict=False)
    assert_same((new.top.weight, new.top.bias), (fresh, old.top.bias))
    new.converted = nn.Embedding(60, 16)
    with pytest.raises(ValueError, match="give it another name"):
        lowprec.load(tmp_path, new, strict=False)


def test_options_follow_their_parameters_into_other_groups(tmp_path):
    def optimizer_of(model, *groups):
        return torch.optim.SGD(
            [{"params": getattr(model, name).parameters(), "lr": lr} for name, lr in groups]
        )

    old, new = Model(), Model()
    lowprec.save(tmp_path, old, optimizer_of(old, ("top", 0.1), ("tables", 0.2)))
    lowprec.load(tmp_path, new, optimizer := optimizer_of(new, ("tables", 1), ("top", 1)))
    assert [group["lr"] for group in optimizer.param_groups] == [0.2, 0.1]
    with pytest.raises(ValueError, match="put them in separate groups"):
        lowprec.load(tmp_path, new, torch.optim.SGD([*new.top.parameters(), *new.tables.parameters()]))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_stock_models_dcp_folder_loads_into_its_converted_and_zch_twins(tmp_path, is_nested):
    def build(table):
        return nn.Sequential(table, nn.Linear(4, 1))

    stock, converted, mapped = (
        build(nn.Embedding(9, 4)),
        build(nn.Embedding(9, 4)),
        build(ZCHEmbedding(20, 4)),
    )
    quantize_(converted, lowprec.stochastic_rounding_config())
    dcp.save({"model": stock.state_dict()} if is_nested else stock.state_dict(), checkpoint_id=tmp_path)
    for twin in (converted, mapped):
        lowprec.load(tmp_path, twin)
        assert_same(twin(torch.arange(9)), stock[1](stock[0].weight.bfloat16().float()))


def test_a_stock_table_takes_nothing_from_a_zch_tables_state_dict():
    table, stock = ZCHEmbedding(9, 4), nn.Embedding(9, 4)
    before = stock.weight.clone()
    assert stock.load_state_dict(table.state_dict(), strict=False).missing_keys == ["weight"]
    assert_same(stock.weight, before)


def test_size_follows_the_ids_held(tmp_path):
    table = ZCHEmbedding(100_000, 64, admission=lowprec.zch.MinCount(1))
    optimizer = lowprec.optim.Adam(table.parameters(), sparse_step=True)
    table(torch.arange(100)).sum().backward()
    optimizer.step()
    lowprec.save(tmp_path, table, optimizer)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 100 * (64 * 10 + 100)


def test_an_erased_id_leaves_no_trace_in_a_checkpoint(tmp_path):
    table, secret = ZCHEmbedding(8, 4, dtype=torch.float32), 0x1122334455667788
    table.import_rows(ints(1, secret, 2), torch.tensor([[1.0] * 4, [0.123456] * 4, [2.0] * 4]))
    table.remove(ints(secret))
    lowprec.save(tmp_path, table)
    data = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert struct.pack("<f", 2.0) in data
    assert struct.pack("<q", secret) not in data and struct.pack("<f", 0.123456) not in data


def test_safetensors_reads_a_checkpoint_whose_files_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        lowprec.save(tmp_path, model := Model())
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o640}
    with safe_open(tmp_path / "rank-0.safetensors", "pt") as file:
        assert_same(file.get_tensor("model.top.weight"), model.top.weight)


def test_a_file_system_that_cannot_sync_a_folder_keeps_the_checkpoint(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    lowprec.save(tmp_path, model := Model())
    lowprec.load(tmp_path, other := Model(seed=1))
    assert answers(other) == answers(model)


def test_a_header_that_claims_a_vast_empty_tensor_is_refused(tmp_path):
    header = b'{"ids":{"dtype":"I64","shape":[1000000000000000,0],"data_offsets":[0,0]}}'
    (tmp_path / "table").write_bytes(struct.pack("<Q", len(header)) + header)
    with pytest.raises(ValueError, match="claims an empty tensor"):
        ZCHEmbedding(4, 4).load(tmp_path / "table")


def test_the_example_runs_without_torchrec():
    example = Path(__file__).parents[2] / "examples" / "daily_training.py"
    program = "import runpy, sys; sys.modules['torchrec'] = None\n"
    program += f"runpy.run_path({str(example)!r}, run_name='__main__')"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert run.stdout.endswith("Both servers answer as the trainer does.\n"), run.stderr
