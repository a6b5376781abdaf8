"""The two commands of `make demo` show what their headings say."""

import json
import re
import shlex
from pathlib import Path

import pytest

from lowprec.bench import report
from lowprec.cli import main

MAKEFILE = (Path(__file__).parents[1] / "Makefile").read_text()
HASHING, FINE_TUNING = map(
    shlex.split, re.findall(r"^\t\$\(BIN\)/lowprec (bench .+)", MAKEFILE, re.MULTILINE)
)


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    def run(arguments):
        assert main([*arguments, "--out", str(tmp_path)]) == 0
        runs = json.loads((tmp_path / "results.json").read_text())["runs"]
        return {(run["method"], run["precision"]): run for run in runs}

    monkeypatch.setattr(report, "render", lambda results: "")
    return run


def test_a_row_for_each_id_in_8_bits_beats_modulo_hashing_in_32(sweep):
    runs = sweep([*HASHING, "--events", "40k"])  # two fifths of the stream, for speed
    smallest, hashed = runs["zch", "int8-sr"], runs["modulo", "fp32"]
    assert smallest["auc"] > hashed["auc"] + 0.005
    assert smallest["table_bytes"] < 0.7 * hashed["table_bytes"]
    for precision in ("bf16-sr", "int8-sr"):
        assert runs["zch", precision]["auc"] == pytest.approx(runs["zch", "fp32"]["auc"], abs=0.001)


def test_small_steps_are_lost_to_nearest_rounding_and_not_to_stochastic(sweep):
    runs = sweep(FINE_TUNING)
    full, nearest, stochastic = (runs["zch", precision]["auc"] for precision in ("fp32", "int8", "int8-sr"))
    assert full - nearest > 0.02
    assert abs(full - stochastic) < 0.005
