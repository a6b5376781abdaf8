"""The modules that stand for tables in a frozen model. Everything that ``forward`` reaches is scriptable."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
import torch.fx
from torch import Tensor, nn

from lowprec.integrations.exporting import copy_of_modules
from lowprec.io.fields import field
from lowprec.serving import mapping, old_formats, rows
from lowprec.serving.bank import Bank
from lowprec.serving.lookups import contains, embedding, embedding_bag, line_of
from lowprec.serving.mapping import Form
from lowprec.serving.scoring import linear, topk
from lowprec.tables.retrieval import draw_places

for _leaf in ("contains", "embedding", "embedding_bag", "linear", "topk"):
    torch.fx.wrap(_leaf)


class Place(NamedTuple):
    """Where a table is."""

    bank: Bank
    number: int


class BankReader(nn.Module):
    """A module that reads table ``number`` of its ``bank``. A state dict has each bank once."""

    _resizable = "bank."  # `lowprec.load` hands over the tensors under this prefix in any shape

    form: Form
    bank: Bank
    number: int
    output_like: Tensor  # of the dtype that is returned, so that it follows a cast of the model

    def __init__(self, place: Place, form: Form, output_dtype: torch.dtype) -> None:
        super().__init__()
        vars(self).update(bank=place.bank, number=place.number, form=form)
        like = torch.zeros(1, dtype=output_dtype, device="cpu")
        self.register_buffer("output_like", like, persistent=False)

    def adopt_bank(self) -> None:
        """Have the bank as a child, so that torch moves it and exporters find it."""
        self.bank = self.bank

    def arrays(self) -> list[Tensor]:
        """Return the bank's tensors."""
        return self.bank.arrays()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As usual, unless that would change other tables."""
        if len(self.bank.tables) > 1:
            raise RuntimeError("this table shares its tensors with others; load its whole collection or dict")
        return super().load_state_dict(*args, **kwargs)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript sees only children."""
        (twin := copy_of_modules(self)).adopt_bank()
        return twin

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if "bank" in vars(self):
            self.bank.save_unless_saved(destination, f"{prefix}bank.", keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if "bank" in vars(self):
            self.bank.load_if_saved(state, f"{prefix}bank.", *rest)
        super()._load_from_state_dict(state, prefix, *rest)

    def _check_resizable(self, saved: Mapping[str, Tensor], prefix: str) -> None:
        """``lowprec.load`` calls this with what is saved under ``_resizable``, before it changes anything."""
        self.bank.checked(saved, prefix)

    def _decoded(self, ids: Tensor) -> Tensor:
        """Return what each id would read, with no error and no padding."""
        arrays, ids = self.arrays(), ids.to(self.arrays()[1].device)
        found = mapping.find(arrays, line_of(arrays, self.form, self.number, ids), ids)
        return rows.read(arrays[1], self.form.width, self.form.bits, found)


class FrozenTable(BankReader):
    """A table that has no parameters. ``freeze`` also gives it the live table's plain attributes."""

    __jit_unused_properties__: ClassVar[list[str]] = ["weight", "num_ids"]

    embedding_dim: int
    _weight_shape: tuple[int, int]

    @property
    def num_ids(self) -> int:
        """How many ids have a row."""
        return int(self.arrays()[0][self.number, 3])

    @property
    def weight(self) -> Any:
        """A decoded copy of a table whose ids are its rows. A ZCH table's has only its dtype and so on."""
        arrays, shape = self.arrays(), self._weight_shape
        if len(arrays) > 2:
            return _WeightFacts(self.output_like.dtype, arrays[1].device, torch.Size(shape))
        return self._decoded(torch.arange(shape[0])).to(self.output_like.dtype)

    def contains(self, ids: Tensor) -> Tensor:
        """Return whether each id has a row, in the shape of ``ids``."""
        return contains(self.arrays(), self.form, self.number, ids)

    def topk(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return ``(scores, ids)`` of each query's ``k`` greatest inner products, as a live table does."""
        most_ids = 0
        if not torch.jit.is_scripting():
            most_ids = self.bank.most_ids
        return topk(self.arrays(), self.form, self.number, most_ids, queries, k)

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Return ``n`` of the table's ids, drawn uniformly and with replacement."""
        arrays = self.arrays()
        places = draw_places(int(arrays[0][self.number, 3]), n, generator, arrays[0].device).to(
            arrays[0].device
        )
        return mapping.held(arrays, line_of(arrays, self.form, self.number, places), places)[0]

    def export_rows(self) -> tuple[Tensor, Tensor]:
        """Return ``(ids, vectors)`` of all that the table holds, decoded to float32."""
        arrays = self.arrays()
        ids, own = self._held(arrays)
        return ids, rows.read(arrays[1], self.form.width, self.form.bits, own)

    def _held(self, arrays: list[Tensor]) -> tuple[Tensor, Tensor]:
        places = torch.arange(int(arrays[0][self.number, 3]), device=arrays[0].device)
        return mapping.held(arrays, line_of(arrays, self.form, self.number, places), places)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "weight" in state or prefix + "vectors" in state:
            raise ValueError(
                f"cannot load {prefix[:-1] or 'the table'}: the state dict is not a frozen model's; load it "
                "into the live model, and freeze that"
            )
        if not self.bank.tables[0][0]:  # or else a collection has seen to it
            old_formats.upgrade_(state, prefix, self.bank)
        old_formats.take_old_(state, prefix)  # a table that is tied to one of a collection
        super()._load_from_state_dict(state, prefix, *rest)


class FrozenEmbedding(FrozenTable):
    """A frozen ``nn.Embedding`` or ``ZCHEmbedding``."""

    form: Form  # TorchScript reads only a class's own annotations

    def forward(self, input: Tensor, feature: str | None = None, insert: bool = True) -> Tensor:
        """Return a vector for each id. ``feature`` and ``insert`` matter only in training."""
        return embedding(self.arrays(), self.form, self.number, input, self.output_like)


class FrozenEmbeddingBag(FrozenTable):
    """A frozen ``nn.EmbeddingBag`` or ``ZCHEmbeddingBag``."""

    form: Form
    include_last_offset: bool

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        feature: str | None = None,
        insert: bool = True,
    ) -> Tensor:
        """Return a vector for each bag. ``feature`` and ``insert`` matter only in training."""
        arrays, is_closed = self.arrays(), self.include_last_offset
        return embedding_bag(
            arrays, self.form, self.number, input, offsets, per_sample_weights, is_closed, self.output_like
        )

    def extra_repr(self) -> str:
        return f"mode={self.form.mode!r}"


class TiedLinear(BankReader):
    """An ``nn.Linear`` whose weight is a frozen table's rows.

    In formats 1 and 2 the layer has a plain weight, which may be more precise. If loaded, that is used.
    """

    form: Form

    def __init__(self, table: FrozenTable, size: int, bias: Tensor | None) -> None:
        super().__init__(Place(table.bank, table.number), table.form, table.output_like.dtype)
        self.in_features, self.out_features = table.form.width, size
        self.register_parameter("bias", bias)  # type: ignore[arg-type]
        self.register_buffer("plain_weight", None, persistent=False)

    @property
    def weight(self) -> Tensor:
        """A decoded copy."""
        if self.plain_weight is not None:
            return self.plain_weight
        return self._decoded(torch.arange(self.out_features)).to(self.output_like.dtype)

    def forward(self, input: Tensor) -> Tensor:
        if self.plain_weight is not None:
            return nn.functional.linear(input, self.plain_weight, self.bias)  # type: ignore[arg-type]
        return linear(
            self.arrays(),
            self.form,
            self.number,
            self.out_features,
            input,
            self.bias,
            self.output_like,
        )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.plain_weight is not None:
            destination[prefix + "weight"] = self.plain_weight

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "weight" in state:
            saved = field(state, prefix + "weight", None, self.out_features, self.in_features)
            self.plain_weight = saved.to(self.arrays()[1].device, self.output_like.dtype, copy=True)
            del state[prefix + "weight"]
        else:
            self.plain_weight = None  # type: ignore[assignment]
        super()._load_from_state_dict(state, prefix, *rest)


@dataclass(frozen=True)
class _WeightFacts:
    """What a ``forward`` may ask of a ZCH table's weight, whose rows are in no order that means anything."""

    dtype: torch.dtype
    device: torch.device
    shape: torch.Size

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a frozen ZCH table's weight has no {name}; use its topk or export_rows")
