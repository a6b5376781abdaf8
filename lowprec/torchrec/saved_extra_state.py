"""What modules' ``get_extra_state`` returns, which a checkpoint's folder holds as one pickle.

``torch.distributed.checkpoint`` would fill in only the entries that the loading model has already.
"""

import pickle
from collections.abc import Collection
from typing import Any

from torch.distributed.tensor import DTensor

from lowprec.compat.modules import EXTRA_STATE
from lowprec.compat.saved_folder import SavedFolder
from lowprec.compat.tensors import tree_leaves
from lowprec.compat.torchrec_shards import ShardedTensor
from lowprec.distributed.ranks import Ranks
from lowprec.torchrec import folder

KEY = "extra_state"


def take(state: dict[str, Any]) -> dict[str, Any]:
    """Remove the extra state from a model's ``state``, and return it. Any that is sharded stays."""
    keys = [key for key in state if key.endswith(f".{EXTRA_STATE}") and not _is_sharded(state[key])]
    return {key: state.pop(key) for key in keys}


def read(saved: SavedFolder, wanted: Collection[str], ranks: Ranks) -> dict[str, Any]:
    """Return what ``take`` did, or raise unless that has the ``wanted`` keys. Every rank calls this."""
    buffers = {KEY: b""}
    folder.read(saved, buffers, ranks)
    with ranks.together():
        found = pickle.loads(buffers[KEY])
        if odd := sorted(found.keys() ^ set(wanted)):
            raise ValueError(
                f"only one of the checkpoint and the model has {odd[0].removeprefix('model.')}; "
                "is it another model's?"
            )
    return found


def _is_sharded(value: Any) -> bool:
    return any(isinstance(leaf, (ShardedTensor, DTensor)) for leaf in tree_leaves(value))
