"""The private parts of transformers' ``from_pretrained``. Nothing here imports it before the user has.

Its torchao quantizer is made for inference: it passes over embeddings, and freezes what it converts. So
``TorchAoConfig(stochastic_rounding_config())`` is sent to a quantizer of our own.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from lowprec.compat.hooks import once, wrap_method
from lowprec.compat.names import missing

_METHOD = "lowprec"
_BEFORE_LOADING = "_process_model_before_weight_loading"
_LOADED = "_is_hf_initialized"
_LOADERS = ("transformers.core_model_loading", "transformers.modeling_utils")
_TORCHAO_QUANTIZER = "transformers.integrations.torchao"


def take_over_configs(
    is_ours: Callable[[Any], bool], convert: Callable[[nn.Module, Any, list[str]], None]
) -> None:
    """Have ``from_pretrained`` call ``convert(model, config, names to skip)`` where ``is_ours(config)``."""
    version = getattr(sys.modules.get("transformers"), "__version__", "0")
    if int(version.partition(".")[0]) >= 5:  # before that, TorchAoConfig was another thing
        once(_take_over, is_ours, convert)


def is_loading_with_torchao() -> bool:
    """Return whether transformers' torchao quantizer is among the callers."""
    return _is_among_callers(_TORCHAO_QUANTIZER)


def is_asking_for_dtypes() -> bool:
    """Return whether ``from_pretrained`` is taking a state dict, to whose dtypes it casts what it reads."""
    return _is_among_callers(_LOADERS[0])


def is_called_by_transformers(directly: bool = False) -> bool:
    """Return whether transformers called our caller: ``directly``, or else through torch alone."""
    frame: Any = sys._getframe(2)
    while not directly and frame.f_globals.get("__name__", "").startswith("torch.") and frame.f_back:
        frame = frame.f_back
    return frame.f_globals.get("__name__") in _LOADERS


def is_from_checkpoint(tensor: Any) -> bool:
    """Return whether ``from_pretrained`` read ``tensor``. For a key that it lacks, it assigns bare memory."""
    loader = getattr(sys.modules.get(_LOADERS[0]), "set_param_for_module", None)
    if loader is None or _LOADED not in inspect.unwrap(loader).__code__.co_names:
        raise missing(f"{_LOADERS[0]}.{_LOADED}", "from_pretrained with a ZCH table")
    return getattr(tensor, _LOADED, False)


def _is_among_callers(module: str) -> bool:
    frame: Any = sys._getframe() if module in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def _take_over(is_ours: Callable[[Any], bool], convert: Callable[..., None]) -> None:
    def wrapper(post_init: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(post_init)
        def choose_quantizer(self: Any) -> None:
            post_init(self)
            if is_ours(self.quant_type):
                if not hasattr(HfQuantizer, _BEFORE_LOADING):
                    raise missing(f"transformers.HfQuantizer.{_BEFORE_LOADING}", "TorchAoConfig")
                self.quant_method = _METHOD

        return choose_quantizer

    from transformers import TorchAoConfig
    from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

    class Quantizer(HfQuantizer):
        is_trainable = is_qat_trainable = is_compileable = True

        def is_serializable(self, *_: Any, **__: Any) -> bool:
            return True

        def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
            config: Any = self.quantization_config
            if config.untie_embedding_weights:
                raise ValueError(
                    "lowprec keeps ties; pass tie_word_embeddings=False, not untie_embedding_weights"
                )
            convert(model, config.quant_type, config.modules_to_not_convert or [])

    register_quantizer(_METHOD)(Quantizer)
    register_quantization_config(_METHOD)(TorchAoConfig)
    wrap_method(TorchAoConfig, "post_init", wrapper, "TorchAoConfig")
