import dataclasses
from collections import Counter

import pytest
import torch

import lowprec
from lowprec.bench import RowTable, TableSpec, methods
from lowprec.bench.ledger import Ledger

SPEC = TableSpec(
    32, 4, torch.bfloat16, "stochastic", (-0.01, 0.01), 0, distinct_ids=90, ids_per_step=16, ttl=2
)


def batches():
    return (torch.randint(-45, 45, (60, 16)) * 1_000_003).unbind()


def counted(table, stream):
    ledger, counts = Ledger(table), Counter()
    for ids in stream:
        before = table.find(ids)
        with torch.no_grad():
            table(ids)
        counts.update(ledger.record(ids, before))
    assert counts["lookup"] == sum(counts[name] for name in ("hit", "insert", "miss", "collision"))
    return counts


def test_modulo_collisions_are_those_that_a_dict_finds():
    stream, owners = batches(), {}
    collisions = sum(owners.setdefault(each % 32, each) != each for each in torch.cat(stream).tolist())
    counts = counted(methods.Modulo(SPEC), stream)
    assert (counts["collision"], counts["insert"], counts["eviction"]) == (collisions, len(owners), 0)


@pytest.mark.filterwarnings("ignore:this ZCHEmbedding is full")
@pytest.mark.parametrize("name", ["zch", "zch-adaptive", "zch-lru", "zch-lfu", "zch-ttl", "unbounded"])
def test_the_testbeds_own_counts_agree_with_a_zch_tables(name):
    table = methods.METHODS[name](SPEC)
    counts, own = counted(table, batches()), table._embedding.stats()
    assert [counts[each] for each in ("hit", "insert", "miss", "collision")] == [
        *(own[each] for each in ("hits", "inserts", "misses")),
        0,
    ]
    # An expired id is counted when its row is taken.
    assert 0 <= own["evictions"] - counts["eviction"] <= table.num_rows - own["num_ids"]
    assert (counts["eviction"] > 0) == ("-" in name)
    assert name != "unbounded" or counts["miss"] == 0


def test_torchrecs_sorted_zch_collides_only_when_it_is_short_of_rows():
    pytest.importorskip("torchrec")
    stream = [torch.tensor([1]), *batches(), torch.empty(0, dtype=torch.int64)]
    roomy = counted(methods.METHODS["torchrec-sorted"](dataclasses.replace(SPEC, rows=100)), stream)
    assert (roomy["collision"], roomy["insert"]) == (0, len(torch.cat(stream).unique()))
    for rows in (1, 8):
        tight = counted(methods.METHODS["torchrec-sorted"](dataclasses.replace(SPEC, rows=rows)), stream)
        assert tight["collision"] > 0 == tight["miss"]


def test_torchrecs_multi_probe_zch_gives_rows_in_range_and_inserts_where_it_can():
    pytest.importorskip("torchrec")
    from lowprec.torchrec.managed_collision.baselines import MultiProbeZCH

    ids = torch.arange(1, 21) * 2**40
    rows = MultiProbeZCH(32, 20, "cpu").find(ids)
    assert rows.shape == ids.shape and 0 <= rows.min() < rows.max() < 32
    if torch.cuda.is_available():
        counts = counted(methods.METHODS["torchrec-mpzch"](SPEC), [ids, ids])
        assert (counts["insert"], counts["hit"]) == (20, 20)
    else:
        with pytest.raises(methods.Unavailable, match="cannot insert on CPU"):
            methods.METHODS["torchrec-mpzch"](SPEC)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int4])
def test_a_row_that_changes_hands_starts_afresh(dtype):
    class Forgetful(methods.Modulo):
        def insert(self, ids):
            return ids[ids >= 32] % 32

    table = Forgetful(dataclasses.replace(SPEC, dtype=dtype))
    table.optimizer = lowprec.optim.RowwiseAdagrad(table.parameters(), lr=1, sparse_step=True)
    table(torch.tensor([1, 2])).sum().backward()
    table.optimizer.step()
    vectors = table(torch.tensor([1, 34]))
    assert (vectors[0] < -0.9).all() and (vectors[1].abs() < 0.011).all()
    assert table.optimizer.state[table._weight]["sum"][1:3].tolist() == [1, 0]


@pytest.mark.parametrize("name", ["modulo", "zch"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16-sr", "fp16", "fp16-sr"])
def test_each_precision_stores_and_rounds_as_its_name_says(name, precision):
    dtype, rounding = methods.PRECISIONS[precision]
    spec = dataclasses.replace(SPEC, dim=64, dtype=dtype, rounding=rounding, init_range=(1.0, 1.0))
    table = methods.METHODS[name](spec)
    optimizer = lowprec.optim.SGD(table.parameters(), lr=2e-4, sparse_step=True)
    for _ in range(25):
        table(torch.arange(32)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    (weight,) = table.parameters()
    stored = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision[:4]]
    assert getattr(weight, "stored", weight).dtype == stored
    moved = 1 - table(torch.arange(32)).mean().item()
    assert moved == pytest.approx(0 if precision in ("bf16", "fp16") else 0.005, abs=5e-4)


@pytest.mark.parametrize("name", ["modulo", "zch"])
@pytest.mark.parametrize("precision", ["int8", "int8-sr", "int4", "int4-sr"])
def test_each_packed_precision_stores_and_rounds_as_its_name_says(name, precision):
    dtype, rounding = methods.PRECISIONS[precision]
    spec = dataclasses.replace(SPEC, rows=256, dim=64, dtype=dtype, rounding=rounding, init_range=(-1.0, 1.0))
    table, ids = methods.METHODS[name](spec), torch.arange(256)
    optimizer = lowprec.optim.SGD(table.parameters(), lr=2e-3, sparse_step=True)
    before = table(ids).detach()
    is_inner = before.abs() < 0.5  # so that no row's range moves
    for _ in range(10):
        table(ids)[is_inner].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    (weight,) = table.parameters()
    assert weight.nbytes == 256 * (8 + 64 * int(precision[3]) // 8) == 256 * methods.row_bytes(spec)
    # At 4 bits, the mean move of 8,000 elements has a standard deviation of 0.0006.
    moved = (before - table(ids))[is_inner].mean().item()
    assert moved == pytest.approx(0.02 if precision.endswith("sr") else 0, abs=0.003)


@pytest.mark.parametrize("name", ["modulo", "zch", "torchrec-sorted"])
@pytest.mark.parametrize("budget", [3000, 1_000_000])
def test_equal_bytes_gives_the_most_rows_that_fit(name, budget):
    if name == "torchrec-sorted":
        pytest.importorskip("torchrec")
    method = methods.METHODS[name]
    table = methods.build_within(method, SPEC, budget)
    assert table.nbytes <= budget < method(dataclasses.replace(SPEC, rows=table.num_rows + 1)).nbytes
    assert table.num_rows > budget / 50


def test_equal_bytes_leaves_room_for_what_eviction_adds():
    table = methods.build_within(methods.METHODS["zch-lru"], SPEC, 100_000)
    counts = counted(table, torch.arange(4000).split(50))
    assert counts["eviction"] > 0 and table._embedding.stats()["bytes"] == pytest.approx(100_000, rel=0.005)


@pytest.mark.parametrize(
    ("find", "error"),
    [(lambda ids: ids, IndexError), (lambda ids: ids[:1], TypeError), (torch.sin, TypeError)],
)
def test_a_method_that_returns_bad_rows_is_stopped(find, error):
    table = RowTable(SPEC)
    table.find = find
    with pytest.raises(error, match=r"RowTable\.find"):
        table(torch.tensor([0, 32]))
