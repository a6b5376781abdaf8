"""``lowprec plan``."""

import json
import re
import sys
from dataclasses import replace
from typing import Any

from lowprec import zch
from lowprec._options import Parser, explained, number, whole
from lowprec.plan.job import GRADIENTS, OPTIMIZERS, SHARDINGS, Table
from lowprec.plan.planner import estimate
from lowprec.plan.report import DTYPE_NAMES, as_json

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
# A policy's own numbers do not change its size.
_EVICTIONS: dict[str, Any] = {
    "none": None,
    "adaptive": zch.Adaptive(),
    "lru": zch.LRU(),
    "lfu": zch.LFU(),
    "ttl": zch.TTL(1),
}
_ADMISSIONS: dict[str, Any] = {
    "none": None,
    "min-count": zch.MinCount(2),
    "probability": zch.Probability(0.5),
}
_MOST_COPIES = 10_000
_TABLE_HELP = (
    "[NAME=]ROWSxWIDTH, such as users=1e9x64 or 20Mx128, then any of ',ids=N' (mean ids in a bag, "
    "default 1), ',held=N' (the most ids that it will hold), ',sharding=HOW' and "
    "',count=N' (that many such tables)"
)


def main(argv: list[str]) -> int:
    """Print the plan that ``argv`` asks for, and return the exit status."""
    try:
        options = _parser().read(argv)
        shared = {
            "zch": not options.no_zch,
            "storage": options.storage,
            "eviction": _EVICTIONS[options.eviction],
            "admission": _ADMISSIONS[options.admission],
        }
        plan = estimate(
            [replace(table, **shared) for text in options.tables for table in _tables(text)],
            dtype=_DTYPES[options.dtype],
            optimizer=options.optimizer,
            state_dtype=_DTYPES[options.state_dtype],
            gradients=options.gradients,
            sharding=options.sharding,
            ranks=options.ranks,
            batch_size=options.batch_size,
        )
    except SystemExit:  # argparse has printed the help
        return 0
    except ValueError as error:
        print(f"lowprec plan: {error}", file=sys.stderr)
        return 2
    print(json.dumps(as_json(plan), indent=2) if options.json else plan)
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="lowprec plan",
        description="Print what embedding tables cost each rank, beside fp32, without allocating them.",
        epilog="example: lowprec plan users=1e10x64 items=50Mx128,ids=20 --ranks 512 --eviction lru",
    )
    parser.add_argument("tables", nargs="+", metavar="TABLE", help=_TABLE_HELP)

    def option(flag: str, default: Any, meaning: str, **how: Any) -> None:
        parser.add_argument(flag, default=default, help=f"{meaning} (default: {default})", **how)

    option("--dtype", "bf16", "how weights are stored", choices=_DTYPES)
    option("--optimizer", "rowwise-adagrad", "whose state to count", choices=OPTIMIZERS)
    option("--state-dtype", "fp32", "how that state is stored", choices=("fp32", "bf16"))
    option("--gradients", "sparse-step", "the form of a table's gradient", choices=GRADIENTS)
    option("--sharding", "row", "how tables are spread over ranks", choices=SHARDINGS)
    option("--ranks", 1, "processes that share the tables", type=explained(whole), metavar="N")
    option("--batch-size", 4096, "examples on each rank in a step", type=explained(whole), metavar="N")
    option("--eviction", "none", "the ZCH eviction policy", choices=_EVICTIONS)
    option("--admission", "none", "the ZCH admission policy", choices=_ADMISSIONS)
    parser.add_argument("--no-zch", action="store_true", help="plan ordinary tables, which have no index")
    parser.add_argument("--storage", action="store_true", help="keep rows and their state in files")
    parser.add_argument("--json", action="store_true", help="print exact numbers for every rank, as JSON")
    return parser


def _tables(text: str) -> list[Table]:
    size, *pairs = text.split(",")
    match = re.fullmatch(r"(?:([^=]+)=)?([^=x]+)x([^=x]+)", size)
    extras = {key: value for key, _, value in (pair.partition("=") for pair in pairs)}
    if match is None or len(extras) < len(pairs) or extras.keys() - {"ids", "held", "sharding", "count"}:
        raise ValueError(f"cannot read the table {text!r}; write {_TABLE_HELP}")
    try:
        table = Table(
            whole(match[2]),
            whole(match[3]),
            name=match[1] or "",
            ids_per_example=float(number(extras.get("ids", "1"))),
            sharding=extras.get("sharding"),
            held=whole(extras["held"]) if "held" in extras else None,
        )
        count = whole(extras.get("count", "1"))
        if not 1 <= count <= _MOST_COPIES:
            raise ValueError(f"count must be from 1 to {_MOST_COPIES:,}, got {count:,}")
    except ValueError as error:
        raise ValueError(f"in the table {text!r}, {error}") from None
    if count == 1 or not table.name:
        return [table] * count
    return [replace(table, name=f"{table.name}{place}") for place in range(count)]
