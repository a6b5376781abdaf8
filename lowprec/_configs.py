"""The one module of ours in which torchao looks for a saved config. A file may name anything here."""

from typing import Any

import torch

from lowprec.quantize import StochasticRoundingConfig

__all__ = ["StochasticRoundingConfig", "dtype"]


class dtype:
    """Stands for ``torch.dtype``, whose name transformers shortens under any key called ``dtype``."""

    def __new__(cls, name: str) -> Any:
        found = getattr(torch, name, None)
        if not isinstance(found, torch.dtype):
            raise ValueError(f"{name!r} is not the name of a dtype")
        return found
