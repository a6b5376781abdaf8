import pytest
import torch

from lowprec.kernels.reference import scaled
from lowprec.serving.decoding import decode_int4, decode_int8, int4_as_int8


@pytest.mark.parametrize("width", [1, 2, 7, 64, 67])
@pytest.mark.parametrize("prepare", [lambda decode: decode, torch.jit.script], ids=["eager", "scripted"])
def test_decoding_gives_the_references_bits(width, prepare):
    magnitudes = 10.0 ** torch.arange(-44, 38)[:, None]
    values = torch.randn(3, len(magnitudes), width) + torch.tensor([0.0, 5, -5])[:, None, None]
    special = torch.tensor([0.0, 3.0, torch.nan, torch.inf])[:, None].expand(-1, width)
    values = torch.cat([(values * magnitudes).view(-1, width), special])
    for dtype, decode, arguments in ((torch.int8, decode_int8, ()), (torch.int4, decode_int4, (width,))):
        packed = scaled.encode(values, dtype)
        expected = scaled.decode(packed, dtype, width)
        torch.testing.assert_close(
            prepare(decode)(packed, *arguments), expected, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("width", [2, 7, 64, 67])
def test_int4_rows_widen_to_int8_rows_of_the_same_values(width):
    values = torch.rand(3, 3000, width) + torch.tensor([-0.5, 5, -5])[:, None, None]
    packed = scaled.encode(values.view(-1, width), torch.int4)
    found = torch.cat(list(map(decode_int8, int4_as_int8(packed))), 1)
    assert torch.equal(found[:, :width], scaled.decode(packed, torch.int4, width))
