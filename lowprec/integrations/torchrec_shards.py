"""The kind of tensor in which torchrec's state dicts hold shards. torch has it under a private name."""

from typing import Any

from lowprec.integrations.private_names import private

_HOME, _FEATURE = "torch.distributed._shard.sharded_tensor", "the state dicts of sharded tables"

LocalShard = private(f"{_HOME}.Shard", _FEATURE)
ShardedTensor = private(f"{_HOME}.ShardedTensor", _FEATURE)
ShardedTensorMetadata = private(f"{_HOME}.ShardedTensorMetadata", _FEATURE)
ShardMetadata = private(f"{_HOME}.ShardMetadata", _FEATURE)
TensorProperties = private(f"{_HOME}.TensorProperties", _FEATURE)


def from_local_shards(shards: list[Any], metadata: Any, group: Any) -> Any:
    """Return a ``ShardedTensor`` of this rank's ``shards``, with no collective."""
    build = private(f"{_HOME}.ShardedTensor._init_from_local_shards_and_global_metadata", _FEATURE)
    return build(shards, metadata, group)
