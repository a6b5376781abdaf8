"""Each rule against torch.optim or FBGEMM, in fp32 where the two must agree and in 16 bits on average."""

import pytest
import torch
from torch import nn

import lowprec
from lowprec import optim

pytestmark = pytest.mark.usefixtures("device")

CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3}),
    ("Adam", {"betas": (0.8, 0.9), "eps": 1e-2, "fused": True}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.9, 0.5), "maximize": True}),
    ("AdamW", {"weight_decay": 0.3, "foreach": True}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_dense_steps_match_torch_under_a_scheduler(name, options, dtype):
    start = [torch.randn(shape, dtype=dtype) for shape in [(37, 19), (5,), (), (0, 3), (3, 4, 5)]]
    ours = [nn.Parameter(x.clone()) for x in start] + [nn.Parameter(start[0].clone().t())]
    theirs = [nn.Parameter(x.detach().clone().contiguous()) for x in ours]
    runs = []
    for module, params in ((optim, ours), (torch.optim, theirs)):
        groups = [{"params": params[:2], "lr": 0.03}, {"params": params[2:]}]
        optimizer = getattr(module, name)(groups, lr=0.1, **options)
        runs.append((params, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)))
    for _ in range(6):
        grads = [torch.randn(p.shape, dtype=dtype) for p in ours]
        for params, optimizer, scheduler in runs:
            for p, grad in zip(params, grads, strict=True):
                p.grad = grad.clone()
            optimizer.step()
            scheduler.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("name", "peer"), [("SGD", "SGD"), ("Adagrad", "Adagrad"), ("Adam", "SparseAdam")])
@pytest.mark.interpreted
def test_sparse_gradients_match_torch(name, peer):
    ours = nn.Embedding(50, 7, sparse=True)
    theirs = nn.Embedding.from_pretrained(ours.weight.detach().clone(), freeze=False, sparse=True)
    options = {"lr": 0.1} | ({} if name == "SGD" else {"eps": 0.01})
    runs = [
        (ours, getattr(optim, name)(ours.parameters(), **options)),
        (theirs, getattr(torch.optim, peer)(theirs.parameters(), **options)),
    ]
    for _ in range(6):
        ids, grad = torch.randint(50, (20,)), torch.randn(20, 7)
        for table, optimizer in runs:
            optimizer.zero_grad()
            table(ids).backward(grad)
            optimizer.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("kind", ["dense", "sparse", "sparse_step"])
@pytest.mark.no_gpu
def test_rowwise_adagrad_matches_fbgemm(kind):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    peer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(40, 20, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.05,
        eps=1e-3,
    )
    options = {"mode": "sum", "include_last_offset": True, "dtype": torch.float32, "sparse": kind == "sparse"}
    table = lowprec.ZCHEmbeddingBag(40, 20, **options)
    table.import_rows(torch.arange(40), peer.split_embedding_weights()[0])
    optimizer = optim.RowwiseAdagrad(table.parameters(), lr=0.05, eps=1e-3, sparse_step=kind == "sparse_step")
    for _ in range(5):
        ids, offsets, grad = torch.randint(40, (30,)), torch.arange(0, 31, 3), torch.randn(10, 20)
        peer(ids, offsets).backward(grad)
        optimizer.zero_grad()
        table(ids, offsets).backward(grad)
        optimizer.step()
    torch.testing.assert_close(table.weight.detach(), peer.split_embedding_weights()[0])
    torch.testing.assert_close(optimizer.state[table.weight]["sum"], peer.split_optimizer_states()[0][0])


@pytest.mark.parametrize(
    ("name", "options", "dtype", "state_dtype"),
    [
        ("SGD", {"momentum": 0.9, "lr": 2e-5}, torch.float16, torch.bfloat16),
        ("Adagrad", {"lr": 2e-3}, torch.bfloat16, torch.bfloat16),
        ("RowwiseAdagrad", {"lr": 2e-3}, torch.bfloat16, torch.float32),
        ("AdamW", {"lr": 1e-4}, torch.bfloat16, torch.bfloat16),
    ],
)
def test_small_updates_accumulate_in_one_optimizer_of_mixed_parameters(name, options, dtype, state_dtype):
    shape, steps = (512, 20), 400
    start = torch.full(shape, 1.5, dtype=dtype)
    wrapped, plain = nn.Parameter(lowprec.SRTensor(start.clone(), seed=1)), nn.Parameter(start.clone())
    nearest = nn.Parameter(lowprec.SRTensor(start.clone(), rounding="nearest", seed=1))
    exact = nn.Parameter(start.float())
    groups = [{"params": [wrapped, plain, nearest], "state_dtype": state_dtype}, {"params": [exact]}]
    optimizer = getattr(optim, name)(groups, **options)
    for p in (wrapped, plain, nearest, exact):
        p.grad = torch.ones(shape, dtype=p.dtype)
    for _ in range(steps):
        optimizer.step()

    # A rounding's variance is at most a quarter of the squared spacing, and elements are independent.
    bound = 5 * torch.finfo(dtype).eps / 2 * (steps / start.numel()) ** 0.5
    errors = [abs(p.detach().double().mean() - exact.detach().mean()) for p in (wrapped, plain, nearest)]
    assert max(errors[:2]) < bound < errors[2]
    assert (wrapped.stored.dtype, plain.dtype) == (dtype, dtype)
    assert {v.dtype for v in optimizer.state[plain].values() if torch.is_tensor(v)} == {state_dtype}
    assert not torch.equal(wrapped.stored, plain.detach())


def test_bf16_adagrad_sum_passes_256():
    weight = nn.Parameter(torch.zeros(512, 20, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    optimizer = optim.Adagrad([weight], state_dtype=torch.bfloat16)
    for _ in range(500):
        optimizer.step()
    # Past 256 the spacing is 2, so each of 244 additions has variance 1.
    assert abs(optimizer.state[weight]["sum"].double().mean() - 500) < 5 * (244 / weight.numel()) ** 0.5
