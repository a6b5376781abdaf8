"""Draw quality against bytes from a sweep of ``lowprec bench``. docs/testbed-results.md has the command."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from lowprec._columns import byte_unit

_COLOURS = ("#d55e00", "#0072b2", "#888888", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195")


def draw(summary: list[dict[str, Any]], title: str) -> Figure:
    """Return a line for each method and precision: a colour for the method, and dashes for fp32."""
    series: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in summary:
        series.setdefault((row["method"], row["precision"]), []).append(row)
    colours = dict(zip(dict.fromkeys(method for method, _ in series), _COLOURS, strict=False))

    measure, name = ("auc", "AUC") if "auc" in summary[0] else ("recall_at_20", "Recall@20")
    unit, unit_name = byte_unit(min(row["table_bytes"] for row in summary))
    figure = Figure(figsize=(7.2, 3.8), layout="constrained")
    axes = figure.subplots()
    for (method, precision), rows in series.items():
        rows.sort(key=lambda row: row["table_bytes"])
        axes.errorbar(
            [row["table_bytes"] / unit for row in rows],
            [row[measure] for row in rows],
            [row[f"{measure}_ci95"] or 0 for row in rows],
            fmt=".--" if precision == "fp32" else ".-",
            color=colours[method],
            elinewidth=0.7,
            label=f"{method}, {precision}",
        )
    axes.set(title=title, xscale="log", xlabel=f"Tables with their indexes, {unit_name}", ylabel=name)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6")
    axes.legend(frameon=False, fontsize=9, handlelength=3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the sweep's results.json")
    parser.add_argument("image", type=Path, help="the file to write")
    parser.add_argument("--title", default="")
    options = parser.parse_args()
    summary = json.loads(options.results.read_text(encoding="utf-8"))["summary"]
    draw(summary, options.title).savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
