"""lowprec as a neighbour: what it adds to torch and when, and where it uses others' private names."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import lowprec

PACKAGE = Path(lowprec.__file__).parent

# Documented, in spite of the underscore: NamedTuple's methods, and what a module is meant to override.
PUBLIC = {
    "_asdict",
    "_fields",
    "_replace",
    "_getframe",
    "_load_from_state_dict",
    "_save_to_state_dict",
}

STAGES = """
import json, sys, torch
import torch.distributed.tensor
from torchao.quantization import quant_api, quantize_

def snapshot():
    owners = {name: module for name, module in sys.modules.items() if name.startswith("torch")}
    for kind in (
        torch.Tensor, torch.nn.Parameter, torch.nn.Module, torch.nn.Embedding, torch.nn.EmbeddingBag,
        torch.optim.Optimizer, torch.nn.parallel.DistributedDataParallel, torch.distributed.tensor.DTensor,
    ):
        owners[kind.__name__] = kind
    found = {}
    for prefix, owner in owners.items():
        for name, value in getattr(owner, "__dict__", {}).items():
            if isinstance(value, (dict, list)) and "hook" in name.lower():
                found[f"{prefix}.{name}"] = len(value)
            elif callable(value) or isinstance(value, property):
                found[f"{prefix}.{name}"] = id(value)
    kernels = {key for key in torch.library._impls if not key.startswith("lowprec/")}
    return found, kernels

def changes():
    global before, kernels
    (old, old_kernels), (before, kernels) = (before, kernels), snapshot()
    added = [name for name in before.keys() - old.keys() if not name.startswith("torch")]
    return sorted([name for name in old if before.get(name) != old[name]] + added + [*kernels - old_kernels])

before, kernels = snapshot()
import lowprec
config = lowprec.stochastic_rounding_config
lowprec.stochastic_round(torch.ones(2), torch.float8_e5m2)
stages = {"import": changes()}
quantize_(torch.nn.Embedding(2, 2), config())
stages["first table"] = changes()
quantize_(torch.nn.Embedding(2, 2), config(torch.float16))
stages["second table"] = changes()
quantize_(torch.nn.Embedding(2, 2), config(state_dtype=torch.bfloat16))
stages["bf16 state"] = changes()
print(json.dumps(stages))
"""

RENAMED = """
import sys, torch
del torch._C._is_alias_of
import lowprec
weight = torch.load(sys.argv[1], weights_only=True)
model = torch.nn.Embedding(2, 2)
model.weight = weight
assert model.double().state_dict()["weight"].dtype == torch.bfloat16
assert model.weight is weight and isinstance(weight, lowprec.SRTensor)
lowprec.stochastic_round(torch.ones(2), torch.bfloat16, out=torch.ones(2).bfloat16())
"""


def run(script, *args):
    return subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True, timeout=600)


def test_import_changes_nothing_in_torch_and_each_hook_waits_until_it_is_needed():
    done = run(STAGES)
    assert done.returncode == 0, done.stderr
    stages = json.loads(done.stdout)
    assert stages["import"] == stages["second table"] == []
    assert "Module._apply" in stages["first table"]
    assert any("optimizer" in name for name in stages["first table"])
    assert all("optimizer" in name for name in stages["bf16 state"])


def test_loaded_tensor_brings_its_hooks_and_a_lost_name_fails_only_its_feature(tmp_path):
    torch.save(nn.Parameter(lowprec.SRTensor(torch.ones(2, 2).bfloat16())), tmp_path / "weight.pt")
    last_line = run(RENAMED, tmp_path / "weight.pt").stderr.splitlines()[-1]
    assert "lowprec needs torch._C._is_alias_of for writes that may overlap" in last_line


def is_private(name):
    return name.startswith("_") and name.strip("_") != "" and not name.endswith("__") and name not in PUBLIC


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (getattr(node.value, "id", None) in ("self", "cls"))


def foreign_names(tree, ours):
    """Yield the private names in ``tree`` that come from other libraries."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                if not path.startswith("lowprec"):
                    yield from filter(is_private, path.split("."))
        elif isinstance(node, ast.Attribute):
            yield from filter(is_private, {node.attr} - ours)
        elif isinstance(node, ast.Call | ast.Subscript):
            text = ast.unparse(node.func if isinstance(node, ast.Call) else node.value)
            if text.endswith(("getattr", "hasattr", "setattr", "delattr", "__dict__")) or "vars(" in text:
                parts = node.args[:2] if isinstance(node, ast.Call) else [node.slice]
                yield from filter(is_private, {str(getattr(part, "value", "")) for part in parts} - ours)


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.thing()",
        "module._parameters",
        "from torch.utils._pytree import tree_map",
        "import torch._dynamo",
        "from torch import _C",
        "getattr(tensor, '_local_tensor', None)",
        "vars(module).get('_modules')",
        "vars(module)['_modules']",
    ],
)
def test_the_search_for_private_names_finds_each_form(source):
    assert list(foreign_names(ast.parse(source), {"_ours"}))


def test_private_names_of_other_libraries_are_used_only_in_integrations():
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    trees = {name: ast.parse(path.read_text()) for name, path in paths.items()}
    ours = {name for tree in trees.values() for name in defined_names(tree)}
    ours -= {*dir(nn.Module()), *dir(torch.Tensor), *dir(torch.optim.SGD([torch.ones(1)]))}
    found = {
        name: sorted(names)
        for name, tree in trees.items()
        if not name.startswith("integrations/") and (names := set(foreign_names(tree, ours)))
    }
    assert found == {}


def test_no_function_has_its_code_or_cells_changed_and_only_warnings_read_frames():
    found = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                is_swap = node.attr == "__code__" and isinstance(node.ctx, ast.Store)
                if is_swap or node.attr in (
                    "__closure__",
                    "cell_contents",
                    "f_back",
                    "f_locals",
                    "f_globals",
                ):
                    found.add(path.name)
    assert found == {"_checks.py"}
