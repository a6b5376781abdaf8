"""Having torchrec's inference tools read converted tables, and refuse ZCH ones."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.compat.hooks import once
from lowprec.compat.inference import before_calls
from lowprec.serving.contents import is_zch, plain_copy
from lowprec.tensor.subclass import SRTensor
from lowprec.torchrec.frozen import FrozenCollection


def guard_inference_tools() -> None:
    """Install the wrappers, unless that has been done."""
    once(before_calls, "torchrec.inference.modules.quantize_embeddings", _check_quantizable)
    once(before_calls, "torchrec.inference.modules.quantize_inference_model", _check_quantizable)
    once(before_calls, "torchrec.quant.embedding_modules.quantize_state_dict", _with_plain_weights)


def _check_quantizable(model: nn.Module, *_: Any) -> None:
    for path, module in model.named_modules():
        if is_zch(module) or isinstance(module, FrozenCollection):
            raise TypeError(
                f"torchrec cannot quantize {path or 'the model'}, a {type(module).__name__}. Call "
                "lowprec.freeze(live_model, dtype=torch.int8) instead, or, if its ids are small, fill a "
                "stock model with lowprec.torchrec.copy_to_stock(model, stock)."
            )


def _with_plain_weights(module: nn.Module, *_: Any) -> Any:
    """Stand in for a converted collection, whose state dict is in dtypes that torchrec cannot read."""
    _check_quantizable(module)
    if not any(isinstance(weight, SRTensor) for weight in module.parameters()):
        return None

    def items() -> Iterator[tuple[str, Tensor]]:  # one table at a time
        for key, weight in module.state_dict(keep_vars=True).items():
            yield key, plain_copy(weight, torch.float32) if isinstance(weight, SRTensor) else weight.detach()

    return SimpleNamespace(state_dict=lambda: SimpleNamespace(items=items))
