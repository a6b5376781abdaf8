"""The tables that both commands print."""

from collections.abc import Iterator


def aligned(rows: list[list[str]], labels: int) -> Iterator[str]:
    """Pad columns: the first ``labels`` to the left, and the numbers after them to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(row))
        yield "  ".join(cells).rstrip()
