import subprocess
import sys
from pathlib import Path


def test_a_seeded_few_of_torchs_own_samples_give_the_results_and_gradients_of_fp32():
    command = [sys.executable, "-m", "tests.tensor.opinfo", "--some", "80"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[0]) > 200
