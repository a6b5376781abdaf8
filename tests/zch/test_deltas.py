from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lowprec import ZCHEmbedding, zch
from tests.zch.support import WIDTH, assert_same, ints, snapshot, train, vectors

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def live(device):
    return ZCHEmbedding(12, WIDTH, eviction=zch.LRU())


@pytest.fixture
def serving(device):
    return ZCHEmbedding(12, WIDTH).eval()


def test_a_base_and_its_deltas_equal_the_live_table_even_as_momentum_moves_idle_rows(live, serving, tmp_path):
    optimizer, log = torch.optim.AdamW(live.parameters(), lr=0.1), zch.DeltaLog(live)
    for number in range(12):
        for _ in range(number % 4):
            train(live, optimizer, torch.randint(25, (6,)))
        log.next(tmp_path / "delta")
        serving.apply_delta(tmp_path / "delta")
        assert vectors(serving) == vectors(live)


def test_a_delta_holds_only_the_changed_rows_and_the_evicted_ids(live):
    optimizer, log = torch.optim.SGD(live.parameters(), lr=0.1), zch.DeltaLog(live)
    train(live, optimizer, torch.arange(12))
    log.next()
    train(live, optimizer, ints(5, 100))
    live.weight.stored[7, -1] = 3
    delta = log.next()
    assert (sorted(delta["ids"].tolist()), delta["evicted"].tolist()) == ([5, 7, 100], [0])


@pytest.mark.parametrize(
    ("applied", "offered", "message"),
    [
        ([], 1, "needs the base"),
        ([0], 2, "needs delta 1"),
        ([0, 1], 1, "already"),
        ([0, 1], 0, "already"),
        ([0], 4, "needs the base"),
    ],
)
def test_a_missing_repeated_or_foreign_delta_is_refused(live, serving, applied, offered, message):
    deltas = []
    for log in (zch.DeltaLog(live), zch.DeltaLog(live)):
        for _ in range(3):
            live(ints(len(deltas)))
            deltas.append(log.next())
    for number in applied:
        serving.apply_delta(deltas[number])
    before = snapshot(serving)
    with pytest.raises(ValueError, match=message):
        serving.apply_delta(deltas[offered])
    assert_same(snapshot(serving), before)


def test_a_restarted_copy_goes_on_but_one_that_has_trained_needs_a_base(live, serving):
    log, restarted = zch.DeltaLog(live), ZCHEmbedding(12, WIDTH)
    serving.apply_delta(log.next())
    restarted.load_state_dict(serving.state_dict())
    serving.train()(ints(99))
    live(ints(1))
    restarted.apply_delta(delta := log.next())
    with pytest.raises(ValueError, match="needs the base"):
        serving.apply_delta(delta)
    serving.apply_delta(zch.DeltaLog(live).next())
    assert vectors(restarted) == vectors(serving) == vectors(live)


def test_a_failed_write_does_not_lose_a_delta(live, serving, tmp_path):
    log = zch.DeltaLog(live)
    live(ints(1))
    with pytest.raises(FileNotFoundError):
        log.next(tmp_path / "missing" / "delta")
    serving.apply_delta(log.next())
    assert vectors(serving) == vectors(live)


def test_threads_never_read_a_strangers_vector_while_deltas_arrive():
    live, serving = ZCHEmbedding(2000, WIDTH, eviction=zch.LRU(), seed=0), ZCHEmbedding(2000, WIDTH).eval()
    ids, log = torch.arange(4000), zch.DeltaLog(live)
    expected, deltas = ZCHEmbedding(4000, WIDTH, seed=0)(ids).detach(), []
    for _ in range(40):
        live(torch.randperm(4000)[:2000])
        deltas.append(log.next())
    serving.apply_delta(deltas.pop(0))

    @torch.inference_mode()
    def serve():
        for _ in range(60):
            out = serving(ids)
            is_hit = out.any(1)
            assert is_hit.sum() == 2000
            assert torch.equal(out[is_hit], expected[is_hit])

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(serve) for _ in range(3)]
        for delta in deltas:
            serving.apply_delta(delta)
        for reader in readers:
            reader.result()
