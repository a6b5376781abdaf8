"""What the tests of managed-collision collections share."""

import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan


def by_torchrec(collection, tables=("t",), kernel="fused"):
    """Shard a collection with none of our sharders."""
    choices, size = dict.fromkeys(tables, row_wise(compute_kernel=kernel)), dist.get_world_size()
    plan = construct_module_sharding_plan(collection, choices, local_size=size, device_type="cpu")
    return DistributedModelParallel(collection, device=torch.device("cpu"), plan=ShardingPlan({"": plan}))
