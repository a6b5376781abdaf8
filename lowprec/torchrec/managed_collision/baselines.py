"""torchrec's own managed-collision modules, as maps from ids to rows for the testbed."""

import torch
from torch import Tensor, nn
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import DistanceLFU_EvictionPolicy, MCHManagedCollisionModule
from torchrec.sparse.jagged_tensor import JaggedTensor

from lowprec.integrations.torchrec import size_history


class SortedZCH(nn.Module):
    """Sorted ZCH, admitting ids at every step. Ids without a row share the last one, and train it."""

    def __init__(self, rows: int, ids_per_step: int) -> None:
        super().__init__()
        self.module = MCHManagedCollisionModule(
            rows, torch.device("cpu"), DistanceLFU_EvictionPolicy(), eviction_interval=1
        )
        # It would size this buffer from the first batch, and overlook the end of any larger one.
        size_history(self.module, _features(torch.zeros(ids_per_step, dtype=torch.int64)))

    def insert(self, ids: Tensor) -> Tensor | None:
        """Show it a step's ids, and return the rows that changed hands."""
        if not len(ids):
            return None
        self.module.profile(_features(ids))
        return self.module.evict()

    def find(self, ids: Tensor) -> Tensor:
        """Return each id's row."""
        return self.module.remap(_features(ids))["ids"].values()


class MultiProbeZCH(nn.Module):
    """Multi-probe ZCH, which inserts only on CUDA. An id that finds no row shares the one it hashes to.

    It has no eviction policy here, since torchrec's go by the hour on the wall clock.
    """

    def __init__(self, rows: int, ids_per_step: int, device: str = "cuda") -> None:
        super().__init__()
        self.device = torch.device(device)
        self.module = HashZchManagedCollisionModule(
            rows, self.device, total_num_buckets=1, max_probe=min(rows, 128)
        )

    def insert(self, ids: Tensor) -> None:
        """Give new ids rows."""
        self._remap(ids, is_training=True)

    def find(self, ids: Tensor) -> Tensor:
        """Return each id's row."""
        return self._remap(ids, is_training=False)

    def _remap(self, ids: Tensor, is_training: bool) -> Tensor:
        if not len(ids):
            return ids
        rows = self.module.train(is_training).remap(_features(ids.to(self.device)))["ids"].values()
        self.module.evict()  # it refuses the next call until this is read
        return rows.to("cpu", torch.int64)


def _features(ids: Tensor) -> dict[str, JaggedTensor]:
    return {"ids": JaggedTensor(ids, lengths=torch.ones_like(ids))}
