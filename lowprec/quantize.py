"""The torchao plugin: ``quantize_(model, stochastic_rounding_config())``."""

import copy
import importlib
import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchao.core.config import ALLOWED_AO_MODULES, AOBaseConfig
from torchao.quantization import FqnToConfig, quant_api
from torchao.quantization.transform_module import register_quantize_module_handler

from lowprec._checks import warn
from lowprec.integrations import transformers
from lowprec.integrations.dtensor import local_of
from lowprec.integrations.module_hooks import live_modules, may_be_tied, own_parameters
from lowprec.integrations.patching import once
from lowprec.integrations.torchao import take_over_walk
from lowprec.kernels.streams import SEED, TABLE, new_stream, resolve_seed
from lowprec.tensor.convert import check_convertible, convert_
from lowprec.tensor.dtypes import Rounding, check_dtypes, is_nearest
from lowprec.tensor.loaders import TOO_NARROW
from lowprec.tensor.packing import unless_too_narrow
from lowprec.tensor.state_dict_hooks import attach_hooks_if_converted
from lowprec.tensor.subclass import SRTensor


def stochastic_rounding_config(
    dtype: torch.dtype = torch.bfloat16,
    *,
    state_dtype: torch.dtype = torch.float32,
    seed: int = 0,
    rounding: Rounding = "stochastic",
) -> "StochasticRoundingConfig":
    """Return the config with which torchao's ``quantize_`` makes each weight an :class:`SRTensor`.

    Without a ``filter_fn``, it converts every ``nn.Embedding`` and ``nn.EmbeddingBag``.

    Args:
        dtype: The storage, ``torch.bfloat16``, ``torch.float16``, or ``torch.int8`` or ``torch.int4``
            with a scale for each row. A model's table that is no larger in bf16 is stored in bf16.
        state_dtype: ``torch.bfloat16`` halves the optimizer's state, and rounds it stochastically.
        seed: Seeds the noise, with a number that the config gives each table.
        rounding: ``"nearest"`` gives the baseline that loses small updates.

    >>> from torchao.quantization import quantize_
    >>> model = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 1))
    >>> quantize_(model, stochastic_rounding_config())
    >>> model[0].weight.stored.dtype, isinstance(model[1].weight, SRTensor)
    (torch.bfloat16, False)
    """
    return StochasticRoundingConfig(dtype, state_dtype=state_dtype, seed=seed, rounding=rounding)


@dataclass
class StochasticRoundingConfig(AOBaseConfig):
    """The torchao config that :func:`stochastic_rounding_config` returns. Its fields are the same arguments.

    A config numbers the tables that it converts, and each number has its own noise. Two models
    that must round alike each need a config of their own, with the same seed.
    """

    dtype: torch.dtype = torch.bfloat16
    _: KW_ONLY
    state_dtype: torch.dtype = torch.float32
    seed: int = 0
    rounding: Rounding = "stochastic"

    def __post_init__(self) -> None:
        is_nearest(self.rounding)
        check_dtypes(self.dtype, self.state_dtype)
        self.seed = resolve_seed(self.seed)
        self._next_table, self._predates_transformers = 0, not transformers.is_imported()
        _route_to_us()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _route_to_us()

    @property  # type: ignore[misc]
    def __class__(self) -> type["StochasticRoundingConfig"]:
        """Register with transformers, if that has been imported since. ``TorchAoConfig`` checks the class."""
        _route_to_us()
        return type(self)


def is_embedding(module: nn.Module, fqn: str = "") -> bool:
    """Return whether ``module`` is an ``nn.Embedding`` or ``nn.EmbeddingBag``, whatever its name ``fqn``.

    This is the default selection, as a ``filter_fn`` for ``quantize_``.
    """
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag))


@register_quantize_module_handler(StochasticRoundingConfig)
def _convert_module(
    module: nn.Module, config: StochasticRoundingConfig, *, parameter_name: str = "weight"
) -> nn.Module:
    """The handler as ``FqnToConfig`` calls it: with one module, and not its name."""
    name = f"{type(module).__name__}({module.extra_repr()}).{parameter_name}"
    _convert(module, {name: module}, parameter_name, config, lambda _: config.dtype)
    return module


def _route_to_us() -> None:
    once(take_over_walk, quant_api, _convert_module, _convert_model)
    if transformers.is_imported():
        once(transformers.take_over_configs, _is_ours, _convert_pretrained)


def _is_ours(config: object) -> bool:
    configs = config.fqn_to_config.values() if isinstance(config, FqnToConfig) else [config]
    kinds = {type(each) for each in configs if each is not None}
    if StochasticRoundingConfig in kinds and len(kinds) > 1:
        raise ValueError(
            "from_pretrained would freeze lowprec's tables in an FqnToConfig that has other configs too; "
            "load with the others, and then call quantize_(model, lowprec.stochastic_rounding_config())"
        )
    return StochasticRoundingConfig in kinds


def _convert_pretrained(model: nn.Module, config: AOBaseConfig, skipped: list[str]) -> None:
    """Convert a model that transformers has built on the meta device, and is about to load."""

    def is_selected(module: nn.Module, fqn: str) -> bool:
        return is_embedding(module) and not any(f".{name}." in f".{fqn}." for name in skipped)

    # A copy, so that the tables have the same numbers however often the config is used to load.
    quant_api.quantize_(
        model, copy.deepcopy(config), None if isinstance(config, FqnToConfig) else is_selected
    )


def _convert_model(
    walk: Callable[..., Any],
    model: nn.Module,
    filter_fn: Callable[..., bool] | None,
    config: StochasticRoundingConfig,
    device: torch.device | str | None,
) -> nn.Module:
    """Convert all that ``filter_fn`` selects, once all of it is known to be convertible."""
    selected: dict[str, nn.Module] = {}
    filter_fn = is_embedding if filter_fn is None else filter_fn

    def select(module: nn.Module, fqn: str) -> bool:
        if matches := filter_fn(module, fqn):
            selected[f"{fqn}.weight".lstrip(".")] = module
        return matches

    def storage_for(weight: Tensor) -> torch.dtype:
        if weight.dim() != 2:
            return config.dtype
        # A table that is passed alone gets what was asked for it, if that is any saving at all.
        rival = torch.float32 if is_embedding(model) and weight.itemsize > 2 else torch.bfloat16
        return unless_too_narrow(config.dtype, weight.shape[1], rival)

    walk(model, lambda module: module, select)
    if not _convert(model, selected, "weight", config, storage_for):
        reason = f"{', '.join(selected)}: already converted" if selected else "no module matched the filter"
        if not selected and filter_fn is is_embedding:
            reason = "the model has no nn.Embedding or nn.EmbeddingBag; a filter_fn selects other modules"
        warn(f"quantize_ converted nothing ({reason})")
    return model if device is None else model.to(device)


def _convert(
    model: nn.Module,
    selected: dict[str, nn.Module],
    attribute: str,
    config: StochasticRoundingConfig,
    storage_for: Callable[[Tensor], torch.dtype],
) -> int:
    """Convert ``attribute`` in the selected modules of ``model``, and return how many were new."""
    check_dtypes(config.dtype, config.state_dtype)  # its fields may have been set since it was made
    if config._predates_transformers and transformers.has_loaded_with_torchao():
        _refuse_frozen(model, selected, attribute)
    if sys.modules.get("torchrec") is not None:
        # Its stock sharder would drop the rounding without a word; this import makes it refuse.
        importlib.import_module("lowprec.torchrec")
    # A tied module needs the hooks too, and may lie outside ``model``. Ask before the weights are held here.
    has_ties = any(attribute in own_parameters(m) and may_be_tied(m, attribute) for m in selected.values())
    fresh: dict[Tensor, str] = {}
    for name, module in selected.items():
        if not isinstance(local_of(_parameter(module, attribute, name)), SRTensor):
            fresh.setdefault(_parameter(module, attribute, name), name)
    for parameter, name in fresh.items():
        check_convertible(name, parameter, storage_for(parameter))

    # Tables that another config converted under this seed keep their noise to themselves.
    streams = [p._stream.tolist() for p in model.parameters() if isinstance(p, SRTensor)]
    first = max([config._next_table, *(s[TABLE] + 1 for s in streams if s[SEED] == config.seed)])
    for table, parameter in enumerate(fresh, first):
        dtype, stream = storage_for(parameter), new_stream(config.seed, table)
        convert_(parameter, dtype, config.state_dtype, stream, is_nearest(config.rounding))
        if dtype != config.dtype:
            vars(parameter)[TOO_NARROW] = True
        config._next_table = table + 1
    for module in live_modules() if has_ties else model.modules():
        attach_hooks_if_converted(module)
    if sys.modules.get("torchrec") is not None:
        importlib.import_module("lowprec.torchrec.collections.converted").group_collections(model)
    return len(fresh)


def _refuse_frozen(model: nn.Module, selected: dict[str, nn.Module], attribute: str) -> None:
    """Raise for what transformers' own quantizer passes on: one module at a time, frozen for inference."""
    for name, module in selected.items():
        if module is model and not _parameter(module, attribute, name).requires_grad:
            raise RuntimeError(
                f"from_pretrained would leave this {type(module).__name__} frozen; import transformers "
                "before you make the configs in an FqnToConfig"
            )


def _parameter(module: nn.Module, attribute: str, name: str) -> Tensor:
    parameter = own_parameters(module).get(attribute)
    if parameter is None:
        raise ValueError(
            f"cannot convert {name}: this {type(module).__name__} has no parameter called {attribute!r}; "
            "select only the modules that own their weights"
        )
    return parameter


ALLOWED_AO_MODULES.add("lowprec._configs")  # for config_from_dict
