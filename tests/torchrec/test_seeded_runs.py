"""Seeded runs give the bits that they gave in 0.1.0, which wrote the file of digests."""

import json
from pathlib import Path

import pytest

from tests.kernels.support import threads
from tests.torchrec.seeded_runs import RUNS

RECORDED = json.loads(Path(__file__).with_name("seeded_runs_0.1.0.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:this ZCH")


@pytest.mark.parametrize("name", RECORDED)
def test_a_seeded_run_has_the_bits_of_the_first_release(name):
    assert RUNS[name]() == RECORDED[name]


@pytest.mark.parametrize("count", [2, 7])
def test_the_number_of_threads_changes_no_bit(count):
    with threads(count):
        assert RUNS["large batches"]() == RECORDED["large batches"]
