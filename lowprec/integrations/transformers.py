"""The private parts of transformers' ``from_pretrained``. Nothing here imports it before the user has.

Its torchao quantizer is made for inference: it passes over embeddings, and freezes what it converts. So
``TorchAoConfig(stochastic_rounding_config())`` is sent to a quantizer of our own.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from lowprec._checks import warn
from lowprec.integrations.private_names import missing

_METHOD = "lowprec"
_BEFORE_LOADING = "_process_model_before_weight_loading"
_LOADED = "_is_hf_initialized"
_LOADERS = ("transformers.core_model_loading", "transformers.modeling_utils")


def is_imported() -> bool:
    """Return whether the program has imported a transformers whose ``TorchAoConfig`` takes config objects."""
    version = getattr(sys.modules.get("transformers"), "__version__", "0")
    return int(version.partition(".")[0]) >= 5


def has_loaded_with_torchao() -> bool:
    """Return whether transformers' own torchao quantizer has been put to work in this process."""
    return "transformers.integrations.torchao" in sys.modules


def take_over_configs(
    is_ours: Callable[[object], bool], convert: Callable[[nn.Module, Any, list[str]], None]
) -> None:
    """Have ``from_pretrained`` call ``convert(model, config, names to skip)`` where ``is_ours(config)``."""
    try:
        from transformers import TorchAoConfig
        from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

        getattr(HfQuantizer, _BEFORE_LOADING)
    except (ImportError, AttributeError) as error:  # the program may have no use for from_pretrained
        warn(f"from_pretrained cannot take lowprec's config with this version of transformers: {error}")
        return

    class Quantizer(HfQuantizer):
        is_trainable = is_qat_trainable = is_compileable = True

        def is_serializable(self, *_: object, **__: object) -> bool:
            return True

        def _process_model_before_weight_loading(self, model: nn.Module, **_: object) -> None:
            config = self.quantization_config
            if config.untie_embedding_weights:
                raise ValueError(
                    "lowprec keeps ties; pass tie_word_embeddings=False, not untie_embedding_weights"
                )
            convert(model, config.quant_type, config.modules_to_not_convert or [])

    def method_of(config: TorchAoConfig) -> str:
        if is_ours(vars(config).get("quant_type")):
            vars(config)["quant_method"] = _METHOD  # and so it is saved
        return vars(config)["quant_method"]

    def set_method(config: TorchAoConfig, method: str) -> None:
        vars(config)["quant_method"] = method

    register_quantizer(_METHOD)(Quantizer)
    register_quantization_config(_METHOD)(TorchAoConfig)
    # A property, and not a wrapper on the constructor, so that it covers a config that is being built now.
    TorchAoConfig.quant_method = property(method_of, set_method)


def is_from_checkpoint(tensor: Any) -> bool:
    """Return whether ``from_pretrained`` read ``tensor``. For a key that it lacks, it assigns bare memory."""
    loader = getattr(sys.modules.get(_LOADERS[0]), "set_param_for_module", None)
    if loader is None or _LOADED not in inspect.unwrap(loader).__code__.co_names:
        raise missing(f"{_LOADERS[0]}.{_LOADED}", "from_pretrained with a ZCH table")
    return getattr(tensor, _LOADED, False)
