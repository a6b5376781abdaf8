"""Parquet files. A row is an event, or holds a list of them, as OTTO's sessions do."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from lowprec.bench.data.columns import Block, as_text
from lowprec.bench.data.events import DataError, shown
from lowprec.bench.data.roles import Roles, has_item
from lowprec.bench.data.text import open_bytes

_BLOCK_ROWS = 1 << 16
_SAMPLE_ROWS = 200


class Parquet:
    """An open file, of which at most ``limit`` events are wanted."""

    def __init__(self, path: Path, limit: int | None, stack: contextlib.ExitStack) -> None:
        file = stack.enter_context(path.open("rb"))
        if file.read(4) != b"PAR1":  # it is gzipped, and its index is at its end
            file = stack.enter_context(tempfile.TemporaryFile())  # type: ignore[arg-type]  # noqa: SIM115
            shutil.copyfileobj(stack.enter_context(open_bytes(path)), file)
        self._file = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        self._limit, self.is_cut = limit, False
        schema = self._file.schema_arrow
        lists = [
            field.name for field in schema if pa.types.is_struct(getattr(field.type, "value_type", pa.null()))
        ]
        self.nested = lists[0] if len(lists) == 1 and not has_item(set(schema.names) - {*lists}) else None
        empty = pa.RecordBatch.from_pylist([], schema)
        self.names, columns, _ = self._events(next(self._file.iter_batches(_SAMPLE_ROWS), empty))
        self.sample: list[list[str]] = [
            [] if _is_opaque(values.type) else as_text(values[:_SAMPLE_ROWS]).to_pylist()
            for values in columns
        ]

    def blocks(self, roles: Roles) -> Iterator[Block]:
        """Yield the columns that have roles."""
        wanted, first, left = [self.names[place] for place in roles.used], 1, self._limit
        for name in wanted:
            if self.names.count(name) > 1:
                raise DataError(f"two columns are named {shown(name)}; rename one")
        stored = [name for name in self._file.schema_arrow.names if name in (*wanted, self.nested)]
        for batch in self._file.iter_batches(_BLOCK_ROWS, columns=stored, use_threads=False):
            names, columns, rows = self._events(batch)
            block = Block([columns[names.index(name)] for name in wanted], rows + first)
            if left is not None:
                block, self.is_cut = block.first(left), len(rows) > left
                left -= len(block.lines)
            yield Block(
                [
                    _values(values, name, place in roles.ids, block.lines)
                    for values, name, place in zip(block.columns, wanted, roles.used, strict=True)
                ],
                block.lines,
            )
            first += len(batch)
            if self.is_cut:
                return

    def _events(self, batch: Any) -> tuple[list[str], list[Any], Any]:
        """Return the names and the columns of a batch's events, and the row that each is in."""
        if self.nested is None:
            return batch.schema.names, batch.columns, np.arange(len(batch))
        lists = batch.column(self.nested)
        rows, events = pc.list_parent_indices(lists), lists.flatten()
        shared = batch.drop_columns([self.nested]).take(rows)
        names = [*shared.schema.names, *(field.name for field in events.type)]
        return names, [*shared.columns, *events.flatten()], rows.to_numpy()


def _is_opaque(kind: Any) -> bool:
    return pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType) or "binary" in str(kind)


def _values(values: Any, name: str, is_id: bool, rows: Any) -> Any:
    """Return integers, floats or times with none missing as they are, and anything else as text."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    kind = values.type
    if pa.types.is_nested(kind):
        raise DataError(f"column {shown(name)} holds {kind}; each row must have one value there")
    if is_id and pa.types.is_floating(kind):
        numbers = values.to_numpy(zero_copy_only=False)
        is_absent = np.isnan(numbers)
        is_exact = np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
        if not (is_whole := is_exact & (numbers == np.rint(numbers)) | is_absent).all():
            row = int(np.argmin(is_whole))
            raise DataError(
                f"row {rows[row]}, column {shown(name)}: the id {numbers[row]} is a float, "
                "and may have lost digits; save ids as integers or text"
            )
        values = pa.array(np.where(is_absent, 0, numbers).astype(np.int64), mask=is_absent)
    elif is_id and "binary" in str(kind):
        values = pa.array(
            [(value and "0x" + value.hex()) or None for value in values.to_pylist()], pa.string()
        )
    # float32 goes through text, so that its 4.1 is the 4.1 of --positive.
    is_typed = pa.types.is_signed_integer(values.type) or values.type == pa.float64()
    if not values.null_count and (is_typed or pa.types.is_timestamp(kind)):
        return values
    return as_text(values)
