import csv
import dataclasses
import json
import struct
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
import torch
from tensorboardX.proto.event_pb2 import Event

from lowprec.bench import Events, Settings, ZCHTable, compare, report, synthetic
from lowprec.bench.models import Factor

EVENTS = synthetic(1000, users=50, items=50)
ONE = Settings(methods=["modulo"], precisions=["fp32"])


@pytest.fixture
def _without_plots(monkeypatch):
    monkeypatch.setattr(report, "render", lambda results: f"{len(results['runs'])} runs")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scalars(folder):
    """Read TensorBoard's records: a length, its checksum, an event, and that one's checksum."""
    (path,) = folder.iterdir()
    data, found = path.read_bytes(), {}
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            found.setdefault(value.tag, {})[event.step] = value.simple_value
    return found


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_every_output_holds_the_results_and_the_users_text_stays_text(tmp_path):
    names = ["=1+1;@SUM(A1)", r"_</svg><script>$\x$ 用户"]
    columns = dict(zip(names, map(EVENTS.ids, EVENTS.features), strict=True))
    results = compare(Events.from_arrays(columns, EVENTS.labels, name="+<img src=x>"), ONE, out=tmp_path)
    (run,) = results["runs"]
    assert json.loads((tmp_path / "results.json").read_text()) == results
    assert results["complete"] and results["versions"]["torch"] == torch.__version__

    (row,) = csv.DictReader((tmp_path / "results.csv").read_text("utf-8").splitlines())
    assert (float(row["auc"]), row["lr"], row["torch"]) == (run["auc"], "0.05", torch.__version__)
    assert row["data"] == "'+<img src=x>" and row["features"].startswith("'=1+1;'@SUM")

    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert page.tags.count("svg") == 4 and not {"script", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.text.count(names[1]) == 2 and f"{run['auc']:.4f}" in page.text

    logged = scalars(tmp_path / "tensorboard/modulo_fp32_size1.0_seed0")
    curves = run["curves"]
    assert logged["log_loss"] == pytest.approx(dict(zip(curves["events"], curves["log_loss"], strict=True)))
    assert logged["final/auc"] == pytest.approx({1000: run["auc"]})


@pytest.mark.usefixtures("_without_plots")
def test_an_interrupted_sweep_keeps_its_finished_runs_and_can_go_on(tmp_path):
    seen = []

    class Interrupted(ZCHTable):
        def forward(self, ids):
            live = list(tmp_path.glob("tensorboard/Interrupted*"))
            if live and not seen:
                seen.extend([scalars(live[0]), json.loads((tmp_path / "results.json").read_text())])
                raise KeyboardInterrupt
            return super().forward(ids)

    settings = dataclasses.replace(ONE, methods=["modulo", Interrupted])
    with pytest.raises(KeyboardInterrupt):
        compare(EVENTS, settings, out=tmp_path)
    logged, saved = seen
    assert list(logged["log_loss"]) == [256]
    assert len(saved["runs"]) == 1 and not saved["complete"]
    assert (tmp_path / "report.html").read_text() == "1 runs"

    resumed = compare(EVENTS, settings, out=tmp_path, resume=True)
    assert resumed["complete"] and resumed["runs"][0] == saved["runs"][0]
    assert [run["auc"] for run in resumed["runs"]] == [
        run["auc"] for run in compare(EVENTS, settings)["runs"]
    ]
    assert list(scalars(next(tmp_path.glob("tensorboard/Interrupted*")))["log_loss"]) == [256, 512, 768, 1000]


@pytest.mark.usefixtures("_without_plots")
def test_an_earlier_result_is_replaced_only_when_asked_and_only_by_a_new_one(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    compare(EVENTS, ONE, out=tmp_path)
    before, other = contents(tmp_path), dataclasses.replace(ONE, methods=["zch"])
    with pytest.raises(FileExistsError, match="--overwrite"):
        compare(EVENTS, ONE, out=tmp_path)
    for events, settings, message in [
        (EVENTS, dataclasses.replace(ONE, lr=1), r"lr 0\.05, not 1"),
        (synthetic(1000), ONE, "fingerprint"),
        (EVENTS, other, "may only add"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(events, settings, out=tmp_path, resume=True)
    with pytest.raises(ZeroDivisionError):
        compare(EVENTS, dataclasses.replace(ONE, model=lambda shape: 1 / 0), out=tmp_path, overwrite=True)
    assert contents(tmp_path) == before

    compare(EVENTS, other, out=tmp_path, overwrite=True)
    assert json.loads((tmp_path / "results.json").read_text())["runs"][0]["method"] == "zch"
    assert [path.parent.name for path in tmp_path.glob("tensorboard/*/*")] == ["zch_fp32_size1.0_seed0"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.usefixtures("_without_plots")
def test_an_overwritten_runs_curves_last_until_it_has_been_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorboardX.event_file_writer.time", SimpleNamespace(time=lambda: 1e9))
    compare(EVENTS, ONE, out=tmp_path)
    before, board = contents(tmp_path), tmp_path / "tensorboard/modulo_fp32_size1.0_seed0"

    class Interrupted(Factor):
        def forward(self, batch):
            assert contents(tmp_path).items() >= before.items()
            if len(list(board.iterdir())) == 2:
                raise KeyboardInterrupt
            return super().forward(batch)

    with pytest.raises(KeyboardInterrupt):
        compare(EVENTS, dataclasses.replace(ONE, model=Interrupted), out=tmp_path, overwrite=True)
    assert contents(tmp_path) == before

    (run,) = compare(EVENTS, dataclasses.replace(ONE, lr=1), out=tmp_path, overwrite=True)["runs"]
    assert scalars(board)["final/auc"] == pytest.approx({1000: run["auc"]})


def test_a_sweep_that_fails_at_once_does_not_block_the_folder(tmp_path):
    with pytest.raises(ValueError, match="needs two id columns"):
        compare(
            Events.from_arrays({"user": range(10)}, [0, 1] * 5), Settings(model="attention"), out=tmp_path
        )
    assert not contents(tmp_path)
