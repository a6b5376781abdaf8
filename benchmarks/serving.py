"""Frozen tables: lookups, one request over many tables, the memory of freezing, and shared files."""

import multiprocessing
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import Contender, compare, on_gpu, optional
from torch import Tensor, nn

import lowprec
from lowprec.kernels.reference.scaled import INT4

ROWS, WIDTH, BAGS, BAG = 4_000_000, 64, 4096, 20
TABLES, TABLE_ROWS = 26, 100_000
WORKERS = 4


def lookups() -> None:
    live, ids = _trained(ROWS)
    frozen = {dtype: lowprec.freeze(live, dtype=dtype) for dtype in (torch.int8, INT4, None)}
    offsets, ordered = torch.arange(BAGS) * BAG, ids.sort().values
    weight = torch.empty(ROWS, WIDTH).uniform_()

    def batch() -> tuple[Tensor, Tensor]:
        rows = torch.randint(ROWS, (BAGS * BAG,))
        return ids[rows], rows

    def of(name: str, model: Any) -> Contender:
        return Contender(name, torch.no_grad()(lambda batch: model(batch[0], offsets)))

    def searched(ids: Tensor, offsets: Tensor) -> Tensor:
        return F.embedding_bag(torch.searchsorted(ordered, ids), weight, offsets, mode="sum")

    program = torch.export.export(frozen[torch.int8], (batch()[0], offsets))
    peers = [
        of("searchsorted and an fp32 embedding_bag", searched),
        _fbgemm(1, ROWS, F.pad(offsets, (0, 1), value=BAGS * BAG)),
        of("frozen int8, exported", program.module()),
        of("frozen int8, AOTInductor", _compiled(program)),
        _onnx(frozen[torch.int8], batch()[0], offsets),
        of("frozen int4", frozen[INT4]),
        of("frozen bf16", frozen[None]),
        of("live bf16 table in eval mode", live),
    ]
    title = f"{BAGS:,} bags of {BAG} in {ROWS:,} x {WIDTH}"
    compare(title, of("frozen int8", frozen[torch.int8]), peers, batch)


def one_request() -> None:
    _collection(1, BAG)


def many_requests() -> None:
    _collection(512, 2)


def _collection(count: int, bag: int) -> None:
    from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor

    names = [f"table{number}" for number in range(TABLES)]
    configs = [EmbeddingBagConfig(TABLE_ROWS, WIDTH, name, DataType.BF16) for name in names]
    live, ids = lowprec.torchrec.ZCHEmbeddingBagCollection(configs).eval(), _random_ids(TABLE_ROWS)
    for table in live.modules():
        if isinstance(table, lowprec.ZCHEmbeddingBag):
            table.import_rows(ids, torch.randn(TABLE_ROWS, WIDTH))
    lengths = torch.full((TABLES * count,), bag)

    class Server(nn.Module):
        def __init__(self, tables: nn.Module) -> None:
            super().__init__()
            self.tables = tables

        def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
            return self.tables(KeyedJaggedTensor(names, values, lengths=lengths)).values()

    def batch() -> tuple[Tensor, Tensor]:
        rows = torch.randint(TABLE_ROWS, (TABLES * count * bag,))
        return ids[rows], rows

    def of(name: str, model: Any) -> Contender:
        return Contender(name, torch.no_grad()(lambda batch: model(batch[0], lengths)))

    frozen = Server(lowprec.freeze(live, dtype=torch.int8))
    peers = [
        of("frozen int8, AOTInductor", _compiled(torch.export.export(frozen, (batch()[0], lengths)))),
        _onnx(frozen, batch()[0], lengths),
        of("live bf16 collection in eval mode", Server(live)),
        _fbgemm(TABLES, TABLE_ROWS, torch.arange(TABLES * count + 1) * bag),
    ]
    title = f"{count} x a bag of {bag} in each of {TABLES} tables of {TABLE_ROWS:,} x {WIDTH}"
    compare(title, of("frozen int8", frozen), peers, batch, rounds=200)


def freezing() -> None:
    if on_gpu():
        return
    print(f"\nFreezing {ROWS:,} x {WIDTH} from bf16: the result, and the rise in the process's peak memory")
    context = multiprocessing.get_context("spawn")  # a fresh heap, which has no freed memory to reuse
    for dtype in ("bfloat16", "int8", "int4"):
        with context.Pool(1) as pool:
            size, peak, seconds = pool.apply(_freeze_once, [dtype])
        print(
            f"  {dtype:<10}{size / 2**20:7.1f} MiB  peak {peak / size:.2f} times that  {seconds:.1f} s of CPU"
        )


def workers() -> None:
    if on_gpu():
        return
    print(f"\n{WORKERS} workers map one int8 file, and each reads every row")
    context = multiprocessing.get_context("spawn")
    for rows in (ROWS // 100, ROWS):
        with tempfile.TemporaryDirectory() as folder, context.Manager() as manager:
            path, barrier = Path(folder).resolve() / "frozen.pt", manager.Barrier(WORKERS)
            torch.save(lowprec.freeze(_trained(rows)[0], dtype=torch.int8).state_dict(), path)
            with context.Pool(WORKERS) as pool:
                seconds, shares = zip(*pool.starmap(_serve, [(path, barrier)] * WORKERS, 1), strict=True)
            print(
                f"  {rows:>9,} rows: file {path.stat().st_size / 2**20:6.1f} MiB, all workers together "
                f"{sum(shares) / 2**20:6.1f} MiB, loading {max(seconds) * 1e3:.1f} ms of CPU"
            )


def _random_ids(count: int) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (count,))


@cache
def _trained(rows: int) -> tuple[Any, Tensor]:
    table, ids = lowprec.ZCHEmbeddingBag(rows, WIDTH, mode="sum"), _random_ids(rows)
    with torch.no_grad():
        for some in ids.split(2**16):
            table(some[None])
    return table.eval(), ids


def _compiled(program: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/model.pt2")
        return torch._inductor.aoti_load_package(path)


@optional
def _onnx(model: nn.Module, ids: Tensor, bags: Tensor) -> Contender:
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it would slow the others
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model.eval(), (ids, bags), f"{folder}/model.onnx", verbose=False)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    first, second = (each.name for each in session.get_inputs())
    return Contender(
        "frozen int8, ONNX Runtime",
        lambda batch: session.run(None, {first: batch[0].numpy(), second: bags.numpy()}),
    )


@optional
def _fbgemm(tables: int, rows: int, offsets: Tensor) -> Contender:
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen,
    )

    place = EmbeddingLocation.DEVICE if on_gpu() else EmbeddingLocation.HOST
    specs = [("", rows, WIDTH, SparseType.INT8, place)] * tables
    table = IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device=offsets.device, output_dtype=SparseType.FP32
    )
    table.fill_random_weights()
    return Contender(
        "FBGEMM int8, given rows and not ids", lambda batch: table(batch[1].int(), offsets.int())
    )


def _status(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(name))


def _freeze_once(dtype: str) -> tuple[int, int, float]:
    live = _trained(ROWS)[0]
    lowprec.freeze(_trained(10)[0], dtype=getattr(torch, dtype))  # imports what it needs
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _status("VmRSS"), time.process_time()
    frozen = lowprec.freeze(live, dtype=getattr(torch, dtype))
    return (
        sum(each.nbytes for each in frozen.buffers()),
        _status("VmHWM") - before,
        time.process_time() - start,
    )


def _serve(path: Path, barrier: Any) -> tuple[float, int]:
    """Return the time that loading took, and this process's share of the memory that the file takes."""
    model: Any = lowprec.freeze(
        lowprec.ZCHEmbeddingBag(1, WIDTH, mode="sum", device="meta"), dtype=torch.int8
    )
    start = time.process_time()
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    seconds = time.process_time() - start
    for ids in model.bank.ids.split(2**16):
        model(ids[None])
    barrier.wait()
    share, is_inside = 0, False
    for name, value, *rest in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not name.endswith(":"):
            is_inside = rest[-1] == str(path)
        elif is_inside and name == "Pss:":
            share += int(value) * 1024
    barrier.wait()
    return seconds, share
