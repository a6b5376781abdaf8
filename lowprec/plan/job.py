"""What there is to plan for: the tables, and how they are trained."""

import math
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch

from lowprec import optim
from lowprec._checks import positive_int
from lowprec.tables.policies.admission import Admission
from lowprec.tables.policies.eviction import Eviction
from lowprec.tensor.dtypes import TABLE_DTYPES

SHARDINGS = ("row", "column", "table")
GRADIENTS = ("sparse-step", "sparse", "dense")

_MAX_ELEMENTS = 2**60  # torch cannot describe a tensor of 2**63 bytes, even on the meta device


class Method(NamedTuple):
    """An optimizer, and the arithmetic that it does for each weight that it updates."""

    build: Callable[..., torch.optim.Optimizer]
    operations: int


OPTIMIZERS = {
    "sgd": Method(optim.SGD, 2),
    "momentum": Method(partial(optim.SGD, momentum=0.9), 4),
    "rowwise-adagrad": Method(optim.RowwiseAdagrad, 4),
    "adagrad": Method(optim.Adagrad, 7),
    "rowwise-adam": Method(optim.RowwiseAdam, 8),
    "rowwise-adam-no-momentum": Method(partial(optim.RowwiseAdam, betas=(0, 0.999)), 5),
    "adam": Method(optim.Adam, 13),
    "adamw": Method(optim.AdamW, 14),
    "amsgrad": Method(partial(optim.Adam, amsgrad=True), 14),
}


@dataclass(frozen=True)
class Table:
    """One table of pooled embeddings.

    Args:
        rows: How many rows it has on all ranks together. For a ZCH table, its capacity.
        width: The length of a row.
        name: What the report calls it.
        ids_per_example: The mean size of a bag.
        sharding: ``"row"``, ``"column"`` or ``"table"``, if not that of the other tables.
        zch: Whether it has a ZCH index.
        eviction: Its policy from ``lowprec.zch``, which adds to the index.
        admission: Its policy from ``lowprec.zch``. ``MinCount`` adds to the index.
        held: The most ids that it will hold, if fewer than ``rows``. On the CPU, only those cost memory.
        storage: Whether its rows and their state are in files, as with ``storage=FOLDER``.
    """

    rows: int
    width: int
    _: KW_ONLY
    name: str = ""
    ids_per_example: float = 1
    sharding: str | None = None
    zch: bool = True
    eviction: Eviction | None = None
    admission: Admission | None = None
    held: int | None = None
    storage: bool = False

    def __post_init__(self) -> None:
        for name in ("rows", "width"):
            object.__setattr__(self, name, positive_int(name, getattr(self, name)))
        if self.rows * self.width > _MAX_ELEMENTS:
            raise ValueError(f"a table has at most 2**60 elements, got {self.rows:,} x {self.width:,}")
        if not (isinstance(self.ids_per_example, Real) and 0 < float(self.ids_per_example) < math.inf):
            raise ValueError(f"ids_per_example must be a positive number, got {self.ids_per_example!r}")
        if self.sharding is not None:
            check_choice("sharding", self.sharding, SHARDINGS)
        if not isinstance(self.eviction, Eviction | None) or not isinstance(self.admission, Admission | None):
            raise TypeError(
                "eviction and admission must be None or policies from lowprec.zch, "
                f"got {self.eviction!r} and {self.admission!r}"
            )
        if self.held is not None:
            object.__setattr__(self, "held", positive_int("held", self.held, self.rows))
        if not self.zch and (self.held or self.storage):
            raise ValueError(
                "held and storage are for ZCH tables; an ordinary one takes all its memory at once"
            )
        if not self.zch and (self.eviction or self.admission):
            raise ValueError("eviction and admission need a ZCH index, and this table has none")


@dataclass(frozen=True)
class Job:
    """The choices that all tables share. ``estimate`` documents them."""

    dtype: torch.dtype
    optimizer: str
    state_dtype: torch.dtype
    gradients: str
    ranks: int
    batch_size: int

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, TABLE_DTYPES)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_choice("state_dtype", self.state_dtype, (torch.float32, torch.bfloat16))
        check_choice("gradients", self.gradients, GRADIENTS)
        for name, most in [("ranks", 2**16), ("batch_size", 2**31)]:
            object.__setattr__(self, name, positive_int(name, getattr(self, name), most))


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raise unless ``value`` is among ``choices``."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
