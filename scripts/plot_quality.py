"""Draw quality against bytes from a sweep of ``lowprec bench``. docs/testbed-results.md has the commands."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from lowprec._columns import byte_unit

_COLOURS = ("#d55e00", "#0072b2", "#888888", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195")
_ROUNDINGS = {"Stochastic rounding": ("-sr", "#d55e00", "o-"), "Nearest rounding": ("", "#0072b2", "s--")}


def draw_sizes(summary: list[dict[str, Any]], title: str) -> Figure:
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


def draw_precisions(
    runs: list[dict[str, Any]], title: str, published: Sequence[Sequence[str]] = ()
) -> Figure:
    """Return each storage's share of fp32's quality, seed by seed, with a line through the means.

    The runs must have one method and size, and fp32 for every seed. Each name and figure in ``published``
    gets a level line.
    """
    measure, name = ("auc", "AUC") if "auc" in runs[0] else ("recall_at_20", "Recall@20")
    full = {run["seed"]: run[measure] for run in runs if run["precision"] == "fp32"}
    shares: dict[str, list[float]] = {}
    for run in runs:
        shares.setdefault(run["precision"], []).append(run[measure] / full[run["seed"]])
    unit, unit_name = byte_unit(min(run["table_bytes"] for run in runs))
    sizes = {run["precision"].removesuffix("-sr"): run["table_bytes"] / unit for run in runs}

    figure = Figure(figsize=(7.2, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, (suffix, colour, style) in _ROUNDINGS.items():
        points = sorted(
            (size, shares[precision])
            for storage, size in sizes.items()
            if (precision := storage if storage == "fp32" else storage + suffix) in shares
        )
        means = [fmean(seeds) for _, seeds in points]
        axes.plot([size for size, _ in points], means, style, color=colour, markersize=5, label=label)
        for size, seeds in points:
            axes.scatter([size] * len(seeds), seeds, s=40, color=colour, marker="_", linewidth=0.8)
    for model, figure_text in published:
        share = float(figure_text) / fmean(full.values())
        axes.axhline(share, color="#888888", linestyle=":", linewidth=1, zorder=1)
        axes.annotate(
            f"{model}, {figure_text}",
            (0.22, share),
            (0, 1),
            xycoords=axes.get_yaxis_transform(),
            textcoords="offset points",
            va="bottom",
            color="#555555",
            fontsize=9,
        )
    axes.set_xticks(list(sizes.values()), [f"{size:.1f}\n{storage}" for storage, size in sizes.items()])
    axes.set(title=title, xlabel=f"Tables with their indexes, {unit_name}", ylabel=f"{name} beside fp32's")
    axes.margins(y=0.1)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6")
    axes.legend(frameon=False, loc="lower right", handlelength=3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["sizes", "precisions"], help="what the sweep varies")
    parser.add_argument("results", type=Path, help="the sweep's results.json")
    parser.add_argument("image", type=Path, help="the file to write")
    parser.add_argument("--title", default="")
    parser.add_argument(
        "--published",
        nargs=2,
        action="append",
        default=[],
        metavar=("MODEL", "FIGURE"),
        help="for precisions",
    )
    options = parser.parse_args()
    results = json.loads(options.results.read_text(encoding="utf-8"))
    if options.kind == "sizes":
        figure = draw_sizes(results["summary"], options.title)
    else:
        figure = draw_precisions(results["runs"], options.title, options.published)
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
