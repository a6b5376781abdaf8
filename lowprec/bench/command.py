"""``lowprec bench``."""

import argparse
import contextlib
import dataclasses
import io
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowprec._options import Parser, explained, whole
from lowprec.bench.settings import METHODS, MODELS, OPTIMIZERS, PRECISIONS, RECIPES, Recipe, Settings

if TYPE_CHECKING:
    from lowprec.bench.data import Events

_READING = (
    "test",
    "ids",
    "label",
    "time",
    "dense",
    "positive",
    "keep_ids",
    "file_order",
    "separator",
    "header",
    "grouped",
    "decimal",
    "date_format",
)


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with _stopping_cleanly():
            return _run(vars(_parser().read(argv)))
    except BrokenPipeError:
        raise
    except (ValueError, OSError, MemoryError) as error:
        print(f"lowprec bench: {_printable(str(error) or 'out of memory')}", file=sys.stderr)
        return 2


def _run(options: dict[str, Any]) -> int:
    names = [field.name for field in dataclasses.fields(Settings)]
    settings = Settings(**{name: options[name] for name in names if name in options})
    overwrite, resume, out = "overwrite" in options, "resume" in options, options.get("out")
    if out is None and (overwrite or resume):
        raise ValueError("--overwrite and --resume need --out")

    from lowprec.bench import summary
    from lowprec.bench.folder import Folder

    is_first_rank = os.environ.get("RANK", "0") == "0"
    if out is not None and "RANK" not in os.environ:  # before the wait for a large file
        Folder(out, overwrite, resume).check()
    events = _events(options)
    if is_first_rank:
        print("\n".join(map(_printable, events.describe())), end="\n\n", flush=True)

    from lowprec.bench.sweep import compare

    with _new_folder() if out is None and is_first_rank else contextlib.nullcontext(out) as folder:
        try:
            results = compare(events, settings, out=folder, overwrite=overwrite, resume=resume, progress=True)
        except KeyboardInterrupt:
            if is_first_rank and folder and (folder / "results.json").exists():
                print(f"Finished runs are kept. To go on, add: --out {folder} --resume", file=sys.stderr)
            raise
    if is_first_rank:
        print(summary.text(results))
        if results["runs"]:
            print(f"\nResults are in {folder}: report.html, results.json, results.csv and tensorboard/")
    return 0 if results["runs"] else 1


def _events(options: dict[str, Any]) -> "Events":
    from lowprec.bench.data import read, synthetic

    reading = {name: options[name] for name in _READING if name in options}
    if "data" in options:
        return read(options["data"], limit=options.get("events"), **reading)
    if flags := reading.keys() - {"keep_ids"}:
        if "test" in flags:
            raise ValueError("--test needs DATA, a file to train on")
        raise ValueError(f"--{min(flags).replace('_', '-')} describes a file, but no DATA was given")
    return synthetic(options["events"]) if "events" in options else synthetic()


@contextlib.contextmanager
def _new_folder() -> Iterator[Path]:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("results").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("results", stamp if number == 1 else f"{stamp}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    try:
        yield folder
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Treat a scheduler's SIGTERM as Ctrl-C, so that the report is written and temporary files go."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _printable(text: str) -> str:
    """Keep a file's control characters from reaching the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _list_of(kind: Callable[[str], Any], everything: tuple[str, ...] = ()) -> Callable[[str], list[Any]]:
    def comma_separated(text: str) -> list[Any]:
        if everything and text == "all":
            return list(everything)
        return [kind(part.strip()) for part in text.split(",")]

    return comma_separated


def _rates(text: str) -> dict[str, float]:
    """Read rates such as ``0.1,int4=0.03``, where a number alone is for all other precisions."""
    parts = [part.rpartition("=") for part in text.split(",")]
    rates = {name.strip().lower(): float(rate) for name, _, rate in parts}
    if len(rates) < len(parts):
        raise ValueError(f"{text!r} gives two rates for one precision")
    return dict.fromkeys(PRECISIONS, rates.pop("")) | rates if "" in rates else rates


def _parser() -> Parser:
    parser = Parser(
        prog="lowprec bench",
        usage="lowprec bench [DATA] [options]",
        description="Train a small recommender once for each collision method and precision.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "data",
        metavar="DATA",
        nargs="?",
        help="a log of events as CSV, TSV, JSON Lines or Parquet, gzipped or not; the layouts of MovieLens, "
        "Criteo, LightGCN, OTTO and the Netflix prize are known (default: a synthetic click stream)",
    )

    def add(group: Any, flag: str, metavar: str, summary: str, kind: Any = str) -> None:
        name = flag.removeprefix("--").replace("-", "_")
        default = getattr(Settings, name, None)
        if name in Recipe._fields and name != "lr":
            default = ", ".join(f"{getattr(recipe, name)} for {task}" for task, recipe in RECIPES.items())
        if default not in (None, ()):
            summary += f" (default: {','.join(default) if isinstance(default, tuple) else default})"
        group.add_argument(flag, metavar=metavar, help=summary, type=explained(kind))

    group = parser.add_argument_group("what to compare; a LIST is comma-separated")
    add(group, "--methods", "LIST", f"all, or some of {', '.join(METHODS)}", _list_of(str.lower, METHODS))
    add(
        group,
        "--precisions",
        "LIST",
        f"all, or some of {', '.join(PRECISIONS)}",
        _list_of(str.lower, PRECISIONS),
    )
    add(
        group,
        "--capacities",
        "LIST",
        "table sizes, in rows for each distinct id (default: 1)",
        _list_of(float),
    )
    add(group, "--rows", "LIST", "table sizes in rows, in place of --capacities", _list_of(whole))
    add(group, "--equal", "rows|bytes", "what all runs of one size have in common")
    add(group, "--task", "|".join(RECIPES), "what to learn (default: retrieval if DATA has no labels)")
    add(group, "--model", "NAME", f"{', '.join(MODELS)}; retrieval uses the last")
    add(group, "--seeds", "N", "repeat each run, and give intervals", whole)
    add(group, "--seed", "N", "the first seed", whole)

    group = parser.add_argument_group("data; a COLUMN is a name, or a number from 1")
    add(group, "--test", "FILE", "score this file's events, in place of a share of DATA's")
    add(group, "--ids", "LIST", "id columns: the user first, the item second", _list_of(str))
    add(group, "--label", "COLUMN", "labels or ratings")
    add(group, "--time", "COLUMN", "numbers or dates to sort by")
    add(group, "--dense", "LIST", "columns of numbers for the model", _list_of(str))
    add(
        group,
        "--positive",
        "X|LIST",
        "the least label that is a positive (default: 1; 4 of 5; 8 of 10), or the words that are",
    )
    add(group, "--events", "N", "read only the first N events of DATA, or make N synthetic ones", whole)
    add(
        group,
        "--separator",
        "TEXT",
        r"what divides fields; \t is a tab",
        lambda text: text.replace(r"\t", "\t"),
    )
    add(group, "--decimal", "MARK", "the decimal mark: . or ,")
    add(group, "--date-format", "FORM", "the form of the times, such as '%%d/%%m/%%Y %%H:%%M'")
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns"
    )
    group.add_argument("--grouped", action="store_true", help="each line is a user, then that user's items")
    group.add_argument("--keep-ids", action="store_true", help="do not spread ids over 2^50")
    group.add_argument("--file-order", action="store_true", help="do not sort by time")

    group = parser.add_argument_group("training")
    add(group, "--epochs", "N", "passes over the training events", whole)
    add(group, "--dim", "N", "the width of a vector", whole)
    add(group, "--batch-size", "N", "events in a step, over all ranks", whole)
    add(group, "--optimizer", "NAME", f"for the tables: {', '.join(OPTIMIZERS)}")
    add(
        group,
        "--lr",
        "LIST",
        "the tables' learning rate, and any for one precision, as in 0.1,int4-sr=0.03 "
        "(default: by task and precision)",
        _rates,
    )
    add(group, "--dense-lr", "X", "Adam's, for the rest of the model", float)
    add(group, "--init-range", "X", "vectors start within X of zero", float)
    add(group, "--ttl", "STEPS", "for zch-ttl (default: a tenth of the steps)", whole)
    add(group, "--threads", "N", "torch's threads", whole)

    group = parser.add_argument_group("output")
    add(group, "--out", "DIR", "where results go (default: a new folder under results/)", Path)
    group.add_argument("--resume", action="store_true", help="keep the runs in DIR, and make the rest")
    group.add_argument("--overwrite", action="store_true", help="replace the results in DIR")
    return parser
