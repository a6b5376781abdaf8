"""Putting a frozen model back as it was when a load fails, since torch stops wherever the error is."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lowprec.integrations.module_internals import registered_buffers, registered_parameters
from lowprec.serving.bank import Bank


@contextmanager
def undone_on_error(model: nn.Module, *, is_in_place: bool) -> Iterator[None]:
    """Undo a load that raises. If it writes in place, keep a copy of all but the banks, which it replaces."""
    modules = list(model.modules())
    holders = [
        own
        for module in modules
        if not isinstance(module, Bank)
        for own in (registered_parameters(module), registered_buffers(module))
    ]
    written = set(map(id, model.state_dict(keep_vars=True).values())) if is_in_place else set()
    values = {each: each.detach().clone() for own in holders for each in own.values() if id(each) in written}
    entries = [(own, dict(own)) for own in (*holders, *map(vars, modules))]
    try:
        yield
    except BaseException:
        for own, old in entries:
            own.update(old)
        with torch.inference_mode():  # a model that was made there can be written only there
            for tensor, value in values.items():
                tensor.copy_(value)
        raise
