"""Turning torchrec's two ways to choose a table's optimizer into one of ``lowprec.optim``."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torchrec.optim import optimizers as placeholders
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from lowprec import optim
from lowprec.integrations.in_backward import OptimizerRequest
from lowprec.optim.base import FusedOptimizer

FusedParams = Mapping[str, Any]

_BY_NAME: dict[str, type[FusedOptimizer]] = {  # the values of FBGEMM's EmbOptimType
    "sgd": optim.SGD,
    "exact_sgd": optim.SGD,
    "exact_adagrad": optim.Adagrad,
    "exact_row_wise_adagrad": optim.RowwiseAdagrad,
    "adam": optim.Adam,
    "partial_row_wise_adam": optim.RowwiseAdam,
}
_BY_CLASS: dict[type, type[FusedOptimizer]] = {
    **dict.fromkeys([torch.optim.SGD, placeholders.SGD], optim.SGD),
    **dict.fromkeys([torch.optim.Adagrad, placeholders.Adagrad], optim.Adagrad),
    **dict.fromkeys([torch.optim.Adam, torch.optim.SparseAdam, placeholders.Adam], optim.Adam),
    torch.optim.AdamW: optim.AdamW,
    RowWiseAdagrad: optim.RowwiseAdagrad,
    placeholders.PartialRowWiseAdam: optim.RowwiseAdam,
}
_FBGEMMS_DEFAULTS = {"lr": 0.01, "eps": 1e-8, "decoupled_weight_decay": True}
_AS_WE_DO = {"stochastic_rounding": True, "gradient_clipping": False, "output_dtype": "FP32"}


class Choice(NamedTuple):
    """One of our optimizers, and its options."""

    kind: type[FusedOptimizer]
    options: dict[str, Any]


def choose(name: str, requests: list[OptimizerRequest], fused_params: FusedParams | None) -> Choice | None:
    """Return the optimizer of the table called ``name``, if it has one, with FBGEMM's defaults.

    As in torchrec, what ``apply_optimizer_in_backward`` was given overrides ``fused_params``.
    """
    if requests[1:]:
        raise ValueError(
            f"table {name!r} was given to apply_optimizer_in_backward twice; give it one optimizer"
        )
    if not (requests or fused_params):
        return None
    asked, own = requests[0] if requests else (None, {})
    given = {_our_name(key): value for key, value in [*(fused_params or {}).items(), *own.items()]}
    if "momentum" not in own:  # of FBGEMM's optimizers, only LARS reads it
        given.pop("momentum", None)
    named = given.pop("optimizer", "sgd")
    if asked is None or "optimizer" in own:
        kind = _BY_NAME.get(getattr(named, "value", named))
    else:
        kind = asked if issubclass(asked, FusedOptimizer) else _BY_CLASS.get(asked)
    if kind is None:
        raise ValueError(
            f"table {name!r} asks for {named if asked is None else asked.__name__}, which lowprec cannot run "
            "in the backward pass; use SGD, Adagrad, row-wise Adagrad, Adam or partial row-wise Adam"
        )
    takes = inspect.signature(kind).parameters
    defaults = {key: value for key, value in _FBGEMMS_DEFAULTS.items() if key in takes and kind is not asked}
    options = {"sparse_step": True, **defaults, **_translated(name, kind, given, "weight_decay" in own)}
    if unknown := sorted(options.keys() - takes.keys()):
        raise ValueError(
            f"table {name!r} sets {', '.join(unknown)}, which lowprec.optim.{kind.__name__} lacks"
        )
    kind([torch.zeros(1, device="cpu")], **options)  # which checks their values
    return Choice(kind, options)


def _our_name(key: str) -> str:
    return "lr" if key == "learning_rate" else key


def _translated(
    name: str, kind: type[FusedOptimizer], given: dict[str, Any], means_decay: bool
) -> dict[str, Any]:
    options = {
        key: value
        for key, value in given.items()
        if key not in _AS_WE_DO or getattr(value, "name", value) != _AS_WE_DO[key]
    }
    is_adam, mode = (
        issubclass(kind, optim.Adam),
        getattr(options.pop("weight_decay_mode", None), "name", None),
    )
    # A script may pass the options of all of FBGEMM's optimizers, each of which reads only its own.
    betas = options.pop("beta1", 0.9), options.pop("beta2", 0.999)
    if is_adam:
        options.setdefault("betas", betas)
    elif kind is optim.SGD:
        options.pop("eps", None)
    is_l2 = mode == "L2" or (mode is None and means_decay)
    if options.get("weight_decay") and not (is_adam or is_l2):
        raise ValueError(
            f"table {name!r} has weight_decay with weight_decay_mode {mode or 'NONE'}, but "
            f"lowprec.optim.{kind.__name__} decays only as WeightDecayMode.L2 does; "
            "pass that, or no weight_decay"
        )
    return options
