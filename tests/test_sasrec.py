"""The SASRec example, on synthetic histories in which each item is followed by the next."""

import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "table", [["--table", "fp32"], [], ["--capacity", "180"]], ids=["fp32", "int8", "evicting"]
)
def test_it_learns_which_item_comes_next(table, tmp_path, capsys):
    lines = [f"{user} {(user + step) % 200 * 2**50}" for user in range(600) for step in range(3 + user % 9)]
    (tmp_path / "log.txt").write_text("\n".join(lines))
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "sasrec.py")
    options = ["--epochs", "15", "--length", "8", "--dropout", "0", "--lr", "0.01", "--table-lr", "0.01"]
    example["main"](example["parser"]().parse_args([str(tmp_path / "log.txt"), *options, *table]))
    assert float(re.search(r"test HR@10 (\S+)", capsys.readouterr().out)[1]) > 0.7  # chance is 0.1
