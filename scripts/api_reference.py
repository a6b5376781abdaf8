"""Write docs/api.md from the docstrings: ``python scripts/api_reference.py``.

The source is read, not imported, so this needs neither torch nor torchrec.
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe
from griffe import Class, Function, Module, Object, ParameterKind

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"
MODULES = ["lowprec", *(f"lowprec.{name}" for name in ("init", "zch", "optim", "torchrec", "plan", "bench"))]

# Members that have no underscore and are still not promised. Any other must have a docstring.
UNLISTED = {
    # torch or torchrec calls these, or documents them.
    "SRTensor": "is_shared tolist",
    "GatheredAsStored": "fsdp_pre_all_gather fsdp_post_all_gather",
    "ZCHEmbeddingBag": "extra_repr",
    "TableModule": "extra_repr",
    "EmbeddingDict": "add_module clear",
    "FusedOptimizer": "add_param_group profile_hook_step zero_grad",
    "RowTable": "forward",
    "ZCHTable": "forward find nbytes",
    "Sharder": "module_type shardable_parameters sharding_types compute_kernels shard",
    "ZCHManagedCollisionModule": "preprocess profile remap evict output_size input_size buckets open_slots "
    "validate_state rebuild_with_output_id_range",
    # lowprec builds or uses these itself.
    "Plan": "__init__",
    "Events": "__init__",
}

INTRODUCTION = """\
<!-- Generated from the docstrings by `python scripts/api_reference.py`. Edit those, not this. -->

# API reference

**Only what this page lists is public**, under the module shown, along with `lowprec.__version__` and what a
class inherits from torch or torchrec. Any other module, name or attribute may change in any release, with or
without a leading underscore. The `lowprec` command and the file formats are as the rest of the manual gives
them. The examples leave out their imports.
"""

_WIDTH = 110
_STARS: dict[object, str] = {ParameterKind.var_positional: "*", ParameterKind.var_keyword: "**"}
_HEADERS = {
    "parameters": ("Argument", "Meaning"),
    "attributes": ("Attribute", "Meaning"),
    "raises": ("Raises", "When"),
}
_ROLE = re.compile(r":(?:class|func|meth):`~?([\w.]+)`")


def render() -> str:
    """Return the text of the page."""
    package = griffe.load("lowprec", search_paths=[ROOT], allow_inspection=False)
    modules = [package.modules_collection[path] for path in MODULES]
    page = _Page(modules)
    return "\n\n".join([INTRODUCTION.rstrip(), page.index(), *page.blocks()]) + "\n"


class _Page:
    def __init__(self, modules: list[Module]) -> None:
        self._exports = {module: dict(_exports(module)) for module in modules}
        self._public: set[str] = set()
        # Each member is written out once: under the class that defines it, or else the first that has it.
        self._homes: dict[str, str] = {}
        for exports in self._exports.values():
            for path, export in exports.items():
                self._public.add(path)
                if self._homes.setdefault(export.path, path) != path:
                    continue
                for member in _members(export):
                    self._public.add(place := f"{path}.{member.name}")
                    if member.parent is export or member.path not in self._homes:
                        self._homes[member.path] = place

    def index(self) -> str:
        rows = [
            f"| {_link(module.path, module.path)} | {', '.join(_link(_last(path), path) for path in paths)} |"
            for module, paths in self._exports.items()
        ]
        return "\n".join(["| Module | Names |", "|---|---|", *rows])

    def blocks(self) -> Iterator[str]:
        for module, exports in self._exports.items():
            yield f"## `{module.path}`"
            yield from self._docstring(module, module.path)
            for path, export in exports.items():
                yield f"### `{path}`"
                if (home := self._homes[export.path]) != path:
                    yield f"This is {_link(home, home)}."
                    continue
                yield from _signature(export)
                yield from self._docstring(export, path)
                yield from self._members(export, path)

    def _members(self, owner: Object, path: str) -> Iterator[str]:
        members = {f"{path}.{member.name}": member for member in _members(owner)}
        if elsewhere := [
            home for each in members.values() if (home := self._homes[each.path]) not in members
        ]:
            yield f"It also has {', '.join(_link(_last(home), home) for home in elsewhere)}."
        for place, member in members.items():
            if self._homes[member.path] == place:
                yield f"#### `{place}`"
                yield from _signature(member)
                yield from self._docstring(member, place)

    def _docstring(self, subject: Object, path: str) -> Iterator[str]:
        if subject.docstring is None:
            raise ValueError(f"{subject.path} is public, so it needs a docstring, or a place in UNLISTED")
        for section in subject.docstring.parse("google", warnings=False):
            if isinstance(section, griffe.DocstringSectionText):
                for paragraph in section.value.split("\n\n"):
                    is_example = paragraph.startswith(">>>")
                    yield f"```pycon\n{paragraph}\n```" if is_example else self._prose(paragraph, path)
                continue
            kind = section.kind.value
            rows = ["| {} | {} |".format(*_HEADERS[kind]), "|---|---|"]
            for entry in section.value:
                name = entry.annotation if kind == "raises" else entry.name
                if kind == "parameters" and name not in _parameters(subject):
                    raise ValueError(f"{subject.path} documents {name!r}, which it does not take")
                rows.append(f"| `{name}` | {self._prose(' '.join(entry.description.split()), path)} |")
            yield "\n".join(rows)

    def _prose(self, text: str, path: str) -> str:
        """Turn a docstring's reStructuredText into Markdown."""
        text = _ROLE.sub(lambda role: _link(_last(role[1]), self._target(role[1], path)), text)
        text = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", text.replace("``", "`"))
        return re.sub(r"(`[^`]*`)|\*\*", lambda match: match[1] or "^", text)  # 2**50 would start bold type

    def _target(self, name: str, path: str) -> str:
        """Return the public path of ``name``, looking outwards from ``path``."""
        scopes = path.split(".")
        for depth in range(len(scopes), -1, -1):
            if (target := ".".join([*scopes[:depth], name])) in self._public:
                return target
        raise ValueError(f"the docstring of {path} refers to {name}, which is not public")


def _exports(module: Module) -> Iterator[tuple[str, Object]]:
    for name in sorted(map(str, module.exports or ()), key=str.lower):
        member = module.members[name]
        export = member.final_target if isinstance(member, griffe.Alias) else member
        if isinstance(export, Module) and name in export.functions:  # griffe prefers its file's name
            export = export.functions[name]
        if not isinstance(export, Module):
            yield f"{module.path}.{name}", export
        elif export.path not in MODULES:
            raise ValueError(f"{export.path} is exported, so it needs a place in MODULES")


def _members(owner: Object) -> Iterator[Object]:
    """Yield methods, properties and documented attributes, with those of lowprec's own base classes."""
    seen = set()
    for base in (owner, *owner.mro()) if isinstance(owner, Class) else ():
        for name, member in base.members.items():
            if name.startswith("_") or name in seen or _is_unlisted(base, name):
                continue
            if isinstance(member, Object) and (
                member.is_function or member.docstring or _is_property(member)
            ):
                seen.add(name)
                yield member


def _is_property(member: Object) -> bool:
    return "property" in member.labels


def _is_unlisted(owner: Class, name: str) -> bool:
    return name in UNLISTED.get(owner.name, "").split()


def _function(subject: Object) -> Function | None:
    """Return what a call of ``subject`` runs, if users may call it."""
    if not isinstance(subject, Class):
        return subject if isinstance(subject, Function) else None
    for base in (subject, *subject.mro()):
        for name in ("__new__", "__init__"):
            if isinstance(found := base.members.get(name), Function):
                return None if _is_unlisted(base, name) else found
    return None


def _parameters(subject: Object) -> dict[str, griffe.Parameter]:
    function = _function(subject)
    return {p.name: p for p in (function.parameters if function else ()) if p.name not in ("self", "cls")}


def _signature(subject: Object) -> Iterator[str]:
    if _function(subject) is None:
        return
    words = []
    for name, parameter in _parameters(subject).items():
        if parameter.kind is ParameterKind.keyword_only and "*" not in words:
            words.append("*")
        if stars := _STARS.get(parameter.kind):
            words.append(stars + name)
        else:
            default = "" if parameter.default is None else f"={parameter.default}"
            words.append(name + default.replace(" ** ", "**").replace("'", '"'))
    called = ".".join(subject.path.split(".")[-2:]) if "classmethod" in subject.labels else subject.name
    # Lines break between arguments, and never within one.
    text = ", ".join(word.replace(" ", "\0") for word in words)
    lines = textwrap.fill(f"{called}({text})", _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    yield "```text\n" + lines.replace("\0", " ") + "\n```"


def _last(path: str) -> str:
    return path.rpartition(".")[2]


def _link(text: str, path: str) -> str:
    return f"[`{text}`](#{path.replace('.', '').lower()})"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
