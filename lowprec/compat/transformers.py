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

from lowprec._checks import warn
from lowprec.compat.hooks import wrap_method
from lowprec.compat.imports import when_imported
from lowprec.compat.names import missing

_METHOD = "lowprec"
_BEFORE_LOADING = "_process_model_before_weight_loading"
_LOADED = "_is_hf_initialized"
_CONFIGS, _QUANTIZERS = "transformers.utils.quantization_config", "transformers.quantizers.auto"
_LOADERS = ("transformers.core_model_loading", "transformers.modeling_utils")
_TORCHAO_QUANTIZER = "transformers.integrations.torchao"


def take_over_configs(
    is_ours: Callable[[Any], bool], convert: Callable[[nn.Module, Any, list[str]], None]
) -> None:
    """Have ``from_pretrained`` call ``convert(model, config, names to skip)`` where ``is_ours(config)``."""
    when_imported(_CONFIGS, functools.partial(_redirect_configs, is_ours))
    when_imported(_QUANTIZERS, functools.partial(_register_quantizer, convert))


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


def _takes_config_objects() -> bool:
    """Before version 5, ``TorchAoConfig`` was another thing."""
    return int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5


def _redirect_configs(is_ours: Callable[[Any], bool], configs: Any) -> None:
    def wrapper(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def choose_quantizer(self: Any, *args: Any, **kwargs: Any) -> None:
            build(self, *args, **kwargs)
            if is_ours(self.quant_type):
                from transformers.quantizers import AutoHfQuantizer, HfQuantizer

                if not hasattr(HfQuantizer, _BEFORE_LOADING):
                    raise missing(f"transformers.HfQuantizer.{_BEFORE_LOADING}", "TorchAoConfig")
                if not AutoHfQuantizer.supports_quant_method({"quant_method": _METHOD}):
                    raise missing(f"{_QUANTIZERS}.register_quantizer", "TorchAoConfig")
                self.quant_method = _METHOD

        return choose_quantizer

    if _takes_config_objects() and hasattr(configs, "TorchAoConfig"):
        wrap_method(configs.TorchAoConfig, "__init__", wrapper, "TorchAoConfig")
    elif _takes_config_objects():  # an error here would stop the program's own import
        warn(str(missing(f"{_CONFIGS}.TorchAoConfig", "from_pretrained with its config")))


def _register_quantizer(convert: Callable[..., None], registry: Any) -> None:
    if not (_takes_config_objects() and hasattr(registry, "register_quantizer")):
        return

    class Quantizer(registry.HfQuantizer):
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

    registry.register_quantizer(_METHOD)(Quantizer)
    registry.register_quantization_config(_METHOD)(registry.TorchAoConfig)
