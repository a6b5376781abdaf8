"""What users copy from the README and the manual must run, and what it links to must be there."""

import doctest
import functools
import json
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch.distributed as dist

from lowprec import cli

ROOT = Path(__file__).parents[1]
MARKDOWN = sorted(path for folder in ("", "docs", "tutorials") for path in (ROOT / folder).glob("*.md"))
# The reference's examples are the docstrings', which run as doctests.
PAGES = [page for page in MARKDOWN if page.name != "api.md"]

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str
    line: int


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def text_of(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix != ".ipynb":
        return text
    cells = json.loads(text)["cells"]
    return "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


def prose_of(page):
    return _FENCE.sub("", text_of(page))


def blocks_of(page, *languages):
    text = text_of(page)
    blocks = [
        Block(found[2], re.sub(f"(?m)^{found[1]}", "", found[3]), text.count("\n", 0, found.start(3)))
        for found in _FENCE.finditer(text)
    ]
    return [block for block in blocks if not languages or block.language in languages]


def commands_of(page):
    """Return the lines of shell blocks, and the code within sentences."""
    lines = [line for block in blocks_of(page, "sh") for line in block.code.splitlines()]
    return [line.partition(" #")[0].strip() for line in lines] + re.findall(r"`([^`\n]+)`", prose_of(page))


LOWPREC_COMMANDS = sorted(
    {
        found[1]
        for page in PAGES
        for command in commands_of(page)
        if (found := re.search(r"(?:^|/|-m )lowprec ((?:bench|plan) .+)", command))
    }
)
SESSIONS = [
    pytest.param(block.code, id=name_of(page)) for page in PAGES for block in blocks_of(page, "console")
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _as_the_only_rank(monkeypatch):
    """Stand in for torchrun. tests/distributed and tests/torchrec cover several ranks."""
    alone = functools.partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", alone)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def _data_files():
    """Make the files that the commands name."""
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [(number % 7, number % 11, 1 + number % 5, number) for number in range(100)]
    lines = ["userId,movieId,rating,timestamp", *(",".join(map(str, row)) for row in rows)]
    for name in ("DATA", "ratings.csv", "train.txt", "test.txt"):
        Path(name).write_text("\n".join(lines))
    lines[39] = "1,2,good,3"
    Path("log.csv").write_text("\n".join(lines))
    log = [
        {"customer": user, "product": item, "bought": time % 2, "at": time} for user, item, _, time in rows
    ]
    parquet.write_table(pyarrow.Table.from_pylist(log), "log.parquet")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, "python", "pycon")], ids=name_of)
@pytest.mark.usefixtures("_as_the_only_rank")
@pytest.mark.filterwarnings("error::UserWarning", "ignore:DTensor random operators")  # torch's, on a CPU
def test_the_examples_of_a_page_run_in_order_and_give_what_is_shown(page):
    names = {"__name__": "__main__"}
    for language, code, line in blocks_of(page, "python", "pycon"):
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), names)
        else:
            session = doctest.DocTestParser().get_doctest(code, names, name_of(page), str(page), line)
            try:
                failures, tries = doctest.DebugRunner(verbose=False).run(session, clear_globs=False)
            except doctest.DocTestFailure as failure:
                pytest.fail(f"{failure.example.source}gives {failure.got}not {failure.example.want}")
            assert tries and not failures
            names |= session.globs


class _ReadyToTrain(Exception):
    pass


@pytest.mark.parametrize("command", LOWPREC_COMMANDS)
@pytest.mark.usefixtures("_data_files")
def test_a_lowprec_command_is_accepted(command, monkeypatch):
    """A plan runs in full. A sweep reads its options and its data, and stops before it trains."""

    def stop(*_, **__):
        raise _ReadyToTrain

    arguments = shlex.split(command)
    if arguments[0] == "plan":
        assert cli.main(arguments) == 0
        return
    monkeypatch.setattr("lowprec.bench.sweep.compare", stop)
    with pytest.raises(SystemExit if "--help" in arguments else _ReadyToTrain) as end:
        cli.main([*arguments, "--events", "100"])
    assert not getattr(end.value, "code", 0)


@pytest.mark.parametrize("session", SESSIONS)
@pytest.mark.usefixtures("_data_files")
def test_a_command_prints_what_is_shown(session, capsys):
    command, _, shown = session.partition("\n")
    assert command.startswith("$ lowprec ")
    cli.main(shlex.split(command)[2:])
    assert "".join(capsys.readouterr()) == shown


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_scripts_and_make_targets_that_a_page_names_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for command in commands_of(page):
        for path in re.findall(r"\b(?:benchmarks|examples|scripts|tests)/[\w/]+\.py", command):
            assert (ROOT / path).is_file()
        if command.startswith("make "):
            assert command.split()[1] in targets


def test_the_plot_of_sizes_is_drawn_from_a_sweeps_own_figures():
    from lowprec.bench import Settings, compare, synthetic
    from scripts.plot_quality import draw_sizes

    settings = Settings(methods=["modulo"], precisions=["fp32"], rows=[64, 8])
    summary = compare(synthetic(500), settings)["summary"]
    (axes,) = draw_sizes(summary, "").axes
    (line,) = axes.lines
    assert axes.get_xlabel().endswith("KiB")
    assert line.get_xydata().tolist() == sorted([row["table_bytes"] / 1024, row["auc"]] for row in summary)


def test_the_plot_of_precisions_gives_shares_of_fp32s_quality_paired_by_seed():
    from scripts.plot_quality import draw_precisions

    results = {"fp32": (4096, [0.1, 0.2]), "int8": (1024, [0.05, 0.14]), "int8-sr": (1024, [0.1, 0.16])}
    runs = [
        {"precision": precision, "table_bytes": size, "seed": seed, "recall_at_20": recall}
        for precision, (size, recalls) in results.items()
        for seed, recall in enumerate(recalls)
    ]
    (axes,) = draw_precisions(runs, "").axes
    assert {line.get_label(): line.get_xydata().round(6).tolist() for line in axes.lines} == {
        "Stochastic rounding": [[1, 0.9], [4, 1]],
        "Nearest rounding": [[1, 0.6], [4, 1]],
    }


def test_no_example_escapes_under_a_language_that_is_not_checked():
    for page in PAGES:
        assert {block.language for block in blocks_of(page)} <= {"python", "pycon", "sh", "console"}, page


def anchors_of(page):
    """Return the anchors that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*MARKDOWN, *sorted(ROOT.glob("tutorials/*.ipynb"))], ids=name_of)
def test_links_lead_to_files_and_headings_that_exist(page):
    for link in set(re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_links_to_every_page_of_the_manual():
    linked = set(re.findall(r"\]\(([^)#]+)", text_of(ROOT / "README.md")))
    assert {name_of(page) for page in MARKDOWN} - {"README.md"} <= linked
