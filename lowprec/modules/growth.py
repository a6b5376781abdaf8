"""Giving a table more rows, with its gradient and its state in every optimizer."""

from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec._checks import positive_int
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.io import saved_index
from lowprec.io.optimizer_state import skips_unused_rows
from lowprec.io.snapshot import update_state
from lowprec.tables.gradients.pins import lookups_in
from lowprec.tables.gradients.row_gradient import mend_, set_origin_
from lowprec.tables.index.interface import MAX_CAPACITY
from lowprec.tables.memory import space
from lowprec.tables.optimizer_state import is_per_row, plain, resized, wrapped_like
from lowprec.tables.zch_table import MappedTable
from lowprec.tensor.swap import check_replaceable, replace_


def grow(table: MappedTable, capacity: int, optimizer: Optimizer | None) -> None:
    """See ``ZCHEmbedding.grow``."""
    store, weight, before = table.store, table.store.weight, table.capacity
    if positive_int("capacity", capacity, MAX_CAPACITY) < before:
        raise ValueError(
            f"capacity={capacity:,} is below the present {before:,}; "
            "save the table and load it into a smaller one"
        )
    if optimizer is not None:
        update_state(table, optimizer)

    def wider(tensor: Tensor, may_be_paged: bool = True) -> Tensor:
        if not may_be_paged or tensor.is_sparse:
            return resized(tensor, capacity)
        return wrapped_like(
            tensor, space.widened(plain(tensor).detach(), capacity, table.extent, table.folder)
        )

    def enlarge() -> None:
        check_replaceable("the table's weight", weight)
        for trainer in list(store.trainers.values()):
            if (own := trainer.optimizer()) is not None:
                table.sync_state(own, trainer.group)
        values, index = store.values, table.index
        if hasattr(index, "enlarged") and space.is_paged(
            (capacity, values.shape[1]), values.dtype, values.device
        ):
            index = index.enlarged(capacity)
        else:
            index = saved_index.prepare(
                saved_index.describe(index), capacity, table.policies, values.device
            )()
        optimizers = [own for each in list(store.trainers.values()) if (own := each.optimizer())]
        larger = [
            {
                name: wider(value, skips_unused_rows(own))
                for name, value in own.state.get(weight, {}).items()
                if is_per_row(value, weight.shape)
            }
            for own in optimizers
        ]
        new = nn.Parameter(wider(weight), weight.requires_grad)
        if table.folder is not None:
            table.folder.reserve(index.extent)
        grad = weight.grad
        origin = None if grad is None else mend_(grad, table)
        with no_subclass_functions():
            grad = None if grad is None else resized(grad, capacity)
        waiting = [lookup for lookup in lookups_in(table.guard) if table.reference in lookup.pinned_tables()]
        replace_(weight, new)
        for lookup in waiting:
            lookup.note_version(table)
        weight.grad = grad
        if grad is not None and origin is not None:
            set_origin_(grad, origin)
        table.replace_index(index, keeps_rows=True)
        table.fill_free_rows(before, index.extent)
        for own, state in zip(optimizers, larger, strict=True):
            own.state.get(weight, {}).update(state)
        table.reset_state(before, index.extent)
        for trainer in list(store.trainers.values()):
            trainer.note_state()

    if capacity > before:
        if table.is_in_worker:
            table.check_owned()
        table.claim_store()
        table.changing(enlarge)
        if table.folder is None:  # workers keep the smaller table, which no longer changes
            table.shared = None
        table.refuses_training = ""
        table.revise()
