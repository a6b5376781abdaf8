import csv
import json
import subprocess
import sys

import pytest

import lowprec
from lowprec.bench import report, settings
from lowprec.cli import main

_WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torchrec", "fbgemm_gpu", "torchao", "sklearn", "scipy"]))
runpy.run_module("lowprec", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "render", lambda results: "")


def status(*arguments):
    try:
        return main(arguments)
    except SystemExit as stop:
        return stop.code


def test_the_default_comparison_runs_without_torchrec_or_torchao(tmp_path):
    command = [sys.executable, "-c", _WITHOUT_EXTRAS, "bench", "--events", "3000"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "events/s" in done.stderr and "Warning" not in done.stderr
    for words in ("Synthetic", "AUC", "collisions", "table bytes", "examples/s"):
        assert words in done.stdout
    (path,) = tmp_path.glob("results/*/results.json")
    runs = json.loads(path.read_text())["runs"]
    assert [(run["method"], run["precision"], run["collision_rate"] > 0) for run in runs] == [
        (method, precision, method == "modulo")
        for method in ("modulo", "zch")
        for precision in ("fp32", "bf16-sr")
    ]
    assert all(f"{run['auc']:.4f}" in done.stdout for run in runs)


def test_each_run_without_out_gets_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("lowprec.bench.command.time.strftime", lambda form: "now")
    for _ in range(2):
        assert status("bench", "--events", "300", "--methods", "zch", "--precisions", "fp32") == 0
    assert sorted(path.parent.name for path in tmp_path.glob("results/*/results.json")) == ["now", "now-2"]


def test_a_users_file_is_described_and_its_flags_reach_the_run(tmp_path, capsys):
    rows = "".join(f"u{row % 7};{row % 5};{row % 3},5;{-row}\n" for row in range(100))
    (tmp_path / "log.csv").write_text("who\x1b[2J;what;score;at\n" + rows)
    arguments = "bench log.csv --ids 1,what --label score --time at --positive 2 --out out --methods zch-lru"
    assert status(*arguments.split(), "--precisions", "bf16-sr", "--rows", "3,9", "--dim", "4") == 0
    said = capsys.readouterr().out
    assert "'score' of 2 or more" in said and "spread one-to-one over 2^50" in said and "\x1b" not in said
    assert [run["rows"] for run in json.loads((tmp_path / "out/results.json").read_text())["runs"]] == [6, 18]
    assert status(*arguments.split()) == 2
    assert "already holds results.json" in capsys.readouterr().err


def test_a_test_file_and_a_rate_for_each_precision_reach_the_results(tmp_path, capsys):
    for name, items in (("train.txt", range(3)), ("test.txt", range(2, 5))):
        lines = [" ".join(map(str, [user, *(user + item for item in items)])) for user in range(30)]
        (tmp_path / name).write_text("\n".join(lines))
    arguments = "bench train.txt --test test.txt --grouped --methods zch --epochs 1 --out out --resume"
    assert status(*arguments.split(), "--precisions", "fp32", "--lr", "0.2") == 0
    assert status(*arguments.split(), "--precisions", "fp32,int8", "--lr", "0.2,INT8=0.3") == 0
    said = capsys.readouterr().out
    for words in ("90 events and 90 to test on", "given test set. 30 of its events are not", "int8 0.3"):
        assert words in said
    with (tmp_path / "out/results.csv").open() as file:
        assert [row["lr"] for row in csv.DictReader(file)] == ["0.2", "0.3"]
    assert status(*arguments.split(), "--precisions", "fp32,int8", "--lr", "0.2") == 2
    assert "have lr 0.3, not 0.2, for int8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--methods zch,cuckoo", "got 'cuckoo'"),
        ("--methods zch,zch", "'zch' twice"),
        ("--precisions int2", "fp32, bf16, bf16-sr, fp16, fp16-sr"),
        ("--seeds 0", "seeds must be"),
        ("--lr nan", "lr must be"),
        ("--lr int2=0.1", "a precision in lr must be one of"),
        ("--lr 0.1,0.2", "two rates"),
        ("--test test.csv", "--test needs DATA"),
        ("--capacities half", "--capacities"),
        ("--capacities 1 --rows 5", "use one"),
        ("--events 0", "events must be"),
        ("--events 3", "both positives and negatives"),
        ("--rows 1.5", "--rows: '1.5' is not a whole number"),
        ("--method zch", "did you mean --methods?"),
        ("--label click", "no DATA"),
        ("--resume", "need --out"),
        ("missing.csv", "missing.csv: No such file"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_result(arguments, message, tmp_path, capsys):
    assert status("bench", *arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.glob("results/*"))


def test_both_commands_take_the_same_names_and_numbers(tmp_path, capsys):
    for optimizer in settings.OPTIMIZERS:
        assert status("plan", "1kx16", "--optimizer", optimizer, "--batch-size", "0.5k") == 0
        assert "500 examples a step" in capsys.readouterr().out
    arguments = "bench --events 1e3 --rows 1k --batch-size 0.5k --methods modulo --precisions fp32 --out out"
    assert status(*arguments.split()) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["settings"].items() >= {"rows": [1000], "batch_size": 500}.items()
    assert results["data"]["events"] == 1000


@pytest.mark.parametrize(
    "arguments",
    ["plan 1kx8 --eviction lru", "bench --events 600 --methods torchrec-sorted --precisions bf16-sr"],
)
def test_a_command_shows_no_other_librarys_log(arguments):
    if "torchrec" in arguments:
        pytest.importorskip("torchrec")
    command = [sys.executable, "-m", "lowprec", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert not [line for line in done.stderr.splitlines() if line.strip() and "events/s" not in line]


def test_both_commands_give_a_table_the_same_bytes_in_the_same_units(tmp_path, capsys):
    arguments = "bench --events 300 --rows 5k --methods zch-adaptive --precisions bf16-sr --out out"
    assert status(*arguments.split()) == 0
    (run,) = json.loads((tmp_path / "out/results.json").read_text())["runs"]
    plan = lowprec.plan.estimate([lowprec.plan.Table(5000, 16, eviction=lowprec.zch.Adaptive())] * 2)
    assert run["table_bytes"] == plan.ranks[0].weights + plan.ranks[0].zch_index
    assert f"{run['table_bytes'] / 1024:.2f} KiB" in capsys.readouterr().out
    assert f"{plan.ranks[0].weights / 1024:.2f} KiB" in str(plan)


def test_a_sweep_with_nothing_to_show_fails(capsys):
    assert (
        status("bench", "--events", "300", "--rows", "2000000000", "--dim", "4096", "--precisions", "fp32")
        == 1
    )
    assert "Skipped modulo (fp32): a table of 29.80 TiB does not fit" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--help", "compare collision methods"),
        ("--version", lowprec.__version__),
        ("bench --help", "--precisions"),
        ("plan --help", "lowprec plan"),
    ],
)
def test_help_comes_from_the_right_command(arguments, words, capsys):
    assert status(*arguments.split()) == 0
    assert words in capsys.readouterr().out


def test_an_unknown_command_lists_the_known_ones(capsys):
    assert status("train") == 2
    assert "bench" in capsys.readouterr().err
