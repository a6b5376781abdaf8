"""Telling ``SRTensor``s apart in torch's cache of compiled graphs."""

import functools
import hashlib
from pathlib import Path

from lowprec.integrations.compiler import cache_metadata, key_compiled_graphs
from lowprec.tensor.subclass import SRTensor


def cache_key(tensor: SRTensor) -> str:
    """Return a tensor's key. It covers this package's source, since its handlers are traced into a graph."""
    parts = (cache_metadata(tensor.stored), tensor._settings, tensor.requires_grad)
    return hashlib.sha256(repr(parts).encode() + _source_digest()).hexdigest()


@functools.cache
def _source_digest() -> bytes:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


key_compiled_graphs(SRTensor, cache_key)
