"""``SRTensor``, and everything that makes it behave like the weight it replaces."""

# Importing these fills the op tables.
from lowprec.tensor import (  # noqa: F401
    cache_keys,
    casts,
    collectives,
    copies,
    functional,
    guards,
    loaders,
    reads,
    scaled,
    writes,
)
from lowprec.tensor.convert import dequantize_
from lowprec.tensor.rng import get_rng_state, set_rng_state
from lowprec.tensor.subclass import SRTensor

__all__ = ["SRTensor", "dequantize_", "get_rng_state", "set_rng_state"]
