"""A pytest plugin that skips what needs an absent library, so that the suite runs on a bare GPU machine."""

from importlib.util import find_spec

import pytest

OPTIONAL = {
    *("fbgemm_gpu", "gfloat", "matplotlib", "pyarrow", "safetensors", "scipy", "sklearn"),
    *("tensorboardX", "torchrec", "tqdm", "transformers", "triton"),
}
# These reach a library through another process or a command, where the cause of a failure is lost.
_TESTBED = ("matplotlib", "pyarrow", "tensorboardX", "tqdm")
NEEDS = {
    "tests/bench/": _TESTBED,
    "tests/test_cli.py": _TESTBED,
    "tests/torchrec/": ("torchrec",),
    "tests/serving/test_exporting.py": ("torchrec", "onnxruntime", "onnxscript"),
    "tests/plan/test_two_ranks.py": ("torchrec",),
    "tests/test_tutorials.py::test_a_notebook_runs": ("ipykernel", "nbclient", *_TESTBED),
    "tests/test_tutorials.py::test_a_notebook_runs_and_its_claims_hold[4_torchrec": ("torchrec",),
}


def _absent_library(error):
    """Return the library, optional and not installed, whose import led to ``error``."""
    while error is not None:
        name = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else None
        if name in OPTIONAL and find_spec(name) is None:
            return name
        # A doctest wraps what its example raised.
        wrapped = getattr(getattr(error, "failures", [error])[0], "exc_info", None)
        error = wrapped[1] if wrapped else error.__cause__
    return None


def _skip_if_absent(report, node, error):
    if report.failed and (name := _absent_library(error)):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"Skipped: needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    failure = getattr(getattr(report, "call", None), "excinfo", None)
    return _skip_if_absent(report, collector, failure and failure.value)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _skip_if_absent((yield), item, call.excinfo and call.excinfo.value)


def pytest_ignore_collect(collection_path):
    """Pass over the package's own torchrec modules, which pytest would import one by one for doctests."""
    return (collection_path.parts[-2:] == ("lowprec", "torchrec") and find_spec("torchrec") is None) or None


def pytest_collection_modifyitems(items):
    for path, names in NEEDS.items():
        if absent := [name for name in names if find_spec(name) is None]:
            for item in items:
                if item.nodeid.startswith(path):
                    item.add_marker(pytest.mark.skip(f"needs {', '.join(absent)}"))
