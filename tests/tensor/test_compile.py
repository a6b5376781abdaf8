"""``torch.compile``. Inductor is slow to run, so most cases stop at the graph that it would be given."""

import copy

import pytest
import torch
from torch import nn, optim

import lowprec
from lowprec.kernels.rules import Pointwise, Rule, Scalars
from lowprec.kernels.streams import new_stream
from tests.tensor.drift import (
    START,
    assert_follows,
    assert_stored,
    assert_trains,
    constant,
    converted,
    same_bits,
    table,
    ulp,
)
from tests.tensor.test_modules import tied
from tests.tensor.test_reads import IDS, OFFSETS, twins
from tests.tensor.test_writes import WRITES

pytestmark = pytest.mark.usefixtures("device", "constants_on_device")

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.Embedding, {"padding_idx": 2}),
        (nn.EmbeddingBag, {"mode": "sum", "padding_idx": 2}),
        (nn.EmbeddingBag, {"mode": "mean"}),
        (nn.EmbeddingBag, {"mode": "max"}),
    ],
    ids=str,
)
def test_whole_graph_lookup_matches_fp32_at_any_batch_size(kind, options):
    ours, plain = twins(kind(10, 5, **options), BF16)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
    for ids in (IDS, IDS.repeat(2)):
        results = []
        for module in (compiled, plain):
            weights = [torch.linspace(1, 2, len(ids)).requires_grad_()] * (options.get("mode") == "sum")
            output = module(ids, OFFSETS, *weights) if kind is nn.EmbeddingBag else module(ids)
            results.append((output, torch.autograd.grad(output.square().sum(), [module.weight, *weights])))
        torch.testing.assert_close(*results)


def test_whole_graph_max_norm_writes_to_the_table():
    module = converted(table(max_norm=1.0))
    output = torch.compile(module, fullgraph=True, backend="aot_eager")(torch.tensor([0, 1, 1]))
    assert_stored(module.weight)
    assert torch.equal(output, module.weight[[0, 1, 1]])
    torch.testing.assert_close(output.norm(dim=1), torch.ones(3), rtol=ulp(BF16), atol=0)
    assert (module.weight.stored[2:] == START).all()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    "name", ["add_ number", "add_ tensor", "mul_", "lerp_", "copy_", "data", "columns", "index_add_ repeats"]
)
def test_compiled_write_gets_new_noise_each_time(name, backend):
    weight, expected, step = constant(128, 128), torch.full((128, 128), START), ulp(BF16) / 5

    @torch.compile(fullgraph=True, backend=backend)
    def write(weight):
        WRITES[name](weight, step)

    for _ in range(12):
        write(weight)
        WRITES[name](expected, step)
    assert_stored(weight)
    assert_follows(weight, expected, BF16, 12)


@pytest.mark.parametrize(
    ("kind", "options", "state_dtype", "backend"),
    [
        (optim.SGD, {"momentum": 0.5}, BF16, "aot_eager"),
        (optim.Adagrad, {"foreach": True}, BF16, "aot_eager"),
        (optim.AdamW, {"foreach": True, "weight_decay": 0}, torch.float32, "aot_eager"),
        (optim.Adam, {"fused": True}, BF16, "aot_eager"),
        (lowprec.optim.Adam, {}, BF16, "aot_eager"),
        (optim.Adam, {}, BF16, "inductor"),
    ],
)
def test_compiled_optimizer_step_follows_fp32(kind, options, state_dtype, backend):
    ours, plain = converted(table(), state_dtype=state_dtype), table()
    for module in (ours, plain):
        optimizer = kind(module.parameters(), lr=ulp(BF16) / 5, **options)
        step = torch.compile(optimizer.step, backend=backend) if module is ours else optimizer.step
        module.weight.grad = torch.ones(256, 32)
        for i in range(16):
            with torch.compiler.set_stance("fail_on_recompile" if i > 2 else "default"):
                step()
    assert_stored(ours.weight)
    assert_follows(ours.weight, plain.weight, BF16, 16)


def test_inductor_compiles_a_tied_model_whole_and_it_trains():
    model = converted(tied())
    nn.init.normal_(model[0].weight)

    def forward(ids):
        return model[0](ids), model(ids)

    compiled = torch.compile(forward, fullgraph=True)
    torch.testing.assert_close(compiled(torch.arange(256)), forward(torch.arange(256)))
    assert_trains(model[0], forward=lambda ids: compiled(ids)[0])


@pytest.mark.parametrize("kind", [lowprec.ZCHEmbedding, lowprec.ZCHEmbeddingBag])
@pytest.mark.parametrize("sparse_step", [False, True])
def test_zch_table_in_a_compiled_model_trains_to_the_same_bits_as_in_eager(kind, sparse_step):
    eager = nn.Sequential(kind(64, 32, seed=0, eviction=lowprec.zch.LRU()), nn.Linear(32, 1))
    model = copy.deepcopy(eager)
    for each in (eager, torch.compile(model, backend="aot_eager")):
        optimizer = lowprec.optim.Adagrad(each.parameters(), sparse_step=sparse_step)
        for step in range(6):
            optimizer.zero_grad()
            each(torch.arange(20).view(10, 2) + 15 * step + 2**50).square().sum().backward()
            optimizer.step()
    assert model[0].stats() == eager[0].stats()
    assert model[0].stats()["inserts"] == 95
    assert_stored(model[0].weight)
    assert same_bits(model[0].weight, eager[0].weight)


@pytest.mark.filterwarnings("error:.*sparse_step")
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_step_stays_lazy_if_the_table_is_left_out_of_the_graph(kind):
    eager = converted(nn.Sequential(kind(64, 32), nn.Linear(32, 1)))
    model, graphs = copy.deepcopy(eager), []
    lookup = torch.compiler.disable(model[0])

    def forward(ids):
        return model[1](lookup(ids + 1))

    compiled = torch.compile(forward, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for each, call in ((eager, lambda ids: eager(ids + 1)), (model, compiled)):
        optimizer = lowprec.optim.SGD(each.parameters(), lr=0.01, weight_decay=1, sparse_step=True)
        for step in range(3):
            optimizer.zero_grad()
            call(torch.arange(20).view(10, 2) + step).square().sum().backward()
            assert not each[0].weight.grad.is_built
            optimizer.step()
    assert same_bits(model[0].weight, eager[0].weight)
    assert any("linear" in code for code in graphs)
    assert not any("embedding" in code for code in graphs)


def test_sparse_step_on_a_compiled_lookup_warns_and_steps_densely():
    module = converted(table())
    optimizer = lowprec.optim.SGD(module.parameters(), lr=ulp(BF16) / 8, sparse_step=True)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match="takes dense steps"):
        assert_trains(module, forward=compiled, optimizer=optimizer)


def test_exported_program_gives_the_same_lookups():
    module = converted(nn.Embedding(10, 5))
    assert torch.equal(torch.export.export(module, (IDS,)).module()(IDS.flip(0)), module(IDS.flip(0)))


def op_arguments():
    weight, wide, stream = torch.randn(10, 16).bfloat16(), torch.randn(10, 16), new_stream(1)
    step = (int(Rule.ADAGRAD), list(Scalars(0.1, eps=1e-8)), stream, False)
    entries = (IDS, torch.randn(9, 16), None, torch.rand(9))
    return {
        "advance_": (stream,),
        "round_": (weight, wide, stream, 5),
        "round_integer": (wide, stream),
        "pointwise_": (weight, [wide], int(Pointwise.ADD), 0.1, stream, 0),
        "init_rows_": (weight, torch.tensor([1, 4]), torch.tensor([-1, 2**50]), 7, [-0.5, 0.5] * 2),
        "scatter_": (
            torch.zeros(10, 24, dtype=torch.uint8),
            torch.tensor([1, 4]),
            wide[:2],
            stream,
            0,
            False,
        ),
        "gather": (weight, IDS),
        "pool": (weight, IDS, OFFSETS, None, True),
        "bag_entries": (IDS, OFFSETS, True),
        "sum_rows": (*entries, 10),
        "dense_step_": (weight, [torch.rand(10, 16)], wide, *step),
        "sparse_step_": (weight, [torch.rand(10, 16)], *entries, *step),
    }


OPS = [
    name.removeprefix("lowprec::") for name in torch._C._dispatch_get_all_op_names() if "lowprec::" in name
]


@pytest.mark.parametrize("name", sorted(OPS))
def test_custom_op_passes_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.lowprec, name).default, op_arguments()[name])
    assert set(results.values()) == {"SUCCESS"}
