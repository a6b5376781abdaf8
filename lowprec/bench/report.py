"""One HTML page with everything in it. It has no script, and loads nothing."""

from collections.abc import Iterable
from html import escape

from lowprec.bench import plots, summary
from lowprec.bench.summary import NAMING, Record

_LOOKUPS = (*NAMING, "rows", "hits", "inserts", "misses", "collisions", "evictions")
_COST = (*NAMING, "examples/s", "ids/s", "table bytes", "optimizer", "peak memory", "added")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 1040px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.6em } h2 { font-size: 1.25em; margin-top: 2em } h3 { font-size: 1em }
.wide { overflow-x: auto; margin: 1em 0 }
svg { width: 100%; min-width: 700px; height: auto }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .25em .6em; text-align: right; white-space: nowrap; border-bottom: 1px solid #e6e6e6 }
th { border-color: #888 } tr > :nth-child(-n+2) { text-align: left } tbody tr:hover { background: #f5f5f5 }
.notice { background: #fff4d6; padding: .5em .8em }
"""


def render(results: Record) -> str:
    """Return the report of results that have at least one run."""
    rows, title = results["summary"], f"lowprec bench: {results['data']['name']}"
    task, notices = results["settings"]["task"], summary.notices(results)
    scoring = (
        "Quality is scored on the shaded part"
        if "held_out" not in results["data"]
        else "The loss is that of training"
    )
    if not results["complete"]:
        notices.insert(0, "This sweep was cut short. Only its finished runs are shown.")
    parts = [
        f"<h1>{escape(title)}</h1>",
        *(f'<p class="notice">{escape(notice)}</p>' for notice in notices),
        "<h2>Quality against memory</h2>",
        _plot(plots.quality(results), "Quality against table bytes"),
        _table(summary.cells(rows, (*NAMING, "table bytes", *summary.SCORES[task]))),
        _list(summary.explanation(results)),
        "<h2>Collisions and loss over time</h2>",
        "<p>A row belongs to the first id that reads it, while the method still sends that id there. "
        "Taking a row is an insert, and also an eviction if it had an owner. Reading one's own row is a "
        f"hit, another's a collision, and none a miss. {scoring}. Lines that tie hide each other.</p>",
    ]
    for size, svg in plots.over_time(results):
        heading = "" if size is None else f"<h3>Size {summary.COLUMNS['size']({'capacity': size})}</h3>"
        parts += [heading, _plot(svg, "Log loss and the outcomes of lookups over time")]
    parts += [
        _table(summary.cells(rows, _LOOKUPS)),
        "<h2>Speed</h2>",
        "<p>Lookups, the model, the backward pass and both optimizers are timed. Peak memory is that of the "
        "whole process, libraries and data included; added is the part that came with the run.</p>",
        _plot(plots.speed(results), "Examples a second"),
        _table(summary.cells(rows, _COST)),
    ]
    if loads := summary.loads(results):
        parts += ["<h2>Each rank's load</h2>", _table(summary.cells(loads, summary.LOAD))]
    settings = {name: value for name, value in results["settings"].items() if value not in (None, [])}
    parts += [
        "<h2>The data</h2>",
        _list(results["data"]["description"]),
        _plot(plots.popularity(results), "Events for each id, by its rank"),
        "<h2>Settings and versions</h2>",
        _list(map(_pairs, (settings, results["versions"], {"started": results["started"]}))),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n<body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )


def _plot(svg: str, description: str) -> str:
    return f'<div class="wide" role="img" aria-label="{description}">{svg}</div>'


def _table(cells: list[list[str]]) -> str:
    def row(texts: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>\n"

    body = "".join(row(texts, "td") for texts in cells[1:])
    return f'<div class="wide"><table><thead>{row(cells[0], "th")}</thead><tbody>{body}</tbody></table></div>'


def _list(lines: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in lines) + "</ul>"


def _pairs(values: Record) -> str:
    return "; ".join(
        f"{name}: {', '.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in values.items()
    )
