"""What torchrec's table configs mean for a ZCH table."""

import copy
import functools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn
from torchrec import DataType
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, NoEvictionPolicy

from lowprec import init
from lowprec.kernels.reference.scaled import INT4
from lowprec.kernels.streams import derive, resolve_seed
from lowprec.modules.embedding import ZCHEmbedding
from lowprec.tables.index.interface import MAX_CAPACITY
from lowprec.tables.start_distribution import Start
from lowprec.tables.zch_table import table_of
from lowprec.torchrec.stock_sharders import guard_stock_sharders

_T = TypeVar("_T")

PerTable: TypeAlias = _T | Mapping[str, _T]

DTYPES = {
    DataType.FP32: torch.float32,
    DataType.FP16: torch.float16,
    DataType.BF16: torch.bfloat16,
    DataType.INT8: torch.int8,
    DataType.INT4: INT4,
}


def checked_configs(tables: Sequence[BaseEmbeddingConfig], kind: type) -> list[BaseEmbeddingConfig]:
    """Return copies of the configs. As in torchrec, a table with no features has one of its own name."""
    if not isinstance(tables, Sequence) or not all(isinstance(config, kind) for config in tables):
        raise TypeError(f"tables must be a list of torchrec's {kind.__name__}, got {tables!r}")
    if not tables:
        raise ValueError("tables is empty; a collection needs at least one")
    configs, names = [copy.copy(config) for config in tables], [config.name for config in tables]
    for config in configs:
        config.feature_names = features = list(config.feature_names or [config.name])
        if not config.name or "." in config.name or names.count(config.name) > 1:
            raise ValueError(f"each table needs a name of its own, with no dot in it; got {config.name!r}")
        if hasattr(nn.ModuleDict(), config.name):
            raise ValueError(f"{config.name!r} is an attribute of nn.ModuleDict, so it cannot name a table")
        if len(set(features)) < len(features):
            raise ValueError(f"table {config.name!r} lists a feature twice: {features}")
    return configs


def new_tables(
    configs: Sequence[BaseEmbeddingConfig],
    build: Callable[..., nn.Module],
    seed: int | None,
    options: Mapping[str, Any],
) -> nn.ModuleDict:
    """Call ``build(config, **arguments)`` for each table. An option may be a dict by table name."""
    check_table_names(options, [config.name for config in configs])
    guard_stock_sharders()
    seed, tables = resolve_seed(seed), nn.ModuleDict()
    for config in configs:
        own = options_of(options, [config.name], unwrap=True)
        try:
            _check_supported(config, own)
            dtype = DTYPES[config.data_type]
            tables[config.name] = build(
                config,
                dtype=dtype,
                virtual_size=config.num_embeddings,
                init_range=init_range(config, dtype),
                seed=derive(seed, zlib.crc32(config.name.encode())),
                **own,
            )
            if (start := start_of(config, dtype)) is not None:
                table_of(tables[config.name]).restart(start)
        except (TypeError, ValueError) as error:
            raise type(error)(f"table {config.name!r}: {error}") from None
    return tables


def check_table_names(options: Mapping[str, object], names: Iterable[str]) -> None:
    """Raise if an option that is a dict names a table that does not exist."""
    names = set(names)
    for option, value in options.items():
        if isinstance(value, Mapping) and (unknown := set(value) - names):
            raise ValueError(f"{option} names {sorted(unknown)}, but the tables are {sorted(names)}")


def options_of(options: Mapping[str, object], names: Sequence[str], unwrap: bool = False) -> dict[str, Any]:
    """Return the options of some tables. With ``unwrap`` there is one, and no option is left a dict."""
    own = {}
    for option, value in options.items():
        if not isinstance(value, Mapping):
            own[option] = value
        elif chosen := {name: value[name] for name in names if name in value}:
            own[option] = chosen[names[0]] if unwrap else chosen
    return own


def has_default_init(config: BaseEmbeddingConfig) -> bool:
    """Return whether the starting values are torchrec's default, which the init policy replaces."""
    bound = math.sqrt(1 / config.num_embeddings)
    is_unset = config.weight_init_min is None and config.weight_init_max is None
    return is_unset and uniform_range_of(config.init_fn) == (-bound, bound)


def init_range(config: BaseEmbeddingConfig, dtype: torch.dtype) -> tuple[float, float]:
    """Return the range that the config sets, or else the policy's for its number of rows."""
    low, high = init.uniform_range(config.num_embeddings, dtype)
    given = uniform_range_of(config.init_fn)
    if given and config.weight_init_min is None and config.weight_init_max is None:
        return (low, high) if has_default_init(config) else given
    low = low if config.weight_init_min is None else config.weight_init_min
    high = high if config.weight_init_max is None else config.weight_init_max
    return low, high


def start_of(config: BaseEmbeddingConfig, dtype: torch.dtype) -> Start | None:
    """Return what an ``init_fn`` that is not known to be uniform makes of a table, which may yet be meta."""
    if config.init_fn is None or uniform_range_of(config.init_fn) is not None:
        return None
    with torch.device("cpu"), torch.no_grad():
        trial = ZCHEmbedding(config.num_embeddings, config.embedding_dim, dtype=dtype, seed=0)
        before = table_of(trial).start
        config.init_fn(trial.weight)
    return None if table_of(trial).start is before else table_of(trial).start


def uniform_range_of(init_fn: Any) -> tuple[float, float] | None:
    """Return the range of an ``init_fn`` that is known to be uniform."""
    if isinstance(init_fn, functools.partial) and init_fn.func is nn.init.uniform_ and not init_fn.args:
        return init_fn.keywords.get("a", 0.0), init_fn.keywords.get("b", 1.0)
    return None


def _check_supported(config: BaseEmbeddingConfig, options: Mapping[str, Any]) -> None:
    if config.data_type not in DTYPES:
        raise ValueError(f"data_type must be FP32, FP16, BF16, INT8 or INT4, got {config.data_type}")
    if config.num_embeddings > MAX_CAPACITY:
        raise ValueError(
            f"num_embeddings is the capacity, at most {MAX_CAPACITY:,}, but is {config.num_embeddings:,}; "
            "give the number of ids to hold, or use lowprec.torchrec.adapt(model, capacity=...)"
        )
    policy = config.virtual_table_eviction_policy
    if not isinstance(policy, NoEvictionPolicy | None) and options.get("eviction") is None:
        raise ValueError(
            f"its {type(policy).__name__} is for FBGEMM's key-value tables; "
            "pass eviction=lowprec.zch.Adaptive(), LRU(), LFU() or TTL(...) in its place"
        )
