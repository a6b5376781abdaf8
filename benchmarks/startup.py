"""What a first call costs with an empty kernel cache, and again once it is filled."""

import os
import subprocess
import sys
import tempfile

_SCRIPT = """
import time, torch, lowprec

def timed(name, work):
    start = time.process_time()
    work()
    print(f"{name} {time.process_time() - start:.1f} s", end="; ")

torch.set_num_threads(1)
table = torch.nn.EmbeddingBag(1000, 64, mode="sum")
table.weight = torch.nn.Parameter(lowprec.SRTensor(table.weight.detach().bfloat16()))
optimizer = lowprec.optim.RowwiseAdagrad(table.parameters(), sparse_step=True)
timed("cast (with Numba's start-up)", lambda: lowprec.stochastic_round(torch.ones(9), torch.bfloat16))
timed("lookup and backward", lambda: table(torch.tensor([[1, 2]])).sum().backward())
timed("sparse step", optimizer.step)
"""


def first_calls() -> None:
    print("\nCPU time of the first calls in a new process")
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "filled"):
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "PYTHONPATH": os.pathsep.join(sys.path)}
            output = subprocess.check_output([sys.executable, "-c", _SCRIPT], env=environment, text=True)
            print(f"  cache {state}: {output.rstrip('; ')}")
