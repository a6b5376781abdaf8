"""Moving a table's contents in and out: checkpoints, growth, export and deltas."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec._checks import positive_int
from lowprec.kernels.memory import empty_table, mark_changed
from lowprec.kernels.streams import SEED
from lowprec.tensor.bags import check_ids
from lowprec.tensor.ranges import check_range
from lowprec.tensor.subclass import SRTensor, storage_of, wrap
from lowprec.tensor.swap import check_replaceable, replace_
from lowprec.zch import checkpoint, deltas, files
from lowprec.zch.idmap import MAX_CAPACITY
from lowprec.zch.row_state import group_of, is_per_row, reset_state, resized
from lowprec.zch.table import Table, flat_ids


class StoredTable(Table):
    """Each method here checks all of its input before it changes anything."""

    def save(self, path: str | os.PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Write the table, its noise stream and its state in ``optimizer`` to a safetensors file.

        A file already at ``path`` is replaced atomically. The optimizer's options are not saved.
        Other threads may look up ids or apply deltas meanwhile, but must not step the optimizer.
        """
        if optimizer is not None:
            self._meet(optimizer)
        with self._lock:
            state = {"weight": self._real_storage(), **checkpoint.describe(self._directory)}
            if isinstance(self.weight, SRTensor):
                state["rng_state"] = self.weight._stream
            if optimizer is not None:
                state |= checkpoint.describe_optimizer(optimizer, self.weight)
            files.write(path, state)

    def load(self, source: files.Source, optimizer: Optimizer | None = None) -> None:
        """Replace the contents with those of a file from :meth:`save`, or of a ``state_dict``.

        The capacity may differ, as long as the ids fit. Each id's state in ``optimizer`` follows it.
        """
        state = files.read(source)
        if optimizer is not None:
            group_of(optimizer, self.weight)
        vectors, restored = self._checked_checkpoint(state)
        stream = files.field(state, "rng_state", torch.int64, 4) if "rng_state" in state else None
        own = (
            {}
            if optimizer is None
            else checkpoint.restore_optimizer(state, optimizer, self.weight, restored.moves)
        )
        self._install(vectors, restored)
        if stream is not None and isinstance(self.weight, SRTensor):
            self.weight._stream.copy_(stream)
        if optimizer is not None:
            optimizer.state[self.weight] = own
            self._meet(optimizer)
            reset_state(optimizer, self.weight, torch.arange(self.capacity, device="cpu")[len(vectors) :])
        # What other optimizers remember belongs to the ids that had these rows before.
        for other in set(self._tracker.optimizers) - {optimizer}:
            if other.state.get(self.weight) is not own:  # a wrapper shares its optimizer's state
                reset_state(other, self.weight, torch.arange(self.capacity, device="cpu"))

    def grow(self, capacity: int, optimizer: Optimizer | None = None) -> None:
        """Add rows, in place. Each id keeps its row, its metadata and its state in ``optimizer``.

        Call it between steps: the backward pass of a lookup made before it raises.
        """
        weight, before = self.weight, self.capacity
        if positive_int("capacity", capacity, MAX_CAPACITY) < before:
            raise ValueError(
                f"capacity={capacity:,} is below the present {before:,}; "
                "save the table and load it into a smaller one"
            )
        if optimizer is not None:
            self._meet(optimizer)
        if capacity == before:
            return
        check_replaceable("the table's weight", weight)
        restored = checkpoint.restore(
            checkpoint.describe(self._directory), capacity, self._eviction, self._admission
        )
        directory = checkpoint.moved(restored.directory, self._home)
        optimizers = list(self._tracker.optimizers)
        states = [
            {
                name: resized(value, capacity)
                for name, value in each.state.get(weight, {}).items()
                if is_per_row(value, weight.shape)
            }
            for each in optimizers
        ]
        grad = None if weight.grad is None else resized(weight.grad, capacity)
        with self._lock.exclusive():
            replace_(weight, nn.Parameter(resized(weight, capacity), weight.requires_grad))
            weight.grad = grad
            self._adopt(directory, self._pending.grown(capacity, self._home))
            self._fill_free_rows(before)
        for each, state in zip(optimizers, states, strict=True):
            each.state.get(weight, {}).update(state)
            reset_state(each, weight, torch.arange(before, capacity, device="cpu"))

    def export_rows(self) -> tuple[Tensor, Tensor]:
        """Return ``(ids, vectors)``: plain copies, in the stored dtype, of all that the table holds."""
        with self._lock:
            index, stored = self._directory.map, storage_of(self.weight).detach()
            rows = index.occupied.rows()
            return index.ids[rows].to(stored.device), stored[rows.to(stored.device)]

    def import_rows(self, ids: Tensor, vectors: Tensor) -> None:
        """Give each id its vector, rounded to nearest, and fresh optimizer state.

        Ids already there are overwritten, and others stay. Admission is skipped and nothing is
        evicted: if the ids do not all fit, this raises.
        """
        check_ids(ids, None, "ids")
        if ids.dim() != 1:
            raise ValueError(f"ids must be 1-D, got shape {tuple(ids.shape)}")
        with self._lock.exclusive():
            self._write_rows(flat_ids(ids), vectors, flat_ids(ids[:0]))

    def apply_delta(self, delta: files.Source) -> None:
        """Take the next delta of a :class:`~lowprec.zch.DeltaLog`, as a dict or a file.

        A missing, repeated or out-of-order delta is refused. Other threads may be looking up ids.
        """
        tensors = files.read(delta)
        with self._lock.exclusive():
            position, ids, vectors, evicted = deltas.checked(tensors, self._directory)
            self._write_rows(flat_ids(ids), vectors, flat_ids(evicted))
            self._directory.last_delta = position

    def _write_rows(self, ids: Tensor, vectors: Tensor, removed: Tensor) -> None:
        stored = self._real_storage()
        if not isinstance(vectors, Tensor) or not vectors.is_floating_point():
            raise TypeError(
                f"vectors must be a floating-point tensor, got {getattr(vectors, 'dtype', type(vectors))}"
            )
        if vectors.shape != (len(ids), self.embedding_dim):
            raise ValueError(
                f"vectors must have shape {(len(ids), self.embedding_dim)}, got {tuple(vectors.shape)}"
            )
        check_range("vectors", storage_of(vectors), stored.dtype)
        vectors = storage_of(vectors).detach().to(stored.device, stored.dtype, copy=True)
        rows = self._directory.place(ids, removed)
        stored[rows.to(stored.device)] = vectors
        mark_changed(self.weight)
        self._watch()
        self._reset_rows(rows)

    def _meet(self, optimizer: Optimizer) -> None:
        group_of(optimizer, self.weight)
        self._watch()
        self._tracker.meet(optimizer, self.weight)

    def _checked_checkpoint(self, state: Mapping[str, Tensor]) -> tuple[Tensor, checkpoint.Restored]:
        restored = checkpoint.restore(state, self.capacity, self._eviction, self._admission)
        vectors = storage_of(files.field(state, "weight", None, len(state["ids"]), None))
        if vectors.shape[1] != self.embedding_dim:
            raise ValueError(
                f"the checkpoint's vectors have width {vectors.shape[1]} but embedding_dim is "
                f"{self.embedding_dim}; build the table with embedding_dim={vectors.shape[1]}"
            )
        check_range("the checkpoint's weight", vectors, storage_of(self.weight).dtype)
        return vectors, restored

    def _install(self, vectors: Tensor, restored: checkpoint.Restored) -> None:
        stored, (sources, targets) = self._real_storage(), restored.moves
        directory = checkpoint.moved(restored.directory, self._home)
        with self._lock.exclusive():
            stored[: len(vectors)] = vectors[: len(stored)]
            stored[targets] = vectors[sources].to(stored)
            mark_changed(self.weight)
            self.weight.grad = None
            self._adopt(directory)
            self._fill_free_rows(len(vectors))
            if isinstance(self.weight, SRTensor):
                self.weight._stream[SEED] = self._seed

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # for what a subclass adds
        with self._lock:
            # A copy, unlike torch's: rows change hands, so a view would come to disagree with the ids.
            weight = self.weight if keep_vars else storage_of(self.weight).detach().clone()
            if self.weight.is_meta:
                rest = checkpoint.describe_meta(self.capacity, self._seed, self._eviction, self._admission)
            else:
                rest = checkpoint.describe(self._directory)
        destination.update({prefix + name: value for name, value in {"weight": weight, **rest}.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = (local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(state_dict, prefix, *rest)
        known = (*checkpoint.REQUIRED, *checkpoint.OPTIONAL, "rng_state")
        names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        own = {
            name: state_dict[prefix + name]
            for name in names
            if name in known or name.startswith("optimizer.")
        }
        if own:
            self._load_own(own, prefix, local_metadata.get("assign_to_params_buffers", False))

        # torch loads what a subclass adds, and lists unexpected keys. The hooks have run already.
        others = {prefix + name: state_dict[prefix + name] for name in names if name not in own}
        self._load_state_dict_pre_hooks = {}
        try:
            super()._load_from_state_dict(others, prefix, *rest)
        finally:
            self._load_state_dict_pre_hooks = hooks
        missing_keys[:] = [key for key in missing_keys if key != prefix + "weight"]
        missing_keys += [prefix + name for name in checkpoint.REQUIRED if name not in own]

    def _load_own(self, own: Mapping[str, Tensor], prefix: str, assign: bool) -> None:
        try:  # vectors without their ids mean nothing, so a part is an error even with strict=False
            vectors, restored = self._checked_checkpoint(own)
        except ValueError as error:
            raise ValueError(f"cannot load {prefix.rstrip('.') or type(self).__name__}: {error}") from None
        if self.weight.is_meta and assign:
            weight = self.weight
            stored = empty_table(weight.shape, storage_of(weight).dtype, vectors.device)
            real = wrap(stored, weight._stream, weight._settings) if isinstance(weight, SRTensor) else stored
            self.weight = nn.Parameter(real, weight.requires_grad)
        self._install(vectors, restored)
