import json

import pytest
import torch

from lowprec import zch
from lowprec.plan import Table, estimate
from lowprec.plan.command import main


@pytest.fixture
def run(capsys):
    def run(line):
        status, printed = main(line.split()), capsys.readouterr()
        assert (status, printed.err) == (0, "")
        return printed.out

    return run


def test_report_gives_shards_and_each_rank_beside_fp32(run):
    lines = [" ".join(line.split()) for line in run("users=5x1024 --ranks 4 --no-zch").splitlines()]
    assert "users 5 x 1,024 row 0-1 (2, 1024) (1024, 1)" in lines and "3 empty" in lines
    (place,) = (i for i, line in enumerate(lines) if line.startswith("0-1 bf16 4.00 KiB 8 B"))
    assert lines[place + 1].startswith("fp32 8.00 KiB 8 B")
    assert any(line.startswith("all together bf16 10.00 KiB 20 B") for line in lines)


def test_every_flag_reaches_the_plan(run):
    flags = "--dtype fp16 --optimizer adam --state-dtype bf16 --gradients sparse --sharding column --ranks 3"
    tables = "a=1.5Mx64,ids=2.5 --batch-size 77 1_000x8,sharding=row"
    printed = json.loads(run(f"{tables} {flags} --eviction lfu --admission min-count --json"))
    policies = {"eviction": zch.LFU(), "admission": zch.MinCount(2)}
    plan = estimate(
        [
            Table(1_500_000, 64, name="a", ids_per_example=2.5, **policies),
            Table(1000, 8, sharding="row", **policies),
        ],
        dtype=torch.float16,
        optimizer="adam",
        state_dtype=torch.bfloat16,
        gradients="sparse",
        sharding="column",
        ranks=3,
        batch_size=77,
    )
    for entry, own, fp32 in zip(printed["ranks"], plan.ranks, plan.fp32, strict=True):
        assert entry.items() >= {**own._asdict(), "total": own.total}.items()
        assert entry["fp32"] == {**fp32._asdict(), "total": fp32.total}
    assert printed["ranks"][2]["shards"]["a"] == {"shape": [1_500_000, 20], "stride": [20, 1]}
    assert printed["warnings"] == list(plan.warnings) != []


def test_counts_and_large_numbers_are_exact(run):
    (rank,) = json.loads(run("f=2kx4,count=2 1Bx1,count=2 9007199254740993x1 1e10x1 --no-zch --json"))[
        "ranks"
    ]
    rows = {name: shard["shape"][0] for name, shard in rank["shards"].items()}
    assert rows == {
        "f0": 2000,
        "f1": 2000,
        "table2": 10**9,
        "table3": 10**9,
        "table4": 2**53 + 1,
        "table5": 10**10,
    }


def test_warnings_are_printed(run):
    assert "Warning: table0 has 10,000,000,000 rows on one rank" in run("1e10x64")


def test_help_returns_zero(run):
    assert "ROWSxWIDTH" in run("--help")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "TABLE"),
        ("1000", "ROWSxWIDTH"),
        ("1,000x64", "ROWSxWIDTH"),
        ("8x16x32", "ROWSxWIDTH"),
        ("10x4,colour=red", "ROWSxWIDTH"),
        ("10x4,ids=1,ids=2", "ROWSxWIDTH"),
        ("tenx4", "'ten' is not a number"),
        ("1.5x4", "not a whole number"),
        ("0x4", "rows must be at least 1"),
        ("1e30x64", "at most 2**60"),
        ("10x4,ids=0", "ids_per_example"),
        ("10x4,count=0", "count must be"),
        ("10x4,sharding=grid", "'grid'"),
        ("a=10x4 a=10x4", "two tables"),
        ("10x4 --ranks 0", "ranks must be at least 1"),
        ("10x4 --ranks 1000000", "ranks must be at most"),
        ("10x4 --ranks two", "--ranks"),
        ("10x4 --batch-size -1", "batch_size"),
        ("10x4 --dtype int2", "--dtype"),
        ("10x4 --no-zch --eviction lru", "ZCH index"),
        ("10x4 --fast", "--fast"),
        ("10x4 --rank 4", "did you mean --ranks?"),
    ],
)
def test_a_bad_flag_gets_one_line_that_names_it(line, message, capsys):
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and message in err
