"""``SRTensor``, and everything that makes it behave like the weight it replaces."""

from lowprec.tensor import copies, functional, reads, writes  # noqa: F401  (they fill the op tables)
from lowprec.tensor.rng import get_rng_state, set_rng_state
from lowprec.tensor.subclass import SRTensor

__all__ = ["SRTensor", "get_rng_state", "set_rng_state"]
