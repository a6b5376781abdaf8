from itertools import accumulate, groupby, pairwise

import pytest
import torch

from lowprec.kernels import devices
from lowprec.kernels.descriptors import Batch
from lowprec.kernels.routing import route


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize("bags", [[0], [3, 0, 5], [9000, 1, 2000]])
@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_batch_is_sorted_by_rank_and_cut_into_the_parts_of_its_bags(backend, size, bags, is_pooled):
    bag_starts = [0, *accumulate(bags)]
    lengths = torch.randint(5, (sum(bags),)) if is_pooled else torch.ones(sum(bags), dtype=torch.int64)
    offsets = torch.tensor([0, *accumulate(lengths.tolist())])
    count, bag_of = int(offsets[-1]), torch.arange(sum(bags)).repeat_interleave(lengths).tolist()
    ids, owners, weights = torch.randint(2**62, (count,)), torch.randint(size, (count,)), torch.rand(count)
    batch = Batch(ids, offsets if is_pooled else None, weights, offsets[bag_starts].tolist(), bag_starts)
    with devices._route_cpu_to(backend):
        routes = route(batch, owners, size)

    ranks = owners.tolist()
    order = sorted(range(count), key=ranks.__getitem__)
    parts = [(*key, len(list(own))) for key, own in groupby((ranks[i], bag_of[i]) for i in order)]
    assert torch.equal(routes.ids, ids[order]) and torch.equal(routes.weights, weights[order])
    assert routes.bags[: len(parts)].tolist() == [bag for _, bag, _ in parts]
    assert routes.lengths[: len(parts)].tolist() == [length for _, _, length in parts]
    for rank in range(size):
        for feature, (first, end) in enumerate(pairwise(bag_starts)):
            own = [length for owner, bag, length in parts if owner == rank and first <= bag < end]
            assert routes.counts[rank, :, feature].tolist() == [sum(own), len(own)]
