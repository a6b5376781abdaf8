"""ZCH collections for models written against torchrec, and tables sharded across ranks.

It needs torchrec: see docs/installing.md.
"""

try:
    import torchrec  # noqa: F401
except (ImportError, OSError) as error:  # FBGEMM's CUDA build raises OSError without an NVIDIA driver
    raise ImportError(
        f"lowprec.torchrec needs a working torchrec, and importing it failed ({type(error).__name__}: "
        f"{error}).\nWith an NVIDIA GPU:\n"
        "    pip install 'fbgemm-gpu==1.8.*' 'torchrec==1.8.*'\n"
        "Without one, FBGEMM's CPU build must take the place of its CUDA build:\n"
        "    pip uninstall fbgemm-gpu fbgemm-gpu-cpu\n"
        "    pip install 'fbgemm-gpu-cpu==1.8.*' tensordict torchmetrics==1.0.3 pyre-extensions iopath\n"
        "    pip install --no-deps 'torchrec==1.8.*'\n"
        "Versions pair strictly: 1.8 goes with torch 2.13, and 1.9 with torch 2.14."
    ) from error

from lowprec.io.loading import load
from lowprec.io.saving import save
from lowprec.torchrec.collections.adapting import adapt
from lowprec.torchrec.collections.zch_collections import ZCHEmbeddingBagCollection, ZCHEmbeddingCollection
from lowprec.torchrec.frozen.stock_copy import copy_to_stock
from lowprec.torchrec.managed_collision.module import ZCHManagedCollisionModule
from lowprec.torchrec.sharding.sharders import Sharder, get_sharders, shard

__all__ = [
    "Sharder",
    "ZCHEmbeddingBagCollection",
    "ZCHEmbeddingCollection",
    "ZCHManagedCollisionModule",
    "adapt",
    "copy_to_stock",
    "get_sharders",
    "load",
    "save",
    "shard",
]
