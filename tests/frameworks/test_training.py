"""Lightning, accelerate and transformers' Trainer train, save and resume with no change to the loop."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.frameworks.jobs import JOBS, TABLES, check


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("job", JOBS)
def test_job_trains_saves_and_resumes_on_one_process(job, kind, tmp_path):
    check(job, kind, tmp_path)


def test_every_job_does_so_on_two_processes(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*launch, "--local-addr", "127.0.0.1", "-m", "tests.frameworks.jobs", tmp_path, *TABLES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr[-6000:]


def test_the_lightning_example_learns_on_two_processes(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "lightning_ddp.py"
    done = subprocess.run(
        [sys.executable, example], capture_output=True, text=True, timeout=600, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert float(re.search(r"log loss ([\d.]+), with 500 users", done.stdout)[1]) < 0.5  # a coin gives 0.69
