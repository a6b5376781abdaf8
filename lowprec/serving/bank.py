"""The module that owns a bank's tensors, and loads others in their place."""

import zlib
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lowprec.integrations.module_internals import registered_buffers, replace_buffers
from lowprec.integrations.tensors import shares_memory
from lowprec.io import fields
from lowprec.kernels.memory import empty_table
from lowprec.serving import rows
from lowprec.serving.arrays import NAMES

FORMAT_VERSION = 3
REMEDY = "freeze the model with the tables, widths, dtype and on_miss that the saved one had, and its padding"


class Bank(nn.Module):
    """Some frozen tables' tensors. Only the first module that reads them has it as a child.

    Attributes:
        tables: The name of each table within its collection, and its rows if its ids are row numbers.
        paddings: The number and the padding id of each ZCH table that has one.
        most_ids: How many ids any of its tables may have, with tensors of these shapes.
        saved_under: Its prefix in the last state dict that it was put in.
    """

    __jit_unused_properties__: ClassVar[list[str]] = ["facts"]

    def __init__(self, width: int, bits: int) -> None:
        super().__init__()
        self.width, self.bits, self.most_ids, self.saved_under = width, bits, 0, ""
        self.tables: list[tuple[str, int]] = []
        self.paddings: list[tuple[int, int]] = []
        self._last_load: tuple[list[str] | None, list[str]] = None, []  # its missing keys, and ours
        self._prepare_exporters()

    @property
    def facts(self) -> list[int]:
        """What a saved bank must agree in: the width, the bits, and a signature of those and the tables."""
        signed = self.width, self.bits, self.tables, *self.paddings
        return [self.width, self.bits, zlib.crc32(repr(signed).encode())]

    @torch.jit.export
    def arrays(self) -> list[Tensor]:
        """Return its tensors. They are all of one version, though another thread may be loading the next."""
        if torch.jit.is_scripting():
            found: list[Tensor] = [self.layout, self.stored]  # type: ignore[list-item]
            if hasattr(self, "ids"):
                found += [self.ids, self.pilots]  # type: ignore[list-item]
            if hasattr(self, "slot_rows"):
                found += [self.slot_rows, self.shard_starts]  # type: ignore[list-item]
            return found
        else:  # TorchScript skips only an explicit branch
            return list(registered_buffers(self).values())[:-1]

    def take(self, arrays: list[Tensor]) -> None:
        """Replace its tensors."""
        version = torch.tensor(FORMAT_VERSION, device="cpu")
        firsts = [*((arrays[0][:-1, 4] - (arrays[0][:-1, 3] << 31)) >> 32).tolist(), len(arrays[:3][-1])]
        self.most_ids = max(end - first for first, end in pairwise(sorted([0, *firsts])))
        if not arrays[1].is_meta:
            arrays = [tensor.to(arrays[1].device) for tensor in arrays]
        replace_buffers(self, dict(zip(NAMES, arrays, strict=False)) | {"frozen_version": version})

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

    def save_unless_saved(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Put it in a state dict of a part of the model, which may lack the module that has it as a child."""
        saved = destination.get(self.saved_under + "layout")
        if saved is None or not shares_memory(saved, self.arrays()[0]):
            self._save_to_state_dict(destination, prefix, keep_vars)

    def load_if_saved(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Take it out of a state dict in which it is under another of its readers, if it is."""
        own = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
        earlier, reported = self._last_load
        missing_keys: list[str] = rest[2]
        if own and earlier is missing_keys:
            missing_keys[:] = [key for key in missing_keys if key not in reported]
        if own or earlier is not missing_keys:
            self._load_from_state_dict(own, prefix, *rest)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self.saved_under = prefix

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The saved tables may hold any number of ids. A request under way keeps the tensors that it has."""
        metadata, _, missing_keys, *_ = rest
        saved = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        self._last_load = missing_keys, [] if saved else [prefix + name for name in registered_buffers(self)]
        if not saved:
            missing_keys += self._last_load[1]
            return
        arrays = self.checked(saved, prefix.removesuffix("bank."))
        if not metadata.get("assign_to_params_buffers", False):
            devices = [own.device for own in self.arrays()]
            arrays = [
                empty_table(x.shape, x.dtype, to).copy_(x) for x, to in zip(arrays, devices, strict=True)
            ]
        self.take(arrays)

    def checked(self, saved: Mapping[str, Tensor], prefix: str) -> list[Tensor]:
        """Return a saved bank's tensors, or raise in the name of the table under ``prefix``."""
        try:  # rows without their index mean nothing, so a part is an error even with strict=False
            return self._checked(saved)
        except ValueError as error:
            raise ValueError(f"cannot load {prefix[:-1] or 'the table'}: {error}") from None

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
        if layout[-1, 6] != self.facts[2]:
            names = [name for name, _ in self.tables]
            raise ValueError(
                f"it has other tables than {names}, or they have other padding or numbers of rows; {REMEDY}"
            )
        return [layout, *rest]
