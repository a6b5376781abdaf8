"""Telling one launch about many tables.

A record is a row of 8-byte words: where its items start among those of all the records, how many
it has, and then the kernel's own fields. A tensor is given by its address, and a float as float64.
Each program finds its record by a binary search, and works on one tile of that record's items.

Tables of different widths and formats share a launch too. Each has a *form*, the constants that its code is
compiled with. The kernel holds the code of every form, and a program takes the branch of its record's.
"""

import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.cuda.launch import check_tensors, launch
from lowprec.kernels.devices import is_captured

_T = TypeVar("_T")

START, COUNT, WORDS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(64)

# For each record, a form and a number of tiles. Tiling `n` has the two words `2 * n` from a record's end.
Tiling = Sequence[tuple[tuple[Any, ...], int]]

_MOST_FORMS = 16  # in one kernel, which takes as long to compile as they would apart

_CAPTURED: list[Tensor] = []  # each replay of a graph copies these from the host again


class Records:
    """Records on a device, sent by one copy that nobody waits for.

    Attributes:
        total: How many items they have in all.
        is_aligned: Whether every table among their tensors starts at a multiple of 16 bytes.
    """

    def __init__(
        self, counts: Sequence[int], records: Sequence[Sequence[Any]], device: torch.device, *tilings: Tiling
    ) -> None:
        self._tensors = [value for record in records for value in record if isinstance(value, Tensor)]
        check_tensors(self._tensors, device)
        self.is_aligned = not any(
            x.data_ptr() % 16 for x in self._tensors if x.dtype != torch.int64 and x.dim() > 1
        )
        size, self.total = 8 * WORDS.value, 0
        memory = bytearray(size * len(records))
        for number, (count, record) in enumerate(zip(counts, records, strict=True)):
            kinds = "qq" + "".join(["d" if type(value) is float else "q" for value in record])
            words = [
                value.data_ptr() if isinstance(value, Tensor) else 0 if value is None else value
                for value in record
            ]
            struct.pack_into(kinds, memory, number * size, self.total, count, *words)
            self.total += count
        self._tilings = []
        for place, tiling in enumerate(tilings, 1):
            forms: dict[tuple[Any, ...], int] = {}
            first = 0
            for end, (form, tiles) in enumerate(tiling, 1):
                struct.pack_into(
                    "qq", memory, end * size - 16 * place, first, forms.setdefault(form, len(forms))
                )
                first += tiles
            self._tilings.append((tuple(forms), first))
        self.words = sent(torch.frombuffer(memory, dtype=torch.int64).view(len(records), -1), device)

    def launch(
        self,
        kernel: Any,
        per_program: int,
        *arguments: Any,
        total: int = 0,
        **constants: Any,
    ) -> None:
        """Run ``kernel(records, num_records, ...)``, which calls ``own_tile`` with ``per_program``.

        ``total`` counts the items, if the kernel's are not those that the records begin with.
        """
        programs = (total or self.total) // per_program + len(self.words)
        launch(kernel, programs, self.words, len(self.words), *arguments, **constants)

    def launch_tiles(self, kernel: Any, tiling: int, *arguments: Any, **constants: Any) -> None:
        """Run ``kernel(records, num_records, ..., TILING, FORMS)``, which calls ``own_form``."""
        forms, programs = self._tilings[tiling]
        launch(
            kernel, programs, self.words, len(self.words), *arguments, TILING=tiling, FORMS=forms, **constants
        )


def sent(values: Tensor, device: torch.device) -> Tensor:
    """Return the host's ``values`` on ``device``, without waiting for it."""
    values = values.pin_memory() if device.type == "cuda" else values
    if is_captured(device):
        _CAPTURED.append(values)
    return values.to(device, non_blocking=True)


def fields(count: int, first: Any = 2) -> list[Any]:
    """Return the places of ``count`` words. A kernel's own start after ``COUNT``."""
    first = getattr(first, "value", first)
    assert first + count <= WORDS.value
    return list(map(tl.constexpr, range(first, first + count)))


def by_launch(items: Iterable[tuple[Hashable, Hashable, _T]]) -> Iterable[list[_T]]:
    """Group the items that can share a launch: those of one kind, unless they have too many forms."""
    forms: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
    groups = defaultdict(list)
    for kind, form, item in items:
        groups[kind, forms[kind].setdefault(form, len(forms[kind])) // _MOST_FORMS].append(item)
    return groups.values()


@triton.jit
def own_tile(records: tl.tensor, num_records: tl.tensor, ITEMS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's record, and the first of its items, counted within the record.

    Record ``r`` has the programs from ``start // ITEMS + r`` on, which is one at least, and enough.
    """
    program = tl.program_id(0).to(tl.int64)
    low, high = tl.full((), 0, tl.int64), tl.cast(num_records, tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        is_reached = tl.load(records + middle * WORDS) // ITEMS + middle <= program
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    record = records + low * WORDS
    return record, (program - tl.load(record) // ITEMS - low) * ITEMS


@triton.jit
def own_form(records: tl.tensor, num_records: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's record, the number of its tile within the record, and that of its form."""
    program, firsts = tl.program_id(0).to(tl.int64), records + WORDS - 2 * (TILING + 1)
    low, high = tl.full((), 0, tl.int64), tl.cast(num_records, tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        is_reached = tl.load(firsts + middle * WORDS) <= program
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    return records + low * WORDS, program - tl.load(firsts + low * WORDS), tl.load(firsts + low * WORDS + 1)


@triton.jit
def own_rows(
    record: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return a tile's items as a column, which of them exist, and its columns as a row."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    items = tile // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
    return items, items < tl.load(record + COUNT), tile % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def pointer(word: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr = False) -> tl.tensor:
    """Return the address in a word. One that is known to be aligned is read 16 bytes at a time."""
    address = tl.load(word).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def double(word: tl.tensor) -> tl.tensor:
    """Return the float in a word."""
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def single(word: tl.tensor) -> tl.tensor:
    """Return the float in a word, rounded to float32."""
    return double(word).to(tl.float32)
