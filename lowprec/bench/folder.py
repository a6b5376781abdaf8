"""The folder of results. Each file is replaced whole, so an interruption never leaves half of one."""

import contextlib
import csv
import io
import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lowprec.bench.summary import Record

_RESULTS, _CSV, _REPORT, _BOARD = "results.json", "results.csv", "report.html", "tensorboard"
_EVENT_FILES = "events.out.tfevents.*.lowprec"
_MAY_GROW = ("methods", "precisions", "capacities", "rows", "seeds")


class Folder:
    """Call ``claim`` first, ``save`` after each run, and ``finish`` whatever happens."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool = False, resume: bool = False) -> None:
        self.path, self._overwrite, self._resume = Path(path), overwrite, resume
        self._stale: set[Path] | None = None  # an overwritten result's events, until there is a new one

    def check(self) -> None:
        """Raise if writing here would destroy anything unasked."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file; --out takes a folder")
        taken = [name for name in (_RESULTS, _CSV, _REPORT) if (self.path / name).exists()]
        if taken and not self._overwrite and not (self._resume and _RESULTS in taken):
            raise FileExistsError(
                f"{self.path} already holds {taken[0]}; choose another --out, or pass --resume or --overwrite"
            )

    def claim(self, results: Record) -> list[Record]:
        """Take the folder for these results, and return the runs in it that need not be made again."""
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)
        if self._resume and (self.path / _RESULTS).exists():
            return self._finished(results)
        if not self._overwrite:
            with (self.path / _RESULTS).open("x", encoding="utf-8") as file:  # only one sweep can succeed
                json.dump(results, file)
        self._stale = self._event_files()
        return []

    def save(self, results: Record) -> None:
        """Write the runs so far. An earlier result stands until the first of them is finished."""
        if not results["runs"]:
            return
        if self._stale is not None:
            _discard(self._stale)
            (self.path / _REPORT).unlink(missing_ok=True)
            self._stale = None
        self._write(_RESULTS, json.dumps(results, indent=1, allow_nan=False) + "\n")
        self._write(_CSV, _as_csv(results))

    def finish(self, results: Record) -> None:
        """Write everything, or give the folder back if no run was finished."""
        if results["runs"]:
            self.save(results)
            from lowprec.bench.report import render  # matplotlib is slow to import

            self._write(_REPORT, render(results))
        elif not self._overwrite:
            (self.path / _RESULTS).unlink(missing_ok=True)
        elif self._stale:  # the earlier result stands, so its curves must not be mixed with others
            _discard(self._event_files() - self._stale)

    @contextlib.contextmanager
    def board(self, key: Record) -> Iterator[Callable[[dict[str, float], int], None]]:
        """Give a function that logs one run's numbers for TensorBoard."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        name = "{method}_{precision}_size{capacity}_seed{seed}".format(**key).replace("_sizeNone", "")
        folder = self.path.absolute() / _BOARD / re.sub(r"[^\w.-]", "_", name)
        with contextlib.ExitStack() as stack:
            writers: list[Any] = []

            def log(values: dict[str, float], step: int) -> None:
                if not writers:  # not before, so that a skipped run leaves nothing
                    folder.mkdir(parents=True, exist_ok=True)
                    for unfinished in set(folder.glob(_EVENT_FILES)) - (self._stale or set()):
                        unfinished.unlink()
                    # The writer's own name changes only once a second, so it could be a stale file's.
                    writers.append(EventsWriter(str(folder / "events"), f".{uuid.uuid4().hex[:8]}.lowprec"))
                    stack.callback(writers[0].close)
                for tag, value in values.items():
                    if tag != "events":
                        writers[0].write_event(
                            Event(wall_time=time.time(), step=step, summary=scalar(tag, value))
                        )
                writers[0].flush()

            yield log

    def _event_files(self) -> set[Path]:
        return set(self.path.absolute().glob(f"{_BOARD}/*/{_EVENT_FILES}"))

    def _finished(self, results: Record) -> list[Record]:
        try:
            saved = json.loads((self.path / _RESULTS).read_text(encoding="utf-8"))
            before, runs = _conditions(saved), saved["runs"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"cannot resume: {self.path / _RESULTS} is not a result of this testbed"
            ) from None
        for name, value in _conditions(results).items():
            if before.get(name) != value:
                raise ValueError(
                    f"cannot resume: the runs in {self.path} have {name} {before.get(name)!r}, "
                    f"not {value!r}; choose another --out"
                )
        rates = results["settings"]["lr"]
        for run in runs:
            rate = rates.get(run["precision"]) if isinstance(rates, dict) else rates
            if run["precision"] in results["settings"]["precisions"] and run.get("lr") != rate:
                raise ValueError(
                    f"cannot resume: the runs in {self.path} have lr {run.get('lr')!r}, not {rate!r}, "
                    f"for {run['precision']}; choose another --out"
                )
        for name in _MAY_GROW:
            old, new = saved["settings"][name], results["settings"][name]
            if old > new if name == "seeds" else not set(old) <= set(new):
                raise ValueError(f"cannot resume: {self.path} has {name} {old}; a resumed sweep may only add")
        return runs

    def _write(self, name: str, text: str) -> None:
        partial = self.path / f".{name}.{os.getpid()}"
        try:
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)


def _discard(event_files: set[Path]) -> None:
    for path in event_files:
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it holds something else too
            path.parent.rmdir()


def _conditions(results: Record) -> Record:
    """Return all that two runs must share to stand in one table."""
    settings = results["settings"]
    return {
        "format version": results["format_version"],
        "lowprec version": results["versions"]["lowprec"],
        "data with the fingerprint": results["data"]["fingerprint"],
        "sizes given as": "rows" if settings["rows"] else "capacities",
        **{name: value for name, value in settings.items() if name not in (*_MAY_GROW, "lr")},
        "held out": results["data"].get("held_out"),
    }


def _as_csv(results: Record) -> str:
    shared = {
        "data": results["data"]["name"],
        "features": " ".join(feature["name"] for feature in results["data"]["features"]),
        **{name: value for name, value in results["settings"].items() if name not in _MAY_GROW},
        **results["versions"],
    }
    rows = [
        {name: value for name, value in run.items() if not isinstance(value, list | dict)}
        | shared
        | {"seed": run["seed"], "lr": run["lr"]}
        for run in results["runs"]
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """Keep a spreadsheet from running text as a formula, even one that splits cells at semicolons."""
    return re.sub(r"(^|[;\t\r\n])(?=\s*[=+@-])", r"\1'", value) if isinstance(value, str) else value
