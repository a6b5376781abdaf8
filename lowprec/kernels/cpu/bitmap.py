"""Sets of rows, a bit each. Negative rows are in no set; the caller keeps the rest in range."""

from lowprec.kernels.cpu.launch import Ints, Kernel, inlined


@Kernel
def add(first: int, last: int, words: Ints, rows: Ints) -> None:
    """Set the bit of each row."""
    for i in range(first, last):
        if rows[i] >= 0:
            put(words, rows[i], 1)


@inlined
def put(words: Ints, row: int, value: int) -> None:
    """Set the bit of ``row`` to ``value``."""
    words[row >> 6] = words[row >> 6] & ~(1 << (row & 63)) | value << (row & 63)


@inlined
def first_absent(rows: Ints, count: int, words: Ints, start: int) -> None:
    """Write the first ``count`` rows from ``start`` whose bit is clear. There must be that many."""
    row = start
    for i in range(count):
        while has(words, row):
            row = (row | 63) + 1 if words[row >> 6] == -1 else row + 1
        rows[i] = row
        row += 1


@inlined
def has(words: Ints, row: int) -> bool:
    """Return whether the bit of ``row`` is set."""
    return words[row >> 6] >> (row & 63) & 1 != 0
