"""A given test set is scored, and never trained on."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from lowprec.bench import DataError, Events, RowTable, Settings, compare, read, synthetic
from lowprec.bench.holdout import hold_out

STREAM = synthetic(3000, users=100, items=50)
IS_TEST = np.arange(3000) >= 2500


@pytest.fixture
def load(tmp_path):
    def load(training, test, **options):
        for name, text in (("train", training), ("test", test)):
            (tmp_path / name).write_text(text)
        return read(tmp_path / "train", test=tmp_path / "test", **options)

    return load


def clicks(labels=STREAM.labels):
    ids = {name: STREAM.ids(name) for name in STREAM.features}
    return Events.from_arrays(ids, labels, is_test=IS_TEST, keep_ids=True)


def test_both_files_share_their_ids_and_their_scale_and_each_has_its_own_order(load):
    training = "user,item,rating,time\n1,007,5,30\n2,8,4,10\n3,8,2,99\n"
    events = load(training, "Time;Rating;Item;User\n20;9;007;2.0\n5;4;7;1\n", limit=2)
    assert (len(events), events.test_size, events.labels.tolist()) == (4, 2, [0, 0, 0, 1])
    assert [feature.codes.tolist() for feature in events._features.values()] == [[0, 1, 1, 0], [0, 1, 2, 1]]


def test_lists_of_one_length_are_read_as_the_training_file_was(load):
    events = load("1 5\n2 5 6\n3 5 6 7\n", "1 6 7\n2 7 8\n3 8 9\n", keep_ids=True)
    assert events.ids("item")[-events.test_size :].tolist() == [6, 7, 7, 8, 8, 9]


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("user,item\n1,2\n", "test: its labels are missing, but those of train are 'label'"),
        ("session,item,label\n1,2,1\n", "test: its ids are 'session', 'item', but"),
        ("user,item,label\n1,2,1\n1,3,7\n", "test: line 3, column 'label': '7' is not 0 or 1"),
        ("", "test: the file is empty"),
    ],
)
def test_a_fault_of_the_test_file_is_laid_at_its_door(load, test, message):
    with pytest.raises(DataError, match=message):
        load("user,session,item,label\n1,9,2,1\n", test)


def test_retrieval_trains_on_every_other_event_and_counts_what_it_cannot_score():
    ids = {"user": [1, 0, 0, 2, 1, 0, 0], "item": [3, 0, 0, 0, 1, 1, 1]}
    split = hold_out(Events.from_arrays(ids, is_test=[1, 1, 0, 1, 0, 1, 1]))
    assert split.training.T.tolist() == [[0, 0], [1, 1]]
    assert (split.wanted.T.tolist(), split.unscored) == ([[0, 1], [1, 2]], 3)


def test_the_click_task_scores_the_test_set_with_the_tables_that_training_left():
    tables = []

    class Counted(RowTable):
        def __init__(self, spec):
            super().__init__(spec)
            self.trained = 0
            tables.append(self)

        def insert(self, ids):
            self.trained += len(ids)

        def find(self, ids):
            return ids % self.num_rows

    class Sum(torch.nn.Module):
        def __init__(self, shape):
            super().__init__()

        def forward(self, batch):
            return batch.vectors[:, :, 0].sum(1)

    (run,) = compare(clicks(), Settings(methods=[Counted], precisions=["fp32"], model=Sum, epochs=2))["runs"]
    with torch.no_grad():
        ids = [torch.from_numpy(STREAM.ids(name)[IS_TEST]) for name in STREAM.features]
        scores = sum(table(own)[:, 0] for table, own in zip(tables[-2:], ids, strict=True))
    assert tables[-1].trained == 2 * 2500
    assert run["auc"] == pytest.approx(roc_auc_score(STREAM.labels[IS_TEST], scores))


def test_the_test_sets_labels_reach_no_weight_and_no_history():
    settings = Settings(methods=["zch-lru"], precisions=["bf16-sr"], model="attention", batch_size=100)
    true, flipped = (
        compare(clicks(labels), settings)["runs"][0] for labels in (STREAM.labels, STREAM.labels ^ IS_TEST)
    )
    assert true["auc"] + flipped["auc"] == pytest.approx(1) and true["auc"] > 0.52


def test_the_report_says_what_was_scored(tmp_path):
    compare(clicks(), Settings(methods=["zch"], precisions=["fp32"]), out=tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "the given test set (500 events)" in page and "fifth" not in page and "shaded" not in page


def test_a_test_set_must_leave_something_to_train_on():
    with pytest.raises(DataError, match="is_test must be true for some"):
        Events.from_arrays({"user": [1, 2]}, is_test=[True, True])
