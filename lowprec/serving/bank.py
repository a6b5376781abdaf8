"""The module that owns a bank's tensors, and loads others in their place."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lowprec.integrations.module_internals import MovableModule, registered_buffers, replace_buffers
from lowprec.io import fields
from lowprec.kernels.memory import empty_table
from lowprec.serving import rows
from lowprec.serving.arrays import NAMES

FORMAT_VERSION = 3
REMEDY = "freeze the model with the tables, widths, dtype and on_miss that the saved one had"


class Bank(MovableModule):
    """Some frozen tables' tensors. Only the first of those tables has it as a child, so it is saved once.

    Attributes:
        scripted: The same tensors, always in this one list, for TorchScript to take as an attribute.
        most_ids: How many ids any of its tables may have, with tensors of these shapes.
    """

    __jit_ignored_attributes__ = ("scripted",)

    def __init__(self, width: int, bits: int) -> None:
        super().__init__()
        self.width, self.bits, self.most_ids = width, bits, 0
        self.scripted: list[Tensor] = []
        self._prepare_exporters()

    def arrays(self) -> list[Tensor]:
        """Return its tensors. They are all of one version, though another thread may be loading the next."""
        return list(registered_buffers(self).values())[:-1]

    def take(self, arrays: list[Tensor]) -> None:
        """Replace its tensors."""
        version = torch.tensor(FORMAT_VERSION, device="cpu")
        firsts = [*((arrays[0][:-1, 4] - (arrays[0][:-1, 3] << 31)) >> 32).tolist(), len(arrays[:3][-1])]
        self.most_ids = max(end - first for first, end in pairwise(sorted([0, *firsts])))
        if not arrays[1].is_meta:
            arrays = [tensor.to(arrays[1].device) for tensor in arrays]
        replace_buffers(self, dict(zip(NAMES, arrays, strict=False)) | {"frozen_version": version})
        self.scripted[:] = arrays

    def extra_repr(self) -> str:
        layout, stored, *_ = self.arrays()
        dtype = f"torch.int{self.bits}" if self.bits else stored.dtype
        return f"tables={len(layout) - 1}, rows={len(stored)}, width={self.width}, dtype={dtype}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare_exporters()

    def _prepare_exporters(self) -> None:
        if self.bits == 8:
            rows.prepare_exporters()

    def _move(self, move: Callable[[], Any], convert: Callable[[Tensor], Tensor]) -> None:
        move()
        self.scripted[:] = self.arrays()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The saved tables may hold any number of ids. A request under way keeps the tensors that it has."""
        metadata, _, missing_keys, *_ = rest
        saved = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if not saved:
            missing_keys += [prefix + name for name in registered_buffers(self)]
            return
        try:  # rows without their index mean nothing, so a part is an error even with strict=False
            arrays = self._checked(saved)
        except ValueError as error:
            raise ValueError(
                f"cannot load {prefix.removesuffix('bank.')[:-1] or 'the table'}: {error}"
            ) from None
        if not metadata.get("assign_to_params_buffers", False):
            devices = [own.device for own in self.arrays()]
            arrays = [
                empty_table(x.shape, x.dtype, to).copy_(x) for x, to in zip(arrays, devices, strict=True)
            ]
        self.take(arrays)

    def _checked(self, saved: Mapping[str, Tensor]) -> list[Tensor]:
        own = registered_buffers(self)
        if "frozen_version" in saved:
            fields.check_version(saved, "frozen_version", FORMAT_VERSION)
        if saved.keys() != own.keys():
            raise ValueError(
                f"the state dict has {sorted(saved)}, but this table has {sorted(own)}; {REMEDY}"
            )
        try:
            layout = fields.field(saved, "layout", torch.int64, *own["layout"].shape).cpu()
            rest = [
                fields.field(saved, n, x.dtype, None, *x.shape[1:]) for n, x in own.items() if n in NAMES[1:]
            ]
        except ValueError as error:
            raise ValueError(f"{error}; {REMEDY}") from None
        if (found := layout[-1, 4:6].tolist()) != (wanted := [self.width, self.bits]):
            raise ValueError(
                f"its rows have the width and bits {found}, but this table's have {wanted}; {REMEDY}"
            )
        lengths = [
            len(saved[name]) if name in saved else 0 for name in ("stored", "ids", "pilots", "shard_starts")
        ]
        if layout[-1, :4].tolist() != lengths:
            raise ValueError("its index and its rows are those of different tables")
        if len(rest) == 1 and not torch.equal(layout[:-1], own["layout"][:-1].cpu()):
            raise ValueError(f"its tables have {layout[:-1, 3].tolist()} rows, unlike these; {REMEDY}")
        return [layout, *rest]
