"""The memory that a job can spare, under control groups laid out as Docker and Slurm lay them out."""

import pytest

from lowprec import ZCHEmbedding
from lowprec.tables.memory import limits

MIB = 2**20
FILES = {
    "cgroup2": ("0::", "memory.max", "memory.current", ""),
    "cgroup": ("4:memory:", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@pytest.fixture(params=FILES)
def place_job(request, tmp_path, monkeypatch):
    """Put the process in the group ``own``. Each group has a limit, a use and cached files, in MiB."""
    prefix, limit_file, usage_file, total = FILES[request.param]

    def place(own, groups, root="/"):
        (tmp_path / "cgroup").write_text(f"7:cpu:/elsewhere\n{prefix}{own}\n")
        (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {tmp_path}/fs rw - {request.param} none rw\n")
        for path, (limit, usage, cached) in groups.items():
            (folder := tmp_path / "fs" / path).mkdir(parents=True, exist_ok=True)
            (folder / limit_file).write_text("max\n" if limit is None else f"{limit * MIB}\n")
            (folder / usage_file).write_text(f"{usage * MIB}\n")
            (folder / "memory.stat").write_text(f"anon 1\n{total}inactive_file {cached * MIB}\n")

    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    return place


def test_a_container_can_spare_its_limit_less_what_it_uses_and_cannot_give_up(place_job):
    place_job("/docker/abc", {".": (500, 450, 30)}, root="/docker/abc")
    assert limits.spare_memory() == 80 * MIB


def test_the_tightest_limit_between_a_job_and_the_root_counts(place_job):
    groups = {"slurm": (900, 100, 0), "slurm/job": (300, 200, 0), "slurm/job/step": (None, 200, 0)}
    place_job("/slurm/job/step", groups | {"slurm/other": (1, 1, 0)})
    assert limits.spare_memory() == 100 * MIB
    with pytest.raises(MemoryError, match=r"0\.1 GiB to spare"):
        ZCHEmbedding(2**21, 64).state_dict()
