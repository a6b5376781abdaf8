"""ZCH tables under DDP, against one process that sees every rank's batch."""

import contextlib
import copy
import itertools
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import lowprec
from lowprec.distributed.ranks import Ranks
from lowprec.tables.gradients.row_gradient import RowGradient
from lowprec.zch import LFU, LRU, TTL, Adaptive, MinCount, Probability
from tests.distributed.ranks import WORLD, from_all, on_every_rank
from tests.distributed.zch_support import (
    RANKS,
    Model,
    assert_close,
    assert_identical,
    batch,
    contents,
    everyone,
    sgd,
    step,
    traffic,
    wrapped,
    zch,
)
from tests.tensor.drift import converted


@on_every_rank
def test_ranks_train_as_one_process_would_on_all_their_batches(rank, _):
    warnings.filterwarnings("ignore", ".* is full")
    policies = [
        {},
        {"eviction": LRU()},
        {"eviction": Adaptive()},
        {"eviction": LFU(3), "admission": MinCount(2), "on_miss": "fallback"},
        {"eviction": TTL(2), "admission": Probability(0.5), "sparse": True},
    ]
    kinds = [lowprec.ZCHEmbedding, lowprec.ZCHEmbeddingBag]
    for options, kind, sparse_step in itertools.product(policies, kinds, (False, True)):
        torch.manual_seed(rank)
        ddp, alone = wrapped(Model(a=zch(16, kind, **options)))
        ours, theirs = sgd(ddp, sparse_step=sparse_step), sgd(alone, sparse_step=sparse_step)
        for number in range(8):
            step(ours, ddp(a=batch(rank, number, vocabulary=40)))
            step(theirs, alone(a=everyone(number, vocabulary=40)) / WORLD)
        table = ddp.module.tables.a
        assert isinstance(table.weight.grad, RowGradient) == (sparse_step or not table.sparse)
        assert table.weight.grad.is_sparse == (table.sparse and not sparse_step)
        assert table.stats()["evictions"] > 0 or not options
        assert_identical(ddp.module)
        assert_close(ddp.module, alone)


@on_every_rank
def test_rounded_replicas_stay_identical_under_clipping_and_loss_scaling(rank, _):
    for dtype, build in [
        (torch.bfloat16, lambda params: lowprec.optim.RowwiseAdagrad(params, lr=0.1, sparse_step=True)),
        (torch.float16, lambda params: torch.optim.Adam(params, lr=0.1)),
        (torch.bfloat16, lambda params: ZeroRedundancyOptimizer(list(params), torch.optim.SGD, lr=0.1)),
    ]:
        torch.manual_seed(rank)
        tables = {"a": zch(dtype=dtype, eviction=LRU()), "b": converted(nn.EmbeddingBag(200, 4))}
        ddp, scaler = DDP(Model(**tables)), torch.amp.GradScaler("cpu")
        optimizer = build(ddp.parameters())
        for number in range(6):
            optimizer.zero_grad()
            loss = ddp(a=batch(rank, number), b=batch(rank, number + 10))
            if overflows := number == 3:
                loss = loss + tables["a"].weight[5].sum() * (torch.inf if rank == 2 else 0)
            before = ddp.module.head.weight.clone()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(before, ddp.module.head.weight) == overflows
        assert len(set(map(str, from_all(contents(ddp.module))))) == 1


@on_every_rank
def test_accumulated_rows_are_not_evicted_whichever_rank_holds_their_gradient(rank, _):
    warnings.filterwarnings("ignore", ".* is full")
    for syncs_each, sparse_step in itertools.product((False, True), repeat=2):
        ddp, alone = wrapped(Model(a=zch(30, lowprec.ZCHEmbeddingBag, eviction=LRU())))
        ours, theirs = sgd(ddp, sparse_step=sparse_step), sgd(alone, sparse_step=sparse_step)
        for number in range(12):
            with contextlib.nullcontext() if syncs_each or number % 4 == 3 else ddp.no_sync():
                loss = ddp(a=batch(rank, number))
                with traffic() as sent:
                    loss.backward()
            assert bool(sent) == (syncs_each or number % 4 == 3)
            (alone(a=everyone(number)) / WORLD).backward()
            for optimizer in (ours, theirs) if number % 4 == 3 else ():
                optimizer.step()
                optimizer.zero_grad()
        assert min(ddp.module.tables.a.stats()[name] for name in ("misses", "evictions")) > 0
        assert_identical(ddp.module)
        assert_close(ddp.module, alone)


@on_every_rank
def test_a_rank_may_use_other_tables_than_its_peers_or_none(rank, _):
    def names(rank):
        return ["ab", "ba", "c", ""][rank % 4]

    def vectors(table):
        return table.eval()(torch.arange(200))

    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        model = Model(a=zch(200), b=zch(200, sparse=True), c=zch(200), unused=zch())
        ddp, alone = wrapped(model, **options)
        ours, theirs = sgd(ddp, sparse_step=True), sgd(alone, sparse_step=True)
        for number in range(3):
            step(ours, ddp(**{name: batch(rank, number) for name in names(rank)}))
            losses = [alone(**{name: batch(each, number) for name in names(each)}) for each in RANKS]
            step(theirs, sum(losses) / WORLD)
        assert model.tables.unused.weight.grad is None
        assert_identical(model)
        torch.testing.assert_close(*[list(map(vectors, m.tables.values())) for m in (model, alone)])


@on_every_rank
def test_the_latest_clock_counts_and_each_feature_keeps_its_own_ttl(rank, _):
    now = [0.0]
    ddp = DDP(zch(eviction=TTL({"long": 100, "short": 10}, clock=lambda: now[0] + rank)))
    ddp(torch.tensor([rank]), feature="long" if rank % 2 else "short").sum().backward()
    ddp.zero_grad()
    for now[0], are_kept in [(10, [True] * WORLD), (10.5, [rank % 2 == 1 for rank in RANKS])]:
        ddp(torch.tensor([99]), feature="short")
        assert ddp.module.contains(torch.arange(WORLD)).tolist() == are_kept
    assert_identical(ddp.module)


@on_every_rank
def test_the_first_rank_s_table_is_copied_and_its_checkpoint_is_the_whole_table(rank, folder):
    def build():
        return Model(a=zch(16, dtype=torch.int8, eviction=Adaptive(), admission=MinCount(2)))

    torch.manual_seed(rank)
    model = build()
    for number in range(8 if rank == 0 else rank % 2):
        model(a=batch(rank, number, most=40, vocabulary=100))
    first, ddp = from_all(contents(model))[0], DDP(model)
    assert contents(model) == first
    optimizer = sgd(ddp, sparse_step=True)
    for number in range(8):
        step(optimizer, ddp(a=batch(rank, number, most=12, vocabulary=60)))
    assert_identical(model)
    if rank == 0:
        model.tables.a.save(folder / "table")
    dist.barrier()
    loaded = build().tables.a
    loaded.load(folder / "table")
    assert contents(loaded) == contents(model.tables.a)


class Checkpointed(Model):
    is_reentrant = False

    def look_up(self, table, ids):
        def run(scale):
            return table(ids) * scale

        return checkpoint(run, torch.ones((), requires_grad=True), use_reentrant=self.is_reentrant)


@on_every_rank
def test_activation_checkpoints_take_ids_in_once_and_average_at_the_end(rank, _):
    for is_reentrant in (False, True):
        model = Checkpointed(a=zch(eviction=LRU()), b=zch(eviction=LRU(), admission=MinCount(2)))
        model.is_reentrant = is_reentrant
        ddp, alone = wrapped(model)
        ours, theirs = sgd(ddp, sparse_step=True), sgd(alone, sparse_step=True)
        for number in range(6):
            step(ours, ddp(a=batch(rank, number), b=batch(rank, number, vocabulary=30)))
            step(theirs, alone(a=everyone(number), b=everyone(number, vocabulary=30)) / WORLD)
        assert_identical(model)
        assert_close(model, alone)


@on_every_rank
def test_a_model_of_nothing_but_checkpointed_tables_averages_them_all(rank, _):
    class Tables(Checkpointed):
        is_reentrant = True

        def forward(self, ids):
            return sum(self.look_up(table, ids).sin().sum() for table in self.tables.values())

    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        model = Tables(a=zch(), b=zch())
        del model.head
        ddp, alone = wrapped(model, **options)
        for number in range(3):
            step(sgd(ddp), ddp(batch(rank, number)))
            step(sgd(alone), alone(everyone(number)) / WORLD)
        assert_close(model, alone)


@on_every_rank
def test_traffic_follows_the_batch_and_is_never_sparse(rank, _):
    for build, sparse, sparse_step in itertools.product(
        (zch, lambda rows, sparse: converted(nn.Embedding(rows, 4, sparse=sparse))),
        (False, True),
        (False, True),
    ):
        totals = []
        for rows in (200, 20_000):
            ddp = DDP(Model(a=build(rows, sparse=sparse)))
            optimizer = sgd(ddp, sparse_step=sparse_step)
            with traffic() as sent:
                step(optimizer, ddp(a=batch(rank, 0)))
            totals.append(sum(sent))
            assert ddp._get_ddp_logging_data()["total_parameter_size_bytes"] == 5 * 4  # the head's
        assert 0 < totals[0] == totals[1] < 1000


@on_every_rank
def test_ranks_that_run_out_of_inputs_end_with_the_last_rank_s_tables(rank, _):
    for divides_by_all, has_head in itertools.product((True, False), repeat=2):
        model = Model(a=zch(eviction=LRU()))
        model.head.requires_grad_(has_head)
        ddp, alone = wrapped(model, find_unused_parameters=divides_by_all)
        ours, theirs = sgd(ddp, sparse_step=True), sgd(alone, sparse_step=True)
        with Join([ddp], divide_by_initial_world_size=divides_by_all):
            for number in range(2 + rank):
                step(ours, ddp(a=batch(rank, number)))
        for number in range(1 + WORLD):
            ids = [batch(each, number) for each in RANKS if number < 2 + each]
            step(theirs, alone(a=torch.cat(ids)) / (WORLD if divides_by_all else len(ids)))
        assert_identical(model)
        assert_close(model, alone)


@on_every_rank
def test_copies_and_compiled_wrappers_keep_their_tables_identical(rank, _):
    def compiled(ddp):
        return torch.compile(ddp, backend="eager")

    for wrap in (copy.deepcopy, compiled):
        torch.manual_seed(rank)
        ddp, alone = wrapped(Model(a=zch(eviction=LRU())))
        ddp = wrap(ddp)
        ours, theirs = sgd(ddp, sparse_step=True), sgd(alone, sparse_step=True)
        for number in range(2):
            step(ours, ddp(a=torch.arange(4) * rank + number))
            step(theirs, alone(a=torch.cat([torch.arange(4) * each + number for each in RANKS])) / WORLD)
        assert_identical(ddp.module)
        assert_close(ddp.module, alone)


@on_every_rank
def test_every_rank_gets_all_the_ranks_tensors_whatever_their_sizes(rank, _):
    def tensors(sender):  # rank 0 has nothing to send
        return [torch.arange(3 * sender) + sender, torch.full((sender, 5), sender / 4)]

    forms = [[(each.dtype, tuple(each.shape)) for each in tensors(sender)] for sender in range(WORLD)]
    ranks = Ranks(dist.group.WORLD)
    assert ranks.gather_ints([rank, -rank]) == [[sender, -sender] for sender in range(WORLD)]
    for sender, received in enumerate(ranks.gather_uneven(tensors(rank), forms)):
        assert all(map(torch.equal, received, tensors(sender)))
    assert ranks.gather_uneven([], [[]] * WORLD) == [[]] * WORLD


@on_every_rank
def test_an_embedding_dict_trains_as_one_process_would(rank, _):
    warnings.filterwarnings("ignore", ".* is full")
    ddp, alone = wrapped(lowprec.EmbeddingDict({"a": zch(16, eviction=LRU()), "b": zch(50)}))
    ours, theirs = sgd(ddp, sparse_step=True), sgd(alone, sparse_step=True)

    def loss(model, ids):
        outputs = model({"b": ids % 40, "a": ids} if rank else {"a": ids, "b": ids % 40})
        return (outputs["a"] * outputs["b"]).sin().sum()

    for number in range(8):
        step(ours, loss(ddp, batch(rank, number)))
        step(theirs, loss(alone, everyone(number)) / WORLD)
    assert alone["a"].stats()["evictions"]
    assert_identical(ddp.module)
    assert_close(ddp.module, alone)
