"""The private attributes of torchrec's collections and collision modules, which ours stand in for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from lowprec.integrations.module_hooks import children
from lowprec.integrations.patching import attribute
from lowprec.integrations.private_names import missing

_COLLISIONS = "ZCHManagedCollisionModule"


class CollisionState(NamedTuple):
    """What every ``ManagedCollisionModule`` saves, and the names of all the buffers that this one does."""

    segments: Tensor
    lookups: Tensor
    saved_buffers: list[str]


class CollisionParts(NamedTuple):
    """The two halves of a managed-collision embedding collection, sharded or not."""

    maps: Any
    tables: Any


def present_as_pooled(collection: Any, configs: Sequence[Any], is_weighted: bool) -> None:
    """Set what the accessors of ``EmbeddingBagCollection`` read, without its constructor's tables."""
    collection._embedding_bag_configs, collection._is_weighted = configs, is_weighted
    _check_accessors(collection, "embedding_bag_configs", "is_weighted")


def present_as_sequence(collection: Any, configs: Sequence[Any], need_indices: bool) -> None:
    """Do the same for ``EmbeddingCollection``."""
    collection._embedding_configs, collection._need_indices = configs, need_indices
    collection._embedding_dim = configs[0].embedding_dim
    collection._embedding_names_by_table = get_embedding_names_by_table(configs)
    collection._use_gather_select, collection._use_gather_select_per_sharding = False, None
    _check_accessors(
        collection, "embedding_configs", "need_indices", "embedding_dim", "embedding_names_by_table"
    )


def collision_state(module: nn.Module) -> CollisionState:
    """Return the buffers that torchrec's base class has given ``module``."""
    segments, lookups, unsaved = (
        attribute(module, name, _COLLISIONS)
        for name in ("_output_segments_tensor", "_current_iter_tensor", "_non_persistent_buffers_set")
    )
    names = [name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)]
    return CollisionState(segments, lookups, [name for name in names if name not in unsaved])


def collision_parts(collection: nn.Module, **registering: nn.Module) -> CollisionParts:
    """Return the halves of ``collection``, among them any that it is about to be given. One may be None."""
    found = children(collection) | registering
    return CollisionParts(found.get("_managed_collision_collection"), found.get("_embedding_module"))


def collision_modules(maps: nn.Module) -> Any:
    """Return the modules of a ``ManagedCollisionCollection``, sharded or not, by table."""
    return attribute(maps, "_managed_collision_modules", _COLLISIONS)


def collision_configs(maps: nn.Module) -> dict[str, Any]:
    """Return its configs as the user gave them, by table. A kernel's copies have lost their ``init_fn``."""
    return attribute(maps, "_table_name_to_config", _COLLISIONS)


def fused_lookups(sharded: nn.Module) -> list[Any]:
    """Return the modules through which a sharded stock collection calls FBGEMM, one for each kernel."""
    lookups = attribute(sharded, "_lookups", _COLLISIONS)
    return [module for lookup in lookups for module in attribute(lookup, "_emb_modules", _COLLISIONS)]


def _check_accessors(collection: Any, *names: str) -> None:
    for name in names:
        try:
            getattr(collection, name)()
        except AttributeError:
            raise missing(f"torchrec's attribute behind {name}()", "ZCH collections") from None
