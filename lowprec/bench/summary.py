"""Runs averaged over their seeds, and the tables that the terminal and the report both show."""

from collections.abc import Callable
from typing import Any

from lowprec._columns import aligned, bytes_text
from lowprec.bench.metrics import QUALITY, interval

Record = dict[str, Any]

KEYS = ("method", "precision", "capacity")
RATES = ("hit_rate", "insert_rate", "miss_rate", "collision_rate", "eviction_rate")
_COSTS = (
    *RATES,
    "rows",
    "table_bytes",
    "optimizer_bytes",
    "examples_per_second",
    "ids_per_second",
)


def measures(run: Record) -> tuple[str, ...]:
    """Return the names of a run's figures, starting with the one by which runs are compared."""
    return (*QUALITY[run["task"]], *_COSTS)


def grouped(runs: list[Record]) -> list[list[Record]]:
    """Return the runs that differ only in their seeds, together."""
    groups: dict[tuple[Any, ...], list[Record]] = {}
    for run in runs:
        groups.setdefault(tuple(run[key] for key in KEYS), []).append(run)
    return list(groups.values())


def summarise(runs: list[Record]) -> list[Record]:
    """Return each group's means, with the half-widths of their 95% intervals under ``NAME_ci95``.

    ``auc_gain``, or ``recall_at_20_gain``, is over the first group, seed by seed, which cancels what
    the two have in common.
    """
    groups, rows = grouped(runs), []
    for group in groups:
        samples = {name: [run[name] for run in group] for name in measures(group[0])}
        main = next(iter(samples))
        first = {run["seed"]: run[main] for run in groups[0]}
        samples[f"{main}_gain"] = [run[main] - first[run["seed"]] for run in group if run["seed"] in first]
        row = {key: group[0][key] for key in KEYS} | {"seeds": len(group)}
        for name, values in samples.items():
            row[name], row[f"{name}_ci95"] = interval(values) if values else (None, None)
        rows.append(row | largest_memory(group))
    return rows


def largest_memory(records: list[Record]) -> Record:
    """Return the greatest of each measure of the process's memory, or None where it is not known."""
    return {
        name: max((record[name] for record in records if record[name] is not None), default=None)
        for name in ("peak_memory_bytes", "added_memory_bytes")
    }


def label(run: Record, with_capacity: bool) -> str:
    """Return a short name for a run."""
    size = f" {_capacity(run)}" if with_capacity and run["capacity"] is not None else ""
    return f"{run['method']} {run['precision']}{size}"


def _bytes(name: str) -> Callable[[Record], str]:
    return lambda row: "-" if row[name] is None else bytes_text(row[name])


def _capacity(row: Record) -> str:
    size = row["capacity"]
    return "-" if size is None else f"{size:,}" if isinstance(size, int) else f"{size:g}x"


def _mean(name: str, form: str) -> Callable[[Record], str]:
    def text(row: Record) -> str:
        mean, half = row[name], row.get(f"{name}_ci95")
        return (
            "-"
            if mean is None
            else f"{mean:{form}}" + ("" if half is None else f" ±{half:{form.lstrip('+z')}}")
        )

    return text


COLUMNS: dict[str, Callable[[Record], str]] = {
    "method": lambda row: row["method"],
    "precision": lambda row: row["precision"],
    "size": _capacity,
    "rank": lambda row: str(row["rank"]),
    "rows": lambda row: f"{row['rows']:,.0f}",
    "rows used": lambda row: f"{row['rows_used']:,}",
    "lookups": lambda row: f"{row['lookups']:,}",
    "distinct ids": lambda row: f"{row['distinct_ids']:,}",
    "AUC": _mean("auc", ".4f"),
    "recall@20": _mean("recall_at_20", ".4f"),
    "NDCG@20": _mean("ndcg_at_20", ".4f"),
    "vs first": lambda row: _mean("auc_gain" if "auc" in row else "recall_at_20_gain", "+z.4f")(row),
    "NE": lambda row: f"{row['normalized_entropy']:.4f}",
    "log loss": _mean("log_loss", ".4f"),
    "MAE": _mean("mae", ".4f"),
    "MSE": _mean("mse", ".4f"),
    "hits": lambda row: f"{row['hit_rate']:.2%}",
    "inserts": lambda row: f"{row['insert_rate']:.2%}",
    "misses": lambda row: f"{row['miss_rate']:.2%}",
    "collisions": lambda row: f"{row['collision_rate']:.2%}",
    "evictions": lambda row: f"{row['eviction_rate']:.2%}",
    "table bytes": _bytes("table_bytes"),
    "optimizer": _bytes("optimizer_bytes"),
    "peak memory": _bytes("peak_memory_bytes"),
    "added": _bytes("added_memory_bytes"),
    "examples/s": lambda row: f"{row['examples_per_second']:,.0f}",
    "ids/s": lambda row: f"{row['ids_per_second']:,.0f}",
}
NAMING = ("method", "precision", "size")
LOAD = (
    *NAMING,
    "rank",
    "lookups",
    "distinct ids",
    "rows",
    "rows used",
    "misses",
    "table bytes",
    "peak memory",
)
SCORES = {
    "click": ("AUC", "vs first", "NE", "log loss", "MAE", "MSE"),
    "retrieval": ("recall@20", "vs first", "NDCG@20"),
}


def cells(rows: list[Record], columns: tuple[str, ...]) -> list[list[str]]:
    """Return a table's header and rows."""
    return [list(columns), *([COLUMNS[name](row) for name in columns] for row in rows)]


def loads(results: Record) -> list[Record]:
    """Return each rank's load in each group's first run, or nothing if there was one rank."""
    if results["settings"]["ranks"] == 1:
        return []
    return [group[0] | load for group in grouped(results["runs"]) for load in group[0]["ranks"]]


def notices(results: Record) -> list[str]:
    """Return a line for each reason that runs were skipped, and for each run that broke its budget."""
    groups: dict[tuple[str, str], dict[str, None]] = {}
    for run in results["skipped"]:
        groups.setdefault((run["method"], run["reason"]), {})[run["precision"]] = None
    lines = [f"Skipped {method} ({', '.join(own)}): {reason}." for (method, reason), own in groups.items()]
    return lines + [
        f"{label(run, True)} is over its budget of bytes for {', '.join(map(repr, run['over_budget']))}: "
        "not even one row fits, and a table gets at least one."
        for run, *_ in grouped(results["runs"])
        if run["over_budget"]
    ]


def explanation(results: Record) -> list[str]:
    """Return lines that say how the figures were made."""
    settings = results["settings"]
    size = "A size is a number of rows" if settings["rows"] else "A size of 1x is a row for each distinct id"
    if settings["equal"] == "bytes":
        size += " in plain fp32; each method gets the rows that fit in those bytes"
    lines = [*_scoring(settings, results["data"]), f"{size}. Rates are shares of all lookups."]
    if isinstance(settings["lr"], dict):
        lines.append(
            f"Learning rates: {', '.join(f'{name} {rate:g}' for name, rate in settings['lr'].items())}."
        )
    if settings["seeds"] > 1:
        lines.append(f"± is half of a 95% interval over seeds ({settings['seeds']}), on the same events.")
        lines += [
            f"{label(row, True)} finished only {row['seeds']} of them."
            for row in results["summary"]
            if row["seeds"] < settings["seeds"]
        ]
    return lines


def text(results: Record) -> str:
    """Return what the terminal shows."""
    scores = SCORES[results["settings"]["task"]][:3]
    brief = (*NAMING, *scores, "collisions", "misses", "table bytes", "examples/s")
    parts = [_aligned(cells(results["summary"], brief))] if results["summary"] else []
    if ranks := loads(results):
        parts.append("Each rank's load:\n" + _aligned(cells(ranks, LOAD)))
    return "\n\n".join([*parts, "\n".join([*notices(results), *explanation(results)])])


def _scoring(settings: Record, data: Record) -> list[str]:
    model = f"Task: {settings['task']}. Model: {settings['model']}. Epochs: {settings['epochs']}."
    if settings["task"] == "click":
        size = f"({data['events'] - data['first_scored']:,} events)"
        return [
            f"{model} NE is normalised entropy: lower is better.",
            f"Quality is over {data['held_out']} {size}, which is scored after training and never trained on."
            if "held_out" in data
            else "Each batch is scored before it is trained on; "
            f"quality is over the last fifth {size}, which only the last epoch reaches.",
        ]
    unscored = (
        f" {data['unscored_events']:,} of its events are not scored: they are negatives, "
        "repeat a pair, lack an id, or are of a user with no positive in training."
    )
    user, item = (feature["name"] for feature in data["features"])
    return [
        f"{model} It trains on {data['training_events']:,} positives, and uses only {user!r} and {item!r}.",
        f"Held out: {data['held_out']}." + unscored * bool(data["unscored_events"]),
        f"Quality is the mean over the {data['scored_users']:,} users who have a positive in training and a "
        f"new item held out ({data['scored_pairs']:,} pairs). Each ranks all items but those seen.",
    ]


def _aligned(table: list[list[str]]) -> str:
    return "\n".join(aligned(table, labels=2))
