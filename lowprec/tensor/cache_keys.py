"""Telling ``SRTensor``s apart in torch's cache of compiled graphs."""

import hashlib
from pathlib import Path

from lowprec.integrations.compiler import cache_metadata, key_compiled_graphs
from lowprec.kernels.sources import source_digest
from lowprec.tensor.subclass import SRTensor


def cache_key(tensor: SRTensor) -> str:
    """Return a tensor's key. It covers this package's source, since its handlers are traced into a graph."""
    parts = (cache_metadata(tensor.stored), tensor._settings, tensor.requires_grad)
    return hashlib.sha256(f"{parts}{source_digest(Path(__file__).parent)}".encode()).hexdigest()


key_compiled_graphs(SRTensor, cache_key)
