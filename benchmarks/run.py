"""Reproduce the figures in docs/performance.md: ``python benchmarks/run.py [--device cuda] [CASE ...]``."""

import argparse
import gc
import logging
import os
import sys
import warnings
from importlib import import_module
from pathlib import Path

CASES = {
    "one_line": ["one_bag", "small_bag", "peaks", "many_fields", "whole_weights"],
    "dense": ["cast", "adamw"],
    "sparse": [
        "uniform",
        "one_thread",
        "zipf",
        "fp16",
        "through_zch",
        "widths",
        "small_batches",
        "more_rows",
    ],
    "scaled": ["sparse_step", "dense_step"],
    "collection": ["many_tables", "converted", "new_ids", "embedding_dict"],
    "shapes": ["widths", "bags", "policies", "formats", "sequences", "tables", "clipping"],
    "dlrm": ["whole_step"],
    "sharded": ["two_ranks"],
    "replicated": ["two_ranks"],
    "idmap": ["known_ids", "churn", "turnovers", "more_rows", "patterns", "row_bytes"],
    "serving": ["lookups", "one_request", "many_requests", "freezing", "workers"],
    "topk": ["many_queries", "other_shapes"],
    "saving": ["large_model"],
    "startup": ["first_calls"],
}


def main() -> None:
    names = [f"{module}.{case}" for module, cases in CASES.items() for case in cases]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join([*CASES, *names])}")
    parser.add_argument("--threads", type=int, help="default: torch's")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if unknown := set(options.cases) - {*CASES, *names}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    # The peers are talkative about CUDA libraries, sparse invariants and profilers.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # this tree, installed or not
    import harness
    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    harness.use_device(torch.device(options.device))
    torch.manual_seed(0)
    torch.set_num_threads(options.threads or torch.get_num_threads())
    libraries = ("lowprec", "torch", "torchao", "triton" if harness.on_gpu() else "numba")
    print(", ".join(f"{name} {import_module(name).__version__}" for name in libraries))
    processor = f"{harness.processor()}, {torch.get_num_threads()} threads"
    machine = torch.cuda.get_device_name() if harness.on_gpu() else processor
    print(f"{machine}, bandwidth {harness.bandwidth() / 1e9:.1f} GB/s")
    for name in names:
        module, case = name.split(".")
        if not options.cases or {name, module} & set(options.cases):
            try:
                getattr(import_module(module), case)()
            except (ImportError, OSError) as error:
                print(f"\n{name}: skipped, since a peer is missing ({error})")
            gc.collect()


if __name__ == "__main__":
    main()
