"""Exporters are slow, so all the cases are in one model, and one process without lowprec runs them."""

import copy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM

from lowprec import ZCHEmbedding, ZCHEmbeddingBag, freeze, stochastic_rounding_config
from lowprec.torchrec import ZCHEmbeddingBagCollection, ZCHEmbeddingCollection
from tests.serving.server import onnx_runner
from tests.serving.support import KNOWN, STRANGERS, bags, converted, filled

ROUTES = ["exported", "compiled", "onnx", "traced", "scripted"]
QUICKLY = {"aot_inductor.compile_wrapper_opt_level": "O0"}


class Tables(nn.Module):
    def __init__(self):
        super().__init__()

        def frozen(dtype, mode, width=8, ids=KNOWN, **options):
            table = ZCHEmbeddingBag(50, width, mode=mode, init_range=(-1, 1), **options)
            return freeze(filled(table, ids), dtype=dtype)

        self.weighted = frozen(torch.int8, "sum")
        self.bags = nn.ModuleList(
            [
                frozen(torch.int4, "max", width=5),
                frozen(None, "mean", on_miss="fallback"),
                frozen(torch.float32, "sum", ids=KNOWN[:0]),
            ]
        )
        self.strict = freeze(filled(ZCHEmbedding(50, 4, on_miss="error")), dtype=torch.float16)
        self.small = freeze(converted(nn.EmbeddingBag(9, 4, padding_idx=3)), dtype=torch.int8)

    def forward(self, ids, offsets, weights, known, small):
        pooled = [bag(ids, offsets) for bag in self.bags]
        pooled.append(self.weighted(ids, offsets, weights))
        return torch.cat(pooled, 1), self.strict(known), self.small(small)


class Server(nn.Module):
    """It takes plain tensors, since a ``KeyedJaggedTensor`` would need torchrec where it runs."""

    def __init__(self):
        super().__init__()
        configs = [
            EmbeddingBagConfig(50, 8, "users", DataType.BF16, ["user"]),
            EmbeddingBagConfig(50, 8, "films", DataType.BF16, ["seen"], pooling=PoolingType.MEAN),
        ]
        bags, sequences = (
            ZCHEmbeddingBagCollection(configs),
            ZCHEmbeddingCollection([EmbeddingConfig(50, 4, "seen")]),
        )
        for table in (*bags.embedding_bags.values(), *sequences.embeddings.values()):
            filled(table)
        self.dlrm = freeze(DLRM(bags, 3, [8], [4, 1]), dtype=torch.int8)
        self.sequences, self.tables = freeze(sequences), Tables()

    def forward(self, ids, offsets, weights, known, small, dense, values, lengths):
        features = KeyedJaggedTensor(["seen", "user"], values, lengths=lengths)
        scores, seen = self.dlrm(dense, features), self.sequences(features)["seen"].values()
        pooled, strict, small = self.tables(ids, offsets, weights, known, small)
        return pooled, strict, small, scores, seen


def request(lengths, width=2, /, **changes):
    (ids, offsets, weights), batch = bags(lengths), len(lengths)
    both = [*lengths, *[1] * batch]
    known = KNOWN[torch.randint(len(KNOWN), (batch, width))]
    inputs = {
        "ids": ids,
        "offsets": offsets[:-1].clone(),
        "weights": weights,
        "known": known,
        "small": known % 9,
    }
    inputs |= {"dense": torch.randn(batch, 3), "values": bags(both)[0], "lengths": torch.tensor(both).int()}
    return tuple((inputs | changes).values())


def export(model, example, folder):
    batch, count, width = Dim("batch"), Dim("count"), Dim("width")
    grid = {0: batch, 1: width}
    shapes = [
        {0: count},
        {0: batch},
        {0: count},
        grid,
        grid,
        {0: batch},
        {0: Dim("values")},
        {0: Dim("bags")},
    ]
    program = torch.export.export(model, example, dynamic_shapes=shapes)
    torch.export.save(program, folder / "exported.pt2")
    torch.jit.trace(model, example, check_trace=False).save(folder / "traced.ts")
    partly_scripted = copy.deepcopy(model)  # scripting a KeyedJaggedTensor brings in FBGEMM's ops
    partly_scripted.tables = torch.jit.script(model.tables)
    torch.jit.trace(partly_scripted, example, check_trace=False).save(folder / "scripted.ts")
    torch.onnx.export(model, example, folder / "onnx.onnx", dynamic_shapes=shapes, verbose=False)
    if shutil.which("g++"):
        torch.set_num_threads(2)  # so that it has parallel loops
        path = str(folder / "package.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=QUICKLY)
        Path(path).rename(folder / "compiled.aoti")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The outputs of good requests, the faults of bad ones, and each route's answers to both."""
    monkeypatch.setenv("CI", "true")  # which makes Inductor stricter
    folder, model = tmp_path, Server().eval()
    good = [request([1], 1), request([0, 0]), request([9, 0, 1, 1, 30] * 200, 5), request([])]
    bad = {
        "offsets that fall": request([2, 2, 2], offsets=torch.tensor([0, 4, 2])),
        "a miss that is an error": request([1, 1], known=STRANGERS[:4].view(2, 2)),
        "an index out of range": request([1, 1], small=torch.tensor([[0, 9], [1, 1]])),
        "lengths that do not add up": request([1, 1], lengths=torch.tensor([1, 1, 1, 0]).int()),
    }
    export(model, request([3, 0, 4], 4), folder)
    torch.save([*good, *bad.values()], folder / "requests")
    command = [sys.executable, "-I", Path(__file__).with_name("server.py"), folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return [model(*each) for each in good], list(bad), torch.load(folder / "answers")


@pytest.mark.filterwarnings("ignore")
def test_every_export_runs_without_lowprec_at_any_size_and_refuses_bad_input(served):
    outputs, faults, answers = served
    assert set(answers) == set(ROUTES) - (set() if shutil.which("g++") else {"compiled"})
    for route, given in answers.items():
        for answer, expected in zip(given, outputs, strict=False):
            assert not isinstance(answer, str), f"{route}: {answer}"
            assert_close(
                answer, list(expected), atol=1e-4, rtol=1e-5, msg=lambda text, r=route: f"{r}: {text}"
            )
        for answer, fault in zip(given[len(outputs) :], faults, strict=True):
            assert isinstance(answer, str), f"{route} did not notice: {fault}"


@pytest.mark.filterwarnings("ignore")
def test_a_program_with_the_fused_bag_goes_on_to_onnx(tmp_path):
    frozen = freeze(converted(nn.EmbeddingBag(9, 4, mode="sum")), dtype=torch.int8)
    ids, offsets, weights = bags([3, 0, 2], torch.arange(9))
    example = ids, offsets[:-1], weights
    torch.onnx.export(torch.export.export(frozen, example), (), tmp_path / "bag.onnx", verbose=False)
    assert_close(onnx_runner(tmp_path / "bag.onnx")(*example)[0], frozen(*example))
    with pytest.raises(RuntimeError, match="pass dynamo=True"):
        torch.onnx.export(frozen, example, tmp_path / "old.onnx", dynamo=False)


EXPORTERS = {
    "export": lambda model, example: torch.export.export(model, example).run_decompositions(),
    "strict": lambda model, example: torch.export.export(model, example, strict=True).run_decompositions(),
    "onnx": lambda model, example: torch.onnx.export(model, example, verbose=False),
    "script": lambda model, _: torch.jit.script(model),
    "trace": torch.jit.trace,
}


class Collected(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = ZCHEmbeddingBagCollection([EmbeddingBagConfig(9, 4, "films")])

    def forward(self, ids):
        return self.tables(KeyedJaggedTensor(["films"], ids.flatten(), lengths=ids[0])).values()


def packed():
    model = nn.Sequential(nn.EmbeddingBag(9, 16))
    quantize_(model, stochastic_rounding_config(torch.int8))
    return model.requires_grad_(False)


LIVE = {
    "table": lambda: nn.Sequential(ZCHEmbedding(9, 4, dtype=torch.float32)),
    "bag": lambda: ZCHEmbeddingBag(9, 4),
    "collection": Collected,
    "converted": lambda: nn.Sequential(converted(nn.EmbeddingBag(9, 4))),
    "packed": packed,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("kind", LIVE)
def test_exporting_a_live_table_names_freeze(exporter, kind):
    with pytest.raises(RuntimeError, match=r"lowprec\.freeze\(model\)"):
        EXPORTERS[exporter](LIVE[kind]().eval(), (torch.tensor([[1, 3], [2, 4]]),))
