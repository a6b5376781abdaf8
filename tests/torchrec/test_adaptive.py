import torch
import torch.distributed as dist
from torchrec import JaggedTensor

from lowprec.tables.zch_table import table_of
from lowprec.torchrec import ZCHEmbeddingBagCollection, ZCHManagedCollisionModule, load, save, shard
from lowprec.zch import Adaptive
from tests.torchrec.samples import Model, bag_configs, by_id, ones


def build(rows):
    return shard(Model(ZCHEmbeddingBagCollection(bag_configs(rows), eviction=Adaptive())))


def look_up(model, steps):
    """One id takes most of the lookups, so its shard's clock runs ahead of the others."""
    for step in steps:
        ids = [0] * 30 + [(step * 3 + n * n + dist.get_rank()) % 40 for n in range(6)]
        with torch.no_grad():
            model(ones(user=ids, seen=ids, bought=ids))


def ages(model):
    table = getattr(model, "module", model).tables.embedding_bags["films"]
    index = table_of(table).index
    return by_id(table, index.scores - index.times[0])


def save_and_go_on(path):
    model = build(16)
    look_up(model, range(8))
    save(path, model)
    saved = ages(model)
    look_up(model, range(8, 12))
    return saved, ages(model)


def load_and_go_on(path, rows):
    model = build(rows)
    load(path, model)
    loaded = ages(model)
    look_up(model, range(8, 12))
    return loaded, ages(model)


def test_each_id_keeps_its_worth_through_a_resume_and_a_resharding(pool, tmp_path):
    saved, later = pool.run(2, save_and_go_on, path=tmp_path / "model")[0]
    assert len(saved) == 16 and saved.keys() != later.keys()
    assert pool.run(2, load_and_go_on, path=tmp_path / "model", rows=16)[0] == (saved, later)
    assert pool.run(3, load_and_go_on, path=tmp_path / "model", rows=48)[0][0] == saved


def test_a_managed_collision_module_resumes_exactly():
    def rows(module, step):
        ids = (torch.arange(9) ** 2 + step // 3) % 23
        return module({"t": JaggedTensor(ids, lengths=torch.tensor([9]))})["t"].values().tolist()

    first, second = (ZCHManagedCollisionModule(12, eviction=Adaptive()) for _ in range(2))
    for step in range(10):
        rows(first, step)
    second.load_state_dict(first.state_dict())
    assert [rows(first, step) for step in range(10, 30)] == [rows(second, step) for step in range(10, 30)]
    assert torch.equal(first.state_dict()["scores"], second.state_dict()["scores"])
