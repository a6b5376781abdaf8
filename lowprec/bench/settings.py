"""What a comparison runs."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

METHODS = (
    "modulo",
    "zch",
    "zch-adaptive",
    "zch-lru",
    "zch-lfu",
    "zch-ttl",
    "torchrec-sorted",
    "torchrec-mpzch",
    "unbounded",
)
PRECISIONS = ("fp32", "bf16", "bf16-sr", "fp16", "fp16-sr", "int8", "int8-sr", "int4", "int4-sr")
MODELS = ("factor", "dlrm", "attention", "two-tower")
OPTIMIZERS = ("rowwise-adagrad", "adagrad", "sgd")

Part = str | Callable[..., Any]


class Recipe(NamedTuple):
    """The settings whose defaults depend on the task."""

    epochs: int
    dim: int
    batch_size: int
    init_range: float
    lr: dict[str, float]  # for each precision


# docs/testbed-results.md says how retrieval's were chosen.
RECIPES = {
    "click": Recipe(1, 16, 256, 0.01, dict.fromkeys(PRECISIONS, 0.05)),
    "retrieval": Recipe(10, 64, 1024, 0.1, dict.fromkeys(PRECISIONS, 0.1) | {"int8": 0.05}),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A sweep. Each method runs at each precision and size, once for each seed.

    docs/testbed.md lists the names of methods, precisions and models, and each task's defaults for the
    settings that are ``None``.

    Args:
        methods: Names, or callables that take a ``TableSpec`` and return a ``Table``.
        precisions: How tables store and round their weights.
        capacities: Sizes of each table, as multiples of its feature's number of distinct ids. By default 1.
        rows: Sizes of each table in rows, in place of ``capacities``.
        equal: With ``"bytes"``, a size stands for the bytes of that many plain fp32 rows, and each
            method gets as many rows as fit in them, its index included.
        model: A name, or a callable that takes a ``Shape`` and returns a module.
        seeds: How many times to repeat each run.
        seed: The first seed.
        dim: The width of a vector.
        batch_size: Events in a step, over all ranks.
        optimizer: For the tables: ``"rowwise-adagrad"``, ``"adagrad"`` or ``"sgd"``. The model's own
            weights use Adam.
        lr: The tables' learning rate, or a dict of rates for some precisions. The loss is summed over a
            batch.
        dense_lr: The learning rate of the model's own weights.
        init_range: Vectors start uniform within this distance of zero.
        ttl: The steps after which ``zch-ttl`` drops an unused id. By default a tenth of all steps.
        threads: torch's threads. Small batches are fastest on one.
        task: ``"click"`` predicts labels, and ``"retrieval"`` finds a user's items among all. By default
            retrieval where the events have no labels. Its model is ``"two-tower"``.
        epochs: Passes over the training events.
    """

    methods: Sequence[Part] = ("modulo", "zch")
    precisions: Sequence[str] = ("fp32", "bf16-sr")
    capacities: Sequence[float] = ()
    rows: Sequence[int] = ()
    equal: str = "rows"
    model: Part = "factor"
    seeds: int = 1
    seed: int = 0
    dim: int | None = None
    batch_size: int | None = None
    optimizer: str = "rowwise-adagrad"
    lr: float | Mapping[str, float] | None = None
    dense_lr: float = 0.003
    init_range: float | None = None
    ttl: int | None = None
    threads: int = 1
    task: str | None = None
    epochs: int | None = None

    def __post_init__(self) -> None:
        for name in ("methods", "precisions", "capacities", "rows"):
            given = getattr(self, name)
            values = (given,) if isinstance(given, str | Real) or callable(given) else tuple(given)
            object.__setattr__(self, name, values)
            if not values and name in ("methods", "precisions"):
                raise ValueError(f"{name} must not be empty")
        for name, chosen, known in (
            ("method", [method for method in self.methods if not callable(method)], METHODS),
            ("precision", self.precisions, PRECISIONS),
            ("a precision in lr", self.lr if isinstance(self.lr, Mapping) else [], PRECISIONS),
            ("model", [] if callable(self.model) else [self.model], MODELS),
            ("optimizer", [self.optimizer], OPTIMIZERS),
            ("equal", [self.equal], ("rows", "bytes")),
            ("task", [] if self.task is None else [self.task], tuple(RECIPES)),
        ):
            for value in chosen:
                if value not in known:
                    raise ValueError(f"{name} must be one of {', '.join(known)}; got {value!r}")
        if self.task == "retrieval" and self.model not in ("factor", "two-tower"):
            raise ValueError(
                f"the model {name_of(self.model)!r} predicts labels, so it needs them and the click task; "
                "retrieval's model is two-tower"
            )
        if self.task == "click" and self.model == "two-tower":
            raise ValueError("the model 'two-tower' is for retrieval, not for the click task")
        self._check_numbers()
        # Results tell a multiple from a number of rows by its type.
        object.__setattr__(self, "capacities", tuple(map(float, self.capacities)))
        object.__setattr__(self, "rows", tuple(map(int, self.rows)))
        if self.capacities and self.rows:
            raise ValueError("capacities and rows both give the sizes of tables; use one")
        for name, values in as_dict(self).items():
            if isinstance(values, list) and len(set(values)) < len(values):
                raise ValueError(f"{name} lists {max(values, key=values.count)!r} twice")

    def _check_numbers(self) -> None:
        counts = [("seeds", self.seeds, 1), ("threads", self.threads, 1), ("seed", self.seed, 0)]
        counts += [("rows", rows, 1) for rows in self.rows]
        for name, least in (("dim", 2), ("batch_size", 1), ("ttl", 1), ("epochs", 1)):
            counts += [] if getattr(self, name) is None else [(name, getattr(self, name), least)]
        for name, value, least in counts:
            if not (isinstance(value, Integral) and least <= int(value) < 2**31):
                raise ValueError(f"{name} must be a whole number from {least} to 2^31 - 1, got {value!r}")
        rates = self.lr.values() if isinstance(self.lr, Mapping) else [] if self.lr is None else [self.lr]
        amounts = [("dense_lr", self.dense_lr), *(("lr", rate) for rate in rates)]
        amounts += [] if self.init_range is None else [("init_range", self.init_range)]
        for name, amount in amounts + [("capacities", capacity) for capacity in self.capacities]:
            if not (isinstance(amount, Real) and 0 < float(amount) < math.inf):
                raise ValueError(f"{name} must be a finite number above 0, got {amount!r}")


def recipe_of(settings: Settings) -> Recipe:
    """Return the task's defaults, with those that the settings give in their place."""
    default = RECIPES[settings.task or "click"]
    lr = settings.lr or {}
    rates = lr if isinstance(lr, Mapping) else dict.fromkeys(PRECISIONS, lr)
    return Recipe(
        settings.epochs or default.epochs,
        settings.dim or default.dim,
        settings.batch_size or default.batch_size,
        settings.init_range or default.init_range,
        default.lr | {precision: float(rate) for precision, rate in rates.items()},
    )


def sizes_of(settings: Settings) -> Sequence[float]:
    """Return the sizes to sweep."""
    return settings.rows or settings.capacities or (1.0,)


def as_dict(settings: Settings) -> dict[str, Any]:
    """Return the settings as plain values."""
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    values["capacities"] = () if settings.rows else sizes_of(settings)
    return {
        name: [_plain(each) for each in value] if isinstance(value, tuple) else _plain(value)
        for name, value in values.items()
    }


def name_of(part: Part) -> str:
    """Return what results call a method or a model."""
    if isinstance(part, str):
        return part
    return getattr(part, "__name__", None) or getattr(part, "func", type(part)).__name__


def _plain(value: Any) -> Any:
    if callable(value):
        return name_of(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value.item() if hasattr(value, "item") else value
