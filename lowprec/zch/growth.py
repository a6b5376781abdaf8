"""Giving a table more rows, with its gradient and its state in every optimizer."""

from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec._checks import positive_int
from lowprec.tables.index.interface import MAX_CAPACITY
from lowprec.tables.memory import space
from lowprec.tables.state import holding, is_per_row, plain, resized
from lowprec.tables.zch_table import MappedTable
from lowprec.tensor.swap import check_replaceable, replace_
from lowprec.zch import checkpoint
from lowprec.zch.transfer import change, meet


def grow(table: MappedTable, capacity: int, optimizer: Optimizer | None) -> None:
    """See ``ZCHEmbedding.grow``."""
    store, weight, before = table.store, table.store.weight, table.capacity
    if positive_int("capacity", capacity, MAX_CAPACITY) < before:
        raise ValueError(
            f"capacity={capacity:,} is below the present {before:,}; "
            "save the table and load it into a smaller one"
        )
    if optimizer is not None:
        meet(table, optimizer)

    def wider(tensor: Tensor, is_ours: bool = True) -> Tensor:
        if not is_ours or tensor.is_sparse:
            return resized(tensor, capacity)
        return holding(tensor, space.widened(plain(tensor).detach(), capacity, table.extent, table.folder))

    def enlarge() -> None:
        check_replaceable("the table's weight", weight)
        store.catch_up()
        values, index = store.values, table.index
        if hasattr(index, "enlarged") and space.is_paged(
            (capacity, values.shape[1]), values.dtype, values.device
        ):
            index = index.enlarged(capacity)
        else:
            build, _ = checkpoint.restore(checkpoint.describe(index), capacity, table.policies, values.device)
            index = build()
        optimizers = [own for each in list(store.trainers.values()) if (own := each.optimizer())]
        larger = [
            {
                name: wider(value, checkpoint.is_ours(own))
                for name, value in own.state.get(weight, {}).items()
                if is_per_row(value, weight.shape)
            }
            for own in optimizers
        ]
        new = nn.Parameter(wider(weight), weight.requires_grad)
        if table.folder is not None:
            table.folder.reserve(index.extent)
        table.reuse.pins.before_step(weight)
        pins = table.reuse.pins.successor(capacity)
        grad = None if weight.grad is None else resized(weight.grad, capacity)
        replace_(weight, new)
        weight.grad = grad
        table.replace_index(index, pins)
        table.fill_free_rows(before, index.extent)
        for own, state in zip(optimizers, larger, strict=True):
            own.state.get(weight, {}).update(state)
        table.reset_state(before, index.extent)

    if capacity > before:
        change(table, enlarge, needs_rows=False)
        if table.folder is None:  # guests keep the smaller table, which no longer changes
            table.guard.unshare()
        table.refuses_training = ""
