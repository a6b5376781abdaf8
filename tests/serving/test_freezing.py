import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lowprec import ZCHEmbedding, freeze
from tests.serving.support import KNOWN, converted, filled, nbytes


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.words = filled(ZCHEmbedding(50, 4)), converted(nn.Embedding(9, 4))
        self.buyers, self.tags, self.plain = self.users, nn.Embedding(9, 4), nn.Embedding(9, 4)
        self.head, self.dropout = nn.Linear(4, 9), nn.Dropout()
        self.head.weight = self.tags.weight = self.words.weight

    def forward(self, ids):
        small = ids % 9
        vectors = (
            self.users(ids) + self.buyers(ids) + self.words(small) + self.tags(small) + self.plain(small)
        )
        return self.head(self.dropout(vectors)) + vectors @ self.words.weight.T


def test_the_copy_is_plain_and_the_original_is_left_alone():
    live = Model().train()
    before, random = {key: value.clone() for key, value in live.state_dict().items()}, torch.get_rng_state()
    frozen = freeze(live)
    assert all(module.training for module in live.modules()) and torch.equal(torch.get_rng_state(), random)
    assert all(parameter.requires_grad for parameter in live.parameters())
    assert_close(live.state_dict(), before, rtol=0, atol=0)
    assert {type(each) for each in (*frozen.parameters(), *frozen.buffers())} == {nn.Parameter, torch.Tensor}
    expected = live.eval()(KNOWN)
    with torch.no_grad():
        for parameter in live.parameters():
            parameter.zero_()
    assert_close(frozen(KNOWN), expected)
    assert not frozen(KNOWN).requires_grad


def test_what_was_shared_still_is_and_plain_tables_stay():
    frozen = freeze(Model(), dtype=torch.int8)
    assert frozen.users is frozen.buyers and frozen.words.bank is frozen.tags.bank is frozen.head.bank
    assert type(frozen.plain) is nn.Embedding


def test_hooks_on_a_table_still_run():
    live = filled(ZCHEmbedding(50, 4))
    live.register_forward_pre_hook(lambda _, arguments: (arguments[0].flip(0),))
    live.register_forward_hook(lambda _, __, ___, output: 2 * output, with_kwargs=True)
    assert_close(freeze(live)(KNOWN), live(KNOWN))


def test_a_hook_that_is_a_method_of_the_model_reads_the_frozen_one():
    class Scaled(nn.Sequential):
        def scaled(self, _, __, output):
            return self.scale * output

    live = Scaled(filled(ZCHEmbedding(50, 4)))
    live.scale = nn.Parameter(torch.tensor(3.0))
    live[0].register_forward_hook(live.scaled)
    frozen, expected = freeze(live), live(KNOWN)
    live.scale.data.zero_()
    assert_close(frozen(KNOWN), expected)


def test_wrappers_are_left_out():
    live = filled(ZCHEmbedding(50, 4))
    frozen = freeze(nn.DataParallel(nn.Sequential(nn.DataParallel(live))))
    assert type(frozen) is nn.Sequential and frozen[0].num_ids == live.num_ids


@pytest.mark.parametrize(
    ("dtype", "row_bytes"), [(None, 128), (torch.float32, 256), (torch.int8, 72), (torch.int4, 40)]
)
def test_an_id_costs_its_stored_row_and_12_bytes(dtype, row_bytes):
    frozen = freeze(filled(ZCHEmbedding(20_000, 64), torch.arange(5000)), dtype=dtype)
    assert nbytes(frozen) == pytest.approx(5000 * (row_bytes + 12), rel=0.001)


def test_own_code_is_never_lost():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    class Doubled(ZCHEmbedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    live = nn.ModuleList([converted(Scaled(9, 4)), ZCHEmbedding(9, 4)])
    with pytest.warns(UserWarning, match="0 is a Scaled, .* plain torch.float32 weight"):
        assert_close(freeze(live)[0](KNOWN % 9), live[0](KNOWN % 9))
    with pytest.raises(TypeError, match="Doubled, whose own forward would be lost"):
        freeze(Doubled(9, 4))


def test_bad_arguments_are_named():
    live = ZCHEmbedding(9, 4)
    live.import_rows(torch.tensor([1]), torch.full((1, 4), 1e6))
    with pytest.raises(ValueError, match="overflow in float16"):
        freeze(live, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"dtype must be None or one of .* got torch.uint8"):
        freeze(live, dtype=torch.uint8)
    with pytest.raises(TypeError, match="checkpoint=folder"):
        freeze("step-1")
    with pytest.raises(ValueError, match="frozen already"):
        freeze(freeze(live), dtype=torch.int8)
    with pytest.warns(UserWarning, match="found no ZCH or converted table"):
        freeze(nn.Embedding(9, 4), dtype=torch.int8)


def test_a_row_that_packing_would_make_nan_is_refused():
    live = ZCHEmbedding(9, 2)
    live.import_rows(torch.tensor([5, 6]), torch.tensor([[1, torch.inf], [1, 2]]))
    with pytest.raises(ValueError, match="1 rows of the model hold NaN or infinity"):
        freeze(live, dtype=torch.int8)


def resident(path):
    """Return the kB of ``path`` that this process has mapped, and how many of them are copies."""
    found, is_inside = {"Rss:": 0, "Anonymous:": 0}, False
    for name, value, *rest in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not name.endswith(":"):
            is_inside = rest[-1] == str(path)
        elif is_inside and name in found:
            found[name] += int(value)
    return tuple(found.values())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("route", ["state dict", "pickle"])
def test_a_mapped_file_is_neither_read_at_loading_nor_copied_by_lookups(route, tmp_path):
    ids, path = torch.arange(50_000), (tmp_path / "frozen.pt").resolve()
    frozen = freeze(filled(ZCHEmbedding(len(ids), 128, dtype=torch.float32), ids))
    torch.save(frozen if route == "pickle" else frozen.state_dict(), path)
    if route == "pickle":
        served = torch.load(path, mmap=True, weights_only=False)
    else:
        served = freeze(ZCHEmbedding(len(ids), 128, dtype=torch.float32, device="meta"))
        served.load_state_dict(torch.load(path, mmap=True), assign=True)
    size = nbytes(frozen) // 1024
    assert resident(path)[0] < size / 4
    assert torch.equal(served(ids), frozen(ids))
    assert resident(path)[0] >= size and resident(path)[1] == 0
