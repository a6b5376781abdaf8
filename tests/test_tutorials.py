"""The notebooks assert their own claims, so running them is the test. `make tutorials` saves the outputs."""

import json
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "tutorials").glob("*.ipynb"))
LOCAL_PATH = re.compile(r"(?<![\w.])/[\w.-]+/[\w.-]+|\b[A-Z]:\\|site-packages")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind):
    return [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == kind]


@each_notebook
def test_a_notebook_runs_and_its_claims_hold(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))  # no startup files, and no history left
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # test workers run side by side
    for name in ("MPLBACKEND", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    folder = tmp_path / "work"
    folder.mkdir()

    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(folder), timeout=300, record_timing=False, coalesce_streams=True)

    assert not list(folder.iterdir()), "a notebook should leave no files beside itself"
    if os.environ.get("LOWPREC_SAVE_TUTORIALS"):
        notebook.metadata.language_info = {"name": "python"}  # without this interpreter's version
        nbformat.write(notebook, path)


@each_notebook
def test_a_saved_notebook_is_small_and_shows_one_clean_run(path):
    code = cells(path, "code")
    outputs = [output for cell in code for output in cell["outputs"]]
    assert path.stat().st_size < 100_000
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert not any("execution" in cell["metadata"] for cell in code), "it holds timestamps"
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        text = "".join(output.get("text") or output.get("data", {}).get("text/plain", []))
        assert output["output_type"] != "error" and output.get("name") != "stderr", text
        assert not LOCAL_PATH.search(text) and "\r" not in text, text


def test_the_index_lists_every_notebook_and_links_lead_somewhere():
    index = (ROOT / "tutorials/README.md").read_text(encoding="utf-8")
    assert re.findall(r"\]\((\w+\.ipynb)\)", index) == [path.name for path in NOTEBOOKS]
    prose = ["".join(cell["source"]) for path in NOTEBOOKS for cell in cells(path, "markdown")]
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", "\n".join([index, *prose])):
        assert (ROOT / "tutorials" / target).exists(), target
