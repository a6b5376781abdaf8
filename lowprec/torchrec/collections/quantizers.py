"""How our collections answer torchrec's quantizers, which first give every module a ``qconfig``."""

from typing import NoReturn

import torch
from torch import Tensor, nn

from lowprec.serving.live_rows import plain_copy
from lowprec.tensor.subclass import SRTensor


class NoQConfig:
    """The ``qconfig`` of a ZCH or frozen collection, which a quantizer would pass over without a word."""

    def __get__(self, module: nn.Module | None, _: object = None) -> "NoQConfig":
        if module is None:
            return self
        raise AttributeError("qconfig")

    def __set__(self, module: nn.Module, _: object) -> NoReturn:
        raise TypeError(
            f"torchrec cannot quantize tables of a {type(module).__name__}. Call lowprec.freeze(live_model, "
            "dtype=torch.int8) instead, or, if its ids are small, fill a stock model with "
            "lowprec.torchrec.copy_to_stock(model, stock). To quantize other layers, pass only those."
        )


def widen_for_quantizer(collection: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """A converted collection's state dict hook. A quantizer reads that dict, and knows no narrower form."""
    if getattr(collection, "qconfig", None) is not None:
        for name, weight in collection.named_parameters():
            if isinstance(weight, SRTensor):
                state[prefix + name] = plain_copy(weight, torch.float32)
