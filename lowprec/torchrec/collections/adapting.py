"""Swapping a model's stock collections for ZCH ones."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from lowprec._checks import positive_int, warn
from lowprec.integrations.exporting import copy_forward_hooks
from lowprec.integrations.module_hooks import children
from lowprec.kernels.streams import derive, resolve_seed
from lowprec.tables.index.interface import MAX_CAPACITY
from lowprec.tables.memory.paging import pieces
from lowprec.tensor.packing import unless_too_narrow
from lowprec.tensor.subclass import SRTensor
from lowprec.torchrec.collections import guards
from lowprec.torchrec.collections.configs import (
    DTYPES,
    PerTable,
    check_table_names,
    init_range,
    options_of,
    start_of,
    uniform_range_of,
)
from lowprec.torchrec.collections.in_backward import carry_over
from lowprec.torchrec.collections.zch_collections import (
    ZCHEmbeddingBagCollection,
    ZCHEmbeddingCollection,
    schema_of,
    tables_of,
)

_DATA_TYPES = {dtype: data_type for data_type, dtype in DTYPES.items()}


def adapt(
    model: nn.Module,
    capacity: PerTable[int] | None = None,
    *,
    dtype: PerTable[torch.dtype] | None = None,
    keep_values: bool | None = None,
    device: torch.device | str | None = None,
    seed: int | None = None,
    **options: Any,
) -> nn.Module:
    """Swap each of torchrec's collections in ``model`` for a ZCH one, in place, and return the model.

    If the model is itself a collection, its replacement is returned. Make the optimizer afterwards.

    Args:
        model: A model that is not yet sharded. Its tables may be on the meta device.
        capacity: The most rows that any table gets, or a dict of capacities by table name. A
            virtual table needs one; other tables default to their ``num_embeddings``. A table whose
            values are kept gets all of it, as room for new ids.
        dtype: The storage, in place of the configs' ``data_type``; one value or a dict by table name.
            With one value, a table that is no larger in bf16 is stored in bf16.
        keep_values: ``True`` gives id ``i`` the old row ``i``. ``False`` starts with no ids, as does
            the default, which warns unless the tables are on the meta device, and raises if their values
            have left the range that they started in.
        device: Where the new tables go. By default they stay where they are, and meta ones go to
            torch's default device. Pass ``"meta"`` for tables that only fit once sharded.
        seed: Seeds the starting values and the noise. ``None`` draws one from torch's generator.
        options: The other keywords of :class:`ZCHEmbeddingBagCollection`, such as ``eviction``.

    >>> from torchrec import EmbeddingBagConfig
    >>> stock = EmbeddingBagCollection([EmbeddingBagConfig(2**50, 8, "users")], device=torch.device("meta"))
    >>> model = adapt(nn.Sequential(stock), capacity=1000, dtype=torch.bfloat16)
    >>> model[0].embedding_bags["users"]
    ZCHEmbeddingBag(1000, 8, dtype=torch.bfloat16, on_miss='zeros', mode='sum')
    """
    stock = _stock_collections(model)
    names = [name for collection in stock.values() for name in tables_of(collection)]
    check_table_names({"capacity": capacity, "dtype": dtype, **options}, names)
    guards.check_untied(model, stock.values())
    seed, new = resolve_seed(seed), {}
    for path, old in stock.items():
        schema, tables = schema_of(old), tables_of(old)
        guards.check_ordinary(tables)
        configs = [_config(c, tables[c.name].weight, capacity, dtype, keep_values) for c in schema.configs]
        for config in schema.configs if keep_values is None else ():
            _check_untrained(config, tables[config.name].weight)
        here = next(old.parameters()).device
        arguments = {
            "device": device or (None if here.type == "meta" else here),
            "seed": derive(seed, zlib.crc32(path.encode())),
            **options_of(options, list(tables)),
        }
        for option, inherited in _inherited(tables).items():
            if isinstance(given := arguments.get(option, {}), Mapping):  # it may name only some tables
                arguments[option] = {**inherited, **given}
        new[old] = (
            ZCHEmbeddingBagCollection(configs, schema.is_weighted, **arguments)
            if schema.is_pooled
            else ZCHEmbeddingCollection(configs, need_indices=schema.need_indices, **arguments)
        ).train(old.training)
        copy_forward_hooks(old, new[old])
        for name, table in tables_of(new[old]).items():
            weight = tables[name].weight
            table.weight.requires_grad_(weight.requires_grad)
            carry_over(name, weight, table.weight)
            if keep_values and not weight.is_meta:
                table.import_rows(torch.arange(len(weight)), weight)

    dropped = [n for old in new for n, table in tables_of(old).items() if not table.weight.is_meta]
    if dropped and keep_values is None:
        warn(
            f"adapt drops the values of the tables {dropped}, which start again with no ids. "
            "Pass keep_values=True to keep them, or keep_values=False if that is what you want."
        )
    replace_modules(model, new)
    return new.get(model, model)


def replace_modules(model: nn.Module, new: Mapping[nn.Module, nn.Module]) -> None:
    """Put each new module wherever the old one is, under all of its names."""
    for parent in list(model.modules()):
        for name, child in children(parent).items():
            if child in new:
                setattr(parent, name, new[child])


def _stock_collections(model: nn.Module) -> dict[str, nn.Module]:
    found = {}
    for path, module in model.named_modules():
        if isinstance(module, BaseManagedCollisionEmbeddingCollection):
            raise TypeError(
                f"{path or 'the model'} is a {type(module).__name__}, which maps ids to rows already; "
                "build the model with the plain collection that it wraps, and adapt that"
            )
        guards.check_not_subclassed(path, module)
        if type(module) in (EmbeddingBagCollection, EmbeddingCollection):
            found[path] = module
    if not found:
        raise ValueError(
            "the model has no stock EmbeddingBagCollection or EmbeddingCollection; "
            "adapt it once, and before sharding it"
        )
    return found


def _check_untrained(config: BaseEmbeddingConfig, weight: torch.Tensor) -> None:
    """Raise if a weight has left the range that it started in, and so has values that would be lost."""
    if weight.is_meta or (start := uniform_range_of(config.init_fn)) is None:
        return
    slack = (start[1] - start[0]) / 32  # for the rounding of a converted weight
    for _, piece in pieces(weight.detach()):
        if piece.min() < start[0] - slack or piece.max() > start[1] + slack:
            raise ValueError(
                f"table {config.name!r} has been trained or loaded, and adapt would drop its values; pass "
                "keep_values=True to keep them, or keep_values=False to start again with no ids"
            )


def _inherited(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that were set on the old tables, by hand or by ``quantize_``."""
    converted = {name: t.weight for name, t in tables.items() if isinstance(t.weight, SRTensor)}
    return {
        "sparse": {name: table.sparse for name, table in tables.items()},
        "state_dtype": {name: weight._settings.state_dtype for name, weight in converted.items()},
        "rounding": {name: "nearest" for name, weight in converted.items() if weight._settings.nearest},
    }


def _config(
    config: BaseEmbeddingConfig, weight: torch.Tensor, capacity: Any, dtype: Any, keep_values: bool | None
) -> Any:
    name, rows = config.name, config.num_embeddings
    own = options_of({"capacity": capacity, "dtype": dtype}, [name], unwrap=True)
    if own.get("capacity") is not None:
        rows = positive_int(f"the capacity of table {name!r}", own["capacity"], MAX_CAPACITY)
        is_exact = isinstance(capacity, Mapping) or (keep_values and not weight.is_meta)
        rows = rows if is_exact else min(rows, config.num_embeddings)
    elif config.use_virtual_table or rows > MAX_CAPACITY:
        raise ValueError(
            f"table {name!r} is virtual, with {rows:,} rows; pass capacity, the number of ids to hold"
        )
    if keep_values and not weight.is_meta and rows < len(weight):
        raise ValueError(
            f"keep_values=True, but table {name!r} has {len(weight):,} rows and capacity {rows:,}"
        )

    stored = weight.storage_dtype if isinstance(weight, SRTensor) else DTYPES.get(config.data_type)
    stored = own.get("dtype") or stored
    if isinstance(dtype, torch.dtype):
        stored = unless_too_narrow(dtype, config.embedding_dim)
    if stored not in _DATA_TYPES:
        raise ValueError(
            f"table {name!r} cannot be stored as {stored or config.data_type}; "
            f"dtype must be one of {', '.join(map(str, _DATA_TYPES))}"
        )
    low, high = init_range(config, stored)
    new = dataclasses.replace(
        config,
        num_embeddings=rows,
        data_type=_DATA_TYPES[stored],
        weight_init_min=low,
        weight_init_max=high,
        init_fn=None if uniform_range_of(config.init_fn) else config.init_fn,
        use_virtual_table=False,
    )
    try:
        if keep_values and not weight.is_meta:
            start_of(new, stored)
    except ValueError:  # it copied in a matrix, whose rows are kept. It says nothing of other ids.
        return dataclasses.replace(new, init_fn=None)
    return new
