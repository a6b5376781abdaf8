"""Embedding modules in which every id has a row of its own."""

import functools
import os
from collections.abc import Callable
from typing import Literal, ParamSpec

import torch
from torch import Tensor

from lowprec.integrations.compiler import disable_dynamo
from lowprec.kernels.descriptors import lone_layout
from lowprec.modules.zch_module import TableModule, use_of
from lowprec.tables.checks import check_not_exported
from lowprec.tables.lookups.bags import as_bags, check_ids, check_mode, lone_batch
from lowprec.tables.policies.admission import Admission
from lowprec.tables.policies.eviction import Eviction
from lowprec.tables.zch_table import OnMiss
from lowprec.tensor.dtypes import Rounding

__all__ = ["ZCHEmbedding", "ZCHEmbeddingBag"]

_P = ParamSpec("_P")


def _eager(forward: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """Keep ``torch.compile`` out of a lookup, without importing the compiler for those who never use it."""
    uncompiled = disable_dynamo(forward)

    @functools.wraps(forward)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        check_not_exported()
        return (uncompiled if torch.compiler.is_compiling() else forward)(*args, **kwargs)

    return call


class ZCHEmbedding(TableModule):
    """An ``nn.Embedding`` for any int64 ids, with no collisions, stored in 16 bits or fewer.

    Training gives each new id a row, whose starting values depend on the seed and the id alone.
    Eval changes nothing. An id without a row is a miss: it reads zeros and gets no gradient.

    Args:
        capacity: How many ids it can hold. All rows can be used. On the CPU, a large table takes
            memory only as ids arrive.
        embedding_dim: The width of a vector.
        padding_idx: An id that never gets a row. It reads zeros under every ``on_miss``, and no policy or
            counter sees it. It may be any int64: -1 is the id -1, since there is no last id to count from.
        dtype: The storage: ``torch.bfloat16``, ``float16``, ``int8``, ``int4``, or ``float32`` for a
            plain table. Outputs and gradients are float32.
        virtual_size: The size of the id space, for :func:`lowprec.init.uniform_range`. It does not
            limit ids.
        on_miss: ``"zeros"``; ``"fallback"`` to read, but never train, the row that the id hashes
            to; or ``"error"`` to raise ``KeyError``.
        eviction: ``lowprec.zch.Adaptive()``, ``LRU()``, ``LFU()`` or ``TTL(...)``. Without one, a full table
            misses new ids, and warns once.
        admission: ``lowprec.zch.MinCount(n)`` or ``Probability(p)``.
        init_range: ``(low, high)`` of the starting values, in place of those for ``virtual_size``.
        sparse: Whether the gradient is a sparse tensor.
        state_dtype: ``torch.bfloat16`` halves the optimizer's state.
        rounding: ``"nearest"`` gives the baseline that loses small updates.
        seed: Seeds the starting values and the noise. ``None`` draws one from torch's generator.
        device: Where the table is, its index of ids included.
        storage: A folder in which the rows, and their state in ``lowprec.optim``, live as files. They are
            working storage, deleted with the table. It needs the CPU.

    Attributes:
        weight: The parameter, with a row for each id that it can hold. It is an :class:`~lowprec.SRTensor`
            unless ``dtype`` is float32.
        sparse: As given. Each lookup reads it, as in ``torch.nn``.

    >>> table = ZCHEmbedding(1000, 8)
    >>> table(torch.tensor([[-1, 2**60], [0, -1]])).shape
    torch.Size([2, 2, 8])
    >>> table.num_ids
    3
    >>> table.eval()(torch.tensor([5])).count_nonzero()
    tensor(0)
    """

    @_eager
    def forward(self, input: Tensor, *, feature: str | None = None, insert: bool = True) -> Tensor:
        """Return a float32 vector for each id. ``feature`` selects a TTL, where the table has several.

        With ``insert=False``, training adds, evicts and scores nothing. Ids that have rows get gradients.
        """
        if isinstance(input, Tensor) and input.layout == torch.jagged and input.is_contiguous():
            vectors = self.forward(input.values(), feature=feature, insert=insert)
            return torch.nested.nested_tensor_from_jagged(vectors, input.offsets())  # type: ignore[attr-defined]
        use = use_of(self, feature, insert)
        check_ids(input, use.table.check_real())
        (vectors,), _ = self._groups.look_up([use], lone_layout(False), lone_batch(input))
        return vectors if input.dim() == 1 else vectors.view(*input.shape, vectors.shape[1])


class ZCHEmbeddingBag(TableModule):
    """An ``nn.EmbeddingBag`` for any int64 ids. It takes the arguments of :class:`ZCHEmbedding`.

    A missed id is left out of its bag, and so is ``padding_idx``: it is not in the sum, the
    mean's count or the max. A bag with nothing left gives zeros.

    Args:
        mode: ``"sum"``, ``"mean"`` or ``"max"``.
        include_last_offset: Whether ``offsets`` ends with ``len(input)``.

    Attributes:
        weight: As in :class:`ZCHEmbedding`.
        mode: As given. Each lookup reads it, as in ``torch.nn``.
        include_last_offset: Likewise.
        sparse: Likewise.

    >>> table = ZCHEmbeddingBag(1000, 8, mode="sum")
    >>> table(torch.tensor([10**15, 7, 7]), offsets=torch.tensor([0, 2])).shape
    torch.Size([2, 8])
    """

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        virtual_size: int = 2**50,
        on_miss: OnMiss = "zeros",
        eviction: Eviction | None = None,
        admission: Admission | None = None,
        init_range: tuple[float, float] | None = None,
        sparse: bool = False,
        state_dtype: torch.dtype = torch.float32,
        rounding: Rounding = "stochastic",
        seed: int | None = None,
        device: torch.device | str | None = None,
        storage: str | os.PathLike[str] | None = None,
    ) -> None:
        check_mode(mode)
        super().__init__(
            capacity,
            embedding_dim,
            padding_idx=padding_idx,
            dtype=dtype,
            virtual_size=virtual_size,
            on_miss=on_miss,
            eviction=eviction,
            admission=admission,
            init_range=init_range,
            sparse=sparse,
            state_dtype=state_dtype,
            rounding=rounding,
            seed=seed,
            device=device,
            storage=storage,
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    @_eager
    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        feature: str | None = None,
        insert: bool = True,
    ) -> Tensor:
        """Return a float32 vector for each bag, given as for ``nn.EmbeddingBag``.

        ``feature`` and ``insert`` are as in :class:`ZCHEmbedding`.
        """
        use = use_of(self, feature, insert)
        device = use.table.check_real()
        bags = as_bags(input, offsets, per_sample_weights, self.mode, self.include_last_offset, device)
        return self._groups.look_up(
            [use], lone_layout(self.mode == "mean"), bags, self.mode == "max"
        ).outputs[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
