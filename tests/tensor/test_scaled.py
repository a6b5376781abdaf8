"""A converted weight of 8 or 4 bits behaves as the values that it holds."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization import FqnToConfig, quantize_

import lowprec
from lowprec import SRTensor
from lowprec.tensor import scaled

TOP = {torch.int8: 255, torch.int4: 15}

pytestmark = [pytest.mark.parametrize("dtype", TOP, ids=str), pytest.mark.usefixtures("device")]


def converted(
    dtype, rows=12, width=7, kind=nn.Embedding, rounding="stochastic", state_dtype=torch.float32, **options
):
    module = kind(rows, width, **options)
    quantize_(module, lowprec.stochastic_rounding_config(dtype, rounding=rounding, state_dtype=state_dtype))
    return module


def values(weight):
    return weight.detach() + 0


def assert_within_a_step(weight, expected, steps=1):
    span = expected.amax(1, keepdim=True) - expected.amin(1, keepdim=True)
    assert ((values(weight) - expected).abs() <= steps * span / TOP[weight.storage_dtype] + 1e-6).all()


@pytest.mark.parametrize("width", [1, 7, 64])
def test_conversion_keeps_the_parameter_and_stores_few_bytes(dtype, width):
    module = nn.Embedding(12, width)
    weight, before = module.weight, values(module.weight)
    quantize_(module, FqnToConfig({"weight": lowprec.stochastic_rounding_config(dtype)}), None)
    assert module.weight is weight and isinstance(weight, SRTensor) and isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.storage_dtype) == ((12, width), torch.float32, dtype)
    assert weight.nbytes == 12 * (8 + (width if dtype == torch.int8 else (width + 1) // 2))
    assert_within_a_step(weight, before, 0.5)
    assert weight.tolist() == values(weight).tolist() == weight.detach().cpu().numpy().tolist()
    assert str(dtype) in repr(weight) and f"{weight[2, 0]:.3f}" == f"{values(weight)[2, 0]:.3f}"


def test_what_has_no_rows_or_is_not_finite_is_refused(dtype):
    config = lowprec.stochastic_rounding_config(dtype)
    with pytest.raises(ValueError, match="stores a table of rows"):
        quantize_(nn.LayerNorm(4), config, lambda *_: True)
    module = nn.Embedding.from_pretrained(torch.tensor([[0.0, -torch.inf, 0.0], [1.0, 2.0, 3.0]]))
    with pytest.raises(ValueError, match="1 rows of weight hold NaN or infinity"):
        quantize_(module, config)
    assert module.weight.tolist() == [[0.0, -torch.inf, 0.0], [1.0, 2.0, 3.0]]


READS = {
    "row": lambda w: w[3],
    "rows": lambda w: w[2:9:3],
    "no rows": lambda w: w[4:4],
    "element": lambda w: w[-1, 2],
    "columns": lambda w: w[:, 1:4],
    "transpose": lambda w: w.T[2:, 5:],
    "flat": lambda w: w.view(-1)[9:30],
    "reshaped": lambda w: w.T.reshape(4, -1),
    "expanded": lambda w: w[5].expand(3, -1),
    "diagonal": lambda w: w.diagonal(-2),
    "split": lambda w: w.split(5)[1].unbind(1)[3],
    "strided": lambda w: w[2:].as_strided((2, 2), (7, 2), 22),
    "ids": lambda w: w[torch.tensor([[1, -1], [0, 1]])],
    "pairs": lambda w: w[torch.tensor([1, 2]), torch.tensor([6, 0])],
    "row mask": lambda w: w[torch.arange(12) % 5 == 0],
    "mask": lambda w: w[w > 0],
    "selected columns": lambda w: w.index_select(-1, torch.tensor([6, 0])),
    "gather": lambda w: w.gather(0, torch.tensor([[3, 1]])),
    "head": lambda w: F.linear(torch.ones(2, 7), w),
    "joined": lambda w: torch.cat([w, w[:2]]),
    "double": lambda w: w.double(),
    "copy of columns": lambda w: w[:, :2].clone(),
    "like": lambda w: torch.full_like(w, 0.3) + torch.zeros_like(w[0]) + w.new_zeros(12, 7),
    "dropout": lambda w: (torch.manual_seed(0), F.dropout(w, 0.3))[1],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reads_and_their_gradients_are_those_of_the_values(dtype, read):
    weight = converted(dtype).weight
    plain = values(weight).requires_grad_()
    found, expected = read(weight), read(plain)
    assert found.dtype == expected.dtype and torch.equal(found, expected)
    if expected.requires_grad:
        grads = [torch.autograd.grad(x.square().sum(), w)[0] for x, w in [(found, weight), (expected, plain)]]
        assert type(grads[0]) is torch.Tensor and torch.equal(*grads)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum", "sparse": True},
        {"mode": "mean", "padding_idx": 3},
        {"mode": "max"},
        {"mode": "sum", "scale_grad_by_freq": True},
    ],
)
def test_bags_are_those_of_the_values(dtype, options):
    module = converted(dtype, kind=nn.EmbeddingBag, **options)
    plain = nn.EmbeddingBag(12, 7, _weight=values(module.weight), **options)
    results = []
    for each in (module, plain):
        scales = torch.linspace(1, 2, 5, requires_grad=True) if options["mode"] == "sum" else None
        out = each(torch.tensor([3, 1, 1, 11, 0]), torch.tensor([0, 0, 3]), scales)
        out.square().sum().backward()
        results.append([out, each.weight.grad.to_dense(), None if scales is None else scales.grad])
    torch.testing.assert_close(*results)


WRITES = {
    "row": lambda w: w[3].add_(torch.arange(7.0)),
    "rows": lambda w: w[2:9:3].mul_(-2),
    "element": lambda w: w.__setitem__((4, 2), 1.5),
    "columns": lambda w: w[5:7, 1:4].fill_(0.25),
    "transpose": lambda w: w.T[2, 5:8].zero_(),
    "flat": lambda w: w.view(-1)[9:30].neg_(),
    "ids": lambda w: w.__setitem__(torch.tensor([8, 1]), torch.eye(2, 7)),
    "negative ids": lambda w: w.__setitem__(torch.tensor([-1]), 3.0),
    "index_add_": lambda w: w.index_add_(0, torch.tensor([2, 2]), torch.eye(2, 7)),
    "sparse": lambda w: w.sub_((torch.eye(12, 7)).to_sparse(1), alpha=2),
    "sparse elements": lambda w: w.add_((torch.eye(12, 7)).to_sparse()),
    "dense": lambda w: w.add_(torch.eye(12, 7)),
    "out": lambda w: torch.add(w, torch.eye(12, 7), out=w),
    "foreach": lambda w: torch._foreach_addcmul_([w], [torch.eye(12, 7)], [torch.ones(12, 7)], 3),
    "own row": lambda w: w[:6].add_(w[0]),
    "own rows": lambda w: w[:4].copy_(w[8:]),
    "renorm": lambda w: F.embedding(torch.tensor([5, 6]), w, max_norm=0.5),
    "zero": lambda w: w[10:].zero_(),
}


@pytest.mark.parametrize("piece", [2**20, 14])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_lands_and_other_rows_keep_their_bits(dtype, write, piece, monkeypatch):
    monkeypatch.setattr(scaled, "CHUNK_ELEMENTS", piece)
    weight = converted(dtype).weight.detach()
    before, bits = values(weight), weight.stored.clone()
    expected = before.clone()
    if write is WRITES["own row"]:
        expected[:6] += before[0]
    else:
        write(expected)
    write(weight)
    assert_within_a_step(weight, expected)
    assert torch.equal((weight.stored == bits).all(1), (expected == before).all(1))


def test_an_op_can_write_to_two_views_of_the_same_rows(dtype):
    weight, x = converted(dtype, width=8).weight.detach(), torch.randn(12, 4, 5)
    torch.aminmax(x, dim=2, out=(weight[:, :4], weight[:, 4:]))
    assert_within_a_step(weight, torch.cat(x.aminmax(dim=2), 1), steps=3)  # the first half is rounded twice


def test_a_view_sees_later_writes(dtype):
    weight = converted(dtype).weight.detach()
    column = weight[:, 2]
    weight[4] = 0.7
    assert column[4] == torch.tensor(0.7)


@pytest.mark.parametrize(
    ("op", "error", "text"),
    [
        (lambda w: w.view(torch.int32), TypeError, "packed rows"),
        (lambda w: w.t_(), NotImplementedError, "in place"),
        (lambda w: w[3:5].as_strided((2, 7), (7, 1), 0), RuntimeError, "outside the packed rows"),
        (lambda w: torch.ones(3, 3, out=w), RuntimeError, "resize"),
        (lambda w: setattr(w, "data", torch.ones(3)), ValueError, "table of rows"),
        (lambda w: w[torch.tensor([12])], IndexError, "out of"),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.no_gpu
def test_what_packed_rows_cannot_do_raises_and_changes_nothing(dtype, op, error, text):
    weight = converted(dtype).weight.detach()
    bits = weight.stored.clone()
    with pytest.raises(error, match=text):
        op(weight)
    assert torch.equal(weight.stored, bits)


def test_casts_moves_copies_and_new_data_stay_packed(dtype):
    module = converted(dtype)
    bits = module.weight.stored.clone()
    file = io.BytesIO()
    torch.save(module.weight, file)
    file.seek(0)
    for weight in (
        torch.load(file),
        copy.deepcopy(module).weight,
        module.weight.clone(),
        module.bfloat16().weight,
    ):
        assert weight.storage_dtype == dtype and torch.equal(weight.stored, bits)
    assert module(torch.tensor([1])).dtype == torch.bfloat16
    module.float().to("meta").to_empty(device=torch.get_default_device())
    assert module.weight.storage_dtype == dtype and module.weight.stored.shape == bits.shape
    module.weight.data = new = torch.randn(5, 10)
    assert module.weight.shape == (5, 10)
    assert_within_a_step(module.weight, new)
    wide = SRTensor(torch.zeros(1, dtype=torch.float16))
    wide.data = module.weight
    torch.testing.assert_close(values(wide), values(module.weight), atol=0, rtol=1e-3)


def test_the_init_policy_holds_at_any_virtual_size(dtype):
    weight = lowprec.init.uniform_(converted(dtype, 400, 33).weight, 2**50)
    assert values(weight).abs().max() <= 1e-3
    assert values(weight).std().item() == pytest.approx(1e-3 / 3**0.5, rel=0.03)


def test_dequantize_gives_plain_values(dtype):
    module = converted(dtype)
    before = values(module.weight)
    lowprec.dequantize_(module)
    assert type(module.weight) is nn.Parameter and torch.equal(module.weight, before)
    assert torch.equal(module.state_dict()["weight"], before)


@pytest.mark.parametrize("width", [7, 16, 17])
def test_a_state_dict_is_plain_and_packed_and_never_loads_as_values(dtype, width):
    module = converted(dtype, width=width)
    state = module.state_dict()
    assert not isinstance(state["weight"], SRTensor) and state["weight"].nbytes == module.weight.nbytes
    size = module.weight.stored.shape[1]
    others = [nn.Embedding(12, width), nn.Embedding(12, size)]
    widths = {width + 1, width - 1, size, size - 8, 2 * size - 16} - {width}
    others += [converted(kind, width=other) for kind in (torch.bfloat16, *TOP) for other in widths]
    for other in others:
        with pytest.raises(RuntimeError, match="size mismatch"):
            other.load_state_dict(state, strict=False)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("other", [torch.float32, torch.bfloat16, torch.float16, *TOP], ids=str)
def test_a_checkpoint_loads_across_precisions(dtype, other, assign):
    source, target = nn.Embedding(12, 7) if other == torch.float32 else converted(other), converted(dtype)
    target.load_state_dict(source.state_dict(), assign=assign)
    assert target.weight.storage_dtype == dtype
    assert_within_a_step(target.weight, values(source.weight), 0.5)
    if other == dtype:
        assert torch.equal(target.weight.stored, source.weight.stored)
    elif other in (torch.bfloat16, torch.float16):
        source.load_state_dict(target.state_dict(), assign=assign)
        assert torch.equal(source.weight.stored, values(target.weight).to(other))
