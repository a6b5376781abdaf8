"""The report's plots, as SVG."""

import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from lowprec._columns import byte_unit
from lowprec.bench.metrics import QUALITY
from lowprec.bench.summary import Record, grouped, label

_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#555555", "#8c6d31")
_STYLES: dict[str, tuple[str, Any]] = {
    "fp32": ("o", "-"),
    "bf16": ("v", ":"),
    "bf16-sr": ("s", "--"),
    "fp16": ("^", (0, (1, 3))),
    "fp16-sr": ("D", "-."),
    "int8": ("x", (0, (1, 1, 1, 4))),
    "int8-sr": ("P", (0, (8, 2))),
    "int4": ("1", (0, (3, 4))),
    "int4-sr": ("*", (0, (5, 1, 1, 1, 1, 1))),
}
_LOOK = {
    "text.parse_math": False,  # a column may be named with dollar signs
    "svg.fonttype": "none",
    "svg.hashsalt": "lowprec",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
_TITLES = {
    "auc": "AUC (higher is better)",
    "normalized_entropy": "Normalised entropy (lower is better)",
    "recall_at_20": "Recall@20 (higher is better)",
    "ndcg_at_20": "NDCG@20 (higher is better)",
}
_MOST_NAMED = 8


def quality(results: Record) -> str:
    """The task's two main measures against the bytes of the tables."""

    def draw(figure: Figure) -> None:
        panels = {name: _TITLES[name] for name in QUALITY[results["settings"]["task"]][:2]}
        series: dict[str, list[Record]] = {}
        for row in sorted(results["summary"], key=lambda row: row["table_bytes"]):
            series.setdefault(label(row, False), []).append(row)
        sizes = [row["table_bytes"] for row in results["summary"]]
        unit, unit_name = byte_unit(max(sizes))
        for axes, (name, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            for rows in series.values():
                means, halves = [row[name] for row in rows], [row[f"{name}_ci95"] or 0 for row in rows]
                sized = [row["table_bytes"] / unit for row in rows]
                style = _style(results, rows[0]) | {"marker": _STYLES[rows[0]["precision"]][0]}
                axes.errorbar(sized, means, halves, markersize=5, alpha=0.85, **style)
            axes.set(title=title, xlabel=f"Tables with their indexes, {unit_name}")
            if max(sizes) > 8 * min(sizes):
                axes.set_xscale("log")
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
                axes.xaxis.set_minor_formatter(NullFormatter())
            else:
                axes.locator_params(axis="x", nbins=5)
            axes.xaxis.set_major_formatter("{x:g}")
        _legend(figure, results, markers=True)

    return _svg(draw, 3.9)


def over_time(results: Record) -> Iterator[tuple[float | None, str]]:
    """The loss and the outcomes of lookups along the stream: one figure for each size."""
    groups = grouped(results["runs"])
    panels = {"log_loss": "Log loss"} | {
        f"{name}_rate": f"{name.capitalize()} rate"
        for name in ("collision", "miss", "hit", "insert", "eviction")
    }
    for size in [size for size in dict.fromkeys(run["capacity"] for run in results["runs"]) if size] or [
        None
    ]:

        def draw(figure: Figure, size: float | None = size) -> None:
            for axes, (name, title) in zip(
                figure.subplots(2, 3, sharex=True).flat, panels.items(), strict=True
            ):
                for group in groups:
                    if group[0]["capacity"] in (size, None):
                        means = np.mean([run["curves"][name] for run in group], 0)
                        axes.plot(group[0]["curves"]["events"], means, **_style(results, group[0]))
                if "held_out" not in results["data"]:
                    end = groups[0][0]["curves"]["events"][-1]
                    scored = results["data"]["events"] - results["data"]["first_scored"]
                    axes.axvspan(end - scored, end, color="#f3f3f3", zorder=0)
                axes.set_title(title)
                axes.locator_params(axis="x", nbins=4)
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
                if name != "log_loss":
                    top = max(axes.get_ylim()[1], 0.01) if axes.dataLim.y1 > 0 else 0.01
                    axes.set_ylim(-0.03 * top, top)
                    axes.yaxis.set_major_formatter(PercentFormatter(1))
            figure.supxlabel("Events so far", fontsize=9)
            _legend(figure, results, markers=False)

        yield size, _svg(draw, 5)


def speed(results: Record) -> str:
    """Examples a second."""
    rows = results["summary"]
    has_sizes = len({row["capacity"] for row in rows} - {None}) > 1

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.barh(
            range(len(rows)),
            [row["examples_per_second"] for row in rows],
            xerr=[row["examples_per_second_ci95"] or 0 for row in rows],
            color=[_style(results, row)["color"] for row in rows],
            tick_label=[label(row, has_sizes) for row in rows],
        )
        axes.set(xlabel="Examples a second", ylim=(len(rows) - 0.4, -0.6), xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(False, axis="y")

    return _svg(draw, 0.8 + 0.22 * len(rows))


def popularity(results: Record) -> str:
    """How many events each id has, from the commonest to the rarest."""
    features = sorted(results["data"]["features"], key=lambda feature: -feature["distinct_ids"])

    def draw(figure: Figure) -> None:
        axes, lines, names = figure.subplots(), [], []
        for place, feature in enumerate(features):
            is_named = place < _MOST_NAMED
            style = {"color": _COLOURS[place]} if is_named else {"color": "#cccccc", "zorder": 1}
            (line,) = axes.plot(feature["popularity"]["rank"], feature["popularity"]["events"], **style)
            if is_named:
                lines.append(line)
                names.append(f"{_plain(feature['name'])} ({feature['distinct_ids']:,} ids)")
        axes.set(
            xlabel="Rank of the id",
            ylabel="Events with that id",
            xlim=(1, max(features[0]["distinct_ids"], 10)),
        )
        axes.set(ylim=(0.8, max(axes.get_ylim()[1] * 1.3, 10)), xscale="log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(EngFormatter(sep=""))
            axis.set_minor_formatter(NullFormatter())
        figure.legend(lines, names, loc="outside right upper")

    return _svg(draw, 3.4)


def _style(results: Record, run: Record) -> dict[str, Any]:
    methods = list(dict.fromkeys(row["method"] for row in results["summary"]))
    colour = _COLOURS[methods.index(run["method"]) % len(_COLOURS)]
    return {"color": colour, "linestyle": _STYLES[run["precision"]][1], "linewidth": 1.3}


def _legend(figure: Figure, results: Record, markers: bool) -> None:
    """Colour stands for the method, and the kind of line for the precision."""
    axes, lines, names = figure.axes[0], [], []
    for method, row in {row["method"]: row for row in results["summary"]}.items():
        lines += axes.plot([], [], color=_style(results, row)["color"], linewidth=5)
        names.append(_plain(method))
    for precision in dict.fromkeys(row["precision"] for row in results["summary"]):
        marker, dashes = _STYLES[precision]
        lines += axes.plot(
            [], [], color="black", linewidth=1, linestyle=dashes, marker=marker * markers, markersize=4
        )
        names.append(precision)
    figure.legend(lines, names, loc="outside right upper", handlelength=3)


def _plain(text: str) -> str:
    """Shorten a name, and drop what XML cannot hold."""
    text = "".join(each if each.isprintable() else " " for each in text)
    return text if len(text) <= 30 else text[:29] + "…"


def _svg(draw: Callable[[Figure], None], height: float) -> str:
    with matplotlib.rc_context(_LOOK), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        figure, text = Figure((10, height), layout="constrained"), io.StringIO()
        draw(figure)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
