import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded_training.py"
# A thread of gloo's that is still there as Python exits aborts the process, now and then.
RUN_AND_COUNT_THREADS = f"""
import pathlib, runpy
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in names), names
"""


def test_the_example_learns_on_two_ranks_and_ends_its_process_group(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--no-python", sys.executable, "-c", RUN_AND_COUNT_THREADS]
    run = subprocess.run(
        [*launch, "--stop-at=51201", f"--save={tmp_path}"],  # its last batch has one event
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"51,200 events  log loss ([\d.]+)", run.stdout)[1]) < 0.66  # a coin gives 0.69
    assert not re.search("Warning|is_fx_tracing|KernelPreference|Failed to load", run.stderr), run.stderr
    assert "51,201 events" in run.stdout
    assert (tmp_path / "manifest.lowprec").is_file()
