"""Train huge embedding tables in 16, 8 or 4 bits, with stochastic rounding and no hash collisions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowprec import init, optim, zch
from lowprec._freeze import freeze
from lowprec.ids import hash_ids
from lowprec.io.applying import apply_delta
from lowprec.io.delta_log import DeltaLog
from lowprec.io.loading import compare, load
from lowprec.io.saving import save
from lowprec.modules.embedding import ZCHEmbedding, ZCHEmbeddingBag
from lowprec.modules.embedding_dict import EmbeddingDict
from lowprec.rounding import stochastic_round, stochastic_round_integer
from lowprec.tensor import SRTensor, dequantize_, get_rng_state, set_rng_state

if TYPE_CHECKING:
    from lowprec.quantize import StochasticRoundingConfig, is_embedding, stochastic_rounding_config

__version__ = "0.3.0"

__all__ = [
    "DeltaLog",
    "EmbeddingDict",
    "SRTensor",
    "StochasticRoundingConfig",
    "ZCHEmbedding",
    "ZCHEmbeddingBag",
    "apply_delta",
    "compare",
    "dequantize_",
    "freeze",
    "get_rng_state",
    "hash_ids",
    "init",
    "is_embedding",
    "load",
    "optim",
    "save",
    "set_rng_state",
    "stochastic_round",
    "stochastic_round_integer",
    "stochastic_rounding_config",
    "zch",
]


def __getattr__(name: str) -> Any:
    if name in ("bench", "plan", "torchrec"):  # slow to import or optional, so they are not in __all__
        return import_module(f"lowprec.{name}")
    # The names not yet bound need torchao, which takes seconds to import and loads Triton.
    if name in __all__:
        from lowprec import quantize

        return getattr(quantize, name)
    raise AttributeError(f"module 'lowprec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
