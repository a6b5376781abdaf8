"""The dtypes and roundings that a table may have."""

from typing import Any, Literal

import torch

from lowprec.kernels.reference import scaled

STORAGE_DTYPES = (torch.bfloat16, torch.float16)
TABLE_DTYPES = (*STORAGE_DTYPES, torch.float32, *scaled.DTYPES)
STATE_DTYPES = (torch.float32, torch.bfloat16)
REPORTED_DTYPES = (torch.float64, torch.float32, *STORAGE_DTYPES)
Rounding = Literal["stochastic", "nearest"]


def check_dtypes(dtype: Any, state_dtype: Any) -> None:
    """Raise unless these are a storage dtype and a state dtype."""
    if dtype not in (*STORAGE_DTYPES, *scaled.DTYPES):
        raise ValueError(
            f"dtype must be torch.bfloat16 or torch.float16, or for packed rows int8 or int4; got {dtype!r}"
        )
    check_state_dtype(state_dtype)


def check_state_dtype(state_dtype: Any) -> None:
    """Raise unless optimizer state can be kept in ``state_dtype``."""
    if state_dtype not in STATE_DTYPES:
        reason = ": squared gradients underflow in fp16" if state_dtype == torch.float16 else ""
        raise ValueError(f"state_dtype must be torch.float32 or torch.bfloat16, got {state_dtype!r}{reason}")


def is_nearest(rounding: str) -> bool:
    """Return whether ``rounding`` names nearest rounding, and raise if it names nothing."""
    if rounding not in ("stochastic", "nearest"):
        raise ValueError(f"rounding must be 'stochastic' or 'nearest', got {rounding!r}")
    return rounding == "nearest"
