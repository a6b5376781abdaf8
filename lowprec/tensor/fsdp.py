"""The methods by which FSDP2 lets a tensor subclass choose how it is gathered."""

from typing import Any

import torch
from torch import Tensor

from lowprec.integrations.dtensor import local_of


class GatheredAsStored:
    """A base of ``SRTensor``, which has FSDP gather its 16 bits and not the dtype that it reports."""

    def fsdp_pre_all_gather(
        self: Any, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor], None]:
        """Return the stored values, padded to the size of the largest shard."""
        stored = self.stored
        missing = -(-outer_size[0] // mesh.size()) - len(stored)
        if missing > 0:
            stored = torch.cat([stored, stored.new_zeros(missing, *stored.shape[1:])])
        return (stored,), None

    def fsdp_post_all_gather(
        self: Any, outputs: tuple[Tensor], metadata: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[()]] | None:
        """Wrap what FSDP gathered. After the first time, it refills the memory under ``out``."""
        if out is not None:
            local_of(out)._stream = self._stream
            return None
        settings = self._settings._replace(dtype=dtype, origin=0)
        return self.__tensor_unflatten__({"stored": outputs[0], "_stream": self._stream}, settings), ()
