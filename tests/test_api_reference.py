"""docs/api.md is the public surface: its names, arguments and defaults cannot change unnoticed."""

import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import lowprec

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
MODULES = re.findall(r"^## `(.+)`", PAGE, re.MULTILINE)


def test_the_reference_is_up_to_date():
    pytest.importorskip("griffe")
    from scripts.api_reference import render

    assert render() == PAGE, (
        "docs/api.md is stale. Run `python scripts/api_reference.py`, and read the diff: "
        "a name or an argument that changes there is a change to the public API."
    )


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_lists_what_a_module_exports(name):
    module = import_module(name)
    exports = {export for export in module.__all__ if f"{name}.{export}" not in MODULES}
    assert set(re.findall(rf"^### `{re.escape(name)}\.(\w+)`", PAGE, re.MULTILINE)) == exports


@pytest.mark.parametrize("name", MODULES)
def test_signatures_read_from_the_source_are_those_that_run(name):
    import_module(name)
    section = PAGE.partition(f"\n## `{name}`\n")[2].partition("\n## ")[0]
    signatures = re.findall(r"^#+ `(.+)`\n\n```text\n[\w.]+(\(.*(?:\n .*)*)", section, re.MULTILINE)
    assert signatures
    for path, arguments in signatures:
        names = {"torch": torch}
        exec(f"def shown{arguments}: ...", names)
        assert _form(names["shown"]) == _form(pkgutil.resolve_name(path)), path


def test_the_reference_has_no_markup_that_github_would_show_raw():
    assert not re.search(r":\w+:`|(?<!`)``(?!`)|\\ ", PAGE)


@pytest.mark.parametrize("name", ["ZCHEmbedding", "ZCHEmbeddingBag"])
def test_the_reference_lists_every_attribute_of_a_table(name):
    section = PAGE.partition(f"### `lowprec.{name}`\n")[2].partition("\n### ")[0]
    listed = re.findall(r"^\| `(\w+)`", section.partition("| Attribute |")[2], re.MULTILINE)
    table = getattr(lowprec, name)(1, 1)
    assert {key for key in vars(table) if key[0] != "_"} - {"training"} == set(listed) - {"weight"}


def _form(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.name != "self"]
