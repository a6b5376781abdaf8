"""Parquet files, turned into the text that a CSV would hold so that one set of rules reads both."""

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

from lowprec.bench.data.events import DataError
from lowprec.bench.data.layout import Layout
from lowprec.bench.data.text import Block, open_bytes, shown

_BLOCK_ROWS = 1 << 16


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open a Parquet file. A gzipped one is unpacked first, since its index is at its end."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        if file.read(4) != b"PAR1":
            file = stack.enter_context(tempfile.TemporaryFile())  # type: ignore[arg-type]
            shutil.copyfileobj(stack.enter_context(open_bytes(path)), file)
        yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def blocks(file: Any, layout: Layout, limit: int | None) -> Iterator[Block]:
    """Yield the first ``limit`` rows of the columns that ``layout`` uses."""
    names, first = [layout.names[place] for place in layout.used], 1
    for name in names:
        if layout.names.count(name) > 1:
            raise DataError(f"two columns are named {shown(name)}; rename one")
    for batch in file.iter_batches(_BLOCK_ROWS, columns=names, use_threads=False):
        own = batch if limit is None else batch[: limit + 1 - first]
        columns = [
            _texts(own.column(name), name, place in layout.ids, first)
            for name, place in zip(names, layout.used, strict=True)
        ]
        yield Block(columns, np.arange(len(own)) + first)
        first += len(own)
        if first - 1 == limit:
            return


def _texts(values: Any, name: str, is_id: bool, first: int) -> Any:
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    kind = values.type
    if pa.types.is_nested(kind):
        raise DataError(f"column {shown(name)} holds {kind}; each row must have one value there")
    if pa.types.is_timestamp(kind):
        values = values.cast(pa.int64())
    elif is_id and pa.types.is_floating(kind):
        numbers = values.to_numpy(zero_copy_only=False)
        is_absent = np.isnan(numbers)
        is_exact = (np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1)) & (
            numbers == np.rint(numbers)
        )
        if not (is_exact | is_absent).all():
            row = int(np.argmin(is_exact | is_absent))
            raise DataError(
                f"row {first + row}, column {shown(name)}: the id {numbers[row]} is a float, "
                "and may have lost digits; save ids as integers or text"
            )
        values = pa.array(np.where(is_absent, 0, numbers).astype(np.int64), mask=is_absent)
    elif pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and not is_id):
        # Or 4.125 could be a whole number with a thousands point.
        values = pc.replace_substring_regex(values.cast(pa.string()), r"(\.\d{3})$", r"\10")
    elif is_id and "binary" in str(kind):
        values = pa.array(
            [(value and "0x" + value.hex()) or None for value in values.to_pylist()], pa.string()
        )
    return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))
