"""A digest of the kernels' source, for the keys of compilers' caches.

Numba watches only a kernel's own file, and Triton overlooks a constant that is read as ``module.NAME``.
Either would run an old kernel on records whose layout a release has changed.
"""

import hashlib
from functools import cache
from pathlib import Path


@cache
def source_digest(folder: Path = Path(__file__).parent) -> str:
    """Return a name that changes whenever any file under ``folder`` does."""
    sources = sorted(folder.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
