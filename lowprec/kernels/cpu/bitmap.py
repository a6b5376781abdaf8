"""Sets of rows, a bit each. Negative rows are in no set; the caller keeps the rest in range."""

from lowprec.kernels.cpu.launch import Ints, Kernel, inlined


@Kernel
def assign(first: int, last: int, words: Ints, rows: Ints, value: int) -> None:
    """Set the bit of each row to ``value``."""
    for i in range(first, last):
        row = rows[i]
        if row >= 0:
            words[row >> 6] = words[row >> 6] & ~(1 << (row & 63)) | value << (row & 63)


@Kernel
def first_absent(first: int, last: int, rows: Ints, count: int, words: Ints, start: int) -> None:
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
